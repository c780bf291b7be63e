// A user's own CUDA kernel, which is specialised, tuned, cached and shipped as the built-in ones are
// (docs/custom_kernels.md).
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "hotforge/plan.h"
#include "hotforge/workload.h"

namespace hotforge {

namespace custom {
struct Definition;
}
class KernelPlan;

/// Immutable, cheap to copy and thread-safe. Making one needs no GPU, and compiles nothing.
class HOTFORGE_API Kernel {
 public:
  /// A whole number, or text. In a shape, the text is a dimension's name. Elsewhere it is a C++ constant
  /// expression, which may use the settings, the constants and the source's own constexpr values.
  struct Term {
    Term(int number) : text(std::to_string(number)) {}
    Term(const char* text) : text(text) {}
    Term(std::string text) : text(std::move(text)) {}

    std::string text;
  };

  /// What a call passes for one argument. An empty one leaves a scalar at its default.
  struct Value : std::variant<Tensor, std::int64_t, double> {
    Value() = default;
    Value(const Tensor& tensor) : variant(tensor) {}
    Value(std::integral auto number) : variant(static_cast<std::int64_t>(number)) {}
    Value(std::floating_point auto number) : variant(static_cast<double>(number)) {}
  };

  /// How the tuner makes a tensor's values.
  struct Fill {
    enum class Kind {
      normal,       ///< Of this mean and deviation. A deviation of 0 gives a constant.
      uniform,      ///< From `low` up to, but not including, `high`.
      permutation,  ///< The same, with no value twice.
      offsets,      ///< Never falling, from `low` in the first element to `high` in the last.
    };

    /// A number, or the name of a dimension or an integer scalar.
    struct Bound : std::variant<double, std::string> {
      Bound(int number) : variant(static_cast<double>(number)) {}
      Bound(double number) : variant(number) {}
      Bound(const char* name) : variant(name) {}
    };

    Kind kind = Kind::normal;
    double mean = 0;
    double deviation = 1;
    Bound low = 0;
    Bound high = 1;
  };

  /// A tiled TMA descriptor.
  struct Tma {
    /// In the order of the tensor's shape.
    std::vector<Term> box;
    /// 0, 32, 64 or 128 bytes.
    Term swizzle = 0;
  };

  /// The descriptor that q_tma() makes from these QTmaOptions.
  struct QTma {
    Term bm = 128;
    Term group = 1;
    Term swizzle = 128;
    Term decoding = 0;
    Term fuse_gqa = 0;
    Term num_qk_stages = 1;
  };

  enum class Kind {
    input,
    output,
    inout,
    scratch,  ///< Read and written, with no result in it.
    scalar,   ///< One that is named as a dimension of an input or an inout takes that size by itself.
    stride,   ///< Of dimension `axis` of the tensor `of`, in elements. A call does not pass it.
  };

  struct Argument {
    std::string name;
    Kind kind = Kind::input;
    /// "bf16", or for a tensor a name with a capital, such as "T": a type that the call's tensor decides.
    std::string dtype;
    std::vector<Term> shape;
    /// Bytes to which a tensor's address and its free strides are aligned.
    int align = 16;
    std::optional<Fill> fill;
    /// An element may differ from the reference's by atol + rtol * |reference|. By default rtol follows from
    /// the dtype, and atol is rtol times the reference's mean magnitude. Integers must be equal.
    std::optional<double> rtol;
    std::optional<double> atol;
    /// With either, the kernel takes a descriptor of the tensor in place of its address.
    std::optional<Tma> tma;
    std::optional<QTma> q_tma;
    /// For a scalar that a call leaves out.
    std::optional<Value> default_value;
    std::string of;
    int axis = 0;
  };

  /// The blocks along one axis of a grid: ceil(size / per) * times, rounded up to whole clusters.
  struct Blocks {
    /// A dimension, an integer scalar, or "sms" for the GPU's count of them. Empty stands for 1.
    std::string size;
    Term per = 1;
    Term times = 1;
  };

  /// A __global__ function and the shape of its launch. The lists have up to three axes, x first.
  struct Launch {
    /// Its name in C++, such as "ops::gemm<T, BM>". By default the kernel's.
    std::string entry;
    std::vector<Blocks> grid;
    std::vector<Term> block;
    std::vector<Term> cluster;
    Term shared_bytes = 0;
  };

  struct Spec {
    std::string name;
    /// Without `source`, the file is read now, with all that it includes. With it, it is only a name for
    /// errors.
    std::string file;
    std::string source;
    /// Where an #include looks after the including file's folder: these texts by name, then these folders.
    std::map<std::string, std::string> headers;
    std::vector<std::string> include_dirs;
    /// In the order of the kernel's parameters.
    std::vector<Argument> arguments;
    /// The dimensions and scalars that are compiled in. Such a scalar is no parameter of the kernel.
    std::vector<std::string> constants;
    /// Those that choose the config. By default, the other dimensions and the grid's scalars.
    std::vector<std::string> sizes;
    /// The values to try for each. The first ones make the default config.
    std::map<std::string, std::vector<int>> settings;
    Launch launch;
    /// Two more kernels in the source, with the same arguments but pointers for descriptors. One gives the
    /// right answer, in place of the default config. The other edits the test inputs after their fills.
    std::optional<Launch> reference;
    std::optional<Launch> setup;
    /// For each search.
    double budget_seconds = 60;
  };

  /// A call with no data: its types, dimensions and scalars by name.
  struct Case {
    std::map<std::string, DType> types;
    std::map<std::string, Value> values;
    /// With these on some sizes, it also stands for all calls within them.
    std::map<std::string, int> limits;
  };

  explicit Kernel(Spec spec);
  /// The kernel of that name in a workload's cases.
  Kernel(const Workload& workload, std::string_view name);

  /// Takes the tensors, and the scalars that no tensor gives, in the order of the arguments.
  void operator()(std::span<const Value> values, Stream stream = nullptr,
                  const CallOptions& options = {}) const;
  void operator()(std::initializer_list<Value> values, Stream stream = nullptr,
                  const CallOptions& options = {}) const {
    (*this)(std::span(values), stream, options);
  }

  /// Chooses, compiles and loads what such a call would run, and launches nothing.
  [[nodiscard]] KernelPlan prepare(std::span<const Value> values, const CallOptions& options = {}) const;
  [[nodiscard]] KernelPlan prepare(std::initializer_list<Value> values,
                                   const CallOptions& options = {}) const;

  /// For prewarm() and the rest. It holds the whole kernel.
  [[nodiscard]] Workload workload(const std::vector<Case>& cases) const;

  /// For the library's own use.
  [[nodiscard]] const custom::Definition& definition() const { return *definition_; }

 private:
  std::shared_ptr<const custom::Definition> definition_;
};

class HOTFORGE_API KernelPlan : public Plan {
 public:
  /// Launches with no look-up. Sizes may differ from those that the plan was prepared with; types and
  /// constants may not.
  void run(std::span<const Kernel::Value> values, Stream stream = nullptr) const;
  void run(std::initializer_list<Kernel::Value> values, Stream stream = nullptr) const {
    run(std::span(values), stream);
  }

 private:
  friend Kernel;
  KernelPlan(std::shared_ptr<const detail::PlanState> state, Kernel kernel)
      : Plan(std::move(state)), kernel_(std::move(kernel)) {}

  Kernel kernel_;
};

}  // namespace hotforge
