// The merge kernel: a warp takes a row of one head.
#pragma once

#include "templates/merge_attention/params.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::merge {

template <class T>
struct Kernel : LaunchBounds<kThreads> {
  HF_INLINE static void run(const Params& p) {
    using Element = typename T::Element;
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    const u32 index = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
    const auto head = static_cast<int>(index % p.heads);
    const auto row = static_cast<int>(index / p.heads % p.rows);
    const auto batch = static_cast<int>(index / p.heads / p.rows);
    if (batch >= p.batch) return;
    const auto lse = [&](const Strided& view) { return reinterpret_cast<float*>(view.at(batch, row, head)); };
    const auto values = [&](const Strided& view) {
      return reinterpret_cast<Element*>(view.at(batch, row, head));
    };

    const Weights weights = merge_weights(*lse(p.a_lse), *lse(p.b_lse));
    // The output may be an input, so every lane reads the LSEs before one writes.
    __syncwarp();
    if (p.out_lse.data != nullptr && ptx::lane() == 0) *lse(p.out_lse) = weights.lse;
    constexpr int kInFlight = 4;
    for (int first = ptx::lane(); first < p.depth; first += 32 * kInFlight) {
      float mixed[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int column = first + 32 * i;
        mixed[i] = column < p.depth ? weights.mix(values(p.a)[column], values(p.b)[column]) : 0.0F;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + 32 * i < p.depth) values(p.out)[first + 32 * i] = Element(mixed[i]);
      }
    }
  }
};

}  // namespace hotforge::merge
