// The second kernel, which merges the parts of items that were cut.
//
// An item of n parts was continued by n - 1 blocks. Their counterparts here share the merging, so each reads
// about as much as one block wrote.
#pragma once

#include "templates/latent_attention/common/store.cuh"

namespace hotforge::latent {

template <class T, Slots kSlots>
struct Combine : LaunchBounds<32 * kCombiningWarps, 1> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    const Continuation c = p.continuations[own_block()];
    if (ptx::uniform(c.parts) == 0) return;
    // Offsets that are out of order can name any number.
    const int parts = least<int>(c.parts, gridDim.y - (blockIdx.y - c.part));
    const int team = static_cast<int>(gridDim.x);
    const int first = own_block() - c.part * team;
    PartMerger<kSlots, typename T::Output, 8> merger{slot_of<kSlots>(p, first, 0), slot_of<kSlots>(p, first + team, 1),
                                                           2 * team * kSlots.floats(), parts, 1.0F};
    const int warp = (c.part - 1) * kCombiningWarps + static_cast<int>(threadIdx.x / 32);
    merger.run(c.rows.count, warp, (parts - 1) * kCombiningWarps, [&](int row, RowTotal total, bool once) -> Destination {
      if (row >= c.rows.count) return {};
      return {c.rows.in<T::kHeads>(p.out, row), finish_row<T>(p, c.rows, row, total, once)};
    });
  }
};

}  // namespace hotforge::latent
