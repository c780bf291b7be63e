// Communication between blocks: through counters in global memory, and within a cluster (SM90 and later).
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::ptx {

/// Reading a counter makes visible what was written before each add_release that it counts.
HF_INLINE u32 add_acquire(u32* counter, u32 value) {
  asm volatile("atom.acquire.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(counter) : "memory");
  return value;
}

HF_INLINE u32 add_acquire_release(u32* counter, u32 value) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(counter) : "memory");
  return value;
}

HF_INLINE u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

HF_INLINE void add_release(u32* counter, u32 value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" : : "l"(counter), "r"(value) : "memory");
}

/// The two halves of a barrier for all threads of a cluster. It orders no memory.
HF_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" : : : "memory"); }
HF_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" : : : "memory"); }

/// The same shared address in another block of the cluster.
HF_INLINE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Stores into another block, and counts the bytes on that block's barrier.
HF_INLINE void send(u32 to, float4 v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

HF_INLINE void send(u32 to, float2 v, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
               :
               : "r"(to), "f"(v.x), "f"(v.y), "r"(barrier)
               : "memory");
}

}  // namespace hotforge::ptx
