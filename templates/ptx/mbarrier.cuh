// Shared-memory barriers that count arrivals and bytes (SM90 and later).
#pragma once

#include "templates/ptx/shared.cuh"

namespace hotforge::ptx {

class Barrier {
 public:
  HF_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address()), "r"(arrivals) : "memory");
  }

  HF_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  /// One arrival for a converged warp, if `wanted`. A branch around arrive() can be merged with a later one,
  /// and ptxas then takes all that follows for divergent and keeps descriptors out of uniform registers.
  HF_INLINE void arrive_as_warp(bool wanted = true) {
    asm volatile(
        "{\n"
        ".reg .pred p;\n"
        "elect.sync _|p, 0xFFFFFFFF;\n"
        "setp.ne.and.u32 p, %1, 0, p;\n"
        "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n"
        "}"
        :
        : "r"(address()), "r"(u32{wanted})
        : "memory");
  }

  /// One arrival for a converged warp, on this barrier in each of a cluster's blocks.
  HF_INLINE void arrive_in_blocks(u32 blocks) {
    asm volatile(
        "{\n"
        ".reg .pred p;\n"
        ".reg .u32 remote;\n"
        "setp.lt.u32 p, %1, %2;\n"
        "@p mapa.shared::cluster.u32 remote, %0, %1;\n"
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
        "}"
        :
        : "r"(address()), "r"(threadIdx.x % 32), "r"(blocks)
        : "memory");
  }

  /// Arrives, and has the phase also wait for exactly so many bytes of TMA copies.
  HF_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's earlier copy_async calls have landed.
  HF_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(address()) : "memory");
  }

  /// Returns once the phase of this parity has ended. A fresh barrier passes parity 1.
  HF_INLINE void wait(u32 parity) {
#ifdef HOTFORGE_WATCHDOG
    // Traps after two seconds. The trap must share one asm block with the loop: on its own it makes ptxas
    // ignore setmaxnreg and serialise every wgmma.
    asm volatile(
        "{\n"
        ".reg .pred p;\n"
        ".reg .u64 deadline, now;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@p bra done;\n"
        "mov.u64 deadline, %%globaltimer;\n"
        "add.u64 deadline, deadline, 2000000000;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@p bra done;\n"
        "mov.u64 now, %%globaltimer;\n"
        "setp.lt.u64 p, now, deadline;\n"
        "@p bra again;\n"
        "trap;\n"
        "done:\n"
        "}"
        :
        : "r"(address()), "r"(parity)
        : "memory");
#else
    asm volatile(
        "{\n"
        ".reg .pred p;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
        "@!p bra again;\n"
        "}"
        :
        : "r"(address()), "r"(parity)
        : "memory");
#endif
  }

  HF_INLINE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

/// Follows the init calls, before the block barrier that publishes them.
HF_INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory"); }

/// True in one lane of a converged warp.
HF_INLINE bool elect() {
  u32 chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(chosen));
  return chosen != 0;
}

/// A place in a ring of `kStages` buffers. Readers wait on a buffer's full barrier with phase(), and
/// writers on its empty barrier with phase() ^ 1.
template <u32 kStages>
class Ring {
 public:
  HF_INLINE u32 stage() const { return count_ % kSpan; }
  HF_INLINE u32 phase() const { return count_ / kSpan & 1; }
  HF_INLINE void advance() { count_ += kStages != kSpan && stage() == kStages - 1 ? kSpan - kStages + 1 : 1; }

 private:
  // Counting in a power of two, with a jump at the ring's end, keeps stage and phase in one register.
  static constexpr u32 kSpan = kStages <= 2 ? kStages : kStages <= 4 ? 4 : kStages <= 8 ? 8 : 32;
  u32 count_ = 0;
};

}  // namespace hotforge::ptx
