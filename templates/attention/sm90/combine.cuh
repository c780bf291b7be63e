// The reduction of split-KV, each warp on its own.
#pragma once

#include "templates/attention/common/store.cuh"
#include "templates/attention/sm90/pipeline.cuh"

namespace hotforge::attention::fa3 {

/// Leaves this warp's part in the workspace. The last warp to do so gets true, and the whole work tile's
/// state in place of its own, summed in the order of the parts.
template <class T, int kCount>
HF_INLINE bool combine_parts(const Params& p, const WorkTile& work, SoftmaxState& softmax, float scale,
                             float (&output)[kCount]) {
  constexpr u32 kWarps = 4 * kLayout<T>.consumers;
  constexpr int kState = kCount / 4 * 32;
  const u32 warp = threadIdx.x / 32 - 4;
  const auto part_at = [&](u32 slot) {
    return reinterpret_cast<float4*>(p.partials + (slot * kWarps + warp) * kLayout<T>.part_floats) +
           ptx::lane();
  };

  const u32 first = work.first_slot;
  float4* const mine = part_at(first + work.part);
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    __stcg(mine + 8 * i, {output[i], output[i + 1], output[i + 2], output[i + 3]});
  __stcg(mine + kState, softmax.save());
  __threadfence();
  __syncwarp();
  u32 earlier = 0;
  if (ptx::lane() == 0)
    earlier = atomicInc(p.schedule.counters + kQueues + 1 + first * kWarps + warp, work.parts - 1U);
  if (ptx::uniform(earlier) != work.parts - 1U) return false;
  __threadfence();

  const u32 end = first + ptx::uniform(u32{work.parts});
  float4 whole{-kInfinity, -kInfinity, 0.0F, 0.0F};
  for (u32 slot = first; slot < end; ++slot) {
    const float4 state = __ldcg(part_at(slot) + kState);
    whole.x = fmaxf(whole.x, state.x);
    whole.y = fmaxf(whole.y, state.y);
  }
#pragma unroll
  for (float& value : output) value = 0.0F;
#pragma unroll 1
  for (u32 slot = first; slot < end; ++slot) {
    const float4 state = __ldcg(part_at(slot) + kState);
    const float weight[2]{weight_of(state.x, whole.x, scale), weight_of(state.y, whole.y, scale)};
    whole.z = fmaf(state.z, weight[0], whole.z);
    whole.w = fmaf(state.w, weight[1], whole.w);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = __ldcg(part_at(slot) + 8 * i);
      const float values[4]{four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) output[i + j] = fmaf(values[j], weight[j / 2], output[i + j]);
    }
  }
  softmax.restore(whole);
  return true;
}

}  // namespace hotforge::attention::fa3
