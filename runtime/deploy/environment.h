// A Deployment as the engine needs it.
#pragma once

#include <memory>
#include <optional>

#include "hotforge/prewarm.h"
#include "runtime/engine.h"

namespace hotforge::deploy {

/// This process's rank on its machine under torchrun or Slurm; otherwise 0.
int local_rank();

/// Refuses values out of range.
void check(const PrewarmOptions& options);

Runtime& runtime_of(const Deployment& deployment);

struct LocalGpu {
  int device = 0;
  Gpu gpu;
};

/// The GPU that a Deployment::device means, if this machine has any. Starts the driver.
std::optional<LocalGpu> local_gpu(int device);

struct Environment {
  /// With a target, leaves the driver alone. Throws ErrorKind::unavailable if there is neither one nor a GPU.
  /// A frozen one only reads: it neither compiles nor repairs.
  explicit Environment(const Deployment& deployment, Mode mode = Mode::compile);

  /// For running kernels: throws ErrorKind::unavailable unless the deployment's GPU is in this machine.
  static std::unique_ptr<Environment> here(const Deployment& deployment);

  /// Works on this GPU, if it is the target.
  void offer(const std::optional<LocalGpu>& here);

  /// On the deployment's files, but in its own mode, and with nothing in memory that the files lack.
  Runtime runtime;
  detail::Engine& engine;
  Config pins;
  Gpu gpu;
  /// Set if that GPU is known to be here.
  std::optional<int> device;
};

}  // namespace hotforge::deploy
