// The histogram family: its configs and its launch.
#include <fmt/core.h>

#include <bit>

#include "ops/top_k/operation.h"

namespace hotforge::topk {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"threads",  &Settings::threads,  "128 256 512 1024", "512"},
    {"items",    &Settings::items,    "8 16 32",          "32"},
    {"cluster",  &Settings::cluster,  "1 2 3 4 8 16",     "1"},
    {"alone",    &Settings::alone,    {0, 64},            "16"},
    {"few",      &Settings::few,      "32 64 128 256",    "128"},
    {"prefetch", &Settings::prefetch, {},                 "1"},
    {"eager",    &Settings::eager,    {},                 "1"},
};
// clang-format on

std::string flaw(const TopKProblem& problem, const Gpu& gpu, const Config& config) {
  const Settings s = settings_of(config);
  if (s.cluster > 1 && gpu.arch < 90)
    return fmt::format("clusters need SM90, and this GPU is SM{}", gpu.arch);
  if (s.cluster > gpu.cluster_blocks)
    return fmt::format("cluster is {}, and this context's SMs allow {}", s.cluster, gpu.cluster_blocks);
  if (s.cluster * s.tile() > kMaxHeld || s.cluster * s.threads > 8192)
    return fmt::format("a cluster of {} blocks of {} threads is over 8192 threads", s.cluster, s.threads);
  if (s.tile() < 2 * problem.variant.room) {
    return fmt::format("threads times items is {}; for k up to {}, use at least twice that k", s.tile(),
                       problem.variant.room);
  }
  if (s.few > s.threads) return fmt::format("few is {}; use at most threads, which is {}", s.few, s.threads);
  return {};
}

std::vector<Config> candidates(const TopKProblem& problem, const Gpu& gpu, const Config& pins) {
  const auto rows = static_cast<int>(std::max<std::int64_t>(problem.sizes.rows, 1));
  const auto keys = static_cast<int>(std::clamp<std::int64_t>(problem.sizes.keys, 1, kMaxHeld));
  const int largest = gpu.arch < 90 ? 1 : static_cast<int>(std::bit_floor<unsigned>(gpu.cluster_blocks));
  std::vector<Config> configs;
  const auto add = [&](int threads, int cluster, bool eager = true, int items = 32) {
    items = pinned_or(pins, "items", 32, items);
    threads = std::clamp(std::max(threads, 2 * problem.variant.room / items), 256, 1024);
    threads = pinned_or(pins, "threads", 1024, threads);
    cluster = pinned_or(pins, "cluster", 16, std::clamp(cluster, 1, std::min(largest, 8192 / threads)));
    // On a full GPU, prefetched scores push others out of L2.
    configs.push_back(defaults_of(kSettings)
                          .set("threads", std::min(threads, 8192 / cluster))
                          .set("items", items)
                          .set("cluster", cluster)
                          .set("prefetch", rows <= gpu.sms ? 1 : 0)
                          .set("eager", eager ? 1 : 0));
  };
  // While all rows are resident at once, short ones end sooner with more threads and fewer scores in each.
  const int spread = rows <= gpu.sms ? 1024 : 512;
  if (rows <= 2 * gpu.sms && keys <= 16 * spread && pinned_or(pins, "threads", 1024, spread) == spread)
    add(spread, 1, true, keys <= 2 * spread ? 8 : 16);
  // A block of 1024 threads holds so many scores, and takes no longer for them than a cluster does.
  constexpr int kAlone = 32768;
  if (rows <= gpu.sms) {
    // Half of the GPU stays free for the next launch. Most of a graph's calls are far below their bound.
    auto spare = static_cast<int>(std::bit_floor<unsigned>(gpu.sms / 2 / rows));
    // But one more block saves a small cluster a tile. Twice as many would not all find room in the GPCs.
    if (spare < 4 && keys > spare * kAlone) ++spare;
    const int cluster = keys > kAlone ? std::clamp(std::min(spare, keys / 8192), 1, largest) : 1;
    const int threads = cluster >= 8 ? std::max(keys / 32 / cluster, 512) : keys / 32;
    // Several large clusters of a later launch, resident early, slow those that are at work.
    const bool eager = cluster < 8 || rows * cluster <= gpu.sms / 4;
    add(threads, cluster, eager);
    add(threads, cluster, !eager);
    if (keys > kAlone) {
      const auto larger = static_cast<int>(std::bit_ceil<unsigned>(cluster + 1));
      add(512, larger, false);
      add(1024, larger);
      add(keys / 32 / cluster, cluster, false);
    }
    add(keys / 32, 1);
    return configs;
  }
  // The rows of a prompt are about as long as their bound. Otherwise two blocks on an SM suit any length.
  constexpr int kMostDecodes = 1024;
  add(std::min(keys / 32, rows > kMostDecodes && keys == kAlone ? 1024 : 512), 1);
  for (const int threads : {256, 512, 1024}) add(std::min(keys / 32, threads), 1);
  return configs;
}

Launch<Call> load(const TopKProblem& problem, const Gpu& /*gpu*/, const Config& config,
                  const driver::Module& module) {
  return {[launch = RowLauncher(problem.variant, config, module, kHistogram.kernel.entry)](
              const Call& call, Stream stream, std::byte* /*workspace*/) {
    launch(call.params.rows, stream, &call.params);
  }};
}

}  // namespace

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

RowLauncher::RowLauncher(const Variant& variant, const Config& config, const driver::Module& module,
                         const char* entry)
    : settings_(settings_of(config)), kernel_(module.kernel(entry, shared_bytes(variant.room))) {}

void RowLauncher::operator()(int rows, Stream stream, const void* params) const {
  kernel_.launch({.blocks = {static_cast<u32>(rows * settings_.cluster), 1, 1},
                  .threads = static_cast<u32>(settings_.threads),
                  .cluster = static_cast<u32>(settings_.cluster),
                  .programmatic = true},
                 stream, params);
}

const Family<TopKProblem> kHistogram{
    .name = "histogram",
    .kernel = {"templates/top_k/kernel.cuh", "hotforge::topk", "top_k_histogram"},
    .settings = kSettings,
    .architectures = {"redux", 80},
    .candidates = candidates,
    .flaw = flaw,
    .load = load,
};

}  // namespace hotforge::topk
