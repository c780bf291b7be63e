// Types and helpers for code that NVRTC and the host compiler both read. Device headers include nothing else
// from outside templates/, so a kernel compiles with no toolkit.
#pragma once

#ifdef __CUDACC__
#define HF_INLINE __device__ __forceinline__
#else
#include <math.h>  // NOLINT(modernize-deprecated-headers): the device has these functions outside std
#define HF_INLINE inline
#endif

namespace hotforge {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr float kInfinity = __builtin_bit_cast(float, 0x7F800000);
constexpr float kLargestFloat = 3.4028234e38F;
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

template <class T>
HF_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HF_INLINE constexpr T most(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HF_INLINE constexpr T clamped(T value, T low, T high) {
  return least(most(value, low), high);
}

/// For a >= 0 and b > 0.
template <class T>
HF_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
HF_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

template <class To, class From>
HF_INLINE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Conditional {
  using Type = A;
};
template <class A, class B>
struct Conditional<false, A, B> {
  using Type = B;
};
/// std::conditional_t.
template <bool kFirst, class A, class B>
using Select = typename Conditional<kFirst, A, B>::Type;

/// A CUtensorMap.
struct alignas(128) TensorMap {
  u64 words[16];
};

/// The base of a kernel, which adds `static void run(const Params&)`. 0 blocks leaves occupancy to ptxas.
template <int kBlockThreads, int kBlocksPerSm = 0>
struct LaunchBounds {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMinBlocks = kBlocksPerSm;
};

}  // namespace hotforge
