// The wgmma family's configs. None of its settings changes a batch-invariant result.
#include <algorithm>

#include "ops/latent_attention/operation.h"
#include "templates/latent_attention/sm90/layout.cuh"

namespace hotforge::latent::wgmma {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"stages",      &Settings::stages,      {2, kMaxStages}, "2"},
    {"prefetch",    &Settings::prefetch,    {},              "1"},
    {"lag",         &Settings::lag,         {},              "1"},
    {"least_share", &Settings::least_share, {1, 64},         "1", kHostOnly},
};
// clang-format on

int shared_bytes(const Variant& v, const Config& config) { return Layout{v.depth, config.number("stages")}.total(); }

std::string flaw(const LatentProblem& problem, const Gpu& gpu, const Config& config) {
  return shared_memory_flaw(gpu, shared_bytes(problem.variant, config));
}

std::vector<Config> candidates(const LatentProblem& problem, const Gpu& /*gpu*/, const Config& /*pins*/) {
  const Variant& v = problem.variant;
  Config usual = defaults_of(kSettings);
  // An 8-bit tile must land and be widened in the time of one, so its stage cannot be freed late.
  const bool narrow = v.kv_dtype != v.dtype;
  usual.set("stages", v.value_depth == 256 ? 4 : 2).set("prefetch", narrow ? 1 : 0).set("lag", narrow ? 0 : 1);
  return {usual, Config(usual).set("prefetch", narrow ? 0 : 1), Config(usual).set("lag", narrow ? 1 : 0),
          Config(usual).set("least_share", 2)};
}

void source(const LatentProblem& problem, const Gpu& gpu, const Config& config, SourceWriter& writer) {
  const Variant& v = problem.variant;
  const int half = v.value_depth / 2;
  write_combiner(problem, gpu, config, writer);
  writer.wgmma({{v.dtype, kTiling.keys, half / 16},
                {v.dtype, kTiling.keys, (v.depth - half) / 16},
                {v.dtype, half, kTiling.keys / 16}});
}

Launch<Call> load(const LatentProblem& problem, const Gpu& gpu, const Config& config, const driver::Module& module) {
  const Variant& v = problem.variant;
  return launch_of(kWgmma, v, {kTiling, kBlockThreads, shared_bytes(v, config), gpu.sms, config.number("least_share")}, module);
}

}  // namespace
}  // namespace hotforge::latent::wgmma

const hotforge::latent::LatentFamily hotforge::latent::kWgmma{
    .name = "wgmma",
    .kernel = {"templates/latent_attention/sm90/kernel.cuh", "hotforge::latent::wgmma", "latent_wgmma"},
    .settings = wgmma::kSettings,
    .architectures = {.feature = "wgmma", .least = 90, .and_later = false},
    .candidates = wgmma::candidates,
    .flaw = wgmma::flaw,
    .source = wgmma::source,
    .load = wgmma::load,
};
