// Warp-level and grid-level primitives.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::ptx {

constexpr u32 kAllLanes = 0xFFFFFFFF;

HF_INLINE int lane() { return static_cast<int>(threadIdx.x % 32); }

/// The thread and its lane, as values from which the compiler computes nothing ahead of time.
HF_INLINE u32 fresh_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}
HF_INLINE u32 fresh_lane() { return fresh_thread() % 32; }

/// Keeps a value in a register, where the compiler would work it out again in every turn of a loop.
HF_INLINE int kept(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Tells the compiler that every lane holds the same value, so that it can live in a uniform register.
template <class T>
HF_INLINE T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

HF_INLINE bool any(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

/// A quad is the four lanes that share an accumulator row.
HF_INLINE float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

HF_INLINE float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

/// Every lane gets the same bits.
HF_INLINE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

HF_INLINE void prefetch_l1(const void* from) { asm volatile("prefetch.global.L1 [%0];" : : "l"(from)); }

/// The sum over this lane and those below it.
template <class T>
HF_INLINE T inclusive_scan(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += below;
  }
  return value;
}

/// Named barriers. Id 0 is __syncthreads().
HF_INLINE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

HF_INLINE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

/// The two halves of programmatic dependent launch. Before SM90, launches never overlap.
HF_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

HF_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

}  // namespace hotforge::ptx
