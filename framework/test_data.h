// Seeded inputs and guarded outputs on the device, on which the tuner times and checks kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "driver/buffer.h"
#include "framework/problem.h"
#include "hotforge/functor.h"

namespace hotforge {

using Shape = std::vector<std::int64_t>;

/// An element may be off by relative * |expected| + of_row * (the largest finite |expected| in its row) +
/// absolute.
struct Tolerance {
  float relative = 0;
  float of_row = 0;
  float absolute = 0;
};

/// Owns the memory behind the tensors that it hands out. All are row-major, and filled in stream order.
class TestData final : public TestInputs {
 public:
  explicit TestData(TestSetup setup);

  [[nodiscard]] const TestSetup& setup() const { return setup_; }
  /// Whether more sets are needed to defeat the L2 cache, if a launch touches so many bytes.
  [[nodiscard]] bool wants_set(double bytes) const { return copies() < setup_.copies_for(bytes); }
  /// Adds a set of the operation's arguments. Timing rotates over them all, and check() runs the first.
  template <class Args>
  void add_set(Args args) {
    sets_.push_back(std::make_shared<const Args>(std::move(args)));
  }
  /// Has check() poison `actual`, a tensor from output(), and compare it afterwards.
  void expect(std::string_view name, const Tensor& actual, const Tensor& expected, Tolerance tolerance);
  /// The general forms: what check() calls before and after its launch.
  void before_check(std::function<void()> reset) { before_.push_back(std::move(reset)); }
  void expect(std::function<Verdict()> verdict) { after_.push_back(std::move(verdict)); }
  /// What every launch of a set calls first, timed ones too. It must be capturable.
  void before_launch(std::function<void(int copy)> reset) { before_launch_.push_back(std::move(reset)); }

  [[nodiscard]] int copies() const override { return static_cast<int>(sets_.size()); }
  void launch(const Launcher& launcher, int copy, std::byte* workspace) const override;
  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override;

  /// Normal values with this mean and deviation; for uint8 and bool, uniform bytes and bits.
  /// The same calls in the same order give the same data.
  Tensor random(DType dtype, const Shape& shape, float deviation = 1, float mean = 0);
  Tensor zeros(DType dtype, const Shape& shape);
  Tensor integers(const std::vector<int>& values, const Shape& shape);
  Tensor integers(const std::vector<int>& values) { return integers(values, {std::int64_t(values.size())}); }
  Tensor floats(const std::vector<float>& values, const Shape& shape);
  /// The values of a floating-point tensor. Synchronises.
  [[nodiscard]] std::vector<float> download(const Tensor& tensor) const;
  /// A table of `width` columns in which each sequence has so many pages, shuffled.
  Tensor page_table(const std::vector<int>& pages, std::int64_t width);
  /// The same values in other memory.
  Tensor clone(const Tensor& tensor);
  /// The functor with each pointer bound to as many zeros: the caller's data is not the tuner's.
  /// `spare` more elements follow, for made-up lengths that reach further than the caller's do.
  Functor stand_in(const Functor& functor, std::int64_t spare = 0);

  /// Memory with guard bytes on both sides, poisoned.
  Tensor output(DType dtype, const Shape& shape);
  /// Fills a tensor from output() and its guards with 0xFF, which is NaN in every floating-point type.
  void poison(const Tensor& output) const;

  /// Compares a tensor from output() with fp32 values of the same shape, and checks its guards. Infinities
  /// and NaNs must be alike, and where `expected` is still poison, `actual` must be too. Synchronises.
  [[nodiscard]] Verdict compare(std::string_view name, const Tensor& actual, const Tensor& expected,
                                Tolerance tolerance) const;

  /// The part of that which checks the guards.
  [[nodiscard]] Verdict check_guards(std::string_view name, const Tensor& actual) const;

  /// Throws ErrorKind::out_of_memory if so much more would pass the setup's limit.
  void expect_room(std::size_t bytes) const { setup_.expect_room(bytes_ + bytes); }

  /// The kernels that it loads.
  static jit::Source source();
  /// For kernels that loop over so many threads' work.
  static driver::Grid grid_for(std::int64_t threads);

 private:
  [[nodiscard]] driver::Kernel kernel(const char* name) const;
  Tensor allocate(DType dtype, const Shape& shape, std::size_t guard_bytes);

  TestSetup setup_;
  std::size_t bytes_ = 0;
  /// Loaded on first use.
  mutable const driver::Module* module_ = nullptr;
  driver::Buffer worst_;
  std::vector<driver::Buffer> buffers_;
  std::vector<std::shared_ptr<const void>> sets_;
  std::vector<std::function<void()>> before_;
  std::vector<std::function<void(int)>> before_launch_;
  std::vector<std::function<Verdict()>> after_;
};

/// The relative error of rounding to a dtype.
float unit_roundoff(DType dtype);

Shape shape_of(const Tensor& tensor);
/// 0, and each running total.
std::vector<int> offsets_of(const std::vector<int>& lengths);
/// 0 to count - 1, in a seeded order.
std::vector<int> shuffled(std::size_t count);

}  // namespace hotforge
