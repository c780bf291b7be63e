#include "call.h"

#include "driver/context.h"
#include "driver/stream.h"

namespace hotforge::python {
namespace {

// A capture runs nothing, and any wait would spoil it.
void wait_for(int device, Stream stream, Stream unless_capturing) {
  const nb::gil_scoped_release unlocked;
  const driver::ContextScope entered(driver::Context::for_device(device).for_stream(stream));
  if (!driver::capture_id(unless_capturing)) driver::synchronize(stream);
}

}  // namespace

Call::Call(std::string_view name, nb::handle first, nb::handle stream)
    : first_(first),
      stream_given_(!stream.is_none()),
      stream_(stream_given_ ? read_stream(stream) : current_stream(name, first)) {}

Tensor Call::hold(std::string_view name, nb::handle tensor) {
  HeldTensor held = read_tensor(name, tensor, stream_);
  if (!held.owner.is(tensor)) owners_.push_back(std::move(held.owner));
  if (device_ < 0) device_ = held.view.device;
  if (!held.stream_ordered) {
    waits_ = true;
  } else if (!stream_given_ && device_ == held.view.device && !same_library(tensor, first_)) {
    if (const Stream own = current_stream(name, tensor); own != stream_) {
      wait_for(device_, own, stream_);
      waits_ = true;
    }
  }
  return held.view;
}

nb::object Call::allocate(std::string_view name, std::span<const std::int64_t> shape,
                          nb::handle dtype) const {
  return python::allocate(name, first_, shape, dtype, stream_given_ ? std::optional(stream_) : std::nullopt);
}

void Call::launched(OwnedRuntime* runtime) const {
  if (runtime != nullptr) runtime->launched(device_, stream_);
  if (waits_) wait_for(device_, stream_, stream_);
}

}  // namespace hotforge::python
