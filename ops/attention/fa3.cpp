// The FA3 family: its settings, and which of them can run together.
#include "ops/attention/fa3.h"

#include <fmt/core.h>

#include <numeric>

namespace hotforge::attention::fa3 {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"bm",            &Settings::bm,                 {64, 64 * kMaxConsumers, 64}, "128"},
    {"bn",            &Settings::bn,                 {16, 256, 16},                "128"},
    {"stages",        &Settings::stages,             {1, kMaxStages},              "3"},
    {"swizzle",       &Settings::swizzle,            "32 64 128",                  "128"},
    {"pack",          &Settings::pack,               {1, kMaxPack},                "1"},
    {"q_buffers",     &Settings::q_buffers,          {1, kMaxQBuffers},            "2"},
    {"num_qk_stages", &Settings::num_qk_stages,      {1, kMaxQkStages},            "1"},
    {"scheduler",     &Settings::scheduler,          "transient tiled queued balanced", "queued"},
    {"chain",         &Settings::chain,              {},                           "1"},
    {"pingpong",      &Settings::pingpong,           {},                           "1"},
    {"overlap",       &Settings::early_exponentials, {0, 128, 4},                  "0", "early_exponentials"},
    {"split",         &Settings::split,              {},                           "0"},
    {"store",         &Settings::store,              "tma direct",                 "tma"},
    {"load",          &Settings::load,               "tma gather",                 "tma"},
};
// clang-format on

// The keys in one TMA copy; 0 if they are gathered.
int box_of(const AttentionProblem& problem, const Settings& s) {
  if (s.load == Load::gather) return 0;
  if (problem.variant.page == 0) return s.bn;
  // Tiles start on a box, so a small one wastes less where a window begins.
  return std::gcd(std::gcd(problem.variant.page, s.bn), problem.sizes.span != 0 ? 32 : s.bn);
}

std::string flaw(const AttentionProblem& problem, const Gpu& gpu, const Config& config) {
  const Variant& v = problem.variant;
  const Settings s = settings_of(config);
  const bool direct = s.store == Store::direct;
  if (v.group() % s.pack != 0)
    return fmt::format("pack is {}; use a divisor of the group, {}", s.pack, v.group());
  if (box_of(problem, s) % kLeastBox != 0) return fmt::format("pages of {} keys need load=gather", v.page);
  if (!direct && v.out_dtype == DType::f32) return "fp32 output needs store=direct";
  if (2 * s.early_exponentials > s.bn)
    return fmt::format("overlap is {}; use at most half of bn, {}", s.early_exponentials, s.bn);
  if (v.e4m3_kv() && s.swizzle != 128) return "an e4m3 cache needs swizzle=128";
  if (v.sliced() && (s.scheduler != Scheduler::balanced || !direct))
    return fmt::format("a V of depth {} needs scheduler=balanced and store=direct", v.value_depth);
  if (s.split && v.batch_invariant) return "batch_invariant needs split=0";
  if (s.chain && !direct && s.q_buffers == 1) return "chain=1 needs store=direct or a second Q buffer";
  const Layout layout = layout_of(problem, s);
  if (const int panels = layout.q_tile.panels(size_of(v.q_dtype) * v.depth); panels % s.num_qk_stages != 0)
    return fmt::format("num_qk_stages is {}; use a divisor of Q's {} panels", s.num_qk_stages, panels);
  if (std::string reason = shared_memory_flaw(gpu, layout.total); !reason.empty()) return reason;
  return register_flaw(layout.consumer_registers - spare_registers(problem, s), layout.consumer_registers);
}

void source(const AttentionProblem& problem, const Gpu& /*gpu*/, const Config& config, SourceWriter& writer) {
  const Variant& v = problem.variant;
  const Settings s = settings_of(config);
  const Layout layout = layout_of(problem, s);
  const int last_steps = (layout.qk_steps - 1) % layout.qk_stage_steps + 1;
  const int last_columns = (round_up(v.slice_depth(), 16) - 1) % layout.value_columns + 1;
  const DType weights = v.e4m3_kv() ? DType::f16 : v.dtype;
  writer.constant("int", "kBox", std::to_string(box_of(problem, s)));
  if (s.split) writer.entry(kCombineEntry, "Combiner");
  writer.wgmma({{v.q_dtype, s.bn, layout.qk_stage_steps},
                {v.q_dtype, s.bn, last_steps},
                {weights, layout.value_columns, s.bn / 16},
                {weights, last_columns, s.bn / 16}});
}

}  // namespace

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

Layout layout_of(const AttentionProblem& problem, const Settings& settings) {
  const Variant& v = problem.variant;
  return layout_of(settings, {v.depth, v.slice_depth(), size_of(v.q_dtype), size_of(v.kv_dtype)}, v.page != 0,
                   box_of(problem, settings));
}

int spare_registers(const AttentionProblem& problem, const Settings& s) {
  constexpr int kBookkeeping = 20;
  const int tiles = s.bn / 2 + s.bn / 4 + round_up(problem.variant.slice_depth(), 16) / 2;
  return layout_of(problem, s).consumer_registers - kBookkeeping - tiles;
}

}  // namespace hotforge::attention::fa3

const hotforge::attention::AttentionFamily hotforge::attention::kFa3{
    .name = "fa3",
    .kernel = {"templates/attention/sm90/kernel.cuh", "hotforge::attention::fa3", "attention_fa3"},
    .settings = fa3::kSettings,
    .architectures = {.feature = "wgmma", .least = 90, .and_later = false},
    .obstacle = prefill_obstacle,
    .candidates = fa3::candidates,
    .flaw = fa3::flaw,
    .source = fa3::source,
    .load = fa3::load,
};
