// Compiling and tuning a workload ahead of its calls (docs/deployment.md).
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "hotforge/workload.h"

namespace hotforge {

/// One of `count` even parts of the work. Every process must be given the same workload.
struct Shard {
  /// This process's part under torchrun or Slurm's srun; otherwise the whole.
  HOTFORGE_API static Shard from_environment();

  int index = 0;
  int count = 1;
};

/// One candidate of a search.
struct Trial {
  std::string config;
  /// "timed", "rejected" (never run), "wrong", "failed" (faulted or hung), or "started" (no verdict yet).
  std::string status;
  double time_us = 0;
  /// Why it lost, in words.
  std::string detail;
};

/// How one case's search ended.
struct Search {
  enum class Status {
    tuned,
    known,          ///< A cache already held the winner.
    out_of_time,    ///< The next pre-warm resumes it.
    out_of_memory,  ///< The GPU has no room for the case's inputs, so it runs untuned.
    failed,         ///< No candidate gave the right answer.
  };

  std::string id;
  Status status = Status::out_of_time;
  /// The winner, and its time beside the default's.
  std::string config;
  double time_us = 0;
  double default_us = 0;
  /// Why there is no winner, in words.
  std::string detail;
  std::vector<Trial> trials;
  /// The pre-warm's budget cut a large search short. Its winner serves until the next pre-warm resumes it.
  bool provisional = false;
};

/// The enumerator's name.
HOTFORGE_API std::string_view to_string(Search::Status status);

struct PrewarmProgress {
  enum class Stage { planning, compiling, tuning };

  Stage stage = Stage::planning;
  /// Buckets, kernels or cases, by stage.
  int done = 0;
  int total = 0;
  /// An estimate for this stage, within the budget; negative until there is one.
  double seconds_left = -1;
  /// The case being tuned and its step, in words.
  std::string activity;
  /// Set once for each search that this pre-warm ran, as it ends.
  const Search* finished = nullptr;
};

struct PrewarmOptions {
  /// Tunes if the GPU is present, in a `hotforge` process of its own, which a bad candidate cannot take this
  /// one down with. Otherwise only the best known configs are compiled.
  bool tune = true;
  /// No work starts after this long. 0 is no limit. Cases are taken in the workload's order.
  double budget_seconds = 0;
  Shard shard;
  /// A candidate that takes longer to check and time counts as hung.
  double candidate_seconds = 30;
  /// The `hotforge` program. By default, the one beside the library or in its ../bin.
  std::string program;
  /// Called on the calling thread, several times a second. It may throw to stop; nothing finished is lost.
  std::function<void(const PrewarmProgress&)> progress;
  /// Searches every case afresh, and checks again the kernels that were found wrong at its sizes. A stored
  /// tuning stays until its search has a winner. Needs `tune` and the GPU.
  bool retune = false;
};

struct PrewarmReport {
  /// The GPU's model.
  std::string gpu;
  /// Kernels that this pre-warm compiled, and that it found in a cache.
  int compiled = 0;
  int cached = 0;
  /// Cases that it tuned.
  int tuned = 0;
  /// The buckets of sizes that the workload reaches.
  int buckets = 0;
  /// False if the budget left work for another run.
  bool complete = true;
  /// This shard's cases, one for each bucket. Empty without tuning.
  std::vector<Search> searches;
};

/// Fills the writable cache, whatever the runtime's mode, so that the workload's calls compile nothing.
/// Throws ErrorKind::cache if the file cannot take the results.
HOTFORGE_API PrewarmReport prewarm(const Workload& workload, const Deployment& deployment = {},
                                   const PrewarmOptions& options = {});

/// A kernel that some call of a workload would have to compile.
struct Miss {
  /// The first case that needs it, and the bucket of sizes at which it does.
  std::string id;
  std::string sizes;
  std::string config;
  std::string key;
};

struct Coverage {
  int buckets = 0;
  /// The distinct kernels that they run.
  int kernels = 0;
  std::vector<Miss> misses;
  /// The workload's uncovered(). Calls of those parts may miss although `misses` is empty.
  std::vector<std::string> uncovered;
};

/// Looks up every bucket of the workload in the cache files. Compiles and stores nothing. Throws
/// ErrorKind::unavailable if every kernel of some bucket has been found wrong on that GPU model.
HOTFORGE_API Coverage coverage(const Workload& workload, const Deployment& deployment = {});

struct PreloadReport {
  int kernels = 0;
  /// How many of them no cache held.
  int compiled = 0;
  /// A Workspace of this size serves every call of the workload.
  std::size_t workspace_bytes = 0;
};

/// For a server's start-up: loads every kernel that the workload's calls can run into the runtime, on the
/// deployment's device. What no cache holds is compiled on all cores, or in frozen mode throws
/// ErrorKind::not_cached. Tunes nothing, and needs no writable cache.
HOTFORGE_API PreloadReport preload(const Workload& workload, const Deployment& deployment = {});

namespace detail {
/// The body of `hotforge worker`, which prewarm() starts. Returns the exit status.
HOTFORGE_API int run_worker();
}  // namespace detail

}  // namespace hotforge
