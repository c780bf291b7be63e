// The tiled family: its configs and its launch.
#include <fmt/core.h>

#include <algorithm>

#include "ops/fp4_gemv/gemm.h"
#include "templates/fp4_gemv/gemm/sm80/layout.cuh"

namespace hotforge::gemv::tiled {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"bm",        &Settings::bm,        "16 32 48 64 96 128",  "128"},
    {"bn",        &Settings::bn,        "64 128 256",          "256"},
    {"bk",        &Settings::bk,        "64 128 256",          "128"},
    {"stages",    &Settings::stages,    {2, 8},                "3"},
    {"warp_rows", &Settings::warp_rows, "16 32",               "32"},
    {"blocks",    &Settings::blocks,    {1, 4},                "1"},
    {"band",      &Settings::band,      {1, 64},               "16", kHostOnly},
    {"splits",    &Settings::splits,    {0, gemm::kMaxSplits}, "0",  kHostOnly},
};
// clang-format on

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

gemm::Tiling tiling_of(const Gpu& gpu, const Settings& s) {
  return {.stage = s.stage(),
          .workers = std::min(gpu.sms * s.blocks, gemm::kMaxWorkers),
          .blocks_per_sm = s.blocks,
          .band = s.band,
          .splits = s.splits,
          .products = s.warp_rows == 32 ? 870.0 : 750.0,
          .weights = 21};
}

std::string flaw(const GemvProblem& /*problem*/, const Gpu& gpu, const Config& config) {
  // The registers besides sums and fragments. The compiler spends more on them for Blackwell.
  const int bookkeeping = gpu.arch >= 100 ? 96 : 56;
  const Settings s = settings_of(config);
  if (std::string reason = shared_memory_flaw(gpu, s.shared_bytes(), s.blocks); !reason.empty())
    return reason;
  return register_flaw(bookkeeping + s.warp_rows / gemm::kStripRows * (s.bm / 2 + 16),
                       std::min(kThreadRegisters, 65536 / (s.threads() * s.blocks) / 8 * 8));
}

// The longest stages of which three or four fit.
Config completed(Config config, const GemvProblem& problem, const Gpu& gpu, const Config& pins) {
  for (const char* ring :
       {"bk=128 stages=4", "bk=128 stages=3", "bk=64 stages=4", "bk=64 stages=3", "bk=64 stages=2"}) {
    config = overlaid(config, Config(ring));
    if (kTiled.fits(problem, gpu, overlaid(config, pins))) break;
  }
  return config;
}

std::vector<Config> candidates(const GemvProblem& problem, const Gpu& gpu, const Config& pins) {
  const int most = static_cast<int>(std::clamp<std::int64_t>(problem.sizes.rows, kMaxTokens, 128));
  std::vector<Config> tiles;
  for (int bm = most; bm >= std::min(most, 64); bm /= 2) {
    for (const char* shape : {"bn=256 blocks=1", "bn=128 blocks=2", "bn=128 warp_rows=16 blocks=1",
                              "bn=128 warp_rows=16 blocks=2"})
      tiles.push_back(
          completed(overlaid(defaults_of(kSettings).set("bm", bm), Config(shape)), problem, gpu, pins));
  }
  return gemm::quickest(kTiled, problem, gpu, pins, tiles,
                        [&](const Config& config) { return tiling_of(gpu, settings_of(config)); });
}

Launch<Call> load(const GemvProblem& /*problem*/, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Settings s = settings_of(config);
  const gemm::Tiling tiling = tiling_of(gpu, s);
  const driver::Kernel kernel = module.kernel(kTiled.kernel.entry, s.shared_bytes());
  const auto run = [=](const Call& call, Stream stream, std::byte* workspace) {
    gemm::for_each_launch(call, tiling, workspace, [&](const gemm::GemmParams& params) {
      kernel.launch({.blocks = {static_cast<u32>(params.schedule.workers), 1, 1},
                     .threads = static_cast<u32>(s.threads()),
                     .programmatic = true},
                    stream, &params);
    });
  };
  return {run, gemm::workspace_bytes(tiling)};
}

}  // namespace
}  // namespace hotforge::gemv::tiled

const hotforge::gemv::GemvFamily hotforge::gemv::kTiled{
    .name = "tiled",
    .kernel = {"templates/fp4_gemv/gemm/sm80/kernel.cuh", "hotforge::gemv::tiled", "fp4_gemm_tiled"},
    .settings = tiled::kSettings,
    .architectures = {"cp.async", 80},
    .obstacle = gemm::obstacle,
    .candidates = tiled::candidates,
    .flaw = tiled::flaw,
    .load = tiled::load,
};
