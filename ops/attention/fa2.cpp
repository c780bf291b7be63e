// The FA2 family: its configs and its launch.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "ops/attention/operation.h"
#include "templates/attention/sm80/layout.cuh"

namespace hotforge::attention::fa2 {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"bm",          &Settings::bm,          {32, 256, 32}, "64"},
    {"bn",          &Settings::bn,          {16, 256, 16}, "32"},
    {"warp_rows",   &Settings::warp_rows,   "16 32",       "16"},
    {"stages",      &Settings::stages,      {1, 2},        "2"},
    {"pack",        &Settings::pack,        {1, kMaxPack}, "1"},
    {"q_registers", &Settings::q_registers, {},            "0"},
};
// clang-format on

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

Layout layout_of(const Variant& v, const Settings& s) {
  return layout_of(s, v.depth, v.slice_depth(), v.e4m3_kv());
}

// Registers that a thread's accumulators and queries take.
int tile_registers(const Variant& v, const Settings& s) {
  const int queries = s.q_registers ? round_up(v.depth, 16) / 4 : 0;
  return s.warp_rows / 16 * (s.bn / 2 + round_up(v.slice_depth(), 16) / 2 + queries);
}
// The rest of the kernel needs at least the first count. With the second it is safe from spills.
constexpr int kSpareRegisters = 56;
constexpr int kAmpleRegisters = 76;

std::string flaw(const AttentionProblem& problem, const Gpu& gpu, const Config& config) {
  const Variant& v = problem.variant;
  const Settings s = settings_of(config);
  if (v.group() % s.pack != 0 || s.pack > s.bm) {
    return fmt::format("pack is {}; use a divisor of the group, {}, up to bm", s.pack, v.group());
  }
  const Layout layout = layout_of(v, s);
  if (layout.threads % 64 != 0) return fmt::format("bm is {}; use a multiple of twice warp_rows", s.bm);
  if (std::string reason = shared_memory_flaw(gpu, layout.total); !reason.empty()) return reason;
  return register_flaw(tile_registers(v, s) + kSpareRegisters,
                       std::min(65536 / round_up(layout.threads, 128), kThreadRegisters));
}

// Tiles to try, best first where there is plenty of work and of shared memory.
std::vector<const char*> ideas_for(const Variant& v) {
  if (v.depth > 256)
    return {"bm=128 bn=32 stages=1", "bm=64 bn=32 stages=1", "bm=64 bn=16 stages=1", "bm=32 bn=16 stages=1"};
  if (v.value_depth > 128) {
    return {"bm=64 bn=64 stages=1",  "bm=128 bn=80", "bm=128 bn=64",        "bm=128 bn=64 stages=1",
            "bm=128 bn=32 stages=1", "bm=64 bn=32",  "bm=64 bn=32 stages=1"};
  }
  if (v.value_depth > 64) {
    return {"bm=128 bn=64 warp_rows=32",          "bm=128 bn=48 warp_rows=32",
            "bm=128 bn=64 warp_rows=32 stages=1", "bm=128 bn=48 warp_rows=32 stages=1",
            "bm=128 bn=32 warp_rows=32",          "bm=128 bn=32 warp_rows=32 stages=1",
            "bm=64 bn=64 q_registers=1",          "bm=64 bn=64 q_registers=1 stages=1"};
  }
  return {"bm=128 bn=64 warp_rows=32 q_registers=1",
          "bm=128 bn=96 warp_rows=32",
          "bm=128 bn=128 warp_rows=32 stages=1",
          "bm=128 bn=48 warp_rows=32 q_registers=1",
          "bm=64 bn=64 q_registers=1",
          "bm=64 bn=48 q_registers=1"};
}

// What is likely to slow a config that can run, worst first.
std::array<bool, 4> handicaps(const AttentionProblem& problem, const Gpu& gpu, const Settings& s) {
  const Variant& v = problem.variant;
  const Layout layout = layout_of(v, s);
  const Sizes& sizes = problem.sizes;
  const std::int64_t blocks = sizes.total_queries * v.heads / s.bm;
  const bool may_spill = tile_registers(v, s) + kAmpleRegisters > kThreadRegisters;
  const bool too_tall = s.bm > 64 && (sizes.queries * s.pack <= 64 || blocks < gpu.sms);
  // One warp's softmax must run under another's products, in each quarter of an SM.
  const bool too_few_warps = blocks > gpu.sms && gpu.blocks_that_fit(layout.total) * layout.threads < 256;
  // Under a short window, much of a wide tile is hidden.
  const int span = reach_of(problem.mask).span();
  const bool too_wide = span != 0 && span <= 256 && s.bn > 48;
  return {may_spill, too_tall, too_few_warps, too_wide};
}

std::vector<Config> candidates(const AttentionProblem& problem, const Gpu& gpu, const Config& pins) {
  const auto config_of = [&](const char* idea) {
    Config config = overlaid(overlaid(defaults_of(kSettings), Config(idea)), pins);
    return pins.find("pack") ? config : config.set("pack", best_pack(problem, config.number("bm")));
  };
  std::vector<Config> configs;
  for (const char* idea : ideas_for(problem.variant)) {
    if (Config config = config_of(idea); kFa2.fits(problem, gpu, config))
      configs.push_back(std::move(config));
  }
  // The least demanding tile either fits, or has the flaw that the pins are to blame for.
  if (configs.empty()) return {config_of("stages=1")};
  std::stable_sort(configs.begin(), configs.end(), [&](const Config& a, const Config& b) {
    return handicaps(problem, gpu, settings_of(a)) < handicaps(problem, gpu, settings_of(b));
  });
  return configs;
}

Launch<Call> load(const AttentionProblem& problem, const Gpu& /*gpu*/, const Config& config,
                  const driver::Module& module) {
  const Layout layout = layout_of(problem.variant, settings_of(config));
  const driver::Kernel kernel = module.kernel(kFa2.kernel.entry, layout.total);
  return {[=](const Call& call, Stream stream, std::byte* /*workspace*/) {
    Params params{};
    fill_params(call, params.attention);
    params.schedule = schedule_for(call.variant, layout.tiling, params.attention, call.sizes);
    kernel.launch(
        {.blocks = {params.schedule.work_tiles, static_cast<u32>(slices_of(call.variant.value_depth)), 1},
         .threads = static_cast<u32>(layout.threads),
         .programmatic = true},
        stream, &params);
  }};
}

}  // namespace
}  // namespace hotforge::attention::fa2

const hotforge::attention::AttentionFamily hotforge::attention::kFa2{
    .name = "fa2",
    .kernel = {"templates/attention/sm80/kernel.cuh", "hotforge::attention::fa2", "attention_fa2"},
    .settings = fa2::kSettings,
    .architectures = {"cp.async", 80},
    .obstacle = prefill_obstacle,
    .candidates = fa2::candidates,
    .flaw = fa2::flaw,
    .load = fa2::load,
};
