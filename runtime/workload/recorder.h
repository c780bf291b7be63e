// HOTFORGE_RECORD: a live process's calls as a workload file.
#pragma once

#include <mutex>
#include <set>
#include <string>

#include "runtime/workload/case.h"

namespace hotforge::workload {

/// The file is a whole workload after each step. Thread-safe, and processes may share a file. A fault gives a
/// warning, never an exception.
class Recorder {
 public:
  /// With no file, it does nothing.
  explicit Recorder(const std::string& file);

  /// Adds a case for a problem of a new variant or bucket.
  void see(const Problem& problem);
  /// Adds a case with its limits. Calls within them then add none.
  void see(const Case& item);

 private:
  /// Unless the file holds the text `mark`.
  void add(const Json& object, const std::string& mark);
  void append(const Json& object, const std::string& mark);

  const std::string file_;
  std::mutex mutex_;
  /// The identities of the buckets that cases with limits stand for.
  std::set<std::string> covered_;
  /// Whether the file is known to be a workload. Anything else is left alone.
  bool checked_ = false;
  bool stopped_ = false;
};

}  // namespace hotforge::workload
