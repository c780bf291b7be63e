// The narrow floating-point types, on the device and on the host. Conversions round to nearest even.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge {

/// The code of a finite, non-negative value in a format with so many mantissa bits and this exponent bias.
template <u32 kMantissa, u32 kBias>
HF_INLINE u32 narrow_magnitude(float value) {
  constexpr u32 kDropped = 23 - kMantissa;
  constexpr u32 kLeastNormal = (128 - kBias) << 23;
  if (bit_cast<u32>(value) < kLeastNormal) {
    // Adding a number whose last place is one subnormal step has the adder do the rounding.
    constexpr u32 kAnchor = kLeastNormal + (kDropped << 23);
    return bit_cast<u32>(value + bit_cast<float>(u32{kAnchor})) - kAnchor;
  }
  const u32 rebiased = bit_cast<u32>(value) - ((127 - kBias) << 23);
  return (rebiased + (1U << (kDropped - 1)) - 1 + (rebiased >> kDropped & 1)) >> kDropped;
}

struct Half {
  u16 bits;

  Half() = default;
  HF_INLINE explicit Half(float value) {
#ifdef __CUDACC__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = bit_cast<u32>(value) & 0x7FFFFFFF;
    const u32 size =
        wide > 0x7F800000 ? 0x7E00 : narrow_magnitude<10, 15>(least(bit_cast<float>(wide), 65536.0F));
    bits = (bit_cast<u32>(value) >> 16 & 0x8000) | size;
#endif
  }
  HF_INLINE operator float() const {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const u32 size = bits & 0x7FFFU;
    const float normal = bit_cast<float>((size << 13) + (size >= 0x7C00 ? 0x70000000 : 0x38000000));
    const float value = size < 0x400 ? static_cast<float>(size) * 0x1p-24F : normal;
    return (bits & 0x8000) != 0 ? -value : value;
#endif
  }
};

struct BFloat16 {
  u16 bits;

  BFloat16() = default;
  HF_INLINE explicit BFloat16(float value) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = bit_cast<u32>(value);
    const bool nan = (wide & 0x7FFFFFFF) > 0x7F800000;
    bits = nan ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
#endif
  }
  HF_INLINE operator float() const { return bit_cast<float>(static_cast<u32>(bits) << 16); }
};

/// The finite e4m3 format: no infinity, and NaN only at 0x7F and 0xFF. Narrowing saturates at 448.
struct E4M3 {
  u8 bits;

  E4M3() = default;
  HF_INLINE explicit E4M3(float value) {
    const u32 wide = bit_cast<u32>(value) & 0x7FFFFFFF;
    const u32 size = wide > 0x7F800000 ? 0x7F : narrow_magnitude<3, 7>(least(bit_cast<float>(wide), 448.0F));
    bits = (bit_cast<u32>(value) >> 24 & 0x80) | size;
  }
  HF_INLINE operator float() const {
    // The bits go where a float has its own, and a multiply corrects the exponent's bias.
    const u32 size = bits & 0x7FU;
    return bit_cast<float>((bits & 0x80U) << 24 | (size == 0x7F ? 0x7FFU : size) << 20) * 0x1p120F;
  }
};

/// Two floats as 16-bit values in one register, `low` at the lower address.
template <class T>
HF_INLINE u32 pack(float low, float high) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<T, BFloat16>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return T(low).bits | static_cast<u32>(T(high).bits) << 16;
#endif
}

}  // namespace hotforge
