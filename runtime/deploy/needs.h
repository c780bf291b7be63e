// The kernels that a workload runs on a deployment.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/deploy/environment.h"
#include "runtime/workload/case.h"

namespace hotforge::deploy {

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
  /// A bucket for each config of each kernel. Configs that differ only on the host share a kernel.
  std::vector<const Reached*> configs;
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
Needs needs_of(Environment& environment, const std::vector<Reached>& buckets, Choice choice,
               const std::function<void()>& step = {});

/// Throws the error that a call of `needs.unserved` would.
void require_right_kernels(Environment& environment, const Needs& needs);

std::vector<Miss> misses_of(Environment& environment, const Needs& needs);

std::vector<Trial> public_trials(const std::vector<cache::Trial>& trials);

}  // namespace hotforge::deploy
