#include "runtime/call.h"

#include "base/error.h"
#include "base/tensor.h"

namespace hotforge::detail {

void DeviceCheck::visit(void* check, std::string_view name, const Tensor& tensor) {
  auto& self = *static_cast<DeviceCheck*>(check);
  int device = tensor.device;
  if (device < 0) {
    // An empty tensor may point anywhere, and a plan can be prepared from shapes alone.
    if (self.questions_ == 0 || tensor.data == nullptr || elements(tensor) == 0) return;
    --self.questions_;
    device = driver::device_of(name, tensor.data);
  }
  if (device == self.device_) return;
  if (self.device_ < 0) {
    self.device_ = device;
    name.copy(self.first_.data(), self.first_.size() - 1);
  } else if (self.first_[0] != '\0') {
    refuse("{} is on device {}, but {} is on device {}; put a call's tensors on one device", name, device,
           self.first_.data(), self.device_);
  } else {
    refuse("{} is on device {}, but the plan was prepared for device {}; prepare a plan for each device",
           name, device, self.device_);
  }
}

const driver::Context& DeviceCheck::context() const {
  return device_ < 0 ? driver::Context::current() : driver::Context::for_device(device_);
}

Tensor checked(const Workspace& workspace, const PlanState& plan) {
  constexpr std::uintptr_t kAlignment = 256;
  if (workspace.data == nullptr || reinterpret_cast<std::uintptr_t>(workspace.data) % kAlignment != 0) {
    refuse("workspace.data is {}; give device memory aligned to {} bytes, or an empty workspace",
           workspace.data, kAlignment);
  }
  if (workspace.bytes < plan.workspace_bytes) {
    refuse("workspace.bytes is {}, but the config {} needs {}; give that much, or an empty workspace",
           workspace.bytes, plan.resolution.config.text(), plan.workspace_bytes);
  }
  return {workspace.data, DType::u8, {static_cast<std::int64_t>(plan.workspace_bytes)}};
}

void expect_loaded(const PlanState& plan) {
  if (!plan.context->exists()) {
    refuse(
        "the plan was prepared in a CUDA context of device {} that has been destroyed or reset; prepare "
        "another",
        plan.context->device);
  }
}

}  // namespace hotforge::detail
