// The tables of each format, which docs/cache-format.md describes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

struct sqlite3;

namespace hotforge::cache {

class Database;

// "HFRG"
inline constexpr std::int64_t kApplicationId = 0x48465247;
inline constexpr std::int64_t kFormatVersion = 2;

struct Table {
  std::string_view name;
  /// All but `id` and `checksum`, which is their row_hash().
  std::string_view columns;
  /// Selects `id` and those columns from a file of version 1, with {} before the name of its table.
  std::string_view in_version_1;
};

extern const Table kBinaries;
extern const Table kTunings;
extern const Table kTrials;
extern const Table kVerdicts;

/// What follows FROM to read a table, as the current format has it, from a file of that version.
std::string rows_of(const Table& table, std::int64_t version);

/// Gives a connection the SQL function row_hash(). Returns SQLite's result.
int define_row_hash(sqlite3* connection);

/// Makes the current format from that version, or from nothing for 0. Call it within a transaction.
void migrate(Database& database, std::int64_t version);

}  // namespace hotforge::cache
