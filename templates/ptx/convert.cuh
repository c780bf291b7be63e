// Widening e4m3 values in registers.
#pragma once

#include "templates/common/numeric.cuh"

namespace hotforge::ptx {

/// The two low, or two high, e4m3 bytes of a word as a pair of Half or BFloat16. Exact, and NaN stays NaN.
template <class T>
HF_INLINE u32 widen_e4m3(u32 bytes, bool high) {
  u32 pair;
#if __CUDA_ARCH__ >= 890
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[high ? 1 : 0]));
  if constexpr (kSame<T, BFloat16>) {
    // Three bits of mantissa all lie in a float's upper half.
    const auto widened = [](u32 half) {
      return bit_cast<u32>(float{bit_cast<Half>(static_cast<u16>(half))});
    };
    pair = __byte_perm(widened(pair), widened(pair >> 16), 0x7632);
  }
#else
  // The bits go where the wider format has its own, and a multiply corrects the exponent's bias.
  constexpr int kShift = kSame<T, Half> ? 7 : 4;
  constexpr u32 kMagnitudes = 0x007F007FU << kShift;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(high ? 0xB3A2 : 0x9180));
  pair = pair << kShift & (0x80008000 | kMagnitudes);
  // That would read the NaN code as 480. Comparing with it gives all ones, which is a NaN to add.
  u32 nans;
  asm("{.reg .b32 size; abs.f16x2 size, %1; set.eq.u32.f16x2 %0, size, %2;}"
      : "=r"(nans)
      : "r"(pair), "r"(kMagnitudes));
  if constexpr (kSame<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x5C005C00), "r"(nans));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7B807B80), "r"(nans));
  }
#endif
  return pair;
}

template <class T>
HF_INLINE uint4 widen_eight(uint2 bytes) {
  return {widen_e4m3<T>(bytes.x, false), widen_e4m3<T>(bytes.x, true), widen_e4m3<T>(bytes.y, false),
          widen_e4m3<T>(bytes.y, true)};
}

}  // namespace hotforge::ptx
