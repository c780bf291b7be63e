#include "cache/repair.h"

#include <fmt/core.h>

#include <filesystem>

#include "base/log.h"
#include "cache/copy.h"
#include "cache/key_lock.h"
#include "cache/location.h"
#include "cache/tables.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using Access = Database::Access;

constexpr std::chrono::minutes kLongestWait{1};

// Other faults, such as a lock that stays held, are thrown.
bool is_damaged(const std::string& file) {
  try {
    return !faults_of(Database(file, Access::existing)).empty();
  } catch (const Fault& fault) {
    if (fault.cause() != Fault::Cause::damaged) throw;
    return true;
  }
}

Counts salvage(const std::string& file, Database& into) {
  Counts kept;
  try {
    copy_rows(Database(file, Access::salvage), into, Precedence::destination, {}, kept);
  } catch (const Fault& fault) {
    // Not even its first page can be read.
    if (fault.cause() != Fault::Cause::damaged) throw;
  }
  return kept;
}

std::string set_aside(const std::string& file) {
  std::error_code error;
  std::string copy = file + ".damaged";
  for (int i = 2; fs::exists(fs::symlink_status(copy, error)); ++i)
    copy = fmt::format("{}.damaged.{}", file, i);
  if (fs::copy_file(file, copy, error)) return copy;
  const std::string cause = error.message();
  fs::remove(copy, error);
  throw Fault(
      Fault::Cause::damaged, file,
      fmt::format("is damaged, and cannot be copied to {} ({}); make room there, or choose another file",
                  copy, cause));
}

}  // namespace

void repair(const std::string& file) {
  const std::string path = absolute_path(file);
  // Those who wait find it sound.
  const KeyLock turn(path + ".lock", "repair", kLongestWait);
  if (turn.timed_out())
    throw Fault(Fault::Cause::busy, path, "is being repaired by another process; try again");
  const auto guard = lock_databases();
  if (!is_damaged(path)) return;

  const std::string copy = set_aside(path);
  try {
    Database sound("", Access::memory);
    const Counts kept = salvage(copy, sound);
    sound.overwrite(path);
    log::write(log::Level::warn,
               fmt::format("cache {} was damaged, and is set aside as {}; what could be read is kept "
                           "(kernels: {}, tunings: {}, trials: {})",
                           path, copy, kept.binaries, kept.tunings, kept.trials));
  } catch (const Fault& fault) {
    std::error_code ignored;
    fs::remove(copy, ignored);
    throw Fault(Fault::Cause::damaged, path,
                fmt::format("is damaged, and repairing it failed: {}", fault.what()));
  }
}

}  // namespace hotforge::cache
