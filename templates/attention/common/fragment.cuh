// Index maths for the accumulator layout that wgmma and mma.sync share. A thread holds two rows, 8 apart,
// and of each row the columns 8 * i + 2 * (lane % 4) + {0, 1}: its "slots", counted from 0.
#pragma once

#include "templates/attention/common/mask.cuh"

namespace hotforge::attention {

/// Where slot `slot` of row `row` (0 or 1) is in the accumulator.
HF_INLINE constexpr int register_of(int row, int slot) { return slot / 2 * 4 + row * 2 + slot % 2; }

/// A slot's column, counted from that of the thread's slot 0.
HF_INLINE constexpr int column_of(int slot) { return slot / 2 * 8 + slot % 2; }

/// How many slots have a column below `column`; negative if that is.
HF_INLINE constexpr int slots_below(int column) { return (column >> 3) * 2 + least(column & 7, 2); }

/// Bit i is set if i < count.
HF_INLINE u32 low_bits(int count) {
#ifdef __CUDACC__
  return __funnelshift_lc(~0U, 0U, most(count, 0));
#else
  return count >= 32 ? ~0U : (1U << most(count, 0)) - 1;
#endif
}

/// Sets a row's scores outside `keys` to -infinity. Slot 0 is key `first_key`. Selecting, where adding would
/// not, also removes the NaN of a garbage key. A bit mask lets one instruction set several predicates.
template <bool kBoundsBelow, int kCount>
HF_INLINE void keep_range(float (&scores)[kCount], int row, int first_key, Range keys) {
  const int begin = slots_below(keys.begin - first_key);
  const int end = slots_below(keys.end - first_key);
#pragma unroll
  for (int word = 0; word < kCount / 2; word += 32) {
    const u32 kept = low_bits(end - word) & (kBoundsBelow ? ~low_bits(begin - word) : ~0U);
#pragma unroll
    for (int slot = word; slot < least(word + 32, kCount / 2); ++slot) {
      float& score = scores[register_of(row, slot)];
      score = (kept >> (slot - word) & 1) != 0 ? score : -kInfinity;
    }
  }
}

}  // namespace hotforge::attention
