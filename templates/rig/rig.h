// What every operation's Exercise is built from: seeded inputs and guarded outputs on the device.
#pragma once

#include <cstdint>
#include <vector>

#include "driver/buffer.h"
#include "hotforge/functor.h"
#include "templates/problem.h"

namespace hotforge {

/// Owns the memory behind the tensors that it hands out. All are row-major, and filled in stream order.
class Rig {
 public:
  explicit Rig(const ExerciseSetup& setup);

  /// Normal values with this mean and deviation; for uint8 and bool, uniform bytes and bits.
  /// Rigs that make the same calls in the same order get the same data.
  Tensor random(DType dtype, const std::vector<std::int64_t>& shape, float deviation = 1, float mean = 0);
  Tensor zeros(DType dtype, const std::vector<std::int64_t>& shape);
  Tensor integers(const std::vector<int>& values, const std::vector<std::int64_t>& shape);
  Tensor integers(const std::vector<int>& values) { return integers(values, {std::int64_t(values.size())}); }
  Tensor floats(const std::vector<float>& values, const std::vector<std::int64_t>& shape);
  /// The values of a floating-point tensor. Synchronises.
  [[nodiscard]] std::vector<float> download(const Tensor& tensor) const;
  /// The same values in other memory.
  Tensor clone(const Tensor& tensor);
  /// The functor with each pointer bound to as many zeros: the caller's data is not the tuner's.
  /// `spare` more elements follow, for made-up lengths that reach further than the caller's do.
  Functor stand_in(const Functor& functor, std::int64_t spare = 0);

  /// Memory with guard bytes on both sides, poisoned.
  Tensor output(DType dtype, const std::vector<std::int64_t>& shape);
  /// Fills a tensor from output() and its guards with 0xFF, which is NaN in every floating-point type.
  void poison(const Tensor& output) const;

  /// An element of `actual` may be off by relative * |expected| + of_row * (the largest finite |expected| in
  /// its row) + absolute.
  struct Tolerance {
    float relative = 0;
    float of_row = 0;
    float absolute = 0;
  };

  /// Compares a tensor from output() with fp32 values of the same shape, and checks its guards. Infinities
  /// and NaNs must be alike, and where `expected` is still poison, `actual` must be too. Synchronises.
  [[nodiscard]] Verdict compare(std::string_view name, const Tensor& actual, const Tensor& expected,
                                Tolerance tolerance) const;

  /// Throws ErrorKind::out_of_memory if so much more would pass the setup's limit.
  void expect_room(std::size_t bytes) const { setup_.expect_room(bytes_ + bytes); }

  /// The kernels that a rig loads.
  static jit::Source source();

 private:
  Tensor allocate(DType dtype, const std::vector<std::int64_t>& shape, std::size_t guard_bytes);

  Stream stream_;
  ExerciseSetup setup_;
  std::size_t bytes_ = 0;
  driver::Kernel fill_;
  driver::Kernel compare_;
  driver::Buffer worst_;
  std::vector<driver::Buffer> buffers_;
};

/// The relative error of rounding to a dtype.
float unit_roundoff(DType dtype);

/// The worse of two verdicts.
Verdict worse(Verdict a, Verdict b);

}  // namespace hotforge
