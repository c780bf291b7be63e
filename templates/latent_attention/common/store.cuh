// How a segment's results leave: to the output if its item is whole, and otherwise to a slot.
#pragma once

#include "templates/latent_attention/common/softmax.cuh"
#include "templates/ptx/global.cuh"

namespace hotforge::latent {

/// One thread of the block calls this before it stores anything.
template <class T>
HF_INLINE void clear_continuation(const Params& p) {
  if constexpr (!T::kBatchInvariant) p.continuations[blockIdx.x].parts = 0;
}

/// The same thread calls this for each segment.
HF_INLINE void note_continuation(const Params& p, const Segment& segment) {
  if (segment.part.index > 0) p.continuations[blockIdx.x] = {segment.rows, segment.part.index, segment.part.count};
}

/// `lse` and `top` are in units of log2.
template <class T>
HF_INLINE void store_statistics(const Params& p, const QueryRows& rows, int row, float lse, float top) {
  if (p.lse.data != nullptr) *reinterpret_cast<float*>(rows.in<T::kHeads>(p.lse, row)) = lse * kLn2;
  if (p.max_scores.data != nullptr) *reinterpret_cast<float*>(rows.in<T::kHeads>(p.max_scores, row)) = top * kLn2;
}

template <class T, Slots kSlots>
HF_INLINE void store_row_end(const Params& p, const Segment& segment, int row, RowEnd end) {
  if (ptx::lane() % 4 != 0 || row >= segment.rows.count) return;
  if (segment.part.count == 1) return store_statistics<T>(p, segment.rows, row, end.lse, end.top);
  float* const slot = p.partials + kSlots.start(static_cast<int>(blockIdx.x), segment.part.index);
  *reinterpret_cast<float2*>(slot + kSlots.statistics(row)) = {end.lse, end.top};
}

/// Lane t of a quad gets each lane's word t.
HF_INLINE uint4 transposed_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (ptx::lane() & bit) != 0;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      u32& low = words[pair * (3 - bit)];
      u32& high = words[pair * (3 - bit) + bit];
      const u32 theirs = __shfl_xor_sync(ptx::kAllLanes, upper ? low : high, bit);
      low = upper ? theirs : low;
      high = upper ? high : theirs;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

/// A warp's accumulators, from `column` on. `row` is the first of the thread's two.
template <class T, Slots kSlots, int kCount>
HF_INLINE void store_values(const Params& p, const Segment& segment, int row, int column,
                            const float (&sums)[kCount], const float (&factors)[2]) {
  using Output = typename T::Output;
#pragma unroll
  for (int r = 0; r < 2; ++r, row += 8) {
    const bool wanted = row < segment.rows.count;
    if (!ptx::any(wanted)) break;
    // Of these eight columns, the thread's two.
    const auto pair = [&](int eight) {
      return float2{sums[4 * eight + 2 * r] * factors[r], sums[4 * eight + 2 * r + 1] * factors[r]};
    };
    if (!T::kBatchInvariant && ptx::any(segment.part.count > 1)) {
      float* const slot = p.partials + kSlots.start(static_cast<int>(blockIdx.x), segment.part.index);
      float4* const to = reinterpret_cast<float4*>(slot + kSlots.values(row / 8, column / 16)) + ptx::lane();
#pragma unroll
      for (int i = 0; i < kCount / 8; ++i) to[32 * i] = {pair(2 * i).x, pair(2 * i).y, pair(2 * i + 1).x, pair(2 * i + 1).y};
      continue;
    }
    Output* const to = reinterpret_cast<Output*>(segment.rows.in<T::kHeads>(p.out, row)) + column;
    if constexpr (kSame<Output, float>) {
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i) ptx::store_if(wanted, to + 8 * i + ptx::lane() % 4 * 2, pair(i));
    } else {
#pragma unroll
      for (int first = 0; first < kCount / 4; first += 4) {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = pack<Output>(pair(first + i).x, pair(first + i).y);
        ptx::store_if(wanted, to + 8 * (first + ptx::lane() % 4), transposed_in_quad(words));
      }
    }
  }
}

}  // namespace hotforge::latent
