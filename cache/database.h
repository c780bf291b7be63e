// A short-lived connection to a cache file.
//
// Each operation opens its own. So no connection crosses a fork, and a file that was deleted or replaced is
// noticed at once.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "hotforge/error.h"

struct sqlite3;
struct sqlite3_stmt;

namespace hotforge::cache {

class Fault : public Error {
 public:
  enum class Cause {
    absent,   ///< The file is missing or empty.
    busy,     ///< Another process kept it locked.
    damaged,  ///< It is a cache, but its structure is broken.
    other,
  };

  /// The message reads "cache FILE PROBLEM".
  Fault(Cause cause, std::string_view file, std::string_view problem);
  [[nodiscard]] Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

/// Must be held around all use of a Database. fork() waits for it, as SQLite's record of its file locks would
/// be false in a child made during a transaction.
[[nodiscard]] std::unique_lock<std::mutex> lock_databases();

struct Blob {
  std::string_view bytes;
};

class Database;

class Statement {
 public:
  Statement(const Database& database, const std::string& sql);

  void bind(std::string_view value);
  void bind(Blob value);
  void bind(std::int64_t value);
  void bind(int value) { bind(std::int64_t{value}); }
  void bind(double value);

  /// Moves to the next row, if there is one.
  bool next();
  /// For blobs too.
  [[nodiscard]] std::string text(int column) const;
  [[nodiscard]] std::int64_t integer(int column) const;
  [[nodiscard]] double real(int column) const;

 private:
  const Database* database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_;
  int bound_ = 0;
};

class Database {
 public:
  enum class Access {
    shipped,    ///< Immutable: no lock, no journal.
    read_only,  ///< Never written, but others may be writing it.
    salvage,    ///< The same, and a file that was cut short opens.
    existing,   ///< For reading. Writable if the file is, so that what a killed writer left is rolled back.
    create,     ///< For writing. Makes the file and its folder, or migrates it, if need be.
    memory,     ///< The path is ignored.
  };

  /// Throws Fault unless the file is a cache in a format that this release knows.
  Database(const std::string& file, Access access, std::chrono::milliseconds busy = std::chrono::seconds(30));

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] Access access() const { return access_; }
  /// The format.
  [[nodiscard]] std::int64_t version() const { return version_; }
  [[nodiscard]] std::int64_t bytes() const;

  /// A message for each damaged row that reading has passed over.
  [[nodiscard]] const std::vector<std::string>& damage() const { return damage_; }
  void note_damage(std::string_view what) const;

  template <class... Values>
  [[nodiscard]] Statement query(const std::string& sql, const Values&... values) const {
    Statement statement(*this, sql);
    (statement.bind(values), ...);
    return statement;
  }

  /// Runs a query that gives one number.
  [[nodiscard]] std::int64_t number(const std::string& sql) const;

  /// Returns the number of rows changed.
  template <class... Values>
  std::int64_t run(const std::string& sql, const Values&... values) {
    query(sql, values...).next();
    return changes();
  }

  void run_script(const std::string& sql);

  /// If `body` throws, closing the connection rolls back.
  void transaction(const auto& body) {
    run("BEGIN IMMEDIATE");
    body();
    run("COMMIT");
  }

  /// Makes `file` a copy of this database, in one transaction, however damaged it is.
  void overwrite(const std::string& file) const;

 private:
  friend class Statement;

  Database() = default;
  void check_path() const;
  void open(const std::string& name, int flags, std::chrono::milliseconds busy);
  void open_rolled_back_copy();
  /// 0 for an empty file. Call it within a transaction.
  [[nodiscard]] std::int64_t read_version() const;
  [[nodiscard]] std::int64_t changes() const;
  void check(int result) const;

  std::string file_;
  Access access_ = Access::create;
  std::int64_t version_ = 0;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_{nullptr, nullptr};
  mutable std::vector<std::string> damage_;
};

}  // namespace hotforge::cache
