// Seeded random numbers, for kernels that loop over a tensor's elements.
#pragma once

#include "templates/test_data/params.cuh"

namespace hotforge::test_data {

/// SplitMix64's output function.
HF_INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

HF_INLINE i64 thread_index() { return static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x; }
HF_INLINE i64 thread_count() { return static_cast<i64>(gridDim.x) * kThreads; }

HF_INLINE u64 random_bits(u64 seed, i64 index) {
  return scramble(scramble(seed) + index * 0x9E3779B97F4A7C15);
}

/// By the Box-Muller transform.
HF_INLINE float normal(u64 bits) {
  const float radius = sqrtf(-2 * __logf(static_cast<float>((bits >> 41) + 1) / (0x1p23F + 2)));
  return radius * __cosf(static_cast<float>(bits & 0xFFFFFF) * (6.2831853F / 0x1p24F));
}

}  // namespace hotforge::test_data
