// Mending a damaged writable cache.
#pragma once

#include <string>

#include "cache/database.h"

namespace hotforge::cache {

/// If the file is damaged, copies it to FILE.damaged and rewrites it with its sound rows, with a warning. It
/// is rewritten in place and in one transaction, so other processes may be using it. Throws Fault, and leaves
/// it as it was, if that fails. Call it without lock_databases().
void repair(const std::string& file);

/// Runs `work` and, if that finds the file damaged, repairs it and runs `work` once more.
auto repairing(const std::string& file, const auto& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    if (fault.cause() != Fault::Cause::damaged) throw;
  }
  repair(file);
  return work();
}

}  // namespace hotforge::cache
