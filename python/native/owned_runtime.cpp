#include "owned_runtime.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <vector>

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
  const driver::Context& context = driver::Context::for_device(device).for_stream(stream);
  const driver::ContextScope entered(context);
  if (const std::optional<std::uint64_t> capture = driver::capture_id(stream)) {
    if (std::exchange(last_capture_, capture) == capture) return;
    ++graphs_;
    driver::on_graph_end(stream, [this] { --graphs_; });
    return;
  }
  events_.try_emplace({&context, stream}, driver::Event::Timing::off).first->second.record(stream);
  if (!retired().empty()) free_retired();
}

bool OwnedRuntime::in_use() const {
  return graphs_ > 0 ||
         std::ranges::any_of(events_, [](const auto& last) { return !last.second.has_passed(); });
}

void OwnedRuntime::drop(OwnedRuntime* runtime) {
  std::unique_ptr<OwnedRuntime> owned(runtime);
  if (owned->has_kernels_) retired().push_back(std::move(owned));
}

void OwnedRuntime::free_retired() {
  Runtimes idle;
  for (std::unique_ptr<OwnedRuntime>& runtime : std::exchange(retired(), {})) {
    (runtime->in_use() ? retired() : idle).push_back(std::move(runtime));
  }
  // Unloading may wait for the GPU.
  const nanobind::gil_scoped_release unlocked;
  idle.clear();
}

}  // namespace hotforge::python
