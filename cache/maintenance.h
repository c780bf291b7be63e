// Explicit operations on cache files. Unlike Cache, these throw ErrorKind::cache if a file cannot be used.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cache/cache.h"

namespace hotforge::cache {

struct Counts {
  std::int64_t binaries = 0;
  std::int64_t tunings = 0;
  std::int64_t trials = 0;
};

/// A Binary without the compiler's output.
struct BinaryEntry {
  std::string key;
  std::string name;
  std::string target;
  std::string compiler;
  std::string source;
  /// As stored, compressed.
  std::int64_t bytes = 0;
  bool has_ptx = false;
};

struct Listing {
  std::int64_t file_bytes = 0;
  std::vector<BinaryEntry> binaries;
  std::vector<Tuning> tunings;
  std::int64_t trials = 0;
};

/// The file must exist. It is never written.
Listing list(const std::string& file);

struct Verification {
  Counts checked;
  /// One line for each fault; empty if the file is sound.
  std::vector<std::string> faults;
};

/// Checks the file's structure and every checksum. Whatever is wrong with it is a fault, not an exception.
/// It is never written.
Verification verify(const std::string& file);

/// The running library's templates.
struct Templates {
  std::string digest;
  /// Whether they still give that binary for its source.
  std::function<bool(const BinaryEntry&)> give;
};

struct PruneOptions {
  /// If set, what no look-up with these would use goes: superseded tunings, the trials of other templates
  /// that are behind no tuning, and binaries that they do not give and no tuning names.
  std::optional<Templates> stale;
  /// If set, rows go until the file is no larger: losing candidates' binaries, then binaries that won no
  /// search, then the rest, oldest first; then trials, and tunings last. Verdicts always stay.
  std::optional<std::int64_t> max_bytes;
};

/// Also repairs and compacts the file. A size that it cannot reach is refused before anything changes.
/// Returns what was removed.
Counts prune(const std::string& file, const PruneOptions& options);

struct ExportOptions {
  bool ptx = true;
  /// If set, only these binaries. One that no file holds is an error.
  std::optional<std::vector<std::string>> binaries;
  /// If set, only these tunings, where they exist, with their trials.
  std::optional<std::vector<TuningKey>> tunings;
  /// Whether `out` is replaced even if it has tunings or verdicts that the new file lacks, and whether a
  /// search that found no right kernel is let through.
  bool force = false;
  /// The running library's. A tuning of `out` that one with this digest supersedes is no loss.
  std::string digest;
};

/// Writes one compact file that answers as `from` does. `out` appears whole or not at all, and replaces
/// nothing but a cache that is no input. Damaged rows are left out, with a warning. Returns what it holds.
Counts export_file(const Files& from, const std::string& out, const ExportOptions& options = {});

/// Adds what `into` lacks, making it if need be; its own tunings stay. Nothing is written unless every source
/// is a cache. Their damaged rows are left out, with a warning, and they are never written. Returns what was
/// added.
Counts merge(const std::string& into, const std::vector<std::string>& sources);

}  // namespace hotforge::cache
