// The cache as kernel calls use it: one writable file over read-only shipped ones.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/bucket.h"
#include "cache/key_lock.h"
#include "cache/records.h"

namespace hotforge::cache {

struct Files {
  /// Made, with its folder, on the first write. Empty keeps everything in memory.
  std::string writable;
  std::vector<std::string> shipped;
  /// Whether a writable file that is damaged is repaired, rather than passed over.
  bool repair = true;
};

/// hotforge/kernels.db under $XDG_CACHE_HOME or ~/.cache. Cubins are code, so if that folder exists and
/// belongs to another user, or anyone may write to it, this warns and gives an empty path.
std::string default_path();

struct Patience {
  /// For another process's transaction.
  std::chrono::milliseconds busy{10'000};
  /// For another holder of a key, who is compiling.
  std::chrono::milliseconds key{60'000};
  /// How long a file is left alone after it stayed busy, so that waits do not add up.
  std::chrono::milliseconds retry{60'000};
};

/// A stored tuning that may suit a problem. The caller must check that its config applies.
struct Hint {
  /// Best first.
  enum class Match {
    exact,
    stale,      ///< The same GPU and bucket, but its kernel has changed since.
    same_arch,  ///< The same bucket on another GPU of this architecture.
    nearby,     ///< Another bucket, on any GPU of this architecture.
  };

  Match match = Match::exact;
  Tuning tuning;
};

/// The stored tunings of one op, variant and architecture, as they were when they were read.
class Related {
 public:
  /// Among equals, earlier tunings rank first.
  explicit Related(std::vector<Tuning> tunings);

  /// By Match, then nearest bucket first. Each config appears once, with its best match. A tuning with
  /// another digest than the key's is stale, unless `is_current` says that its config still gives its binary.
  [[nodiscard]] std::vector<Hint> hints(const TuningKey& key,
                                        const std::function<bool(const Tuning&)>& is_current = nullptr) const;

 private:
  std::vector<std::pair<Bucket, Tuning>> rows_;
};

/// No method fails because of a file: a fault gives one warning, and what cannot be written is kept in
/// memory. Making a Cache opens nothing, and look-ups create nothing. Thread-safe, and usable after fork().
class Cache {
 public:
  explicit Cache(const Files& files, const Patience& patience = {});
  ~Cache();
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  /// With absolute paths.
  [[nodiscard]] const Files& files() const;

  /// A binary is a miss if it fails its checksum, or if a driver with this Gpu::cuda cannot load it.
  [[nodiscard]] std::optional<Binary> find_binary(const std::string& key, int cuda = 0);
  void store_binary(const Binary& binary);
  /// Finds the binary, or calls `make` under the key's lock and stores its result under `key`, so that
  /// processes that miss together compile once. What `make` throws passes through.
  Binary find_or_make(const std::string& key, const std::function<Binary()>& make, int cuda = 0);

  /// The one with the key's own digest.
  [[nodiscard]] std::optional<Tuning> find_tuning(const TuningKey& key);
  [[nodiscard]] Related related(const TuningKey& key);
  /// The part of related() that is for the key's own bucket and GPU.
  [[nodiscard]] Related same_bucket(const TuningKey& key);
  [[nodiscard]] std::vector<Hint> hints(const TuningKey& key) { return related(key).hints(key); }
  /// The first tuning stored for a key wins and is returned, so ranks that share a cache agree.
  Tuning store_tuning(const Tuning& tuning);
  void replace_tuning(const Tuning& tuning);

  /// Adds or replaces the trial of one config. Store it as `started` before it runs and again after.
  void store_trial(const TuningKey& key, const Trial& trial);
  /// In the order they were first stored.
  [[nodiscard]] std::vector<Trial> trials(const TuningKey& key);
  /// The same, without those of shipped files.
  [[nodiscard]] std::vector<Trial> own_trials(const TuningKey& key);
  /// Drops own_trials().
  void forget_trials(const TuningKey& key);

  /// The failed checks on a GPU model that no later pass, in any file, has overruled.
  [[nodiscard]] std::vector<Verdict> wrong_on(const std::string& model);
  /// The same, as of the last time that the files were read for it.
  [[nodiscard]] std::vector<Verdict> last_wrong_on(const std::string& model);
  /// Sets its time so that it overrules all that are known on its check.
  void store_verdict(Verdict verdict);

  /// Locks any text, such as TuningKey::text() for the length of a search, among the writable file's users.
  [[nodiscard]] KeyLock lock(std::string_view key, std::chrono::milliseconds wait);

 private:
  class Layers;
  std::unique_ptr<Layers> layers_;
};

/// For a pass over many buckets: reads each variant's tunings and each model's verdicts once, and sees none
/// that are stored later. Thread-safe.
class Snapshot {
 public:
  explicit Snapshot(Cache& cache) : cache_(cache) {}

  [[nodiscard]] const Related& related(const TuningKey& key);
  [[nodiscard]] const std::vector<Verdict>& wrong_on(const std::string& model);

 private:
  Cache& cache_;
  std::mutex mutex_;
  std::map<std::tuple<std::string, std::string, int>, Related> read_;
  std::map<std::string, std::vector<Verdict>> wrong_;
};

}  // namespace hotforge::cache
