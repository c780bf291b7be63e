// Division by a number that only a launch knows, in two instructions where the general one takes twenty.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge {

struct Divisor {
  u32 value;
  u32 multiplier;
  u32 shift;

  /// For 1 to 2^31.
  HF_INLINE static constexpr Divisor of(u32 value) {
    u32 shift = 31;
    while (u64{1} << (shift - 31) < value) ++shift;
    return {value, static_cast<u32>(ceil_div(u64{1} << shift, u64{value})), shift};
  }

  /// Exact below 2^31, and never too low.
  HF_INLINE constexpr u32 quotient(u32 n) const { return static_cast<u32>(u64{n} * multiplier >> shift); }
  HF_INLINE constexpr u32 remainder(u32 n) const { return n - quotient(n) * value; }
  HF_INLINE constexpr u32 ceiling(u32 n) const { return quotient(n + value - 1); }
};

}  // namespace hotforge
