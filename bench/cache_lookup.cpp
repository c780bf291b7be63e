// Opening a cache and finding one kernel, at 100 entries and at 10,000. It needs no GPU.
// Prints one JSON object of median microseconds and their ratios.
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <random>

#include "base/bucket.h"
#include "base/hash.h"
#include "cache/cache.h"
#include "cache/tables.h"

namespace {

using namespace hotforge;
namespace fs = std::filesystem;

constexpr std::array kEntries{100, 10'000};
constexpr int kBucketsPerVariant = 50;
// About what a kernel's cubin compresses to. Its PTX would add the same time to both sizes of file.
constexpr std::size_t kCubinBytes = 16 << 10;
constexpr int kSamples = 1001;

cache::TuningKey key_of(int entry) {
  const int bucket = entry % kBucketsPerVariant;
  return {"attention",
          fmt::format("bf16 heads={}/8 depth=128 page=16 mask=causal", entry / kBucketsPerVariant),
          Bucket().add("batch", 1 << bucket / 10).add("keys", 128 << bucket % 10).text(), known_gpu("h100"),
          hash128("templates")};
}

// An entry is a tuning and its binary.
void fill(const std::string& file, int entries) {
  std::mt19937 random(entries);
  std::string cubin(kCubinBytes, '\0');
  std::generate(cubin.begin(), cubin.end(), random);
  const auto guard = cache::lock_databases();
  cache::Database database(file, cache::Database::Access::create);
  database.transaction([&] {
    for (int entry = 0; entry < entries; ++entry) {
      const std::string binary = hash128(std::to_string(entry));
      cache::write_binary(database, {.key = binary, .name = "attention_fa3", .cubin = cubin});
      cache::add_tuning(database, {key_of(entry), fmt::format("family=fa3 bn={}", entry % 8), 1, 1, binary});
    }
  });
}

// Without `tuned`, the bucket has no row, so it ranks the variant's others.
double look_up_us(const cache::Files& files, int entry, bool tuned) {
  cache::TuningKey key = key_of(entry);
  if (!tuned) key.bucket = "batch=1024 keys=128";
  const auto start = std::chrono::steady_clock::now();
  cache::Cache cache(files);
  const std::vector<cache::Verdict> wrong = cache.wrong_on(key.gpu.model);
  const std::vector<cache::Hint> exact = cache.same_bucket(key).hints(key);
  const auto binary = cache.find_binary((tuned ? exact : cache.hints(key)).at(0).tuning.binary);
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  if (exact.empty() == tuned || !binary || !wrong.empty()) throw std::runtime_error("the look-up failed");
  return time.count();
}

std::string measure(const fs::path& folder, bool shipped, bool tuned) {
  std::mt19937 random(1);
  std::array<std::vector<double>, kEntries.size()> samples;
  for (int sample = 0; sample < kSamples; ++sample) {
    for (std::size_t i = 0; i < kEntries.size(); ++i) {
      const std::string file = folder / std::to_string(kEntries[i]);
      const cache::Files files = shipped ? cache::Files{"", {file}} : cache::Files{file};
      samples[i].push_back(look_up_us(files, static_cast<int>(random() % kEntries[i]), tuned));
    }
  }
  for (std::vector<double>& times : samples) std::sort(times.begin(), times.end());
  const double small = samples[0][kSamples / 2];
  const double large = samples[1][kSamples / 2];
  return fmt::format(R"({{"us_at_{}": {:.0f}, "us_at_{}": {:.0f}, "ratio": {:.2f}}})", kEntries[0], small,
                     kEntries[1], large, large / small);
}

}  // namespace

int main() {
  const fs::path folder = fs::temp_directory_path() / fmt::format("hotforge-lookup-{}", getpid());
  int status = 0;
  try {
    for (const int entries : kEntries) fill(folder / std::to_string(entries), entries);
    fmt::print("{{\"writable\": {}, \"shipped\": {}, \"nearest_bucket\": {}}}\n",
               measure(folder, false, true), measure(folder, true, true), measure(folder, true, false));
  } catch (const std::exception& error) {
    fmt::print(stderr, "cache_lookup_bench: {}\n", error.what());
    status = 1;
  }
  std::error_code ignored;
  fs::remove_all(folder, ignored);
  return status;
}
