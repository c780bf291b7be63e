// Moving data into and out of shared memory without TMA. Shared addresses are 32-bit.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::ptx {

/// What lies `offset` bytes into the block's dynamic shared memory.
template <class T = char>
HF_INLINE T* shared_at(int offset) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset);
}

HF_INLINE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

HF_INLINE u32 address_at(u32 offset) { return shared_address(shared_at(0)) + offset; }

/// Copies 16 bytes, or writes zeros without reading if `present` is false.
HF_INLINE void copy_async(u32 to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

/// The same through L1, which 4 or 8 bytes need.
template <int kBytes>
HF_INLINE void copy_async_small(u32 to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"(to), "l"(from), "n"(kBytes), "r"(present ? kBytes : 0)
               : "memory");
}

/// Any of those sizes, from rows that are read from end to end. DRAM serves long reads best, so L2 fetches
/// ahead.
template <int kBytes>
HF_INLINE void copy_streaming(u32 to, const void* from, bool present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;"
                 :
                 : "r"(to), "l"(from), "n"(kBytes), "r"(present ? kBytes : 0)
                 : "memory");
  }
}

/// The same for a float, prefetching its cache line. An L2 policy would risk an illegal instruction.
HF_INLINE void copy_float(u32 to, const float* from, bool present) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;"
               :
               : "r"(to), "l"(from), "r"(present ? 4 : 0)
               : "memory");
}

HF_INLINE void prefetch_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

HF_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

/// Waits until at most `kPending` of this thread's newest groups are unfinished.
template <int kPending>
HF_INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

HF_INLINE void finish_copies() {
  commit_copies();
  wait_copies<0>();
}

/// Four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
HF_INLINE void load_matrices(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

HF_INLINE void load_matrices_transposed(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

/// SM90 and later.
HF_INLINE void store_matrices(u32 row, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace hotforge::ptx
