// The tensors of one Python call, and the stream that orders them.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <string_view>
#include <vector>

#include "owned_runtime.h"
#include "tensors.h"

namespace hotforge::python {

/// It must outlive the views that it returns.
class Call {
 public:
  /// The library of the tensor `first` allocates results, and gives the stream if that is None.
  Call(std::string_view name, nb::handle first, nb::handle stream);

  Tensor hold(std::string_view name, nb::handle tensor);
  /// See python::allocate().
  [[nodiscard]] nb::object allocate(std::string_view name, std::span<const std::int64_t> shape,
                                    nb::handle dtype) const;

  [[nodiscard]] Stream stream() const { return stream_; }
  /// Follows the launch. If some tensor's library does not follow the call's stream, it waits for the kernel:
  /// DLPack has no other way to hold back that library's next use, or reuse, of the memory.
  void launched(OwnedRuntime* runtime) const;

 private:
  nb::handle first_;
  bool stream_given_;
  Stream stream_;
  std::vector<nb::object> owners_;
  int device_ = -1;
  bool waits_ = false;
};

}  // namespace hotforge::python
