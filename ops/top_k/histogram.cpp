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
    {"cluster",  &Settings::cluster,  "1 2 4 8 16",       "1"},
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
  const auto add = [&](int threads, int items, int cluster) {
    items = pinned_or(pins, "items", 32, items);
    threads = std::clamp(std::max(threads, 2 * problem.variant.room / items), 256, 1024);
    threads = pinned_or(pins, "threads", 1024, threads);
    if (threads * items < 2 * problem.variant.room) items = 32;
    cluster = pinned_or(pins, "cluster", 16, std::clamp(cluster, 1, std::min(largest, 8192 / threads)));
    configs.push_back(defaults_of(kSettings)
                          .set("threads", std::min(threads, 8192 / cluster))
                          .set("items", items)
                          .set("cluster", cluster));
  };
  // A cluster's barriers cost as much as a block takes for this many scores.
  constexpr int kAlone = 16384;
  const int spare = static_cast<int>(std::bit_floor<unsigned>(gpu.sms / rows));
  const int cluster = keys > kAlone ? std::clamp(std::min(spare, 2 * keys / kAlone), 1, largest) : 1;
  const int each = keys / cluster;
  if (spare > 0) {
    add(std::max(each, cluster > 1 ? kAlone : 0) / 32, 32, cluster);
    add(each / 16, 16, cluster);
    if (cluster > 1) add(512, 32, cluster / 2);
    if (cluster > 1) add(256, 32, 2 * cluster);
  }
  // Two blocks on an SM take turns to wait for memory.
  add(std::min(each, kAlone) / 32, 32, cluster);
  add(keys / 32, 32, 1);
  if (keys > kAlone) add(512, 32, 2 * cluster);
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
