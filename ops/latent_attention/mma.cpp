// The mma family's configs. None of its settings changes a batch-invariant result.
#include "ops/latent_attention/operation.h"
#include "templates/latent_attention/sm80/layout.cuh"

namespace hotforge::latent::mma {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"bm",          &Settings::bm,          "16 32",         "16"},
    {"stages",      &Settings::stages,      {2, kMaxStages}, "2"},
    {"blocks",      &Settings::blocks,      {1, 2},          "1", kHostOnly},
    {"least_share", &Settings::least_share, {1, 64},         "2", kHostOnly},
};
// clang-format on

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

std::string flaw(const LatentProblem& problem, const Gpu& gpu, const Config& config) {
  const Settings s = settings_of(config);
  // One block's need comes first, since `blocks` may be a candidate's value and not the caller's.
  const int bytes = s.shared_bytes(problem.variant.depth);
  if (bytes > gpu.shared_bytes) return shared_memory_flaw(gpu, bytes);
  if (s.bm * s.blocks > 32) return "an SM has registers for 32 rows; use bm=16 or blocks=1";
  return shared_memory_flaw(gpu, bytes, s.blocks);
}

std::vector<Config> candidates(const LatentProblem& problem, const Gpu& gpu, const Config& pins) {
  const int bm = problem.sizes.queries * problem.variant.heads > 16 ? 32 : 16;
  // It is a rival to wgmma only on few rows, and only where tuning may change the bits.
  const bool asked_for = pins.find("family") || pins.find("bm") || pins.find("blocks");
  if (gpu.arch == 90 && (problem.variant.batch_invariant ? !asked_for : bm > 16 && pins.empty())) return {};
  std::vector<Config> configs;
  for (const char* ring : {"stages=2 blocks=2", "stages=4", "stages=3", "stages=2"})
    configs.push_back(overlaid(defaults_of(kSettings).set("bm", bm), Config(ring)));
  return configs;
}

Launch<Call> load(const LatentProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Settings s = settings_of(config);
  const Blocks blocks{s.tiling(), 32 * s.warps(), s.shared_bytes(problem.variant.depth), gpu.sms * s.blocks,
                      s.least_share};
  return launch_of(kMma, problem.variant, blocks, module);
}

}  // namespace
}  // namespace hotforge::latent::mma

const hotforge::latent::LatentFamily hotforge::latent::kMma{
    .name = "mma",
    .kernel = {"templates/latent_attention/sm80/kernel.cuh", "hotforge::latent::mma", "latent_mma"},
    .settings = mma::kSettings,
    .architectures = {"cp.async", 80},
    .role = Role::rival,
    .candidates = mma::candidates,
    .flaw = mma::flaw,
    .source = write_combiner,
    .load = mma::load,
};
