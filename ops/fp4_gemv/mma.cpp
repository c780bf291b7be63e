// The mma family: its configs and its launch.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "ops/fp4_gemv/operation.h"
#include "templates/fp4_gemv/mma/layout.cuh"

namespace hotforge::gemv::mma {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kMaxSplits = 1024;
// What a thread needs besides the activations that it holds.
constexpr int kWorkingRegisters = 62;
// What an SM should have in flight. Past this its loads only queue, and more is left to decode after the
// last byte has come.
constexpr int kUnitsInFlight = 16;

// clang-format off
const Setting kSettings[] = {
    {"warps",       &Settings::warps,       {1, kMaxWarps},     "8"},
    {"splits",      &Settings::splits,      {1, kMaxSplits},    "1"},
    {"stages",      &Settings::stages,      {1, 8},             "2"},
    {"batch",       &Settings::batch,       {1, kMaxBatch},     "1"},
    {"blocks",      &Settings::blocks,      {1, 8},             "1"},
    {"activations", &Settings::activations, "registers shared", "shared"},
    {"overlap",     &Settings::next_launch, {},                 "0", "next_launch"},
};
// clang-format on

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

Layout layout_of(const GemvProblem& problem, const Settings& s) {
  return layout_of(s, problem.variant.tokens, problem.variant.k);
}

int all_slabs(const GemvProblem& problem) { return ceil_div(problem.variant.k, kSlab); }
int all_tiles(const GemvProblem& problem) { return std::max(ceil_div(problem.variant.n, kTileRows), 1); }

std::string flaw(const GemvProblem& problem, const Gpu& gpu, const Config& config) {
  const Settings s = settings_of(config);
  const Layout layout = layout_of(problem, s);
  if (const std::string reason = shared_memory_flaw(gpu, layout.total(), s.resident()); !reason.empty())
    return reason + "; raise splits";
  // Each quarter of an SM has 512 registers a lane, which it hands out in eights.
  return register_flaw(kWorkingRegisters + (layout.held ? layout.slabs * ceil_div(layout.tokens, 8) * 32 : 0),
                       std::min(kThreadRegisters, 512 / ceil_div(s.resident() * s.warps, 4) / 8 * 8));
}

// How many times `units` comes nearest to kUnitsInFlight.
int times_to_fill(int units) { return std::clamp((kUnitsInFlight + units / 2) / units, 1, 8); }

// How many tiles one wave of blocks takes.
int tiles_at_once(const GemvProblem& problem, const Gpu& gpu, const Settings& s) {
  return std::clamp(gpu.sms * s.blocks / s.splits, 1, all_tiles(problem));
}

// A time, counted in the units that the busiest of an SM's four schedulers decodes: each takes about as long
// as its bytes do. The rest is the join, and the trip of its sums to memory and back.
double estimate(const GemvProblem& problem, const Gpu& gpu, const Settings& s) {
  const int tiles = ceil_div(all_tiles(problem), tiles_at_once(problem, gpu, s));
  const double units = 1.0 * tiles * layout_of(problem, s).slabs * ceil_div(s.blocks * s.warps, 4);
  const double sums = 8.0 * s.splits * problem.variant.tokens * problem.variant.n;
  return s.splits == 1 ? units : 1.03 * units + 5 + sums / (4 * gpu.sms * kUnitBytes);
}

// The config that leaves the fewest warps idle within these limits. It may have a flaw.
Config fitted(const GemvProblem& problem, const Gpu& gpu, const Config& pins, int splits, int most_warps,
              int most_blocks) {
  const int slabs = ceil_div(all_slabs(problem), splits);
  const int warps = pinned_or(pins, "warps", kMaxWarps, ceil_div(slabs, ceil_div(slabs, most_warps)));
  const int busy = ceil_div(std::min(all_tiles(problem), 8 * gpu.sms) * splits, gpu.sms);
  Config config = defaults_of(kSettings);
  config.set("splits", splits).set("warps", warps).set("batch", ceil_div(kMaxBatch, problem.variant.tokens));
  for (int blocks = std::min({times_to_fill(warps), most_blocks, busy}); blocks > 0; --blocks) {
    config.set("blocks", blocks).set("stages", std::min(times_to_fill(warps * blocks), 2));
    for (const bool held : {problem.variant.tokens >= 8 && slabs <= warps, false}) {
      config.set("activations", held ? "registers" : "shared");
      config = overlaid(config, pins);
      if (kMma.fits(problem, gpu, config)) return config;
    }
  }
  return config;
}

std::vector<Config> candidates(const GemvProblem& problem, const Gpu& gpu, const Config& pins) {
  if (is_outclassed(problem, pins)) return {};
  constexpr std::size_t kConsidered = 20;
  constexpr std::size_t kKept = 4;
  const int fewest =
      pinned_or(pins, "splits", kMaxSplits,
                1 + all_slabs(problem) * problem.variant.tokens * 2 * kSlab / gpu.shared_bytes);
  const int most = pinned_or(pins, "splits", kMaxSplits, std::min(all_slabs(problem), kMaxSplits));
  std::multimap<double, Config> by_time;
  for (int splits = fewest; splits <= most && by_time.size() < kConsidered; ++splits) {
    for (const auto& [warps, blocks] : {std::pair(16, 8), {8, 8}, {8, 1}}) {
      const Config config = fitted(problem, gpu, pins, splits, warps, blocks);
      if (kMma.fits(problem, gpu, config))
        by_time.emplace(estimate(problem, gpu, settings_of(config)), config);
    }
  }
  // Its flaw tells the caller what is wrong with the pins.
  if (by_time.empty()) return {fitted(problem, gpu, pins, fewest, 16, 1)};

  std::vector<Config> configs;
  for (const auto& [time, config] : by_time) {
    const bool near = configs.size() < kKept && time <= 1.25 * by_time.begin()->first;
    if (near && std::find(configs.begin(), configs.end(), config) == configs.end()) configs.push_back(config);
  }
  const Config best = configs.front();
  configs.push_back(Config(best).set("stages", best.number("stages") + 1));
  // At 16 tokens decoding takes about as long as reading, so which wins depends on the card's clocks.
  if (problem.variant.tokens == kMaxTokens) {
    configs.push_back(Config(best).set("batch", kMaxBatch));
    configs.push_back(Config(best).set("batch", 4).set("stages", best.number("stages") + 1));
  }
  if (problem.constant_weights && gpu.arch >= 90) configs.push_back(Config(best).set("overlap", 1));
  return configs;
}

constexpr const char* kJoin = "fp4_gemv_join";

// A launch that overlaps another puts its blocks wherever there is room first. Padding leaves room for no
// more than the resident ones, or some SMs would get twice the work and others none.
int shared_bytes(const GemvProblem& problem, const Gpu& gpu, const Settings& s) {
  return std::max(layout_of(problem, s).total(),
                  gpu.arch >= 90 ? (gpu.shared_bytes + 1024) / (s.resident() + 1) : 0);
}

Launch<Call> load(const GemvProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Variant v = problem.variant;
  const Settings s = settings_of(config);
  const int tiles = tiles_at_once(problem, gpu, s);
  const bool split = s.splits > 1;
  const driver::Kernel kernel = module.kernel(kMma.kernel.entry, shared_bytes(problem, gpu, s));
  const driver::Kernel join = module.kernel(kJoin);
  const auto run = [=](const Call& call, Stream stream, std::byte* workspace) {
    Params params = params_of(call.args);
    params.row_step = tiles * kTileRows;
    if (split) params.partials = reinterpret_cast<float*>(workspace + kCounterBytes);
    const unsigned blocks = tiles * s.splits;
    const unsigned threads = 32 * s.warps;
    // The workspace holds one tile of tokens.
    for_each_run(params, v.tokens, split ? 1 : kMaxGridZ, [&](unsigned token_tiles) {
      kernel.launch({{blocks, 1, token_tiles}, threads, 1, true}, stream, &params);
      if (!split) return;
      const unsigned across = ceil_div(v.n, kJoinThreads);
      const unsigned tokens = params.end_token - params.first_token;
      join.launch({{across, tokens, 1}, kJoinThreads, 1, true}, stream, &params);
    });
  };
  return {run, split ? kCounterBytes + sizeof(float) * s.splits * v.tokens * v.n : 0};
}

}  // namespace
}  // namespace hotforge::gemv::mma

const hotforge::gemv::GemvFamily hotforge::gemv::kMma{
    .name = "mma",
    .kernel = {"templates/fp4_gemv/mma/kernel.cuh", "hotforge::gemv::mma", "fp4_gemv_mma"},
    .settings = mma::kSettings,
    .architectures = {"cp.async", 80},
    .role = Role::rival,
    .obstacle = [](const GemvProblem& problem) -> std::string {
      return problem.variant.k == 0 ? "K is 0" : "";
    },
    .candidates = mma::candidates,
    .flaw = mma::flaw,
    .source = [](const GemvProblem&, const Gpu&, const Config&,
                 SourceWriter& writer) { writer.entry(mma::kJoin, "Join"); },
    .load = mma::load,
};
