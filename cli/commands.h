// The commands. Each writes its result to standard output and returns the exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hotforge/hotforge.h"

namespace hotforge::cli {

inline constexpr int kFailure = 1;
inline constexpr int kBadInput = 2;

/// The command line, parsed.
struct Request {
  bool json = false;
  /// The environment's, with the options laid over them.
  RuntimeOptions runtime;
  Deployment deployment;

  std::optional<std::string> input;
  ModelOptions model;
  std::vector<std::string> cases;

  PrewarmOptions prewarm;
  Emit emit = Emit::source;
  bool svg = false;
  std::vector<std::string> files;
  std::string out;
  bool ptx = true;
  bool force = false;
  bool strict = false;
  PruneOptions prune;

  /// Reads `input`, and warns of what it leaves out of a model.
  [[nodiscard]] Workload workload() const;
};

int show_info(const Request& request);
int show_workload(const Request& request);
int run_prewarm(const Request& request);
int run_bench(const Request& request);
int run_inspect(const Request& request);
int run_selftest(const Request& request);

int cache_list(const Request& request);
int cache_verify(const Request& request);
int cache_prune(const Request& request);
int cache_covers(const Request& request);
int cache_export(const Request& request);
int cache_merge(const Request& request);

}  // namespace hotforge::cli
