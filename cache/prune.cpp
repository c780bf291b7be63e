// Dropping what is no longer used, and more to reach a size.
#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "cache/repair.h"
#include "cache/tables.h"

namespace hotforge::cache {
namespace {

using Access = Database::Access;

struct Eviction {
  const char* victims;
  const char* remove;
};

// What is cheapest to do without comes first. Tunings are tiny and cost GPU time, so they go last.
constexpr std::array<Eviction, 3> kEvictions{{
    {"SELECT id FROM binaries ORDER BY CASE WHEN key IN (SELECT binary FROM tunings) THEN 2 "
     "WHEN key IN (SELECT binary FROM trials) THEN 0 ELSE 1 END, id",
     "DELETE FROM binaries WHERE id = ?"},
    {"SELECT min(id) FROM trials GROUP BY search ORDER BY 1",
     "DELETE FROM trials WHERE search = (SELECT search FROM trials WHERE id = ?)"},
    {"SELECT id FROM tunings ORDER BY id", "DELETE FROM tunings WHERE id = ?"},
}};

std::int64_t used_bytes(const Database& database) {
  return database.bytes() - database.number("PRAGMA freelist_count") * database.number("PRAGMA page_size");
}

// The file's size with all that may go gone.
std::int64_t least_bytes(const std::string& file) {
  const auto guard = lock_databases();
  Database least("", Access::memory);
  try {
    for (const Verdict& verdict : all_verdicts(Database(file, Access::salvage)))
      write_verdict(least, verdict);
  } catch (const Fault& fault) {
    // A repair will keep nothing of it.
    if (fault.cause() != Fault::Cause::damaged) throw;
  }
  least.run("VACUUM");
  return least.bytes();
}

void remove_stale(Database& database, const Templates& templates) {
  remove_superseded(database, templates.digest);
  std::set<std::string> searches;
  std::set<std::string> winners;
  for (const Tuning& tuning : all_tunings(database)) {
    searches.insert(search_id(tuning.key));
    winners.insert(tuning.binary);
  }
  for (const TrialRow& row : all_trials(database)) {
    if (row.digest != templates.digest && searches.insert(row.search).second)
      database.run("DELETE FROM trials WHERE search = ?", row.search);
  }
  for (const BinaryEntry& entry : binary_entries(database)) {
    if (!winners.contains(entry.key) && !templates.give(entry))
      database.run("DELETE FROM binaries WHERE key = ?", entry.key);
  }
}

// Returns whether anything went.
bool evict(Database& database, std::int64_t max_bytes) {
  std::int64_t removed = 0;
  database.transaction([&] {
    for (const Eviction& eviction : kEvictions) {
      std::vector<std::int64_t> ids;
      for (Statement row = database.query(eviction.victims); row.next();) ids.push_back(row.integer(0));
      for (const std::int64_t id : ids) {
        if (used_bytes(database) <= max_bytes) return;
        removed += database.run(eviction.remove, id);
      }
    }
  });
  return removed > 0;
}

}  // namespace

Counts prune(const std::string& file, const PruneOptions& options) {
  if (const std::int64_t least = least_bytes(file); options.max_bytes.value_or(least) < least) {
    refuse(
        "the size limit is {} bytes, but {} takes {} with no kernel or tuning, so nothing was dropped; pass "
        "at "
        "least that, or delete the file",
        *options.max_bytes, file, least);
  }
  const Verification before = verify(file);
  if (!before.faults.empty()) repair(file);

  const auto guard = lock_databases();
  Database database(file, Access::create);
  if (options.stale) database.transaction([&] { remove_stale(database, *options.stale); });
  // The size is only known once half-empty pages are packed.
  do {
    database.run("VACUUM");
  } while (options.max_bytes && evict(database, *options.max_bytes));

  // The rows of a damaged file may be past counting.
  const Counts after = count_rows(database);
  const auto removed = [&](std::int64_t Counts::*rows) {
    return std::max<std::int64_t>(before.checked.*rows - after.*rows, 0);
  };
  return {removed(&Counts::binaries), removed(&Counts::tunings), removed(&Counts::trials)};
}

}  // namespace hotforge::cache
