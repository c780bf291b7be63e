#include "cache/rows.h"

#include <fmt/core.h>

#include <optional>
#include <utility>

namespace hotforge::cache {
namespace {

// Past an unreadable row the next is tried, and the step doubles after each run of this many failures.
constexpr int kFailuresPerStep = 64;
constexpr int kMaxFailures = 16 * kFailuresPerStep;
// Far above any real row's, so that a damaged id cannot overflow.
constexpr std::int64_t kMaxId = std::int64_t{1} << 48;

}  // namespace

std::string select_sql(const Database& database, const Table& table, std::string_view condition) {
  return fmt::format("SELECT id, checksum IS row_hash({0}), {0} FROM {1} WHERE {2} ORDER BY id",
                     table.columns, rows_of(table, database.version()), condition);
}

std::string replace_sql(const Table& table, int columns) {
  std::string values = "?1";
  for (int i = 2; i <= columns; ++i) values += fmt::format(", ?{}", i);
  return fmt::format(
      "INSERT INTO {0} (checksum, {1}) VALUES (row_hash({2}), {2}) "
      "ON CONFLICT DO UPDATE SET (checksum, {1}) = (excluded.checksum, {2})",
      table.name, table.columns, values);
}

void scan_rows(const Database& database, const Table& table, const RowVisitor& visit) {
  std::optional<Statement> rows;
  std::int64_t next = 0;
  bool noted = false;
  for (int failures = 0; failures < kMaxFailures;) {
    try {
      if (!rows) rows = database.query(select_sql(database, table, "id >= ?"), next);
      if (!rows->next()) return;
    } catch (const Fault& fault) {
      if (fault.cause() != Fault::Cause::damaged || database.access() != Database::Access::salvage) throw;
      if (!std::exchange(noted, true))
        database.note_damage(fmt::format("{} that cannot be read", table.name));
      rows.reset();
      next += std::int64_t{1} << failures++ / kFailuresPerStep;
      continue;
    }
    const Row row(*rows);
    if (row.id() >= next && row.id() < kMaxId) {
      next = row.id() + 1;
      failures = 0;
    }
    visit(row);
  }
}

}  // namespace hotforge::cache
