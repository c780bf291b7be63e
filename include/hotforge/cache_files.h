// Listing, checking, trimming, joining and shipping cache files. A fault in one throws ErrorKind::cache.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hotforge/workload.h"

namespace hotforge {

struct CacheCounts {
  std::int64_t kernels = 0;
  std::int64_t tunings = 0;
  std::int64_t trials = 0;
};

struct CacheListing {
  /// A kernel is stale if a header that it includes has changed since, and a tuning if its kernel is.
  struct Tuning {
    std::string op;
    /// What is compiled in, and the bucket of sizes.
    std::string variant;
    std::string sizes;
    std::string gpu;
    std::string config;
    double time_us = 0;
    /// The untuned default's time; 0 if it did not pass.
    double default_us = 0;
    bool stale = false;
  };
  struct Kernel {
    std::string key;
    std::string name;
    /// "sm_90a"
    std::string architecture;
    std::string nvrtc;
    /// As stored, compressed.
    std::int64_t bytes = 0;
    bool has_ptx = false;
    bool stale = false;
  };

  std::int64_t bytes = 0;
  std::vector<Tuning> tunings;
  std::vector<Kernel> kernels;
  std::int64_t trials = 0;
};

HOTFORGE_API CacheListing list_cache(const std::string& file);

struct CacheVerdict {
  CacheCounts checked;
  /// A line for each fault; empty if the file is sound.
  std::vector<std::string> faults;
};

/// Checks the file's structure and every checksum. What is wrong with it is a fault, not an exception.
HOTFORGE_API CacheVerdict verify_cache(const std::string& file);

struct PruneOptions {
  /// Whether what no call of this library would use goes: stale kernels that no tuning names, and the tunings
  /// that a newer one has superseded. Other stale tunings still apply, and stay.
  bool stale = true;
  /// If set, rows go until the file is no larger: losing candidates' kernels first, tunings last. A size that
  /// even an empty cache exceeds is refused.
  std::optional<std::int64_t> max_bytes;
};

/// Also compacts the file and, if it is damaged, sets a copy aside and keeps what is sound. Returns what was
/// removed.
HOTFORGE_API CacheCounts prune_cache(const std::string& file, const PruneOptions& options = {});

/// Adds what `into` lacks, making it if need be; its own tunings stay. Nothing is written unless every source
/// is a cache. Damaged rows are left out, with a warning. Returns what was added.
HOTFORGE_API CacheCounts merge_caches(const std::string& into, const std::vector<std::string>& sources);

struct ExportOptions {
  /// If set, only what this workload runs on the deployment's GPU, all of which must be in the caches.
  std::optional<Workload> workload;
  bool ptx = true;
  /// Replaces a cache at `out` even if it has tunings, or records of wrong kernels, that the new file lacks.
  /// Without a workload, also exports although some search found no right kernel.
  bool force = false;
};

/// Writes the deployment's writable and shipped caches as one compact file, which appears whole or not at
/// all. `out` may be none of them, and keeps its mode and any link to it. Returns what it holds.
HOTFORGE_API CacheCounts export_cache(const std::string& out, const ExportOptions& options = {},
                                      const Deployment& deployment = {});

}  // namespace hotforge
