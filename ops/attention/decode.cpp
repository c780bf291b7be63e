// The decode family: its configs and its launch.
#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "ops/attention/operation.h"
#include "templates/attention/decode/layout.cuh"

namespace hotforge::attention::decode {
namespace {

// Of a thread's 255 registers, what queries, scores and the output may take.
constexpr int kTileRegisters = 208;

// clang-format off
const Setting kSettings[] = {
    {"bm",           &Settings::bm,           "16 32",             "16"},
    {"bn",           &Settings::bn,           "16 32 64",          "16"},
    {"stages",       &Settings::stages,       {2, kMaxStages},     "2"},
    {"warps",        &Settings::warps,        {1, 8},              "8"},
    {"warp_split_k", &Settings::warp_split_k, {},                  "1"},
    {"heads",        &Settings::heads,        "1 2 4 8",           "1"},
    {"balance",      &Settings::balance,      {},                  "1"},
    {"cluster",      &Settings::cluster,      "1 2 4 8 16",        "1"},
    {"blocks",       &Settings::blocks,       {1, 4},              "1", kHostOnly},
    {"partitions",   &Settings::partitions,   {0, kMaxPartitions}, "0", kHostOnly},
};
// clang-format on

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

Layout layout_of(const Variant& v, const Settings& s) {
  return layout_of(s, v.depth, v.value_depth, size_of(v.kv_dtype), v.page);
}

// Without balancing, a sequence has one part for each block of the cluster.
bool honours(const Settings& s, int partitions) {
  return s.balance || partitions == 0 || (partitions == 1 && s.cluster == 1);
}

std::string flaw(const AttentionProblem& problem, const Gpu& gpu, const Config& config) {
  const Settings s = settings_of(config);
  const Layout layout = layout_of(problem.variant, s);
  if (s.cluster > 1 && gpu.arch < 90)
    return fmt::format("clusters need SM90, and this GPU is SM{}", gpu.arch);
  if (s.cluster > gpu.cluster_blocks)
    return fmt::format("cluster is {}, and this context's SMs allow {}", s.cluster, gpu.cluster_blocks);
  if (s.cluster > 1 && (s.balance || !s.warp_split_k || s.heads > 1))
    return "a cluster needs balance=0, warp_split_k=1 and heads=1";
  for (const int partitions : {s.partitions, problem.partitions}) {
    if (!honours(s, partitions)) return fmt::format("partitions is {}; that needs balance=1", partitions);
  }
  if (s.heads > 1 && !s.warp_split_k) return "heads above 1 needs warp_split_k=1";
  if (s.warps % s.heads != 0 || problem.variant.kv_heads % s.heads != 0)
    return fmt::format("heads is {}; use a divisor of warps and of the {} KV heads", s.heads,
                       problem.variant.kv_heads);
  if (std::string reason = shared_memory_flaw(gpu, layout.total, s.blocks); !reason.empty()) return reason;
  return register_flaw(layout.tile_registers, kTileRegisters);
}

// Lays the pins over a guess, and gives up what does not fit.
Config fitted(Config config, const AttentionProblem& problem, const Gpu& gpu, const Config& pins) {
  const auto above_one = [&](std::string_view name) { return pins.find(name).value_or("1") != "1"; };
  if (above_one("cluster")) config.set("balance", 0).set("heads", 1);
  if (pins.find("warp_split_k") == "0") config.set("cluster", 1).set("heads", 1);
  if (pins.find("balance") == "1" || above_one("heads")) config.set("cluster", 1);
  config = overlaid(config, pins);
  // A smaller block frees no registers.
  const Config least = Config(config).set("stages", 2).set("warps", 1).set("heads", 1);
  if (!pins.find("bn") && !kDecode.fits(problem, gpu, least)) config.set("bn", 16);
  for (const auto& [name, value] : {std::pair{"stages", 2},
                                    {"warps", 4},
                                    {"heads", 4},
                                    {"warps", 2},
                                    {"heads", 2},
                                    {"heads", 1},
                                    {"bn", 16},
                                    {"bm", 16},
                                    {"warps", 1}}) {
    if (kDecode.fits(problem, gpu, config)) break;
    if (!pins.find(name)) config.set(name, std::min(config.number(name), value));
  }
  return config;
}

// That a query reads, by the bound or by a window.
std::int64_t most_keys(const Sizes& sizes) {
  return sizes.span != 0 ? std::min(sizes.span, sizes.keys) : sizes.keys;
}

// More heads make longer reads, but cut a long sequence into more parts, all of which one block merges. So
// they suit short rows, large batches and short sequences.
int default_heads(const AttentionProblem& problem) {
  const Variant& v = problem.variant;
  const Sizes& sizes = problem.sizes;
  // With fixed cuts the block's shape decides the bits, so it must suit every batch.
  const std::int64_t columns = v.batch_invariant ? 64 : sizes.batch * v.kv_heads;
  const bool few_rows = sizes.queries * v.group() <= 8;
  int bytes = columns >= 64 ? 512 : 0;
  if (columns >= 512 && few_rows) bytes = columns >= 2048 ? 2048 : 1024;
  if (columns >= 512 && few_rows && most_keys(sizes) <= (columns >= 2048 ? 2048 : 256)) bytes = 4096;
  int heads = 1;
  while (heads < 8 && v.kv_heads % (2 * heads) == 0 && heads * v.key_bytes() < bytes) heads *= 2;
  return heads;
}

// The tiles of rows that a sequence's queries fill, for one KV head.
int row_tiles(const Variant& v, const Settings& s, std::int64_t queries) {
  return ceil_div(static_cast<int>(std::min<std::int64_t>(queries, kDecodeQueries)) * v.group(), s.bm);
}

std::vector<Config> candidates(const AttentionProblem& problem, const Gpu& gpu, const Config& pins) {
  const Variant& v = problem.variant;
  const Sizes& sizes = problem.sizes;
  Config base = defaults_of(kSettings);
  base.set("bn", v.key_bytes() <= 256 ? 32 : 16).set("heads", default_heads(problem));
  const bool tall = sizes.queries * v.group() > kFragmentRows && std::max(v.depth, v.value_depth) <= 128;
  base.set("bm", tall && !v.e4m3_kv() && !bound_by_latency(v, sizes) ? 32 : 16);

  std::vector<Config> configs;
  const auto add = [&](const std::string& changes) {
    configs.push_back(fitted(overlaid(base, Config(changes)), problem, gpu, pins));
  };
  // Dealing out whole sequences is offered only where no lengths can make it slow, as the tuner sees one set.
  const bool free_cuts = problem.partitions == 0 && !pins.find("partitions");
  // Its 8 clusters of 8 must all run at once.
  if (gpu.arch == 90 && gpu.cluster_blocks >= 8 && gpu.sms >= 64 && free_cuts &&
      sizes.batch * v.kv_heads <= 8 && sizes.keys <= 4096)
    add("balance=0 cluster=8 heads=1");
  if (free_cuts && sizes.batch * v.kv_heads >= 512 && most_keys(sizes) <= 256 && !v.batch_invariant) {
    // With a block for each work tile, there is nothing to even out.
    const Settings s = settings_of(base);
    if (sizes.batch * v.kv_heads / s.heads * row_tiles(v, s, sizes.queries) <= gpu.sms)
      add("balance=0 partitions=1");
    add("partitions=1");
  }
  add("");
  if (tall) add(base.number("bm") == 32 ? "bm=16" : "bm=32");
  for (const int heads : {base.number("heads") / 2, base.number("heads") * 2}) {
    if (heads >= 1 && heads <= 8 && v.kv_heads % heads == 0) add(fmt::format("heads={}", heads));
  }
  add("warps=4 heads=1");
  add("stages=3");
  if (free_cuts && most_keys(sizes) <= 1024) add("partitions=1");
  return configs;
}

// The queries of a sequence that a team takes side by side. More follow in rounds, but fewer leave workers
// idle, so a batch-invariant call, whose bound may be a prompt's, goes by its usual sequence.
std::int64_t side_by_side(const Call& call) {
  const Sizes& sizes = call.sizes;
  if (!call.variant.batch_invariant) return sizes.queries;
  if (sizes.queries > kDecodeQueries) return 1;
  return ceil_div(sizes.total_queries, sizes.batch);
}

// `workers` run at once.
std::size_t workspace_bytes(const Variant& v, const Settings& s, int workers) {
  if (!s.balance) return 0;
  // A single team may be larger than the GPU. It shares no tile, but with fixed cuts it still keeps partials.
  const std::size_t most =
      std::max(workers, v.batch_invariant ? v.kv_heads * row_tiles(v, s, kDecodeQueries) : 0);
  return kCounterBytes +
         most * slots_per_team(v.batch_invariant) * layout_of(v, s).slot_floats * sizeof(float);
}

Launch<Call> load(const AttentionProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Settings s = settings_of(config);
  const int workers = gpu.sms * s.blocks * s.warps / s.worker_warps();
  const driver::Kernel kernel = module.kernel(kDecode.kernel.entry, layout_of(problem.variant, s).total);
  const auto run = [=](const Call& call, Stream stream, std::byte* workspace) {
    const Variant& v = call.variant;
    const int partitions = call.args.partitions;
    if (!honours(s, partitions))
      refuse("partitions is {}, but the plan has balance=0; prepare it with that count, or pin balance=1",
             partitions);
    Params params{};
    fill_params(call, params.attention);
    params.counters = reinterpret_cast<u32*>(workspace);
    if (s.balance) params.partials = reinterpret_cast<float*>(workspace + kCounterBytes);
    params.row_tiles = row_tiles(v, s, side_by_side(call));
    const int team_size = v.kv_heads * params.row_tiles;
    const u32 fit = std::max(workers / team_size, 1);
    // A few SMs less still fill the memory bus, and the usual batches then need fewer cuts.
    params.teams = static_cast<int>(8 * std::bit_floor(fit) >= 7 * fit ? std::bit_floor(fit) : fit);
    if (!s.balance) params.teams = std::min(params.teams, params.attention.batch);
    params.partitions = partitions != 0 ? partitions : s.partitions;
    const auto rows = std::min<std::int64_t>(call.sizes.queries * v.group(), s.bm);
    params.step_cost =
        static_cast<float>(s.step_keys() * v.key_bytes()) / static_cast<float>(rows * v.value_depth * 4);
    params.most_queries = call.most_queries;
    const int warps = params.teams * team_size * s.worker_warps();
    kernel.launch({.blocks = {static_cast<u32>(ceil_div(warps, s.warps)), 1, 1},
                   .threads = static_cast<u32>(32 * s.warps),
                   .cluster = static_cast<u32>(s.cluster),
                   .programmatic = true},
                  stream, &params);
  };
  return {run, workspace_bytes(problem.variant, s, workers)};
}

}  // namespace
}  // namespace hotforge::attention::decode

const hotforge::attention::AttentionFamily hotforge::attention::kDecode{
    .name = "decode",
    .kernel = {"templates/attention/decode/kernel.cuh", "hotforge::attention::decode", "attention_decode"},
    .settings = decode::kSettings,
    .architectures = {"cp.async", 80},
    .obstacle = decode_obstacle,
    .candidates = decode::candidates,
    .flaw = decode::flaw,
    .load = decode::load,
};
