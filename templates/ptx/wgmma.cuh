// Warpgroup matrix products (SM90a). A warpgroup is four warps; all of them execute each of these.
//
// An accumulator is N / 2 floats a thread: d[i] is row 16 * warp + lane / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (lane % 4) + i % 2. Touching one that is in flight, or leaving a product in flight
// across a loop's back edge, makes ptxas serialise every wgmma in the kernel.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::ptx {

/// A run of 64 x N products into one accumulator, as one statement, which compiles faster than one for each.
/// Its operand lists are too long to write by hand, so the host generates:
///   from_shared<bool kTransposeB>(float (&d)[N / 2], A a, B b, bool accumulate)
///   from_registers<bool kTransposeB>(float (&d)[N / 2], const u32* a, B b, bool accumulate)
/// a(step) and b(step) give descriptors; A in registers takes four a step.
template <class Operand, int N, int kSteps>
struct WgmmaRun;

/// Comes first, and after any ordinary write to an accumulator or to A's registers.
HF_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

HF_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

/// Waits until at most `kPending` of the newest groups are unfinished.
template <int kPending>
HF_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

/// Keeps the compiler's front end from moving uses of these registers across a fence or a wait.
template <int N>
HF_INLINE void pin(float (&registers)[N]) {
#pragma unroll
  for (float& each : registers) asm volatile("" : "+f"(each) : : "memory");
}

template <int N>
HF_INLINE void pin(u32 (&registers)[N]) {
#pragma unroll
  for (u32& each : registers) asm volatile("" : "+r"(each) : : "memory");
}

/// Makes ptxas finish computing `result` before a following wgmma_wait, by a store that never happens, as
/// arithmetic makes no NaN with these bits. Left alone it hoists the wait above the work that was meant to
/// overlap the product.
HF_INLINE void finish_before_wait(float result) {
  asm volatile("{\n.reg .pred p;\nsetp.eq.u32 p, %0, 0x7F800001;\n@p st.shared.u32 [%1], %0;\n}"
               :
               : "r"(bit_cast<u32>(result)), "r"(1024)
               : "memory");
}

/// Hands registers back to the block, or takes them from it. Counts are multiples of 8.
template <int kCount>
HF_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kCount));
}

template <int kCount>
HF_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kCount));
}

}  // namespace hotforge::ptx
