// The arguments of one Python call of an operation.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "hotforge/plan.h"
#include "owned_runtime.h"
#include "tensors.h"

namespace hotforge::python {

/// Hands out arguments by name, so that an operation lists its keywords once for all of its entry points.
/// None counts as absent. It must outlive the tensors that it returns.
class Call {
 public:
  /// `required` names the positional parameters. The first is a tensor whose library gives the stream and
  /// allocates results. The last `optional` of them may be absent after all.
  Call(const char* function, std::span<const std::string_view> required, const nb::args& args,
       const nb::kwargs& kwargs, std::size_t optional = 0);

  /// Null if absent.
  nb::handle object(std::string_view name);
  Tensor tensor(std::string_view name);
  /// Reads a tensor that is no argument of its own, such as a mask's.
  Tensor hold(std::string_view name, nb::handle tensor);
  bool flag(std::string_view name);
  /// 0 if absent.
  std::int64_t integer(std::string_view name);
  std::optional<float> number(std::string_view name);

  /// Returns the caller's tensor `name`, or else a new one of the given shape and dtype (see allocate()),
  /// and sets `view` to it.
  nb::object output(std::string_view name, Tensor& view, std::span<const std::int64_t> shape,
                    nb::handle dtype = nb::none());

  [[nodiscard]] Stream stream() const { return stream_; }
  /// These read `workspace`; and that, `config` and `runtime`.
  Workspace workspace();
  CallOptions options();

  /// Raises TypeError for an argument that nothing asked for.
  void finish() const;

  /// The one that options() read; null for the default runtime.
  [[nodiscard]] const std::shared_ptr<OwnedRuntime>& runtime() const { return runtime_; }
  /// Follows the launch. If some tensor's library does not follow the call's stream, it waits for the kernel:
  /// DLPack has no other way to hold back that library's next use, or reuse, of the memory.
  void launched(OwnedRuntime* runtime) const;

 private:
  struct Argument {
    std::string_view name;
    nb::handle value;
    bool used = false;
  };

  Argument* find(std::string_view name);
  void await_library(std::string_view name, nb::handle tensor);

  const char* function_;
  std::vector<Argument> arguments_;
  std::vector<nb::object> owners_;
  nb::handle first_;
  Stream stream_ = nullptr;
  bool stream_given_ = false;
  int device_ = -1;
  bool waits_ = false;
  std::shared_ptr<OwnedRuntime> runtime_;
};

}  // namespace hotforge::python
