// The order of scores: exactly, as integer keys, and coarsely, as the bins of a histogram.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::topk {

constexpr int kBinBits = 10;
constexpr int kBins = 1 << kBinBits;
constexpr u32 kSignBit = 0x80000000;
constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanBits = 0x7FFFFFFF;

HF_INLINE int count_bits(u32 mask) {
#ifdef __CUDACC__
  return __popc(mask);
#else
  return __builtin_popcount(mask);
#endif
}

/// These two give -1 for an empty mask.
HF_INLINE int highest_bit(u32 mask) {
#ifdef __CUDACC__
  return 31 - __clz(static_cast<int>(mask));
#else
  return mask == 0 ? -1 : 31 - __builtin_clz(mask);
#endif
}

HF_INLINE int lowest_bit(u32 mask) { return highest_bit(mask & (0 - mask)); }

/// Rises with the score that has these bits. The two zeros have one key, every NaN has 1, and nothing has 0.
HF_INLINE u32 key_of(u32 bits) {
  // Adding 0 turns -0 into +0, and on a GPU any NaN into kNanBits.
#ifdef __CUDACC__
  asm("add.rn.f32 %0, %0, 0f00000000;" : "+r"(bits));
#else
  bits = (bits & ~kSignBit) > kInfinityBits ? kNanBits : bits == kSignBit ? 0 : bits;
#endif
  return (bits ^ (static_cast<u32>(static_cast<int>(bits) >> 31) | kSignBit)) + 2;
}

HF_INLINE float score_of(u32 key) {
  return bit_cast<float>(key - 2 >= kSignBit ? key - 2 - kSignBit : ~(key - 2));
}

/// Bins of equal width over a range of scores, with all lower ones and NaN in the first, and all higher ones
/// in the last. Any range gives the exact top k. A good one leaves few scores in the k-th one's bin.
struct Scale {
  float factor;
  float shift;

  /// How far below the 60th percentile the range must reach to hold the best `k` of `count`.
  HF_INLINE static float margin(int k, int count) {
    return clamped(4 * quotient(static_cast<float>(k), static_cast<float>(count)) - 1, 0.0625F, 2.0F);
  }

  /// From two scores of a sample, near its 60th and 93rd percentiles. Their distance is the margin's unit.
  HF_INLINE static Scale around(float middle, float high, float below) {
    const float spread = high > middle ? high - middle : middle != 0 ? fabsf(middle) / 16 : 1;
    const float factor = quotient(1, (below + 3.25F) * spread);
    const float shift = (below * spread - middle) * factor;
    const bool usable = factor > 0 && factor < kInfinity && fabsf(shift) < kInfinity;
    return usable ? Scale{factor, shift} : Scale{0.125F, 0.5F};
  }

  /// From 0 to 1. It never falls as the score rises.
  HF_INLINE float level(float score) const {
#ifdef __CUDACC__
    float result;
    asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(score), "f"(factor), "f"(shift));
    return result;
#else
    return fminf(fmaxf(fmaf(score, factor, shift), 0), 1);
#endif
  }

  /// The bits of 2^23 + the level's bin, which need no conversion to be an index.
  static constexpr u32 kFirstCode = 0x4B000000;
  HF_INLINE static u32 code(float level) {
#ifdef __CUDACC__
    return bit_cast<u32>(__fmaf_rz(level, kBins - 1, 0x1p23F));
#else
    return kFirstCode + static_cast<u32>(static_cast<double>(level) * (kBins - 1));
#endif
  }

  /// Its sign bit is set exactly if the level's bin is below `bin`, which is at least 1.
  HF_INLINE static u32 shortfall(float level, float bin) {
    return bit_cast<u32>(fmaf(level, kBins - 1, -bin));
  }

 private:
  HF_INLINE static float quotient(float a, float b) {
#ifdef __CUDACC__
    return __fdividef(a, b);
#else
    return a / b;
#endif
  }
};

/// A range of keys, with both ends. Its bins have a width that is a power of two.
struct Window {
  u32 low;
  u32 high;

  /// For low < high.
  HF_INLINE int shift() const { return most(highest_bit(high - low) + 1 - kBinBits, 0); }
  /// For a bin that holds some of its keys.
  HF_INLINE Window bin(u32 index) const {
    const u32 first = low + (index << shift());
    return {first, first + least(high - first, (1U << shift()) - 1)};
  }
};

}  // namespace hotforge::topk
