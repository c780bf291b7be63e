// The append kernel. The first warps count a sequence each, and every later thread moves one unit.
#pragma once

#include "templates/append_kv/append.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::append {

template <class T>
struct Kernel : LaunchBounds<kThreads> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    const i64 thread = i64{blockIdx.x} * kThreads + threadIdx.x;
    if (thread >= i64{32} * p.batch) return Append<T>::move_unit(p, thread - i64{32} * p.batch);
    const auto b = static_cast<int>(thread / 32);
    int kept = kept_tokens(p, b, ptx::lane());
    for (int other = 16; other > 0; other /= 2)
      kept = least(kept, __shfl_xor_sync(ptx::kAllLanes, kept, other));
    if (ptx::lane() == 0) write_lengths(p, b, kept);
  }
};

}  // namespace hotforge::append
