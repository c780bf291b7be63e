#include "cache/database.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sqlite3.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "cache/location.h"
#include "cache/schema.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using Cause = Fault::Cause;

constexpr std::string_view kForeign = "is not a hotforge cache, and is left as it is; choose another file";
constexpr std::string_view kMend =
    "copy it again or, if it is the writable cache, run `hotforge cache prune` to keep what is sound";

std::mutex databases_mutex;

std::string immutable_uri(const std::string& path) {
  std::string uri = "file://";
  for (const char c : path) {
    uri += c == '%' || c == '?' || c == '#' ? fmt::format("%{:X}", static_cast<int>(c)) : std::string(1, c);
  }
  return uri + "?immutable=1";
}

// Reads the header itself, since SQLite reads nothing of some damaged files.
bool has_known_header(const std::string& file) {
  constexpr int kVersionAt = 60;
  constexpr int kApplicationAt = 68;
  std::array<char, kApplicationAt + 4> header{};
  std::ifstream(file, std::ios::binary).read(header.data(), header.size());
  const auto big_endian = [&](int at) {
    std::int64_t value = 0;
    for (int i = 0; i < 4; ++i) value = value << 8 | static_cast<unsigned char>(header[at + i]);
    return value;
  };
  return big_endian(kApplicationAt) == kApplicationId && big_endian(kVersionAt) <= kFormatVersion;
}

}  // namespace

Fault::Fault(Cause cause, std::string_view file, std::string_view problem)
    : Error(ErrorKind::cache, fmt::format("cache {} {}", file, problem)), cause_(cause) {}

std::unique_lock<std::mutex> lock_databases() {
  constexpr auto kUnlock = [] { databases_mutex.unlock(); };
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { databases_mutex.lock(); }, kUnlock, kUnlock);
  return std::unique_lock(databases_mutex);
}

Statement::Statement(const Database& database, const std::string& sql)
    : database_(&database), handle_(nullptr, sqlite3_finalize) {
  sqlite3_stmt* handle = nullptr;
  database.check(sqlite3_prepare_v2(database.handle_.get(), sql.c_str(), -1, &handle, nullptr));
  handle_.reset(handle);
}

// SQLite takes a null pointer, which an empty view may hold, for NULL.
void Statement::bind(std::string_view value) {
  database_->check(sqlite3_bind_text64(handle_.get(), ++bound_, value.empty() ? "" : value.data(),
                                       value.size(), SQLITE_TRANSIENT, SQLITE_UTF8));
}

void Statement::bind(Blob value) {
  database_->check(sqlite3_bind_blob64(handle_.get(), ++bound_, value.bytes.empty() ? "" : value.bytes.data(),
                                       value.bytes.size(), SQLITE_TRANSIENT));
}

void Statement::bind(std::int64_t value) {
  database_->check(sqlite3_bind_int64(handle_.get(), ++bound_, value));
}

void Statement::bind(double value) { database_->check(sqlite3_bind_double(handle_.get(), ++bound_, value)); }

bool Statement::next() {
  const int result = sqlite3_step(handle_.get());
  if (result != SQLITE_ROW && result != SQLITE_DONE) database_->check(result);
  return result == SQLITE_ROW;
}

std::string Statement::text(int column) const {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(handle_.get(), column));
  return bytes != nullptr ? std::string(bytes, sqlite3_column_bytes(handle_.get(), column)) : std::string();
}

std::int64_t Statement::integer(int column) const { return sqlite3_column_int64(handle_.get(), column); }

double Statement::real(int column) const { return sqlite3_column_double(handle_.get(), column); }

Database::Database(const std::string& file, Access access, std::chrono::milliseconds busy)
    : file_(access == Access::memory ? ":memory:" : absolute_path(file)), access_(access) {
  const bool writes = access == Access::create || access == Access::memory;
  if (access != Access::memory) check_path();
  if (access == Access::shipped) {
    open(immutable_uri(file_), SQLITE_OPEN_READONLY | SQLITE_OPEN_URI, busy);
  } else if (access == Access::read_only || access == Access::salvage) {
    open(file_, SQLITE_OPEN_READONLY, busy);
    if (sqlite3_exec(handle_.get(), "PRAGMA user_version", nullptr, nullptr, nullptr) != SQLITE_OK &&
        sqlite3_extended_errcode(handle_.get()) == SQLITE_READONLY_ROLLBACK) {
      open_rolled_back_copy();
    }
  } else {
    open(file_, SQLITE_OPEN_READWRITE | (writes ? SQLITE_OPEN_CREATE : 0), busy);
  }

  // Under one read lock, so that a file that another process is making is seen whole or not at all.
  run("BEGIN");
  version_ = read_version();
  if (version_ == 0 && !writes) throw Fault(Cause::absent, file_, "is empty; pre-warm it or copy it again");
  // A reader of an older format keeps the lock, or another process could migrate the file under it.
  if (version_ == kFormatVersion || writes) run("COMMIT");
  if (version_ == kFormatVersion || !writes) return;
  transaction([&] {
    // Another process may have got here first.
    const std::int64_t version = number("PRAGMA user_version") == 0 ? 0 : read_version();
    if (version != kFormatVersion) migrate(*this, version);
  });
  version_ = kFormatVersion;
}

void Database::check_path() const {
  std::error_code ignored;
  const fs::file_status status = fs::status(file_, ignored);
  if (!fs::path(file_).has_filename() || (fs::exists(status) && !fs::is_regular_file(status))) {
    throw Fault(Cause::other, file_, "is not a regular file; name a file, such as kernels.db in a folder");
  }
  if (status.type() == fs::file_type::not_found && access_ != Access::create) {
    throw Fault(Cause::absent, file_, "does not exist; check the path");
  }
  if (access_ == Access::create) make_folder_for(file_);
}

void Database::open(const std::string& name, int flags, std::chrono::milliseconds busy) {
  sqlite3* handle = nullptr;
  const int result = sqlite3_open_v2(name.c_str(), &handle, flags, nullptr);
  handle_ = {handle, sqlite3_close};
  check(result);
  sqlite3_busy_timeout(handle, static_cast<int>(busy.count()));
  check(define_row_hash(handle));
  // This is also what makes SQLite accept a file with fewer pages than its header counts.
  if (access_ == Access::salvage) sqlite3_db_config(handle, SQLITE_DBCONFIG_WRITABLE_SCHEMA, 1, nullptr);
}

// A killed writer left a journal, without which the file is not whole. The copy lasts while it is open.
void Database::open_rolled_back_copy() {
  const std::string journal = sqlite3_filename_journal(sqlite3_db_filename(handle_.get(), "main"));
  std::error_code error;
  std::string copy = fs::temp_directory_path(error) / "hotforge-XXXXXX";
  if (mkdtemp(copy.data()) == nullptr) check(SQLITE_CANTOPEN);
  const std::shared_ptr<void> cleanup(nullptr,
                                      [folder = copy, &error](void*) { fs::remove_all(folder, error); });
  copy += "/copy";
  for (const auto& [from, to] : {std::pair(journal, copy + "-journal"), std::pair(file_, copy)}) {
    if (!fs::copy_file(from, to, error)) check(SQLITE_CANTOPEN);
    fs::permissions(to, fs::perms::owner_read | fs::perms::owner_write, error);
  }
  open(copy, SQLITE_OPEN_READWRITE, {});
  run("PRAGMA user_version");
}

std::int64_t Database::read_version() const {
  const std::int64_t application = number("PRAGMA application_id");
  const std::int64_t version = number("PRAGMA user_version");
  // SQLite's own page count will not do: it takes a file of one byte for an empty one.
  std::error_code deleted;
  if (application == 0 && (access_ == Access::memory || fs::file_size(file_, deleted) == 0 || deleted))
    return 0;
  if (application != kApplicationId) throw Fault(Cause::other, file_, kForeign);
  if (version < 1)
    throw Fault(Cause::damaged, file_, fmt::format("is damaged (it has no version); {}", kMend));
  if (version > kFormatVersion) {
    throw Fault(
        Cause::other, file_,
        fmt::format("has format version {} and this hotforge reads up to version {}, so it is left as it is; "
                    "upgrade hotforge or choose another file",
                    version, kFormatVersion));
  }
  return version;
}

void Database::run_script(const std::string& sql) {
  check(sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

void Database::overwrite(const std::string& file) const {
  Database into;
  into.file_ = file;
  into.open(file, SQLITE_OPEN_READWRITE, std::chrono::seconds(30));
  // SQLite then takes the file for an empty one, and reads nothing of it that could fail.
  sqlite3_db_config(into.handle_.get(), SQLITE_DBCONFIG_RESET_DATABASE, 1, nullptr);
  sqlite3_backup* backup = sqlite3_backup_init(into.handle_.get(), "main", handle_.get(), "main");
  if (backup == nullptr) into.check(sqlite3_errcode(into.handle_.get()));
  const int result = sqlite3_backup_step(backup, -1);
  sqlite3_backup_finish(backup);
  if (result != SQLITE_DONE) into.check(result);
}

std::int64_t Database::bytes() const { return number("PRAGMA page_count") * number("PRAGMA page_size"); }

void Database::note_damage(std::string_view what) const {
  damage_.push_back(fmt::format("cache {} holds {}; {}", file_, what, kMend));
}

std::int64_t Database::number(const std::string& sql) const {
  Statement row = query(sql);
  return row.next() ? row.integer(0) : 0;
}

std::int64_t Database::changes() const { return sqlite3_changes64(handle_.get()); }

void Database::check(int result) const {
  if (result == SQLITE_OK) return;
  const std::string_view detail = sqlite3_errmsg(handle_.get());
  switch (result) {
    case SQLITE_BUSY:
      throw Fault(Cause::busy, file_, "stays locked by another process; end that one or choose another file");
    case SQLITE_NOTADB:
    case SQLITE_ERROR:
    case SQLITE_CONSTRAINT:
    case SQLITE_TOOBIG:
    case SQLITE_CORRUPT:
      if (!has_known_header(file_)) throw Fault(Cause::other, file_, kForeign);
      throw Fault(Cause::damaged, file_, fmt::format("is damaged ({}); {}", detail, kMend));
    default:
      throw Fault(
          Cause::other, file_,
          fmt::format("cannot be used ({}); check its permissions and its disk's free space, or choose "
                      "another file",
                      detail));
  }
}

}  // namespace hotforge::cache
