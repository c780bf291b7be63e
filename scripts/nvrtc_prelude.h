// What NVRTC declares by itself, so that clang-tidy can read device code without a CUDA toolkit.
#pragma once
#pragma clang system_header

#define __CUDACC__
#define CUDA_VERSION 13000
#define HUGE_VAL __builtin_huge_val()
#define HUGE_VALF __builtin_huge_valf()
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __grid_constant__ __attribute__((grid_constant))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __cluster_dims__(...) __attribute__((cluster_dims(__VA_ARGS__)))

// clang-format off
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <__clang_cuda_builtin_vars.h>
#include <__clang_cuda_libdevice_declares.h>
#include <__clang_cuda_device_functions.h>
#include <__clang_cuda_math.h>

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
// clang-format on

// As NVRTC's -default-device.
#pragma clang force_cuda_host_device begin

size_t __cvta_generic_to_shared(const void* pointer);
void __syncwarp(unsigned lanes = ~0U);
int __all_sync(unsigned lanes, int predicate);
int __any_sync(unsigned lanes, int predicate);
unsigned __ballot_sync(unsigned lanes, int predicate);
unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift);
void __nanosleep(unsigned nanoseconds);
bool isnan(float value);
unsigned __isGlobal(const void* pointer);

#define HF_FOR_ANY_TYPE(declaration) \
  template <class T>                 \
  declaration;
HF_FOR_ANY_TYPE(T __shfl_sync(unsigned lanes, T value, int lane, int width = 32))
HF_FOR_ANY_TYPE(T __shfl_up_sync(unsigned lanes, T value, unsigned distance, int width = 32))
HF_FOR_ANY_TYPE(T __shfl_down_sync(unsigned lanes, T value, unsigned distance, int width = 32))
HF_FOR_ANY_TYPE(T __shfl_xor_sync(unsigned lanes, T value, int bits, int width = 32))
HF_FOR_ANY_TYPE(T __reduce_add_sync(unsigned lanes, T value))
HF_FOR_ANY_TYPE(T __reduce_or_sync(unsigned lanes, T value))
HF_FOR_ANY_TYPE(T __reduce_min_sync(unsigned lanes, T value))
HF_FOR_ANY_TYPE(T __reduce_max_sync(unsigned lanes, T value))
HF_FOR_ANY_TYPE(T __ldg(const T* from))
HF_FOR_ANY_TYPE(T __ldcg(const T* from))
HF_FOR_ANY_TYPE(T __ldcs(const T* from))
HF_FOR_ANY_TYPE(void __stcg(T* to, T value))
HF_FOR_ANY_TYPE(void __stcs(T* to, T value))
HF_FOR_ANY_TYPE(T atomicAdd(T* to, __typeof__(*to) value))
HF_FOR_ANY_TYPE(T atomicExch(T* to, __typeof__(*to) value))
HF_FOR_ANY_TYPE(T atomicInc(T* to, __typeof__(*to) limit))
HF_FOR_ANY_TYPE(T atomicMax(T* to, __typeof__(*to) value))
