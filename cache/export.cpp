// Writing a file to ship, and putting it in the place of another.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "base/error.h"
#include "cache/copy.h"
#include "cache/location.h"
#include "cache/tables.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using Access = Database::Access;

constexpr std::string_view kPartial = ".partial";
constexpr std::size_t kRandomDigits = 8;

// The export while it is written. Its writer holds a lock on it, by which others tell it from a killed one's.
class Partial {
 public:
  explicit Partial(std::string target)
      : target_(std::move(target)),
        path_(fmt::format("{}.{:0{}x}{}", target_, std::random_device()(), kRandomDigits, kPartial)),
        lock_(path_, kPartial, {}),
        replaces_(stat(target_.c_str(), &old_) == 0) {
    if (replaces_) chmod(path_.c_str(), S_IRUSR | S_IWUSR);
    remove_abandoned();
  }
  ~Partial() { remove(path_); }
  Partial(const Partial&) = delete;
  Partial& operator=(const Partial&) = delete;

  [[nodiscard]] const std::string& path() const { return path_; }

  void put_in_place() const {
    if (replaces_) {
      // Only root may give a file away, but others may keep its group.
      if (chown(path_.c_str(), old_.st_uid, old_.st_gid) != 0)
        std::ignore = chown(path_.c_str(), -1, old_.st_gid);
      chmod(path_.c_str(), old_.st_mode & ALLPERMS);
    }
    std::error_code error;
    fs::rename(path_, target_, error);
    if (error)
      fail(ErrorKind::cache, "cannot replace {} ({}); export to another file", target_, error.message());
    // A journal that a killed writer of the old file left would be rolled back into the new one.
    fs::remove(target_ + "-journal", error);
  }

 private:
  static void remove(const std::string& file) {
    std::error_code ignored;
    fs::remove(file + "-journal", ignored);
    fs::remove(file, ignored);
  }

  void remove_abandoned() const {
    std::error_code ignored;
    for (const fs::directory_entry& entry :
         fs::directory_iterator(fs::path(target_).parent_path(), ignored)) {
      const std::string file = fs::path(target_).replace_filename(entry.path().filename());
      const std::size_t digits = target_.size() + 1;
      const bool partial = file.size() == path_.size() && file.starts_with(target_ + ".") &&
                           file.ends_with(kPartial) &&
                           file.find_first_not_of("0123456789abcdef", digits) == digits + kRandomDigits;
      if (partial && file != path_ && KeyLock(file, kPartial, {}).held()) remove(file);
    }
  }

  std::string target_;
  std::string path_;
  KeyLock lock_;
  struct stat old_ {};
  bool replaces_;
};

// Empty if there is no such cache yet. Throws if something else is there.
std::optional<Database> open_if_present(const std::string& file, Access access) {
  try {
    return Database(file, access);
  } catch (const Fault& fault) {
    if (fault.cause() != Fault::Cause::absent) throw;
    return std::nullopt;
  }
}

// Best last, as each source's tunings go ahead of those before it.
std::vector<Database> open_sources(const Files& from) {
  std::vector<Database> sources;
  for (auto file = from.shipped.rbegin(); file != from.shipped.rend(); ++file)
    sources.emplace_back(*file, Access::salvage);
  if (!from.writable.empty()) {
    if (std::optional<Database> own = open_if_present(from.writable, Access::salvage))
      sources.push_back(*std::move(own));
  }
  if (sources.empty()) {
    fail(ErrorKind::cache, "cache \"{}\" holds nothing to export; pre-warm it first", from.writable);
  }
  return sources;
}

// In words, what `old` has that would be gone if `fresh` replaced it. Empty if there is nothing.
std::string loss(const Database& old, const Database& fresh, const std::string& digest) {
  const auto tunings = std::ranges::count_if(all_tunings(old), [&](Tuning tuning) {
    const std::optional<Tuning> same = read_tuning(fresh, tuning.key);
    if (same && same->config == tuning.config) return false;
    return std::exchange(tuning.key.digest, digest) == digest || !read_tuning(fresh, tuning.key);
  });
  if (tunings > 0) return fmt::format("{} of its tunings", tunings);
  const std::vector<Verdict> kept = all_verdicts(fresh);
  const auto verdicts = std::ranges::count_if(all_verdicts(old), [&](const Verdict& verdict) {
    return verdict.wrong && std::ranges::none_of(kept, [&](const Verdict& other) {
             return other.same_check(verdict) && (other.wrong || other.overrules(verdict));
           });
  });
  return verdicts > 0 ? fmt::format("{} of its records of wrong kernels", verdicts) : "";
}

// Without a workload, only the trials tell of a call that would have no kernel to run.
void require_right_kernels(const Database& fresh, const std::string& digest) {
  const std::vector<TrialRow> rows = all_trials(fresh);
  const std::vector<Verdict> verdicts = all_verdicts(fresh);
  for (const auto& [search, made_with, trial] : rows) {
    if (made_with != digest || trial.status != Trial::Status::wrong) continue;
    const auto passed = [&, &search = search](const TrialRow& other) {
      return other.search == search && other.trial.status == Trial::Status::timed;
    };
    const auto barred = std::ranges::find_if(verdicts, [&, &trial = trial](const Verdict& verdict) {
      return verdict.wrong && verdict.binary == trial.binary;
    });
    if (barred == verdicts.end() || std::ranges::any_of(rows, passed)) continue;
    fail(ErrorKind::cache,
         "a search on the {} found no right kernel, and \"{}\" wrong: {}; check again with `hotforge prewarm "
         "--retune`, export other calls with --for, or pass --force",
         barred->model, trial.config, trial.detail);
  }
}

// Whatever is there must be a cache, even with `force`.
void check_replaceable(const std::string& out, const Database* fresh, const ExportOptions& options) {
  std::string lost;
  try {
    const std::optional<Database> old = open_if_present(out, Access::read_only);
    if (old && fresh != nullptr) lost = loss(*old, *fresh, options.digest);
  } catch (const Fault& fault) {
    if (fault.cause() != Fault::Cause::damaged) throw;
    lost = "what can still be read of it, as it is damaged";
  }
  if (lost.empty() || options.force) return;
  fail(ErrorKind::cache,
       "replacing the cache {} would lose {}; keep that with `hotforge cache merge` first, export to another "
       "file, "
       "or pass --force",
       out, lost);
}

}  // namespace

Counts export_file(const Files& from, const std::string& out, const ExportOptions& options) {
  if (out.empty()) refuse("the file to export to is \"\"; name one");
  if (same_file(out, from.writable)) refuse("{} is the writable cache itself; export to another file", out);
  for (const std::string& file : from.shipped) {
    if (same_file(out, file)) refuse("{} is a shipped cache, and so an input; export to another file", out);
  }
  {
    // Before any folder or file is made.
    const auto guard = lock_databases();
    check_replaceable(out, nullptr, options);
    open_sources(from);
  }
  const std::string target = without_links(out);
  make_folder_for(target);
  const Partial partial(target);

  const auto guard = lock_databases();
  Database into(partial.path(), Access::create);
  Counts added;
  for (const Database& source : open_sources(from)) {
    copy_rows(source, into, Precedence::source, options, added);
    warn_of_damage(source);
  }
  for (const std::string& key : options.binaries.value_or(std::vector<std::string>())) {
    if (!into.query("SELECT 1 FROM binaries WHERE key = ?", key).next()) {
      fail(ErrorKind::cache, "no cache holds the kernel with key {}; pre-warm before exporting", key);
    }
  }
  if (!options.binaries && !options.force) require_right_kernels(into, options.digest);
  into.run("VACUUM");
  check_replaceable(out, &into, options);
  const Counts counts = count_rows(into);
  partial.put_in_place();
  return counts;
}

}  // namespace hotforge::cache
