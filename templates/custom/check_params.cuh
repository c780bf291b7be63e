// Parameters of the kernels that fill and compare the test data of a user's kernel.
#pragma once

#include "templates/test_data/params.cuh"

namespace hotforge::custom {

/// In the order of DType.
enum class Type { f16, bf16, f32, e4m3, uint8, int32, uint32, int64, boolean };

HF_INLINE double element(const void* data, Type type, i64 index) {
  switch (type) {
    case Type::f16: return static_cast<float>(static_cast<const Half*>(data)[index]);
    case Type::bf16: return static_cast<float>(static_cast<const BFloat16*>(data)[index]);
    case Type::f32: return static_cast<const float*>(data)[index];
    case Type::e4m3: return static_cast<float>(static_cast<const E4M3*>(data)[index]);
    case Type::int32: return static_cast<const int*>(data)[index];
    case Type::uint32: return static_cast<const u32*>(data)[index];
    case Type::int64: return static_cast<double>(static_cast<const i64*>(data)[index]);
    default: return static_cast<const u8*>(data)[index];
  }
}

/// An integer takes the value rounded down.
HF_INLINE void set_element(void* data, Type type, i64 index, double value) {
  const auto narrow = static_cast<float>(value);
  switch (type) {
    case Type::f16: static_cast<Half*>(data)[index] = Half(narrow); break;
    case Type::bf16: static_cast<BFloat16*>(data)[index] = BFloat16(narrow); break;
    case Type::f32: static_cast<float*>(data)[index] = narrow; break;
    case Type::e4m3: static_cast<E4M3*>(data)[index] = E4M3(narrow); break;
    case Type::int32:
    case Type::uint32: static_cast<u32*>(data)[index] = static_cast<i64>(floor(value)); break;
    case Type::int64: static_cast<i64*>(data)[index] = static_cast<i64>(floor(value)); break;
    default: static_cast<u8*>(data)[index] = static_cast<i64>(floor(value));
  }
}

/// Each element is offset + scale * x, where x is normal, or uniform in [0, 1).
struct FillParams {
  void* data;
  Type type;
  i64 count;
  u64 seed;
  bool uniform;
  double offset;
  double scale;
};

/// What the other two kernels add to. It starts as zeros.
struct Summary {
  /// From test_data::ranked().
  u64 worst;
  /// The sum of the finite elements' magnitudes, and the count of the others.
  double magnitude;
  u64 not_finite;
};

struct CheckParams {
  const void* actual;
  const void* expected;
  Type type;
  i64 count;
  double rtol;
  double atol;
  Summary* summary;
};

/// An element's error as a share of what it is allowed. NaNs and infinities must be alike.
HF_INLINE float error_share(const CheckParams& p, i64 index) {
  const double actual = element(p.actual, p.type, index);
  const double expected = element(p.expected, p.type, index);
  // A double tells apart neither all 64-bit integers nor one NaN from another.
  const bool same = p.type == Type::int64 ? static_cast<const i64*>(p.actual)[index] ==
                                                static_cast<const i64*>(p.expected)[index]
                                          : actual == expected || (actual != actual && expected != expected);
  if (same) return 0;
  const auto share = static_cast<float>(fabs(actual - expected) / (p.atol + p.rtol * fabs(expected)));
  return share >= 0 ? share : kInfinity;
}

}  // namespace hotforge::custom
