// Looking at the machine, and at the kernels that a workload runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "hotforge/plan.h"
#include "hotforge/prewarm.h"

namespace hotforge {

struct SystemInfo {
  struct Device {
    std::string model;
    /// "sm_90a"
    std::string architecture;
    int sms = 0;
  };

  /// The newest CUDA that the driver supports; empty without a driver.
  std::string driver;
  /// These two are empty without NVRTC.
  std::string nvrtc;
  std::string nvrtc_path;
  std::vector<Device> gpus;
  /// What is missing, with the fix, a sentence each.
  std::vector<std::string> missing;
};

/// Loads the driver and NVRTC, if they are there.
HOTFORGE_API SystemInfo system_info();

enum class Emit { source, ptx, sass, resources, trials };

/// What one entry point uses, as ptxas reports it.
struct KernelResources {
  std::string name;
  int registers = 0;
  int spill_bytes = 0;
  int stack_bytes = 0;
  int static_shared_bytes = 0;
  /// ptxas's notes on wgmma that it had to serialise.
  std::string serialised;
};

/// The kernel that one case runs.
struct Inspection {
  std::string id;
  std::string config;
  Origin origin = Origin::heuristic;
  /// Its key in the cache. Cases with equal keys share the kernel.
  std::string key;
  /// The source, PTX or SASS, if that was asked for.
  std::string text;
  std::vector<KernelResources> resources;
  /// Of the search that chose the config, or else of the case's own unfinished one.
  std::vector<Trial> trials;
};

/// One for each case. PTX, SASS and resources compile on a miss, unless the mode is frozen; SASS needs
/// nvdisasm.
HOTFORGE_API std::vector<Inspection> inspect(const Workload& workload, Emit emit,
                                             const Deployment& deployment = {});

/// One case, run on seeded random inputs.
struct Measurement {
  std::string id;
  std::string config;
  Origin origin = Origin::heuristic;
  /// Whether every element agrees with the reference kernel. If not, `detail` says why, and there is no time.
  bool ok = false;
  std::string detail;
  /// The worst element's error, as a share of what it is allowed.
  double error = 0;
  /// The median, least and greatest of the samples.
  double time_us = 0;
  double min_us = 0;
  double max_us = 0;
  /// The least that the call must compute and move.
  double flops = 0;
  double bytes = 0;
};

/// Checks and times each case as a call in the runtime's mode would run it. `each` hears of each as it ends.
/// Unless the mode is frozen, a kernel that gives a wrong answer is recorded, and never runs on this GPU
/// model again.
HOTFORGE_API std::vector<Measurement> bench(const Workload& workload, const Deployment& deployment = {},
                                            const std::function<void(const Measurement&)>& each = {});

}  // namespace hotforge
