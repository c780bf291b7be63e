// Records and a fixture that the cache's tests share.
#pragma once

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "cache/maintenance.h"
#include "tests/support/host.h"

namespace hotforge::cache {

/// Bytes that do not compress.
inline std::string noise(const std::string& seed, std::size_t size) {
  std::seed_seq sequence(seed.begin(), seed.end());
  std::string bytes(size, '\0');
  std::generate(bytes.begin(), bytes.end(), std::mt19937(sequence));
  return bytes;
}

inline Binary binary(const std::string& key, std::size_t size = 500, const std::string& compiler = "13.0") {
  return {key, "kernel", "sm_90a", compiler, noise(key + compiler, size), "ptx of " + key, "source", "log"};
}

inline Verdict wrong(const std::string& binary, const char* gpu = "h100") {
  return {
      .model = known_gpu(gpu).model, .binary = binary, .bucket = "keys=64", .config = "a=1", .detail = "nan"};
}

/// The binaries that must not run on a GPU.
inline std::vector<std::string> barred(Cache&& cache, const char* gpu = "h100") {
  std::vector<std::string> keys;
  for (const Verdict& verdict : cache.wrong_on(known_gpu(gpu).model)) keys.push_back(verdict.binary);
  return keys;
}

inline std::vector<std::string> keys_in(const std::string& file) {
  std::vector<std::string> keys;
  for (const BinaryEntry& entry : list(file).binaries) keys.push_back(entry.key);
  return keys;
}

inline std::string failure(const std::function<void()>& call) {
  return testing::error_of(ErrorKind::cache, call);
}

inline TuningKey key(const std::string& bucket = "batch=1 keys=64", const char* gpu = "h100",
                     const std::string& digest = "now") {
  return {"attention", "depth=128", bucket, known_gpu(gpu), digest};
}

inline std::vector<std::string> fields(const Binary& b) {
  return {b.key, b.name, b.target, b.compiler, b.cubin, b.ptx, b.source, b.log};
}

inline std::vector<std::int64_t> fields(const Counts& counts) {
  return {counts.binaries, counts.tunings, counts.trials};
}

inline void flip_byte_of(const std::string& file, const Binary& victim) {
  std::string bytes = testing::read_file(file);
  bytes.at(bytes.find(victim.cubin.substr(0, 16))) ^= 1;
  testing::write_file(file, bytes);
}

class CacheTest : public ::testing::Test {
 protected:
  /// What `work` writes to standard error.
  static std::string warnings_of(const std::function<void()>& work) {
    ::testing::internal::CaptureStderr();
    work();
    return ::testing::internal::GetCapturedStderr();
  }

  const TemporaryFolder folder;
  const std::string file = folder / "cache.db";
  Cache cache{{file}};
};

/// One search with a winner and a loser, and a kernel that no search made.
class FilledCacheTest : public CacheTest {
 protected:
  static constexpr std::size_t kCubinBytes = 40'000;

  FilledCacheTest() {
    cache.store_tuning({key(), "a=1", 1, 2, "winner"});
    cache.store_trial(key(), {"a=1", Trial::Status::timed, 1, "", "winner"});
    cache.store_trial(key(), {"a=2", Trial::Status::timed, 2, "", "loser"});
    for (const char* name : {"winner", "plain", "loser"}) cache.store_binary(binary(name, kCubinBytes));
  }

  [[nodiscard]] std::set<std::string> names_in_folder() const {
    std::set<std::string> names;
    for (const std::filesystem::path& entry : std::filesystem::directory_iterator(folder.path()))
      names.insert(entry.filename());
    return names;
  }

  const std::string out = folder / "out.db";
};

}  // namespace hotforge::cache
