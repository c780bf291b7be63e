// How a segment's results leave: to the output if its item is whole, and otherwise to a slot.
#pragma once

#include "templates/common/merge_parts.cuh"
#include "templates/latent_attention/common/softmax.cuh"

namespace hotforge::latent {

HF_INLINE int own_block() { return static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x); }

/// A block has a slot for the part that it continues, and one for that which it begins.
HF_INLINE int slot_of(int block, int part) { return 2 * block + (part == 0 ? 1 : 0); }

/// One thread of the block calls this first, and note_cut() for each segment.
template <class T>
HF_INLINE void clear_cuts(const Params& p) {
  if constexpr (!T::kBatchInvariant)
    p.cuts[slot_of(own_block(), 0)].parts = p.cuts[slot_of(own_block(), 1)].parts = 0;
}

HF_INLINE void note_cut(const Params& p, const Segment& segment) {
  const Part& part = segment.part;
  if (part.count > 1) p.cuts[slot_of(own_block(), part.index)] = {segment.rows, part.index, part.count};
}

/// Adds the sink, writes the row's LSE and top score if `once`, and gives the factor of its values.
template <class T>
HF_INLINE float finish_row(const Params& p, const QueryRows& rows, int row, RowTotal total, bool once) {
  const float sink = sink_of<T>(p, static_cast<int>(static_cast<u32>(rows.first + row) % T::kHeads)) * kLog2E;
  const float base = fmaxf(total.reference, sink);
  const float kept = ptx::exp2(total.reference - base);
  const float sum = total.sum * kept + ptx::exp2(sink - base);
  const auto write = [&](const Strided& to, float value) {
    if (once && to.data != nullptr) *reinterpret_cast<float*>(rows.in<T::kHeads>(to, row)) = value * kLn2;
  };
  write(p.lse, base + ptx::log2(sum));
  write(p.max_scores, total.top);
  return sum == 0 ? 0.0F : kept * ptx::reciprocal(sum) * (kNarrow<T> ? descale_of(p) : 1.0F);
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

template <int kCount>
HF_INLINE void shift_rows(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = sums[i | 2];
}

/// A warp's accumulators, from `column` on, and its rows' totals. `row` is the first of the thread's two.
template <class T, Slots kSlots, int kCount>
HF_INLINE void store_rows(const Params& p, const Segment& segment, int row, int column, float (&sums)[kCount],
                          RowTotal total, RowTotal second) {
  using Output = typename T::Output;
  // The second row takes the first one's registers. Unrolling would add a fifth to the compile time.
#pragma unroll 1
  for (const int end = row + 16; ptx::any(row < least(end, segment.rows.count));
       row += 8, total = second, shift_rows(sums)) {
    if (!T::kBatchInvariant && ptx::any(segment.part.count > 1)) {
      float* const slot = p.partials + slot_of(own_block(), segment.part.index) * kSlots.floats();
      store_part<kSlots>(slot, row, column, sums, 0);
      if (column == 0) store_total<kSlots>(slot, row, total);
      continue;
    }
    const bool wanted = row < segment.rows.count;
    const float factor =
        finish_row<T>(p, segment.rows, row, total, wanted && column == 0 && ptx::lane() % 4 == 0);
    // Of these eight columns, the thread's two.
    const auto pair = [&](int eight) {
      return float2{sums[4 * eight] * factor, sums[4 * eight + 1] * factor};
    };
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
