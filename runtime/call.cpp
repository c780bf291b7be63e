#include "runtime/call.h"

#include "base/error.h"
#include "base/overlap.h"
#include "base/tensor.h"
#include "runtime/engine.h"

namespace hotforge::detail {
namespace {

// Finds the one device that a call's tensors are on.
class DeviceCheck {
 public:
  // Asks the driver about every tensor that does not name its device.
  DeviceCheck() = default;
  // For a prepared plan: requires its device, and asks the driver at most once, to keep a launch cheap.
  explicit DeviceCheck(int device) : device_(device), questions_(1) {}

  void see(std::string_view name, const Tensor& tensor) {
    int device = tensor.device;
    if (device < 0) {
      // An empty tensor may point anywhere, and a plan can be prepared from shapes alone.
      if (questions_ == 0 || tensor.data == nullptr || elements(tensor) == 0) return;
      --questions_;
      device = driver::device_of(name, tensor.data);
    }
    if (device != device_) meet(name, device);
  }

  void see_all(const Operation& operation, const void* args) {
    operation.for_each_tensor(args, [&](std::string_view name, const Tensor& tensor) { see(name, tensor); });
  }

  // The current one, if no tensor had a device.
  [[nodiscard]] const driver::Context& context() const {
    return device_ < 0 ? driver::Context::current() : driver::Context::for_device(device_);
  }

 private:
  void meet(std::string_view name, int device) {
    if (!first_.empty()) {
      refuse("{} is on device {}, but {} is on device {}; put a call's tensors on one device", name, device,
             first_, device_);
    }
    if (device_ >= 0) {
      refuse("{} is on device {}, but the plan was prepared for device {}; prepare a plan for each device",
             name, device, device_);
    }
    device_ = device;
    first_ = name;
  }

  int device_ = -1;
  // The tensor that gave the device.
  std::string_view first_;
  int questions_ = INT32_MAX;
};

// Refuses a caller's workspace that does not suit the plan and the call.
void check_workspace(const Workspace& workspace, const PlanState& plan, const void* args) {
  constexpr std::uintptr_t kAlignment = 256;
  if (workspace.data == nullptr || reinterpret_cast<std::uintptr_t>(workspace.data) % kAlignment != 0) {
    refuse("workspace.data is {}; give device memory aligned to {} bytes, or an empty workspace",
           workspace.data, kAlignment);
  }
  if (workspace.bytes < plan.workspace_bytes) {
    refuse("workspace.bytes is {}, but the config {} needs {}; give that much, or an empty workspace",
           workspace.bytes, plan.resolution.config.text(), plan.workspace_bytes);
  }
  const Tensor used(workspace.data, DType::u8, {static_cast<std::int64_t>(plan.workspace_bytes)});
  const Written written("workspace", used);
  plan.problem->operation().for_each_tensor(
      args, [&](std::string_view name, const Tensor& tensor) { written.expect_apart(name, tensor); });
}

Engine& engine_of(const CallOptions& options) {
  return (options.runtime != nullptr ? *options.runtime : Runtime::global()).engine();
}

}  // namespace

const PlanState& find_plan(const Operation& operation, const void* args, std::optional<Stream> stream,
                           const CallOptions& options, std::string_view family) {
  CallKey key{.operation = &operation, .signature = operation.signature(args), .family = family};
  DeviceCheck devices;
  devices.see_all(operation, args);
  if (options.workspace.data != nullptr)
    devices.see("workspace", Tensor(options.workspace.data, DType::u8, {1}));
  key.context = &devices.context().for_stream(stream.value_or(nullptr));
  return engine_of(options).plan_call(key, args, options.pins, stream);
}

void launch(const PlanState& plan, const void* args, Stream stream, const Workspace& workspace) {
  if (plan.barred) [[unlikely]]
    plan.refuse_launch();
  const driver::ContextScope entered(*plan.context);
  if (plan.workspace_bytes == 0) return plan.launcher->launch(args, stream, nullptr);
  if (workspace.data != nullptr || workspace.bytes != 0) {
    check_workspace(workspace, plan, args);
    return plan.launcher->launch(args, stream, static_cast<std::byte*>(workspace.data));
  }
  const ScratchPool::Lease scratch(*plan.scratch, *plan.context, stream, plan.workspace_bytes);
  plan.launcher->launch(args, stream, scratch.data());
}

std::shared_ptr<const PlanState> prepare(const Operation& operation, const void* args,
                                         const CallOptions& options) {
  const PlanState& plan = find_plan(operation, args, std::nullopt, options);
  return {engine_of(options).shared_from_this(), &plan};
}

}  // namespace hotforge::detail

void hotforge::Plan::launch(const void* args, Stream stream, Workspace workspace) const {
  const driver::Context& context = *state_->context;
  if (!context.exists()) {
    refuse(
        "the plan was prepared in a CUDA context of device {} that has been destroyed or reset; prepare "
        "another",
        context.device);
  }
  detail::DeviceCheck(context.device).see_all(state_->problem->operation(), args);
  detail::launch(*state_, args, stream, workspace);
}
