// The second kernel, which merges the parts of items that were cut. It has blocks for each slot, and those of
// one item's parts share the merging.
#pragma once

#include "templates/latent_attention/common/store.cuh"

namespace hotforge::latent {

template <class T, Slots kSlots>
struct Combine : LaunchBounds<32 * kMergingWarps, 4> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    const Cut c = p.cuts[2 * own_block() + blockIdx.z / kMergingBlocks];
    if (ptx::uniform(c.parts) == 0) return;
    // Offsets that are out of order can name any number.
    const int parts = least(least<int>(c.parts, gridDim.y - (blockIdx.y - c.part)), kMaxMergedParts);
    const int team = static_cast<int>(gridDim.x);
    const int first = own_block() - c.part * team;
    PartMerger<kSlots, typename T::Output> merger{
        p.partials, slot_of(first, 0), slot_of(first + team, 1), 2 * team, parts, 1.0F};
    const u32 warp =
        (c.part * kMergingBlocks + blockIdx.z % kMergingBlocks) * kMergingWarps + threadIdx.x / 32;
    merger.run(c.rows.count, warp, parts * kMergingBlocks * kMergingWarps,
               [&](int row, RowTotal total, bool once) -> Destination {
                 if (row >= c.rows.count) return {};
                 return {c.rows.in<T::kHeads>(p.out, row), finish_row<T>(p, c.rows, row, total, once)};
               });
  }
};

}  // namespace hotforge::latent
