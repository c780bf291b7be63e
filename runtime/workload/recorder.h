// HOTFORGE_RECORD: a live process's calls as a workload file.
#pragma once

#include <functional>
#include <string>

#include "framework/operation.h"

namespace hotforge::workload {

/// Adds a case to `file` for each problem of a new variant or bucket. The file is a whole workload after each
/// step. Thread-safe, and processes may share a file. A fault gives a warning, never an exception.
std::function<void(const Problem&)> recorder(const std::string& file);

}  // namespace hotforge::workload
