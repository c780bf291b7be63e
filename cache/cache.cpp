#include "cache/cache.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "base/log.h"
#include "cache/location.h"
#include "cache/repair.h"
#include "cache/tables.h"

namespace hotforge::cache {
namespace {

using Access = Database::Access;
using Clock = std::chrono::steady_clock;
using Action = std::function<void(Database&)>;

bool same_gpu(const Gpu& a, const Gpu& b) { return a.model == b.model && a.sms == b.sms; }

Hint::Match match(const TuningKey& wanted, const Tuning& tuning,
                  const std::function<bool(const Tuning&)>& is_current) {
  const TuningKey& found = tuning.key;
  if (found.bucket != wanted.bucket) return Hint::Match::nearby;
  if (!same_gpu(found.gpu, wanted.gpu)) return Hint::Match::same_arch;
  const bool current = found.digest == wanted.digest || (is_current && is_current(tuning));
  return current ? Hint::Match::exact : Hint::Match::stale;
}

std::vector<Trial> first_of_each_config(std::vector<Trial> trials) {
  std::set<std::string> configs;
  std::erase_if(trials, [&](const Trial& trial) { return !configs.insert(trial.config).second; });
  return trials;
}

}  // namespace

Related::Related(std::vector<Tuning> tunings) {
  rows_.reserve(tunings.size());
  for (Tuning& tuning : tunings) {
    Bucket bucket(tuning.key.bucket);
    rows_.emplace_back(std::move(bucket), std::move(tuning));
  }
}

std::vector<Hint> Related::hints(const TuningKey& key,
                                 const std::function<bool(const Tuning&)>& is_current) const {
  std::multimap<std::tuple<Hint::Match, double, bool, bool>, const Tuning*> ranked;
  const Bucket wanted(key.bucket);
  for (const auto& [bucket, tuning] : rows_) {
    const TuningKey& found = tuning.key;
    const double distance = wanted.distance(bucket);
    const std::tuple rank(match(key, tuning, is_current), distance, !same_gpu(found.gpu, key.gpu),
                          found.digest != key.digest);
    if (std::isfinite(distance)) ranked.emplace(rank, &tuning);
  }
  std::vector<Hint> hints;
  std::set<std::string_view> configs;
  for (const auto& [rank, tuning] : ranked) {
    if (configs.insert(tuning->config).second) hints.push_back({std::get<0>(rank), *tuning});
  }
  return hints;
}

// Memory, which holds only what the writable file did not take; the writable file; the shipped files.
// Here faults become warnings.
class Cache::Layers {
 public:
  enum class Order { own_first, shipped_first, own_only };

  Layers(Files chosen, const Patience& limits) : files(std::move(chosen)), patience(limits) {
    if (!files.writable.empty()) files.writable = absolute_path(files.writable);
    for (std::string& file : files.shipped) file = absolute_path(file);
  }

  ~Layers() {
    if (!memory_) return;
    const auto guard = lock_databases();
    memory_.reset();
  }

  Layers(const Layers&) = delete;
  Layers& operator=(const Layers&) = delete;

  // Shows each layer to `action` until `done` says so.
  void read(
      Order order, const Action& action, const std::function<bool()>& done = [] { return false; }) {
    const auto read_shipped = [&] {
      for (const std::string& file : files.shipped) {
        if (!done()) attempt(file, Access::shipped, action);
      }
    };
    if (order == Order::shipped_first) read_shipped();
    if (!done()) in_memory(action);
    if (!done()) attempt(files.writable, Access::existing, action);
    if (order == Order::own_first) read_shipped();
  }

  template <class Record>
  std::optional<Record> find(Order order, const std::function<std::optional<Record>(Database&)>& look) {
    std::optional<Record> found;
    read(
        order, [&](Database& database) { found = look(database); }, [&] { return found.has_value(); });
    return found;
  }

  // In the order of the layers.
  template <class Record>
  std::vector<Record> gather(Order order, const std::function<std::vector<Record>(Database&)>& look) {
    std::vector<Record> all;
    read(order, [&](Database& database) { std::ranges::move(look(database), std::back_inserter(all)); });
    return all;
  }

  // Keeps the last on each check. They are remembered, so that a file that is locked or deleted frees no
  // wrong binary.
  void learn_verdicts(const std::string& model) {
    const std::vector<Verdict> found =
        gather<Verdict>(Order::own_first, [&](Database& database) { return read_verdicts(database, model); });
    const auto guard = lock_databases();
    std::vector<Verdict>& known = verdicts_[model];
    for (const Verdict& verdict : found) {
      const auto same =
          std::ranges::find_if(known, [&](const Verdict& other) { return other.same_check(verdict); });
      if (same == known.end()) {
        known.push_back(verdict);
      } else if (verdict.overrules(*same)) {
        *same = verdict;
      }
    }
  }

  std::vector<Verdict> known_verdicts(const std::string& model) {
    const auto guard = lock_databases();
    return verdicts_[model];
  }

  // `supersedes` removes from memory what would hide a record that the file did take.
  void write(const Action& action, const Action& supersedes = nullptr) {
    const auto commit = [&](Database& database) { database.transaction([&] { action(database); }); };
    if (attempt(files.writable, Access::create, commit)) {
      if (supersedes) in_memory(supersedes);
      return;
    }
    const auto guard = lock_databases();
    if (!memory_) memory_.emplace("", Access::memory);
    action(*memory_);
  }

  bool make_writable() {
    return attempt(files.writable, Access::create, [](Database&) {});
  }

  Files files;
  const Patience patience;

 private:
  void in_memory(const Action& action) {
    const auto guard = lock_databases();
    if (memory_) action(*memory_);
  }

  bool attempt(const std::string& file, Access access, const Action& action) {
    if (file.empty()) return false;
    const auto use = [&] {
      const auto guard = lock_databases();
      // A holder of the write lock keeps out writers but not readers, so each kind learns of it for itself.
      if (Clock::now() < resume_[access]) return false;
      Database database(file, access, patience.busy);
      action(database);
      if (!database.damage().empty()) warn(file, database.damage().front());
      return true;
    };
    try {
      return access != Access::shipped && may_repair() ? repairing(file, use) : use();
    } catch (const Fault& fault) {
      const auto guard = lock_databases();
      if (fault.cause() == Fault::Cause::busy) resume_[access] = Clock::now() + patience.retry;
      if (fault.cause() == Fault::Cause::damaged && access != Access::shipped) repair_failed_ = true;
      if (fault.cause() != Fault::Cause::absent || access != Access::existing) {
        warn(file, fmt::format("{}{}", fault.what(),
                               access != Access::shipped ? ". New kernels are kept in memory only" : ""));
      }
      return false;
    }
  }

  [[nodiscard]] bool may_repair() const { return files.repair && !repair_failed_; }

  void warn(const std::string& file, const std::string& message) {
    if (warned_.insert(file).second) log::warn_once(message);
  }

  std::optional<Database> memory_;
  std::map<Access, Clock::time_point> resume_;
  std::map<std::string, std::vector<Verdict>> verdicts_;
  std::set<std::string> warned_;
  std::atomic<bool> repair_failed_ = false;
};

Cache::Cache(const Files& files, const Patience& patience)
    : layers_(std::make_unique<Layers>(files, patience)) {}

Cache::~Cache() = default;

const Files& Cache::files() const { return layers_->files; }

std::optional<Binary> Cache::find_binary(const std::string& key, int cuda) {
  // Any layer's copy will do, and a shipped file never makes a reader wait.
  return layers_->find<Binary>(Layers::Order::shipped_first,
                               [&](Database& database) { return read_binary(database, key, cuda); });
}

void Cache::store_binary(const Binary& binary) {
  layers_->write([&](Database& database) { write_binary(database, binary); });
}

Binary Cache::find_or_make(const std::string& key, const std::function<Binary()>& make, int cuda) {
  if (std::optional<Binary> found = find_binary(key, cuda)) return *std::move(found);
  const KeyLock turn = lock(key, layers_->patience.key);
  if (std::optional<Binary> found = find_binary(key, cuda)) return *std::move(found);
  Binary made = make();
  made.key = key;
  store_binary(made);
  return made;
}

std::optional<Tuning> Cache::find_tuning(const TuningKey& key) {
  return layers_->find<Tuning>(Layers::Order::own_first,
                               [&](Database& database) { return read_tuning(database, key); });
}

Related Cache::related(const TuningKey& key) {
  return Related(layers_->gather<Tuning>(
      Layers::Order::own_first, [&](Database& database) { return related_tunings(database, key, false); }));
}

Related Cache::same_bucket(const TuningKey& key) {
  return Related(layers_->gather<Tuning>(
      Layers::Order::own_first, [&](Database& database) { return related_tunings(database, key, true); }));
}

Tuning Cache::store_tuning(const Tuning& tuning) {
  // A process that cannot write to the file still follows the winner in it.
  std::optional<Tuning> winner = layers_->find<Tuning>(
      Layers::Order::own_only, [&](Database& database) { return read_tuning(database, tuning.key); });
  if (!winner) {
    layers_->write([&](Database& database) {
      add_tuning(database, tuning);
      winner = read_tuning(database, tuning.key);
    });
  }
  return winner.value_or(tuning);
}

void Cache::replace_tuning(const Tuning& tuning) {
  const Action remove = [&](Database& database) { remove_tuning(database, tuning.key); };
  layers_->write(
      [&](Database& database) {
        remove(database);
        add_tuning(database, tuning);
      },
      remove);
}

void Cache::store_trial(const TuningKey& key, const Trial& trial) {
  const TrialRow row{search_id(key), key.digest, trial};
  layers_->write([&](Database& database) { write_trial(database, row, true); },
                 [&](Database& memory) {
                   memory.run("DELETE FROM trials WHERE search = ? AND config = ?", row.search, trial.config);
                 });
}

std::vector<Trial> Cache::trials(const TuningKey& key) {
  return first_of_each_config(layers_->gather<Trial>(
      Layers::Order::own_first, [&](Database& database) { return read_trials(database, key); }));
}

std::vector<Trial> Cache::own_trials(const TuningKey& key) {
  return first_of_each_config(layers_->gather<Trial>(
      Layers::Order::own_only, [&](Database& database) { return read_trials(database, key); }));
}

void Cache::forget_trials(const TuningKey& key) {
  const Action remove = [&](Database& database) {
    database.run("DELETE FROM trials WHERE search = ?", search_id(key));
  };
  layers_->write(remove, remove);
}

std::vector<Verdict> Cache::wrong_on(const std::string& model) {
  layers_->learn_verdicts(model);
  return last_wrong_on(model);
}

std::vector<Verdict> Cache::last_wrong_on(const std::string& model) {
  std::vector<Verdict> verdicts = layers_->known_verdicts(model);
  std::erase_if(verdicts, [](const Verdict& verdict) { return !verdict.wrong; });
  return verdicts;
}

void Cache::store_verdict(Verdict verdict) {
  verdict.time = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  layers_->learn_verdicts(verdict.model);
  // Another machine's clock may be ahead.
  for (const Verdict& known : layers_->known_verdicts(verdict.model)) {
    if (known.same_check(verdict)) verdict.time = std::max(verdict.time, known.time + 1);
  }
  layers_->write([&](Database& database) { write_verdict(database, verdict); });
}

KeyLock Cache::lock(std::string_view key, std::chrono::milliseconds wait) {
  return layers_->make_writable() ? KeyLock(files().writable + ".lock", key, wait) : KeyLock();
}

const Related& Snapshot::related(const TuningKey& key) {
  const std::tuple name(key.op, key.variant, key.gpu.arch);
  const std::lock_guard lock(mutex_);
  const auto found = read_.find(name);
  return (found != read_.end() ? found : read_.emplace(name, cache_.related(key)).first)->second;
}

const std::vector<Verdict>& Snapshot::wrong_on(const std::string& model) {
  const std::lock_guard lock(mutex_);
  const auto found = wrong_.find(model);
  return (found != wrong_.end() ? found : wrong_.emplace(model, cache_.wrong_on(model)).first)->second;
}

}  // namespace hotforge::cache
