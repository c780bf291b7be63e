// The naive kernel: a grid-stride loop over the threads of naive.cuh.
#pragma once

#include "templates/attention/common/padding.cuh"
#include "templates/attention/naive/naive.cuh"

namespace hotforge::attention::naive {

using Params = AttentionParams;

template <class T>
struct Kernel : LaunchBounds<kThreads> {
  HF_INLINE static void run(const Params& p) {
    fill_padding<T, typename T::Output>(p);
    const i64 threads = thread_count(p, T::kHeads, T::kValueDepth);
    const i64 stride = static_cast<i64>(gridDim.x) * kThreads;
    for (i64 i = static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x; i < threads; i += stride)
      Naive<T>::run(p, i);
  }
};

}  // namespace hotforge::attention::naive
