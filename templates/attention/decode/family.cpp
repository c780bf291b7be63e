// The decode family: its configs, its source and its launch.
#include "templates/attention/decode/family.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace hotforge::attention::decode {
namespace {

// Of a thread's 255 registers, what queries, scores and the output may take.
constexpr int kTileRegisters = 208;

Settings settings_of(const Variant& v, const Config& config) {
  return {.bm = config.number("bm"),
          .bn = config.number("bn"),
          .stages = config.number("stages"),
          .warps = config.number("warps"),
          .warp_split_k = config.number("warp_split_k") != 0,
          .heads = config.number("heads"),
          .balance = config.number("balance") != 0,
          .cluster = config.number("cluster"),
          .fixed_cuts = v.batch_invariant};
}

Layout layout_of(const Variant& v, const Settings& s) {
  return layout_of(s, v.depth, v.value_depth, size_of(v.kv_dtype()), v.page);
}

int key_bytes(const Variant& v) { return (v.depth + v.value_depth) * size_of(v.kv_dtype()); }

// Without balancing, a sequence has one part for each block of the cluster.
bool honours(const Settings& s, int partitions) {
  return s.balance || partitions == 0 || (partitions == 1 && s.cluster == 1);
}

std::string obstacle(const AttentionProblem& problem, const Gpu& gpu) {
  if (gpu.arch < 80) return fmt::format("cp.async needs SM80, and this GPU is SM{}", gpu.arch);
  return tensor_core_obstacle(problem.compiled());
}

std::string flaw(const AttentionProblem& problem, const Gpu& gpu, const Config& config) {
  std::string reason = first_flaw({
      unless_one_of(config, "bm", {"16", "32"}),
      unless_one_of(config, "bn", {"16", "32", "64"}),
      unless_in_range(config, "stages", 2, kMaxStages),
      unless_in_range(config, "warps", 1, 8),
      unless_one_of(config, "heads", {"1", "2", "4", "8"}),
      unless_in_range(config, "warp_split_k", 0, 1),
      unless_in_range(config, "balance", 0, 1),
      unless_one_of(config, "cluster", {"1", "2", "4", "8", "16"}),
      unless_in_range(config, "blocks", 1, 4),
      unless_in_range(config, "partitions", 0, kMaxPartitions),
  });
  if (!reason.empty()) return reason;
  const Settings s = settings_of(problem.compiled(), config);
  const Layout layout = layout_of(problem.compiled(), s);
  if (s.cluster > 1 && gpu.arch < 90)
    return fmt::format("clusters need SM90, and this GPU is SM{}", gpu.arch);
  if (s.cluster > gpu.cluster_blocks)
    return fmt::format("cluster is {}, and this context's SMs allow {}", s.cluster, gpu.cluster_blocks);
  if (s.cluster > 1 && (s.balance || !s.warp_split_k || s.heads > 1))
    return "a cluster needs balance=0, warp_split_k=1 and heads=1";
  for (const int partitions : {config.number("partitions"), problem.scenario().partitions}) {
    if (!honours(s, partitions)) return fmt::format("partitions is {}; that needs balance=1", partitions);
  }
  if (s.heads > 1 && !s.warp_split_k) return "heads above 1 needs warp_split_k=1";
  if (s.warps % s.heads != 0 || problem.compiled().kv_heads % s.heads != 0)
    return fmt::format("heads is {}; use a divisor of warps and of the {} KV heads", s.heads,
                       problem.compiled().kv_heads);
  const int bytes = layout.total;
  if (gpu.blocks_that_fit(bytes) < config.number("blocks")) {
    return fmt::format("{} blocks need {} bytes of shared memory each, and an SM has {}",
                       config.number("blocks"), bytes, gpu.shared_bytes);
  }
  const int registers = layout.tile_registers;
  if (registers > kTileRegisters) {
    return fmt::format("its tiles need {} registers a thread, and the limit is {}", registers,
                       kTileRegisters);
  }
  return {};
}

// Lays the pins over a guess, and gives up what does not fit.
Config fitted(Config config, const AttentionProblem& problem, const Gpu& gpu, const Config& pins) {
  const auto above_one = [&](std::string_view name) { return pins.find(name).value_or("1") != "1"; };
  if (above_one("cluster")) config.set("balance", 0).set("heads", 1);
  if (pins.find("warp_split_k") == "0") config.set("cluster", 1).set("heads", 1);
  if (pins.find("balance") == "1" || above_one("heads")) config.set("cluster", 1);
  for (const auto& [name, value] : pins.entries()) {
    if (config.find(name)) config.set(name, value);
  }
  // A smaller block frees no registers.
  const Config least = Config(config).set("stages", 2).set("warps", 1).set("heads", 1);
  if (!pins.find("bn") && !flaw(problem, gpu, least).empty()) config.set("bn", 16);
  for (const auto& [name, value] : {std::pair{"stages", 2},
                                    {"warps", 4},
                                    {"heads", 4},
                                    {"warps", 2},
                                    {"heads", 2},
                                    {"heads", 1},
                                    {"bn", 16},
                                    {"bm", 16},
                                    {"warps", 1}}) {
    if (flaw(problem, gpu, config).empty()) break;
    if (!pins.find(name)) config.set(name, std::min(config.number(name), value));
  }
  return config;
}

// More heads make longer reads, but cut a long sequence into more parts, all of which one block merges. So
// they suit short rows, large batches and short sequences.
int default_heads(const AttentionProblem& problem) {
  const Variant& v = problem.compiled();
  const Sizes& sizes = problem.sizes();
  // With fixed cuts the block's shape decides the bits, so it must suit every batch.
  const std::int64_t columns = v.batch_invariant ? 64 : sizes.batch * v.kv_heads;
  const bool few_rows = sizes.queries * v.group() <= 8;
  int bytes = columns >= 64 ? 512 : 0;
  if (columns >= 512 && few_rows) bytes = columns >= 2048 && sizes.keys <= 2048 ? 4096 : 1024;
  int heads = 1;
  while (heads < 8 && v.kv_heads % (2 * heads) == 0 && heads * key_bytes(v) < bytes) heads *= 2;
  return heads;
}

std::vector<Config> candidates(const AttentionProblem& problem, const Gpu& gpu, const Config& pins) {
  const Variant& v = problem.compiled();
  const Sizes& sizes = problem.sizes();
  Config base("stages=2 warps=8 warp_split_k=1 blocks=1 partitions=0 balance=1 cluster=1");
  base.set("bn", key_bytes(v) <= 256 ? 32 : 16).set("heads", default_heads(problem));
  base.set("bm", sizes.queries * v.group() > kFragmentRows ? most_rows(v) : kFragmentRows);

  std::vector<Config> configs;
  const auto add = [&](const std::string& changes) {
    Config config = base;
    const Config parsed(changes);
    for (const auto& [name, value] : parsed.entries()) config.set(name, value);
    configs.push_back(fitted(config, problem, gpu, pins));
  };
  // Dealing out whole sequences is offered only where no lengths can make it slow, as the tuner sees one set.
  const bool free_cuts = problem.scenario().partitions == 0 && !pins.find("partitions");
  // Its 8 clusters of 8 must all run at once.
  if (gpu.arch == 90 && gpu.cluster_blocks >= 8 && gpu.sms >= 64 && free_cuts &&
      sizes.batch * v.kv_heads <= 8 && sizes.keys <= 4096)
    add("balance=0 cluster=8 heads=1");
  add("");
  for (const int heads : {base.number("heads") / 2, base.number("heads") * 2}) {
    if (heads >= 1 && heads <= 8 && v.kv_heads % heads == 0) add(fmt::format("heads={}", heads));
  }
  add("warps=4 heads=1");
  add("stages=3");
  if (free_cuts && sizes.keys <= 1024) add("partitions=1");
  return configs;
}

jit::Source source(const AttentionProblem& problem, const Gpu& /*gpu*/, const Config& config) {
  return write_variant("attention_decode", problem)
      .include("templates/attention/decode/layout.cuh")
      .declare(declaration(problem.compiled(), config))
      .finish("templates/attention/decode/kernel.cuh");
}

std::unique_ptr<Launcher> launcher(const AttentionProblem& problem, const Gpu& gpu, const Config& config,
                                   const driver::Module& module) {
  return std::make_unique<DecodeLauncher>(problem.compiled(), config, gpu, module);
}

}  // namespace

int most_rows(const Variant& variant) {
  return std::max(variant.depth, variant.value_depth) <= 128 ? 32 : 16;
}

std::string declaration(const Variant& variant, const Config& config) {
  const Settings s = settings_of(variant, config);
  return fmt::format(
      "namespace decode {{\nconstexpr Settings kSettings{{\n"
      "    .bm = {}, .bn = {}, .stages = {}, .warps = {}, .warp_split_k = {}, .heads = {},\n    .balance = "
      "{}, .cluster = {}, "
      ".fixed_cuts = {}}};\n}}",
      s.bm, s.bn, s.stages, s.warps, s.warp_split_k, s.heads, s.balance, s.cluster, s.fixed_cuts);
}

DecodeLauncher::DecodeLauncher(const Variant& variant, const Config& config, const Gpu& gpu,
                               const driver::Module& module)
    : variant_(variant),
      settings_(settings_of(variant, config)),
      layout_(layout_of(variant, settings_)),
      partitions_(config.number("partitions")),
      workers_(gpu.sms * config.number("blocks") * settings_.warps / settings_.worker_warps()),
      kernel_(module.kernel("attention_decode", layout_.total)),
      programmatic_(gpu.arch >= 90) {}

int DecodeLauncher::spread_for(std::int64_t queries) const {
  return ceil_div(static_cast<int>(std::min<std::int64_t>(queries, kDecodeQueries)) * variant_.group(),
                  settings_.bm);
}

std::size_t DecodeLauncher::workspace_bytes() const {
  if (!settings_.balance) return 0;
  // A single team may be larger than the GPU. It shares no item, but with fixed cuts it still keeps partials.
  const std::size_t workers =
      std::max(workers_, settings_.fixed_cuts ? variant_.kv_heads * spread_for(kDecodeQueries) : 0);
  return kCounterBytes + workers * slots_per_team(settings_.fixed_cuts) * layout_.slot_floats * sizeof(float);
}

void DecodeLauncher::launch(const AttentionArgs& args, Stream stream, std::byte* workspace) const {
  const Call call = check_call(args, variant_);
  if (!call.empty()) launch(args, call, kMaxLength, stream, workspace);
}

void DecodeLauncher::launch(const AttentionArgs& args, const Call& call, int most_queries, Stream stream,
                            std::byte* workspace) const {
  if (!honours(settings_, args.partitions)) {
    refuse("partitions is {}, but the plan has balance=0; prepare it with that count, or pin balance=1",
           args.partitions);
  }
  Params params{};
  fill_params(args, call, params.attention);
  params.counters = reinterpret_cast<u32*>(workspace);
  if (settings_.balance) params.partials = reinterpret_cast<float*>(workspace + kCounterBytes);
  params.spread = spread_for(call.sizes.queries);
  const int columns = variant_.kv_heads * params.spread;
  const u32 fit = std::max(workers_ / columns, 1);
  // A few SMs less still fill the memory bus, and the usual batches then need fewer cuts.
  params.teams = static_cast<int>(8 * std::bit_floor(fit) >= 7 * fit ? std::bit_floor(fit) : fit);
  if (!settings_.balance) params.teams = std::min(params.teams, params.attention.batch);
  params.partitions = args.partitions != 0 ? args.partitions : partitions_;
  const auto rows = std::min<std::int64_t>(call.sizes.queries * variant_.group(), settings_.bm);
  params.step_worth = static_cast<float>(settings_.step_keys() * key_bytes(variant_)) /
                      static_cast<float>(rows * variant_.value_depth * 4);
  params.most_queries = most_queries;
  const int warps = params.teams * columns * settings_.worker_warps();
  kernel_.launch({.blocks = {static_cast<u32>(ceil_div(warps, settings_.warps)), 1, 1},
                  .threads = static_cast<u32>(32 * settings_.warps),
                  .cluster = static_cast<u32>(settings_.cluster),
                  .programmatic = programmatic_},
                 stream, &params);
}

}  // namespace hotforge::attention::decode

namespace hotforge::attention {

const AttentionFamily kDecodeFamily{"decode",     decode::obstacle, decode::candidates,
                                    decode::flaw, decode::source,   decode::launcher};

}  // namespace hotforge::attention
