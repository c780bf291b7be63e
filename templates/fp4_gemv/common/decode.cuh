// Exact NVFP4 decoding into pairs of 16-bit floats, at about two instructions a weight.
//
// A code's three magnitude bits, placed across the border of a float's exponent and mantissa, are that
// float's own encoding of the value times a power of two; 0.5 lands on a subnormal. An e4m3 scale is placed
// likewise. Their product has six significant bits, so it is exact in bf16 and in fp16.
#pragma once

#include "templates/common/numeric.cuh"

namespace hotforge::gemv {

/// Decoded weights are too small by this factor, which keeps the largest scale finite.
constexpr float kDecodeFactor = 128;

template <class T>
HF_INLINE float half_of(u32 pair, int half) {
  return bit_cast<T>(static_cast<u16>(pair >> 16 * half));
}

/// a * b + c on both halves.
template <class T>
HF_INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
  if constexpr (kSame<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
#else
  return pack<T>(half_of<T>(a, 0) * half_of<T>(b, 0) + half_of<T>(c, 0),
                 half_of<T>(a, 1) * half_of<T>(b, 1) + half_of<T>(c, 1));
#endif
}

template <class T>
HF_INLINE u32 multiply_pair(u32 a, u32 b) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900
  if constexpr (kSame<T, Half>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return fma_pair<T>(a, b, 0x80008000);
#endif
}

/// One half of a pair in both places. The device folds this into the multiply that uses it.
HF_INLINE u32 broadcast(u32 pair, int half) {
#ifdef __CUDACC__
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
#else
  return (pair >> 16 * half & 0xFFFF) * 0x10001;
#endif
}

/// The bits of `a` where the mask is set, and of `b` elsewhere.
template <u32 kMask>
HF_INLINE u32 blend(u32 a, u32 b) {
#ifdef __CUDACC__
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(a) : "r"(b), "n"(kMask));
  return a;
#else
  return (a & kMask) | (b & ~kMask);
#endif
}

/// Each hexadecimal digit of `picks` chooses one of the eight bytes of `a` and `b`.
HF_INLINE u32 permute_bytes(u32 a, u32 b, u32 picks) {
#ifdef __CUDACC__
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(picks));
  return a;
#else
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= ((u64{b} << 32 | a) >> (picks >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
#endif
}

/// Decodes the e4m3 scales in bytes 0 and 2, dropping their signs, into factors for decode_word.
template <class T>
HF_INLINE u32 decode_scales(u32 bytes) {
  constexpr bool kHalf = kSame<T, Half>;
  u32 pair = (bytes & 0x007F007F) << (kHalf ? 7 : 4);
  // bf16 cannot hold the whole factor of 2^239, so 2^120 of it goes first.
  if constexpr (!kHalf) pair = multiply_pair<T>(pair, 0x7B807B80);
  constexpr u32 kFactor = kHalf ? 0x78007800 : 0x7B007B00;  // 2^15 or 2^119
  // The NaN code reads as 480, the only one that overflows at 9/8 of the factor; infinity times 0 is NaN.
  constexpr u32 kNineEighths = kHalf ? 0x78807880 : 0x7B107B10;
  return fma_pair<T>(multiply_pair<T>(pair, kNineEighths), 0, multiply_pair<T>(pair, kFactor));
}

/// Decodes eight codes under one broadcast scale. pairs[i] holds weights i and i + 4.
template <class T>
HF_INLINE void decode_word(u32 codes, u32 scale, u32 (&pairs)[4]) {
  if constexpr (kSame<T, Half>) {
    constexpr u32 kBits = 0x8E008E00;
    const u32 odd = blend<0x80808080>(codes, codes >> 3);
    const u32 even = blend<0x80808080>(codes << 4, codes << 1);
    pairs[0] = even << 8 & kBits;
    pairs[1] = odd << 8 & kBits;
    pairs[2] = even & kBits;
    pairs[3] = odd & kBits;
  } else {
    constexpr u32 kBits = 0x81C081C0;
    const u32 high = blend<0x88008800>(codes, codes >> 6);
    const u32 low = blend<0x88008800>(codes << 8, codes << 2);
    pairs[0] = low << 4 & kBits;
    pairs[1] = low & kBits;
    pairs[2] = high << 4 & kBits;
    pairs[3] = high & kBits;
  }
  for (u32& pair : pairs) pair = multiply_pair<T>(pair, scale);
}

/// Eight 16-bit activations.
struct alignas(16) Octet {
  u32 pairs[4];
};

/// Reorders activations as decode_word orders weights. A sum does not mind the order of its terms.
HF_INLINE Octet in_decoded_order(const Octet& x) {
  const auto lows = [](u32 a, u32 b) { return (a & 0xFFFF) | b << 16; };
  const auto highs = [](u32 a, u32 b) { return a >> 16 | (b & 0xFFFF0000); };
  const u32* const p = x.pairs;
  return {{lows(p[0], p[2]), highs(p[0], p[2]), lows(p[1], p[3]), highs(p[1], p[3])}};
}

/// The codes that share a scale.
struct alignas(8) BlockCodes {
  u32 words[2];
};

HF_INLINE constexpr u32 picks_for(int byte) { return 0x4400 + 0x1111 * byte; }

/// Decodes the picked byte of each word under one broadcast scale, as two pairs in the order of K. That takes
/// a third more instructions than decode_word.
template <class T>
HF_INLINE void decode_bytes(BlockCodes codes, u32 picks, u32 scale, u32& first, u32& second) {
  // Each half has its byte twice: one copy gives the signs, and the other the magnitudes.
  const u32 twice = permute_bytes(codes.words[0], codes.words[1], picks);
  constexpr bool kHalf = kSame<T, Half>;
  const u32 high = kHalf ? blend<0x80008000>(twice, twice << 5) : blend<0x88008800>(twice, twice << 2);
  const u32 low = kHalf ? blend<0x80008000>(twice << 4, twice << 9) : high << 4;
  constexpr u32 kBits = kHalf ? 0x8E008E00 : 0x81C081C0;
  first = multiply_pair<T>(permute_bytes(low, high, 0x5410) & kBits, scale);
  second = multiply_pair<T>(permute_bytes(low, high, 0x7632) & kBits, scale);
}

/// Reads a T from memory that is aligned to kAlignment bytes, which may be less than T asks for.
template <class T, int kAlignment>
HF_INLINE T read_as(const u8* from) {
  constexpr int kStep = least<int>(kAlignment, sizeof(T));
  struct alignas(kStep) Step {
    u8 bytes[kStep];
  };
  struct Steps {
    Step steps[sizeof(T) / kStep];
  };
#ifdef __CUDACC__
  if constexpr (kStep == sizeof(T)) return *reinterpret_cast<const T*>(from);
#endif
  return bit_cast<T>(*reinterpret_cast<const Steps*>(from));
}

}  // namespace hotforge::gemv
