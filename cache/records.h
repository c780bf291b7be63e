// What a cache holds.
#pragma once

#include <cstdint>
#include <string>

#include "base/gpu.h"

namespace hotforge::cache {

struct Binary {
  /// The hash of the compiler's input.
  std::string key;
  /// The main entry point.
  std::string name;
  /// "sm_90a"
  std::string target;
  /// The compiler's version: "13.0".
  std::string compiler;
  std::string cubin;
  /// Empty in a file exported without PTX.
  std::string ptx;
  std::string source;
  /// The compiler's log, which holds the resource report.
  std::string log;
};

/// A compiler's version as drivers count theirs: 12080 for "12.8".
int cuda_version(const std::string& compiler);
/// Whether a driver with that Gpu::cuda loads the compiler's cubins: those of its own major version or older.
bool can_load(int cuda, const std::string& compiler);

/// What one search is for.
struct TuningKey {
  std::string op;
  std::string variant;
  /// From Bucket::text().
  std::string bucket;
  /// Its model, architecture and SM count. `shared_bytes` is not stored.
  Gpu gpu;
  /// The digest of all the templates, which keeps the searches of two releases apart.
  std::string digest;

  /// One line that tells keys apart, for messages and for Cache::lock().
  [[nodiscard]] std::string text() const;
};

/// A search's measured winner.
struct Tuning {
  TuningKey key;
  std::string config;
  double time_us = 0;
  /// The untuned default's time in the same search.
  double default_us = 0;
  /// The winner's Binary::key.
  std::string binary;
  /// The workload case that was measured. The cache does not read it.
  std::string case_json;
};

struct Trial {
  enum class Status {
    started,   ///< Never finished: unless its search is still running, it crashed, hung or was interrupted.
    timed,     ///< Right, and measured.
    rejected,  ///< Not run: it did not compile, or it spills or serialises wgmma.
    wrong,     ///< Its output failed the check.
    failed,    ///< It could not launch, or it faulted or hung.
  };

  std::string config;
  Status status = Status::started;
  double time_us = 0;
  /// Why it lost, in words.
  std::string detail;
  /// Its Binary::key, if it compiled.
  std::string binary;
};

/// "started", "timed", "rejected", "wrong" or "failed".
std::string_view to_string(Trial::Status status);

/// A binary's failure of one check on one GPU model, or its later pass of the same check.
struct Verdict {
  /// Empty for every model.
  std::string model;
  /// Its Binary::key.
  std::string binary;
  /// What it was run with. The bucket is empty if that is not known.
  std::string bucket;
  std::string config;
  bool wrong = true;
  /// Microseconds since 1970. Of two verdicts on one check, the later holds.
  std::int64_t time = 0;
  /// What was wrong, in words.
  std::string detail;

  [[nodiscard]] bool same_check(const Verdict& other) const;
  [[nodiscard]] bool overrules(const Verdict& other) const;
};

}  // namespace hotforge::cache
