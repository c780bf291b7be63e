#include "cache/schema.h"

#include <fmt/core.h>
#include <sqlite3.h>

#include <span>

#include "base/hash.h"
#include "cache/database.h"

namespace hotforge::cache {

constexpr Table kBinaries{"binaries", "key, compiler, name, target, cubin_hash, source, log, cubin, ptx",
                          "SELECT id, key, compiler, name, target, checksum AS cubin_hash, source, log, "
                          "cubin, ptx FROM {}binaries"};
constexpr Table kTunings{
    "tunings",
    "op, variant, arch, bucket, model, sms, digest, config, time_us, default_us, binary, case_json",
    "SELECT * FROM {}tunings"};
constexpr Table kTrials{"trials", "search, digest, config, status, time_us, detail, binary",
                        "SELECT * FROM {}trials"};
// A trial names neither its GPU nor its bucket, so these verdicts hold for all.
constexpr Table kVerdicts{"verdicts", "model, binary, bucket, config, wrong, time, detail",
                          "SELECT min(id) AS id, '' AS model, binary, '' AS bucket, config, 1 AS wrong, "
                          "0 AS time, detail FROM {}trials WHERE status = 'wrong' GROUP BY binary, config"};

namespace {

// A binary's large blobs come last, so that listing does not read them.
constexpr const char* kSchema = R"(
CREATE TABLE binaries (
  id INTEGER PRIMARY KEY, checksum TEXT NOT NULL, key TEXT NOT NULL, compiler TEXT NOT NULL,
  name TEXT NOT NULL, target TEXT NOT NULL, cubin_hash TEXT NOT NULL,
  source BLOB NOT NULL, log BLOB NOT NULL, cubin BLOB NOT NULL, ptx BLOB NOT NULL,
  UNIQUE (key, compiler));
CREATE TABLE tunings (
  id INTEGER PRIMARY KEY, checksum TEXT NOT NULL, op TEXT NOT NULL, variant TEXT NOT NULL,
  arch INTEGER NOT NULL, bucket TEXT NOT NULL, model TEXT NOT NULL, sms INTEGER NOT NULL, digest TEXT NOT NULL,
  config TEXT NOT NULL, time_us REAL, default_us REAL, binary TEXT NOT NULL, case_json TEXT NOT NULL,
  UNIQUE (op, variant, arch, bucket, model, sms, digest));
CREATE TABLE trials (
  id INTEGER PRIMARY KEY, checksum TEXT NOT NULL, search TEXT NOT NULL, digest TEXT NOT NULL,
  config TEXT NOT NULL, status TEXT NOT NULL, time_us REAL, detail TEXT NOT NULL, binary TEXT NOT NULL,
  UNIQUE (search, config));
CREATE TABLE verdicts (
  id INTEGER PRIMARY KEY, checksum TEXT NOT NULL, model TEXT NOT NULL, binary TEXT NOT NULL,
  bucket TEXT NOT NULL, config TEXT NOT NULL, wrong INTEGER NOT NULL, time INTEGER NOT NULL,
  detail TEXT NOT NULL,
  UNIQUE (model, binary, bucket, config));
)";

void row_hash(sqlite3_context* context, int count, sqlite3_value** values) {
  std::string hashes;
  for (sqlite3_value* value : std::span(values, count)) {
    if (const int type = sqlite3_value_type(value); type == SQLITE_INTEGER || type == SQLITE_FLOAT) {
      // Adding zero drops the sign of -0, as storing it does.
      const double number = sqlite3_value_double(value) + 0.0;
      hashes += hash128({reinterpret_cast<const char*>(&number), sizeof number});
    } else {
      const auto* bytes = static_cast<const char*>(sqlite3_value_blob(value));
      hashes += hash128({bytes, static_cast<std::size_t>(sqlite3_value_bytes(value))});
    }
  }
  sqlite3_result_text(context, hash128(hashes).c_str(), -1, SQLITE_TRANSIENT);
}

std::string from_version_1(const Table& table, std::string_view prefix) {
  return fmt::format("SELECT id, row_hash({0}) AS checksum, {0} FROM ({1})", table.columns,
                     fmt::format(fmt::runtime(table.in_version_1), prefix));
}

void move_from_version_1(Database& database) {
  database.run("INSERT INTO verdicts " + from_version_1(kVerdicts, "old_"));
  for (const Table& table : {kBinaries, kTunings, kTrials}) {
    // A few rows at a time, so that the new table takes the old one's pages and the file does not double.
    constexpr std::string_view kFirst = "ORDER BY id LIMIT 16";
    const std::string rows = from_version_1(table, "old_");
    while (database.run(fmt::format("INSERT INTO {} {} {}", table.name, rows, kFirst)) > 0) {
      database.run(
          fmt::format("DELETE FROM old_{0} WHERE id IN (SELECT id FROM old_{0} {1})", table.name, kFirst));
    }
    database.run(fmt::format("DROP TABLE old_{}", table.name));
  }
}

}  // namespace

std::string rows_of(const Table& table, std::int64_t version) {
  return version == 1 ? "(" + from_version_1(table, "") + ")" : std::string(table.name);
}

int define_row_hash(sqlite3* connection) {
  return sqlite3_create_function(connection, "row_hash", -1, SQLITE_UTF8 | SQLITE_DETERMINISTIC, nullptr,
                                 row_hash, nullptr, nullptr);
}

void migrate(Database& database, std::int64_t version) {
  if (version == 1) {
    for (const Table& table : {kBinaries, kTunings, kTrials})
      database.run(fmt::format("ALTER TABLE {0} RENAME TO old_{0}", table.name));
  }
  database.run_script(fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}; {}", kApplicationId,
                                  kFormatVersion, kSchema));
  if (version == 1) move_from_version_1(database);
}

}  // namespace hotforge::cache
