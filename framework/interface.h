// How an operation is called. The tensor checks, the Python functions and the torch operators follow from
// this.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "framework/member.h"
#include "hotforge/mask.h"
#include "hotforge/plan.h"

namespace hotforge {

/// A size in a result's shape: an integer argument, or a dimension of a tensor argument, counted from the end
/// if negative. A dimension that the tensor lacks is left out of the shape.
struct Dim {
  std::string_view argument;
  int axis = 0;
  /// If given, another tensor's dimension to multiply by.
  std::string_view times;
  int times_axis = 0;
};

/// How a binding makes an output that its caller does not pass. The call returns such outputs, in order.
struct Result {
  /// The first whose tensors are all present, and whose integers positive.
  std::vector<std::vector<Dim>> shapes;
  /// By default that of the first argument, or bf16 if that is e4m3.
  std::optional<DType> dtype;
  /// If given, a keyword that chooses another dtype.
  std::string_view dtype_keyword;
  /// If given, a keyword that must be true for it to be made and returned.
  std::string_view request_keyword;
  /// If given, the flag that has the kernel write all of it. It is set, so that no old memory shows.
  std::string_view fill_flag;
  /// The caller may pass False to have none.
  bool omissible = false;
  /// If given, an integer argument that makes it int32 when it is positive.
  std::string_view indices_if;
};

struct Usage {
  /// Bindings give it no default.
  bool required = false;
  /// The launch writes it, so it may share memory with no other tensor...
  bool written = false;
  /// ...unless it is the very same view as one of these.
  std::vector<std::string_view> may_be;
  std::optional<Result> result;
  /// If given, bindings take a number in place of the tensor, and multiply this float argument by it.
  std::string_view as_number;
  /// If given, what bindings tell a caller to pass in place of a pair of the wrong type.
  std::string_view hint;
};

/// A member of the public argument struct. Its default is the struct's.
struct Argument {
  using Pair = std::array<int, 2>;
  /// A null pointer to the member's type.
  using Type = std::variant<Tensor*, Mask*, Functor*, bool*, int*, std::int64_t*, float*, std::optional<int>*,
                            std::optional<float>*, Pair*>;

  template <class Args, class T>
  Argument(std::string_view name, T Args::*member, Usage usage = {})
      : name(name), member(member), type(static_cast<T*>(nullptr)), usage(std::move(usage)) {}

  template <class... T>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<T*>(type) || ...);
  }

  std::string_view name;
  Member member;
  Type type;
  Usage usage;
};

/// Keywords that only bindings have. They are members of a struct derived from the public one, and `fold`
/// turns them into its members.
struct Shorthands {
  Shorthands() = default;
  template <class Derived>
  Shorthands(void (*fold)(Derived&), std::vector<Argument> arguments)
      : arguments(std::move(arguments)),
        make([] { return std::shared_ptr<void>(std::make_shared<Derived>()); }),
        fold([fold](void* args) { fold(*static_cast<Derived*>(args)); }) {}

  std::vector<Argument> arguments;
  /// A struct with every default. For an operation with no shorthands, it is the public one.
  std::shared_ptr<void> (*make)() = nullptr;
  std::function<void(void*)> fold;
};

/// A public function that launches the operation.
struct Function {
  template <class Args>
  Function(std::string_view name, void (*function)(const Args&, Stream, const CallOptions&),
           std::string_view doc)
      : name(name), doc(doc), run([function](const void* args, Stream stream, const CallOptions& options) {
          function(*static_cast<const Args*>(args), stream, options);
        }) {}

  std::string_view name;
  std::string_view doc;
  std::function<void(const void* args, Stream, const CallOptions&)> run;
};

struct Interface {
  std::vector<Function> functions;
  /// Python's names for `prepare` and for the plan's class.
  std::string_view prepare;
  std::string_view plan;
  /// How many of the arguments bindings take by position. The first is a tensor, and its library gives the
  /// stream and makes the results.
  int positional = 0;
  std::vector<Argument> arguments;
  Shorthands shorthands;
};

}  // namespace hotforge
