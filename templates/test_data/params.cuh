// Parameters of the kernels that fill and compare test data.
#pragma once

#include "templates/common/numeric.cuh"

namespace hotforge::test_data {

/// Element types chosen at run time, for kernels whose speed does not depend on them.
enum class Type { f16, bf16, f32, e4m3, i32, byte, bit };

HF_INLINE float read(const void* data, Type type, i64 index) {
  switch (type) {
    case Type::f16: return static_cast<const Half*>(data)[index];
    case Type::bf16: return static_cast<const BFloat16*>(data)[index];
    case Type::e4m3: return static_cast<const E4M3*>(data)[index];
    case Type::i32: return static_cast<float>(static_cast<const int*>(data)[index]);
    default: return static_cast<const float*>(data)[index];
  }
}

constexpr int kThreads = 256;

struct FillParams {
  void* data;
  Type type;
  i64 count;
  u64 seed;
  float deviation;
  float mean;
};

struct CompareParams {
  const void* actual;
  Type type;
  const float* expected;
  i64 rows;
  i64 columns;
  float relative;
  float of_row;
  float absolute;
  /// The largest error as a share of its allowance, as a float's top bits, above that element's index.
  u64* worst;
};

constexpr int kIndexBits = 40;

/// Such a word, and its parts.
HF_INLINE u64 ranked(float share, i64 index) {
  return u64{bit_cast<u32>(share) >> (kIndexBits - 32)} << kIndexBits | index;
}
HF_INLINE float share_in(u64 worst) {
  return bit_cast<float>(static_cast<u32>(worst >> kIndexBits << (kIndexBits - 32)));
}
HF_INLINE i64 index_in(u64 worst) { return static_cast<i64>(worst & ((u64{1} << kIndexBits) - 1)); }

}  // namespace hotforge::test_data
