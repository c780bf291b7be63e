// Rows with a checksum, in any table.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "cache/database.h"
#include "cache/schema.h"

namespace hotforge::cache {

/// Its columns are numbered as Table::columns lists them.
class Row {
 public:
  explicit Row(const Statement& statement) : statement_(statement) {}

  [[nodiscard]] std::int64_t id() const { return statement_.integer(0); }
  /// Whether it agrees with its checksum.
  [[nodiscard]] bool sound() const { return statement_.integer(1) != 0; }
  [[nodiscard]] std::string text(int column) const { return statement_.text(column + 2); }
  [[nodiscard]] std::int64_t integer(int column) const { return statement_.integer(column + 2); }
  [[nodiscard]] double real(int column) const { return statement_.real(column + 2); }

 private:
  const Statement& statement_;
};

using RowVisitor = std::function<void(const Row&)>;

std::string select_sql(const Database& database, const Table& table, std::string_view condition);
std::string replace_sql(const Table& table, int columns);

/// Oldest first.
void select_rows(const Database& database, const Table& table, const RowVisitor& visit,
                 std::string_view condition, const auto&... values) {
  for (Statement row = database.query(select_sql(database, table, condition), values...); row.next();)
    visit(Row(row));
}

/// All of them, oldest first. Under Access::salvage, it notes what cannot be read and goes on past it.
void scan_rows(const Database& database, const Table& table, const RowVisitor& visit);

/// Takes a value for each of the table's columns. A row that has the same unique ones is replaced in its
/// place.
void replace_row(Database& database, const Table& table, const auto&... values) {
  database.run(replace_sql(table, sizeof...(values)), values...);
}

}  // namespace hotforge::cache
