#include "runtime/deploy/environment.h"

#include "base/error.h"

namespace hotforge::deploy {
namespace {

RuntimeOptions in_mode(RuntimeOptions options, Mode mode) {
  options.mode = mode;
  return options;
}

}  // namespace

Runtime& runtime_of(const Deployment& deployment) {
  return deployment.runtime != nullptr ? *deployment.runtime : Runtime::global();
}

std::optional<LocalGpu> local_gpu(int device) {
  const int count = driver::device_count();
  if (count == 0) return std::nullopt;
  if (device >= count) refuse("device is {}; this machine has {} GPUs, numbered from 0", device, count);
  // A launcher may show each rank only its own GPU.
  const int ordinal = device >= 0 ? device : local_rank() % count;
  return LocalGpu{ordinal, driver::describe_device(ordinal)};
}

Environment::Environment(const Deployment& deployment, Mode mode)
    : runtime(in_mode(runtime_of(deployment).engine().options(), mode)),
      engine(runtime.engine()),
      pins(deployment.pins) {
  if (deployment.device < -1) refuse("device is {}; GPUs are numbered from 0", deployment.device);
  if (!deployment.target.empty()) {
    gpu = known_gpu(deployment.target);
  } else if (const std::optional<LocalGpu> here = local_gpu(deployment.device)) {
    gpu = here->gpu;
    device = here->device;
  } else {
    const std::string fault = driver::status().fault;
    fail(ErrorKind::unavailable, "there is no GPU here, so name one to work for, such as --target h100 ({})",
         fault.empty() ? "the driver lists none" : fault);
  }
}

void Environment::offer(const std::optional<LocalGpu>& here) {
  if (!here || here->gpu.model != gpu.model || here->gpu.sms != gpu.sms) return;
  gpu.cuda = here->gpu.cuda;
  device = here->device;
}

}  // namespace hotforge::deploy
