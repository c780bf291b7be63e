// A Deployment as the engine needs it, and the kernels that a workload runs there.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "hotforge/prewarm.h"
#include "runtime/engine.h"
#include "runtime/workload/case.h"

namespace hotforge::deploy {

/// This process's rank on its machine under torchrun or Slurm; otherwise 0.
int local_rank();

Runtime& runtime_of(const Deployment& deployment);

struct LocalGpu {
  int device = 0;
  Gpu gpu;
};

/// The GPU that a Deployment::device means, if this machine has any. Starts the driver.
std::optional<LocalGpu> local_gpu(int device);

struct Site {
  /// With a target, leaves the driver alone. Throws ErrorKind::unavailable if there is neither one nor a GPU.
  /// A frozen one only reads: it neither compiles nor repairs.
  explicit Site(const Deployment& deployment, Mode mode = Mode::compile);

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

/// One bucket of sizes, and the first case that reaches it.
struct Reached {
  const workload::Case* item = nullptr;
  std::shared_ptr<const Problem> problem;

  [[nodiscard]] bool is_own() const { return problem == item->problem; }
};

/// Each distinct bucket once: the cases' own in their order, then the rest within their limits.
std::vector<Reached> buckets_of(const Workload& workload);

/// A kernel, with the first bucket that runs it.
struct Need {
  const Reached* bucket = nullptr;
  Config config;
  jit::Source source;
  std::string key;
};

struct Needs {
  /// Each once, in the order of the buckets.
  std::vector<Need> kernels;
  /// The stored rows that chose configs.
  std::vector<cache::TuningKey> tunings;
  /// The first bucket for which every kernel has been found wrong, if there is one.
  const Reached* unserved = nullptr;
};

enum class Choice {
  best,      ///< What a call would run.
  defaults,  ///< What it would run with empty caches, on which all machines agree.
  measured,  ///< As `best`, but only where a tuning or a verdict may have made the choice.
};

/// Works on all cores. `step` is called after each bucket, on any thread, and may throw to stop.
Needs needs_of(Site& site, const std::vector<Reached>& buckets, Choice choice,
               const std::function<void()>& step = {});

/// Throws the error that a call of `needs.unserved` would.
void require_right_kernels(Site& site, const Needs& needs);

std::vector<Miss> misses_of(Site& site, const Needs& needs);

std::vector<Trial> public_trials(const std::vector<cache::Trial>& trials);

}  // namespace hotforge::deploy
