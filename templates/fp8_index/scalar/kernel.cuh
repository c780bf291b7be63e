// The scalar indexer's entry point.
#pragma once

#include "templates/fp8_index/common/fill.cuh"
#include "templates/fp8_index/common/share.cuh"
#include "templates/fp8_index/scalar/scalar.cuh"

namespace hotforge::indexer::scalar {

using Params = IndexParams;

template <class T>
struct Kernel : LaunchBounds<kThreads, 2> {
  HF_INLINE static void run(const Params& p) {
    __shared__ ShareScratch scratch;
    __shared__ Tiles tiles;
    const Tiling tiling = tiling_for(p.heads);
    find_share<kThreads>(p, tiling, scratch);

    Registers registers;
    const auto each = [&](const auto& phase) {
      phase(static_cast<int>(threadIdx.x), registers);
      __syncthreads();
    };
    for (Share share = scratch.share; share.next(p, tiling);) {
      for (int step = 0; step < share.work.steps; ++step)
        Step<typename T::Element>(p, share.work, step, tiles).run(each);
    }
    if (p.fill) fill_unscored(p, blockIdx.x * kWarps + threadIdx.x / 32, gridDim.x * kWarps, ptx::lane());
  }
};

}  // namespace hotforge::indexer::scalar
