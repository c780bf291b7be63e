// Checking every kernel family on this machine's GPU.
#pragma once

#include <string>
#include <vector>

#include "hotforge/inspect.h"

namespace hotforge {

/// One kernel, run on seeded random inputs.
struct Check {
  std::string id;
  std::string config;
  /// Whether every element agrees with the reference kernel. If not, `detail` says why, and there is no time.
  bool ok = false;
  std::string detail;
  double time_us = 0;
};

struct SelftestReport {
  SystemInfo::Device gpu;
  /// As in SystemInfo.
  std::string driver;
  std::string nvrtc;
  std::vector<Check> checks;
};

/// A few small, uneven cases of each operation, which reach all of its families.
HOTFORGE_API Workload sample_workload();

/// Checks the first config of each family that competes for a case, and once each other family that takes
/// some case. It compiles afresh, and leaves the deployment's caches alone. Kernels run in a process of their
/// own, so a fault or a hang fails one check. Of the options, it reads `candidate_seconds`, `program` and
/// `progress`, which may be called on any thread.
HOTFORGE_API SelftestReport selftest(const Workload& workload = sample_workload(),
                                     const Deployment& deployment = {}, const PrewarmOptions& options = {});

}  // namespace hotforge
