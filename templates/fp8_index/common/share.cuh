// The block-wide sum by which each block finds its own share, with no scheduling launch before it.
#pragma once

#include "templates/fp8_index/common/schedule.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::indexer {

struct ShareScratch {
  u32 warp_costs[32];
  Share share;
};

/// Every thread of the block calls this. It ends with a block barrier, and leaves `scratch.share`.
template <int kThreads>
HF_INLINE void find_share(const IndexParams& p, Tiling tiling, ShareScratch& scratch) {
  const int warp = static_cast<int>(threadIdx.x / 32);
  if (threadIdx.x == 0) scratch.share.cost = 0;
  const Tally tally(p, tiling, static_cast<int>(threadIdx.x), kThreads);
  const u32 in_warp = ptx::inclusive_scan(tally.cost);
  if (ptx::lane() == 31) scratch.warp_costs[warp] = in_warp;
  __syncthreads();

  if (ptx::any(tally.cost != 0)) {
    u32 before = in_warp - tally.cost;
    u32 total = 0;
#pragma unroll
    for (int other = 0; other < kThreads / 32; ++other) {
      total += scratch.warp_costs[other];
      if (other < warp) before += scratch.warp_costs[other];
    }
    tally.claim(before, total, blockIdx.x, gridDim.x, scratch.share);
  }
  __syncthreads();
}

}  // namespace hotforge::indexer
