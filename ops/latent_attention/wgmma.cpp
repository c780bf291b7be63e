// The wgmma family's configs. None of its settings changes a batch-invariant result.
#include <algorithm>

#include "ops/latent_attention/operation.h"
#include "templates/latent_attention/sm90/layout.cuh"

namespace hotforge::latent::wgmma {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"stages",      &Settings::stages,      {2, kMaxStages}, "2"},
    {"tma",         &Settings::tma,         {},              "0"},
    {"streaming",   &Settings::streaming,   {},              "0"},
    {"lag",         &Settings::lag,         {},              "1"},
    {"least_share", &Settings::least_share, {1, 64},         "1", kHostOnly},
};
// clang-format on

int shared_bytes(const Variant& v, const Config& config) {
  return Layout{v.depth, config.number("stages")}.total();
}

bool can_use_tma(const Variant& v) { return !v.sparse && v.kv_dtype == v.dtype; }

std::string flaw(const LatentProblem& problem, const Gpu& gpu, const Config& config) {
  if (config.number("tma") != 0 && !can_use_tma(problem.variant))
    return "tma=1 needs a 16-bit cache and no indices";
  return shared_memory_flaw(gpu, shared_bytes(problem.variant, config));
}

std::vector<Config> candidates(const LatentProblem& problem, const Gpu& /*gpu*/, const Config& /*pins*/) {
  const Variant& v = problem.variant;
  Config usual = defaults_of(kSettings);
  usual.set("stages", v.value_depth == 256 ? 4 : 2).set("tma", can_use_tma(v) ? 1 : 0);
  usual.set("streaming", can_use_tma(v) && problem.sizes.queries * v.heads <= kTiling.rows ? 1 : 0);
  // Freeing half of a stage late pays only where its rows come from L2, and need no widening.
  usual.set("lag", v.sparse && v.kv_dtype == v.dtype ? 1 : 0);
  const auto toggled = [&](const char* name) { return Config(usual).set(name, 1 - usual.number(name)); };
  std::vector<Config> configs{usual, toggled("lag"), Config(usual).set("least_share", 2)};
  if (can_use_tma(v)) configs.push_back(toggled("streaming"));
  return configs;
}

void source(const LatentProblem& problem, const Gpu& gpu, const Config& config, SourceWriter& writer) {
  const Variant& v = problem.variant;
  const int half = v.value_depth / 2;
  write_combiner(problem, gpu, config, writer);
  writer.wgmma({{v.dtype, kTiling.keys, half / 16},
                {v.dtype, kTiling.keys, (v.depth - half) / 16},
                {v.dtype, half, kTiling.keys / 16}});
}

Launch<Call> load(const LatentProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Variant& v = problem.variant;
  return launch_of(kWgmma, v,
                   {kTiling, kBlockThreads, shared_bytes(v, config), gpu.sms, config.number("least_share"),
                    config.number("tma") * kBoxKeys},
                   module);
}

}  // namespace
}  // namespace hotforge::latent::wgmma

const hotforge::latent::LatentFamily hotforge::latent::kWgmma{
    .name = "wgmma",
    .kernel = {"templates/latent_attention/sm90/kernel.cuh", "hotforge::latent::wgmma", "latent_wgmma"},
    .settings = wgmma::kSettings,
    .architectures = {.feature = "wgmma", .least = 90, .and_later = false},
    .role = Role::rival,
    .candidates = wgmma::candidates,
    .flaw = wgmma::flaw,
    .source = wgmma::source,
    .load = wgmma::load,
};
