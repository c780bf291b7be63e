// The warp family: one warp for each output column, whose lanes stride down K and sum in fp32.
#pragma once

#include "templates/fp4_gemv/warp/warp.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::gemv::warp {

template <class T>
struct Kernel : LaunchBounds<32 * T::kSettings.warps> {
  HF_INLINE static void run(const Params& p) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    const int n = static_cast<int>(blockIdx.x * T::kSettings.warps + threadIdx.x / 32);
    if (n >= T::kN) return;
    const int first_token = p.first_token + static_cast<int>(blockIdx.z) * T::kTokens;
    const float scale = T::Epilogue::scale(p, n);

    float sums[T::kTokens] = {};
    lane_sums<typename T::Element, T::kK, !T::kUnaligned>(p, first_token, n, ptx::lane(), sums);

    // Lane i finishes token i.
    float mine = 0;
#pragma unroll
    for (int token = 0; token < T::kTokens; ++token) {
      for (int other = 16; other > 0; other /= 2)
        sums[token] += __shfl_xor_sync(ptx::kAllLanes, sums[token], other);
      if (token == ptx::lane()) mine = sums[token];
    }
    if (ptx::lane() < least(T::kTokens, p.end_token - first_token))
      T::Epilogue::finish(p, first_token + ptx::lane(), n, mine * kDecodeFactor * scale);
  }
};

}  // namespace hotforge::gemv::warp
