// Listing, verifying and merging.
#include "cache/maintenance.h"

#include "base/error.h"
#include "cache/copy.h"
#include "cache/location.h"
#include "cache/repair.h"
#include "cache/tables.h"

namespace hotforge::cache {

using Access = Database::Access;

Listing list(const std::string& file) {
  const auto guard = lock_databases();
  const Database database(file, Access::read_only);
  Listing listing{.file_bytes = database.bytes(),
                  .binaries = binary_entries(database),
                  .tunings = all_tunings(database),
                  .trials = count_rows(database).trials};
  warn_of_damage(database);
  return listing;
}

Verification verify(const std::string& file) {
  const auto guard = lock_databases();
  Verification result;
  try {
    const Database database(file, Access::read_only);
    result.checked = count_rows(database);
    result.faults = faults_of(database);
  } catch (const Fault& fault) {
    result.faults.emplace_back(fault.what());
  }
  return result;
}

Counts merge(const std::string& into, const std::vector<std::string>& sources) {
  if (into.empty()) refuse("there is no writable cache to merge into; set HOTFORGE_CACHE or pass --cache");
  // A pattern such as *.db easily takes in the destination.
  std::vector<std::string> others;
  for (const std::string& source : sources) {
    try {
      const auto guard = lock_databases();
      const Database opened(source, Access::salvage);
    } catch (const Fault& fault) {
      fail(ErrorKind::cache, "nothing was merged: {}", fault.what());
    }
    if (!same_file(source, into)) others.push_back(source);
  }
  Counts added;
  repairing(into, [&] {
    const auto guard = lock_databases();
    Database database(into, Access::create);
    for (const std::string& file : others) {
      const Database source(file, Access::salvage);
      copy_rows(source, database, Precedence::destination, {}, added);
      warn_of_damage(source);
    }
  });
  return added;
}

}  // namespace hotforge::cache
