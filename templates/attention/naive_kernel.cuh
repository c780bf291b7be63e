// The naive kernel's entry point. It needs kRun and the constants that write_variant declares.
#pragma once

#include "templates/attention/naive.cuh"
#include "templates/attention/padding.cuh"

namespace hotforge::attention {

extern "C" __global__ void __launch_bounds__(kNaiveThreads)
    attention_naive(const __grid_constant__ AttentionParams p) {
  using Kernel = Naive<Element, Output, Mask, kHeads, kGroup, kDepth, kValueDepth, kPage, kRun, KvElement>;
  fill_padding<Output>(p);
  const i64 threads = naive_threads(p, kHeads, kValueDepth);
  const i64 stride = static_cast<i64>(gridDim.x) * kNaiveThreads;
  for (i64 thread = static_cast<i64>(blockIdx.x) * kNaiveThreads + threadIdx.x; thread < threads;
       thread += stride) {
    Kernel::run(p, thread);
  }
}

}  // namespace hotforge::attention
