// The wgmma family: its configs and its launch.
#include <fmt/core.h>

#include <algorithm>

#include "driver/tensor_map.h"
#include "ops/fp4_gemv/gemm.h"
#include "templates/fp4_gemv/gemm/sm90/layout.cuh"

namespace hotforge::gemv::wgmma {
namespace {

// clang-format off
const Setting kSettings[] = {
    {"bm",      &Settings::bm,      "16 32 64 128 192 256", "256"},
    {"bn",      &Settings::bn,      "64 128 192 256",       "128"},
    {"bk",      &Settings::bk,      "64 128 256",           "128"},
    {"stages",  &Settings::stages,  {2, kMaxStages},        "3"},
    {"panels",  &Settings::panels,  "1 2 4",                "2"},
    {"cluster", &Settings::cluster, "1 2",                  "1"},
    {"band",    &Settings::band,    {1, 64},                "8", kHostOnly},
    {"splits",  &Settings::splits,  {0, gemm::kMaxSplits},  "0", kHostOnly},
};
// clang-format on

Settings settings_of(const Config& config) { return read_settings<Settings>(kSettings, config); }

gemm::Tiling tiling_of(const Gpu& gpu, const Settings& s) {
  // A consumer decodes only while its own products are not running, so more of them decode more.
  constexpr std::array kWeights{22.0, 24.5, 27.5, 26.5};
  return {.stage = s.stage(),
          .cluster = s.cluster,
          .workers = std::clamp(gpu.sms / s.cluster, 1, gemm::kMaxWorkers),
          .widths = s.widths(),
          .width_step = s.width_step(),
          .band = s.band,
          .splits = s.splits,
          .products = (s.consumers() == 1 ? 1670.0 : 2740.0) * (s.cluster == 2 ? 1.04 : 1.0),
          .weights = kWeights.at(s.consumers() - 1)};
}

std::string flaw(const GemvProblem& /*problem*/, const Gpu& gpu, const Config& config) {
  constexpr int kBookkeeping = 36;
  const Settings s = settings_of(config);
  if (s.cluster > gpu.cluster_blocks)
    return fmt::format("cluster is {}, and this context's SMs allow {}", s.cluster, gpu.cluster_blocks);
  if (s.width_step() % (8 * s.cluster) != 0) return fmt::format("bm is {}; that needs cluster=1", s.bm);
  if (s.panels * gemm::kPanel > s.bk) return fmt::format("panels is {}; use at most bk / 64", s.panels);
  if (std::string reason = shared_memory_flaw(gpu, s.shared_bytes()); !reason.empty()) return reason;
  return register_flaw(kBookkeeping + s.bm / 2 + 16 * s.panels, s.consumer_registers());
}

// The tile's other settings: long rows of weights where tokens are few, and a few stages. Many are slower.
Config completed(Config config, const GemvProblem& problem, const Gpu& gpu, const Config& pins) {
  config = overlaid(config, pins);
  if (!check_values(kSettings, config).empty()) return config;
  config = overlaid(config.set("bk", config.number("bm") <= 64 ? 256 : 128), pins);
  if (!check_values(kSettings, config).empty()) return config;
  config.set("stages", std::clamp((gpu.shared_bytes - 1024) / settings_of(config).stage().bytes(), 2,
                                  config.number("bm") <= 64 ? 4 : 5));
  for (const int panels : {4, 2, 1}) {
    if (kWgmma.fits(problem, gpu, overlaid(config.set("panels", panels), pins))) break;
  }
  return config;
}

std::vector<Config> candidates(const GemvProblem& problem, const Gpu& gpu, const Config& pins) {
  // Up to eight rows, the mma family does less work.
  if (problem.variant.tokens < kMaxTokens && pins.empty()) return {};
  const int most = static_cast<int>(std::clamp<std::int64_t>(problem.sizes.rows, kMaxTokens, 256));
  std::vector<Config> tiles;
  for (int bm = most; bm >= std::min(most, 64); bm /= 2) {
    for (const int bn : {128, 256, 192, 64})
      tiles.push_back(completed(defaults_of(kSettings).set("bm", bm).set("bn", bn), problem, gpu, pins));
  }
  // Sharing activations saves power, which only the widest tiles are short of.
  if (most == 256) tiles.push_back(completed(defaults_of(kSettings).set("cluster", 2), problem, gpu, pins));
  std::vector<Config> configs = gemm::quickest(kWgmma, problem, gpu, pins, tiles, [&](const Config& config) {
    return tiling_of(gpu, settings_of(config));
  });
  const Config best = configs.front();
  if (problem.sizes.rows >= 128) {
    configs.push_back(Config(best).set("splits", 1));
  } else {
    for (const char* change : {"stages=3", "bn=128 panels=4 stages=4", "bn=128 panels=4 stages=5"})
      configs.push_back(overlaid(best, Config(change)));
  }
  return configs;
}

void source(const GemvProblem& problem, const Gpu& /*gpu*/, const Config& config, SourceWriter& writer) {
  const Settings s = settings_of(config);
  std::set<WgmmaShape> shapes;
  for (int i = 0; i < s.widths(); ++i)
    shapes.insert({problem.variant.dtype, s.bm - i * s.width_step(), 4 * s.panels});
  writer.wgmma(shapes);
}

// Boxes of `box_rows` rows of `box_bytes`, swizzled over their whole width.
void encode(TensorMap& map, const Tensor& tensor, int element_bytes, int box_rows, int box_bytes) {
  const auto rows = static_cast<std::uint64_t>(tensor.shape[0]);
  const auto columns = static_cast<std::uint64_t>(tensor.shape[1]);
  // A single row's stride may be anything.
  const std::uint64_t stride = (rows > 1 ? tensor.strides[0] : columns) * element_bytes;
  driver::encode({.base = tensor.data,
                  .element_bytes = element_bytes,
                  .rank = 2,
                  .dims = {columns, rows},
                  .byte_strides = {stride},
                  .box = {static_cast<u32>(box_bytes / element_bytes), static_cast<u32>(box_rows)},
                  .swizzle = box_bytes,
                  .l2_promotion = 256},
                 &map);
}

Launch<Call> load(const GemvProblem& /*problem*/, const Gpu& gpu, const Config& config,
                  const driver::Module& module) {
  const Settings s = settings_of(config);
  const gemm::Tiling tiling = tiling_of(gpu, s);
  const driver::Kernel kernel = module.kernel(kWgmma.kernel.entry, s.shared_bytes());
  const auto run = [=](const Call& call, Stream stream, std::byte* workspace) {
    gemm::for_each_launch(call, tiling, workspace, [&](gemm::GemmParams& params) {
      encode(params.a, call.args.a, 2, params.schedule.width / s.cluster, 2 * gemm::kPanel);
      if (call.variant.k % 32 == 0) encode(params.codes, call.args.packed, 1, s.bn, s.bk / 2);
      kernel.launch({.blocks = {static_cast<u32>(params.schedule.workers * s.cluster), 1, 1},
                     .threads = static_cast<u32>(s.threads()),
                     .cluster = static_cast<u32>(s.cluster),
                     .programmatic = true},
                    stream, &params);
    });
  };
  return {run, gemm::workspace_bytes(tiling)};
}

}  // namespace
}  // namespace hotforge::gemv::wgmma

const hotforge::gemv::GemvFamily hotforge::gemv::kWgmma{
    .name = "wgmma",
    .kernel = {"templates/fp4_gemv/gemm/sm90/kernel.cuh", "hotforge::gemv::wgmma", "fp4_gemm_wgmma"},
    .settings = wgmma::kSettings,
    .architectures = {.feature = "wgmma", .least = 90, .and_later = false},
    .role = Role::rival,
    .obstacle = gemm::obstacle,
    .candidates = wgmma::candidates,
    .flaw = wgmma::flaw,
    .source = wgmma::source,
    .load = wgmma::load,
};
