// Kernels that fill and compare test data.
#pragma once

#include "templates/ptx/warp.cuh"
#include "templates/test_data/random.cuh"

namespace hotforge::test_data {

extern "C" __global__ void test_data_fill(const FillParams p) {
  for (i64 i = thread_index(); i < p.count; i += thread_count()) {
    const u64 bits = random_bits(p.seed, i);
    const float value = p.mean + p.deviation * normal(bits);
    switch (p.type) {
      case Type::f16: static_cast<Half*>(p.data)[i] = Half(value); break;
      case Type::bf16: static_cast<BFloat16*>(p.data)[i] = BFloat16(value); break;
      case Type::f32: static_cast<float*>(p.data)[i] = value; break;
      case Type::e4m3: static_cast<E4M3*>(p.data)[i] = E4M3(value); break;
      case Type::i32: static_cast<int*>(p.data)[i] = static_cast<int>(rintf(value)); break;
      case Type::byte: static_cast<u8*>(p.data)[i] = bits; break;
      case Type::bit: static_cast<u8*>(p.data)[i] = bits & 1; break;
    }
  }
}

/// Outputs start with every bit set.
HF_INLINE bool is_unwritten(const void* data, Type type, i64 index) {
  switch (type) {
    case Type::f16:
    case Type::bf16: return static_cast<const u16*>(data)[index] == 0xFFFF;
    case Type::e4m3: return static_cast<const u8*>(data)[index] == 0xFF;
    default: return static_cast<const u32*>(data)[index] == 0xFFFFFFFF;
  }
}

HF_INLINE float error_share(const CompareParams& p, i64 index, float row_size) {
  float expected = p.expected[index];
  const bool unwritten = is_unwritten(p.actual, p.type, index);
  if (const bool spared = bit_cast<u32>(expected) == 0xFFFFFFFF; spared || unwritten)
    return spared == unwritten ? 0.0F : kInfinity;
  float actual = read(p.actual, p.type, index);
  // A user's function of made-up data may well give NaN, or overflow fp16.
  if (isnan(actual) && isnan(expected)) return 0.0F;
  if (p.type == Type::f16) {
    constexpr float kLargestHalf = 65504;
    actual = clamped(actual, -kLargestHalf, kLargestHalf);
    expected = clamped(expected, -kLargestHalf, kLargestHalf);
  }
  if (actual == expected) return 0.0F;
  const float share =
      fabsf(actual - expected) / (p.relative * fabsf(expected) + p.of_row * row_size + p.absolute);
  return share >= 0 ? share : kInfinity;
}

/// A warp takes a row.
extern "C" __global__ void test_data_compare(const CompareParams p) {
  u64 worst = 0;
  for (i64 row = thread_index() / 32; row < p.rows; row += thread_count() / 32) {
    const i64 first = row * p.columns + ptx::lane();
    const i64 end = (row + 1) * p.columns;
    float size = 0;
    for (i64 i = first; i < end; i += 32) {
      if (fabsf(p.expected[i]) < kInfinity) size = fmaxf(size, fabsf(p.expected[i]));
    }
    for (int other = 16; other > 0; other /= 2)
      size = fmaxf(size, __shfl_xor_sync(ptx::kAllLanes, size, other));
    for (i64 i = first; i < end; i += 32) worst = most(worst, ranked(error_share(p, i, size), i));
  }
  atomicMax(p.worst, worst);
}

}  // namespace hotforge::test_data
