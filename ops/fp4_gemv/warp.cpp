// The warp family, which gives a warp to each row of weights.
#include "templates/fp4_gemv/warp/warp.cuh"

#include "ops/fp4_gemv/operation.h"

namespace hotforge::gemv::warp {
namespace {

const Setting kSettings[] = {{"warps", &Settings::warps, {1, 16}, "4"}};

std::vector<Config> candidates(const GemvProblem& problem, const Gpu& gpu, const Config& pins) {
  if (gpu.arch >= 80 && is_outclassed(problem, pins)) return {};
  return {defaults_of(kSettings)};
}

Launch<Call> load(const GemvProblem& problem, const Gpu& /*gpu*/, const Config& config,
                  const driver::Module& module) {
  const unsigned warps = read_settings<Settings>(kSettings, config).warps;
  const driver::Kernel kernel = module.kernel(kWarp.kernel.entry);
  return {[=, v = problem.variant](const Call& call, Stream stream, std::byte* /*workspace*/) {
    Params params = params_of(call.args);
    for_each_run(params, v.tokens, kMaxGridZ, [&](unsigned tiles) {
      kernel.launch({{ceil_div<unsigned>(v.n, warps), 1, tiles}, 32 * warps, 1, true}, stream, &params);
    });
  }};
}

}  // namespace
}  // namespace hotforge::gemv::warp

const hotforge::gemv::GemvFamily hotforge::gemv::kWarp{
    .name = "warp",
    .kernel = {"templates/fp4_gemv/warp/kernel.cuh", "hotforge::gemv::warp", "fp4_gemv_warp"},
    .settings = warp::kSettings,
    .role = Role::rival,
    .candidates = warp::candidates,
    .load = warp::load,
};
