// Kernels that fill and compare the test data of a user's kernel, in any dtype.
#pragma once

#include "templates/custom/check_params.cuh"
#include "templates/test_data/random.cuh"

namespace hotforge::custom {

using test_data::thread_count;
using test_data::thread_index;

extern "C" __global__ void custom_fill(const FillParams p) {
  for (i64 i = thread_index(); i < p.count; i += thread_count()) {
    const u64 bits = test_data::random_bits(p.seed, i);
    // With so few bits, rounding never carries a whole number up to the end of its range.
    const double x = p.uniform ? static_cast<double>(bits >> 32) * 0x1p-32 : test_data::normal(bits);
    set_element(p.data, p.type, i, p.offset + p.scale * x);
  }
}

extern "C" __global__ void custom_measure(const CheckParams p) {
  double magnitude = 0;
  u64 not_finite = 0;
  for (i64 i = thread_index(); i < p.count; i += thread_count()) {
    const double size = fabs(element(p.expected, p.type, i));
    magnitude += size < kInfinity ? size : 0;
    not_finite += size < kInfinity ? 0 : 1;
  }
  atomicAdd(&p.summary->magnitude, magnitude);
  if (not_finite != 0) atomicAdd(&p.summary->not_finite, not_finite);
}

extern "C" __global__ void custom_compare(const CheckParams p) {
  u64 worst = 0;
  for (i64 i = thread_index(); i < p.count; i += thread_count()) {
    if (const float share = error_share(p, i); share > 0) worst = most(worst, test_data::ranked(share, i));
  }
  if (worst != 0) atomicMax(&p.summary->worst, worst);
}

}  // namespace hotforge::custom
