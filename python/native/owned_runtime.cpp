#include "owned_runtime.h"

#include <nanobind/nanobind.h>

#include <vector>

#include "driver/context.h"

namespace hotforge::python {
namespace {

using Runtimes = std::vector<std::unique_ptr<OwnedRuntime>>;

// Never destroyed, as the driver may be gone by then.
Runtimes& retired() {
  static auto& runtimes = *new Runtimes;
  return runtimes;
}

}  // namespace

std::shared_ptr<OwnedRuntime> OwnedRuntime::make(const RuntimeOptions& options) {
  return {new OwnedRuntime(options), drop};
}

Runtime* OwnedRuntime::for_kernels() {
  has_kernels_ = true;
  return get();
}

void OwnedRuntime::launched(int device, Stream stream) {
  const driver::ContextScope entered(driver::Context::for_device(device));
  if (driver::capture_id(stream)) {
    captured_ = true;
    return;
  }
  events_[{device, stream}].record(stream);
  if (!retired().empty()) free_retired();
}

void OwnedRuntime::drop(OwnedRuntime* runtime) {
  if (runtime->captured_) return;
  std::unique_ptr<OwnedRuntime> owned(runtime);
  if (owned->has_kernels_) retired().push_back(std::move(owned));
}

void OwnedRuntime::free_retired() {
  Runtimes runtimes = std::exchange(retired(), {});
  const nanobind::gil_scoped_release unlocked;
  for (std::unique_ptr<OwnedRuntime>& runtime : runtimes) {
    // Measuring is how an event is waited for.
    for (const auto& [place, event] : runtime->events_) std::ignore = event.microseconds_since(event);
    runtime.reset();
  }
}

}  // namespace hotforge::python
