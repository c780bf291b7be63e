// Blackwell's matrix products into tensor memory (SM100a).
//
// Tensor memory is 128 lanes by 512 columns of 32 bits; an address is lane << 16 | column. A 128-row product
// puts row i in lane i, and warp w of a block can read only lanes 32 * (w % 4) and the next 31.
#pragma once

#include "templates/common/portable.cuh"
#ifdef __CUDACC__
#include "templates/ptx/mbarrier.cuh"
#endif

namespace hotforge::ptx::tcgen05 {

/// The instruction descriptor of a rows x columns product of K-major e4m3 operands, summed in fp32.
HF_INLINE constexpr u32 e4m3_product(u32 rows, u32 columns) {
  constexpr u32 kFloatSums = 1 << 4;
  return rows >> 4 << 24 | columns >> 3 << 17 | kFloatSums;
}

/// The descriptor of a K-major operand whose rows are one swizzle wide (32, 64 or 128 bytes), for the
/// 32 bytes of each row that step `step` consumes.
HF_INLINE constexpr u64 k_major(u32 address, u32 width, u32 step) {
  constexpr u32 kVersion = 1 << 14;
  const u32 mode = width == 128 ? 2 : width == 64 ? 4 : 6;
  const u32 high = mode << 29 | kVersion | 8 * width >> 4;
  return u64{high} << 32 | (((address & 0x3FFFF) >> 4) + 2 * step);
}

HF_INLINE constexpr u32 address(u32 lane, u32 column) { return lane << 16 | column; }

#ifdef __CUDACC__

/// One whole warp takes `columns`, a power of two from 32, and has their address written to shared memory.
HF_INLINE void allocate(u32& result, u32 columns) {
  asm volatile(
      "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
      :
      : "r"(shared_address(&result)), "r"(columns)
      : "memory");
}

/// The same warp, after all readers have finished.
HF_INLINE void deallocate(u32 start, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;"
               :
               : "r"(start), "r"(columns)
               : "memory");
}

/// These order tensor-memory operations with the barriers through which threads hand them over.
HF_INLINE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" : : : "memory"); }
HF_INLINE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" : : : "memory"); }

/// One thread starts a product over 32 bytes of each row.
HF_INLINE void multiply(u32 to, u64 a, u64 b, u32 product, bool accumulate) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %4, 0;\n"
      "tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, p;\n}"
      :
      : "r"(to), "l"(a), "l"(b), "r"(product), "r"(u32{accumulate})
      : "memory");
}

/// Arrives once this thread's earlier products have finished.
HF_INLINE void commit(Barrier& done) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :
               : "r"(done.address())
               : "memory");
}

/// A whole warp starts reading 16 columns, each thread from its own lane.
HF_INLINE void load(float (&d)[16], u32 from) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x16.b32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, [%16];"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]),
        "=f"(d[8]), "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15])
      : "r"(from)
      : "memory");
}

/// Waits for this thread's loads, and keeps the compiler from reading `d` any earlier.
HF_INLINE void wait_loads(float (&d)[16]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" : : : "memory");
#pragma unroll
  for (float& each : d) asm volatile("" : "+f"(each) : : "memory");
}

#endif

}  // namespace hotforge::ptx::tcgen05
