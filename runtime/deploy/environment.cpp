#include "runtime/deploy/environment.h"

#include "base/error.h"
#include "base/text.h"

namespace hotforge::deploy {
namespace {

constexpr double kMaxSeconds = 1e8;

RuntimeOptions in_mode(RuntimeOptions options, Mode mode) {
  options.mode = mode;
  return options;
}

}  // namespace

void check(const PrewarmOptions& options) {
  checked_path("program", options.program);
  if (options.retune && !options.tune) refuse("retune is set, but tuning is off; drop one of the two");
  const auto [index, count] = options.shard;
  if (index < 0 || index >= count)
    refuse("the shard is {}/{}; use an index from 0 to one less than the count", index, count);
  if (!(options.budget_seconds >= 0 && options.budget_seconds <= kMaxSeconds)) {
    refuse("the budget is {} s; use 0 (no limit) to {:g}", options.budget_seconds, kMaxSeconds);
  }
  if (!(options.candidate_seconds > 0 && options.candidate_seconds <= kMaxSeconds)) {
    refuse("a candidate's time limit is {} s; use more than 0, up to {:g}", options.candidate_seconds,
           kMaxSeconds);
  }
}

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

std::unique_ptr<Environment> Environment::here(const Deployment& deployment) {
  if (driver::device_count() == 0) {
    fail(ErrorKind::unavailable, "running kernels needs a GPU, and there is none here: {}",
         driver::status().fault);
  }
  auto environment = std::make_unique<Environment>(deployment);
  environment->offer(local_gpu(deployment.device));
  if (!environment->device) {
    fail(ErrorKind::unavailable, "the target, {}, is not here; drop it to run on this machine's GPU",
         environment->gpu.model);
  }
  return environment;
}

void Environment::offer(const std::optional<LocalGpu>& here) {
  if (!here || here->gpu.model != gpu.model || here->gpu.sms != gpu.sms) return;
  gpu.cuda = here->gpu.cuda;
  device = here->device;
}

}  // namespace hotforge::deploy
