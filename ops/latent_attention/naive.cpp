// The naive family, which runs on every GPU and gives the tuner its reference.
#include <algorithm>

#include "ops/latent_attention/operation.h"

namespace hotforge::latent {
namespace {

Launch<Call> load(const LatentProblem& /*problem*/, const Gpu& /*gpu*/, const Config& /*config*/,
                  const driver::Module& module) {
  return {[kernel = module.kernel(kNaive.kernel.entry)](const Call& call, Stream stream,
                                                        std::byte* /*workspace*/) {
    const auto fours =
        std::min<std::int64_t>(ceil_div<std::int64_t>(call.sizes.queries * call.variant.heads, 4), 1 << 12);
    kernel.launch(
        {.blocks = {static_cast<u32>(call.params.sequences), static_cast<u32>(fours), 1}, .threads = 128},
        stream, &call.params);
  }};
}

}  // namespace

const LatentFamily kNaive{
    .name = "naive",
    .kernel = {"templates/latent_attention/naive/kernel.cuh", "hotforge::latent::naive", "latent_naive"},
    .load = load,
};

}  // namespace hotforge::latent
