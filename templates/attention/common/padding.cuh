// Fills the rows of the outputs that are no sequence's queries. No result lands there, so this needs no order
// with the attention itself.
#pragma once

#include "templates/attention/common/params.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

/// Every lane of a warp calls this.
HF_INLINE bool is_query(const AttentionParams& p, int outer, int row) {
  const bool ragged = p.q_offsets != nullptr;
  // Bisection can miss where offsets fall again, as when an engine pads them with 0 or -1. So after its
  // guess, the lanes try every sequence.
  int b = ragged ? sequence_holding(p, row) : outer;
#pragma unroll 1
  for (int first = 0;; b = least(first + ptx::lane(), p.batch - 1), first += 32) {
    const Sequence s = queries_of(p, b);
    if (ptx::any(static_cast<u32>(row - s.q_row) < static_cast<u32>(s.queries))) return true;
    if (!ragged || first >= p.batch) return false;
  }
}

/// The share of warp `warp` among the grid's `warps` that call this. A lane stores one `Unit` at a time.
template <class T, class Unit = uint4>
HF_INLINE void fill_padding(const AttentionParams& p, u32 warp, u32 warps) {
  if (!p.fill_out && !p.fill_lse) return;
  ptx::wait_for_previous_kernel();
  const bool ragged = p.q_offsets != nullptr;
  if (ragged && p.q_lengths == nullptr && p.q_offsets[0] == 0 &&
      bounded(p.q_offsets[p.batch], p.q_rows) == p.q_rows) {
    return;
  }
  constexpr u32 kUnits = T::kValueDepth * sizeof(typename T::Output) / sizeof(Unit);
#pragma unroll 1
  for (u32 index = warp; index < static_cast<u32>(ragged ? 1 : p.batch) * p.q_rows; index += warps) {
    const auto outer = static_cast<int>(index / p.q_rows);
    const auto row = static_cast<int>(index % p.q_rows);
    if (is_query(p, outer, row)) continue;
#pragma unroll 1
    for (u32 i = ptx::lane(); p.fill_out && i < T::kHeads * kUnits; i += 32)
      reinterpret_cast<Unit*>(p.out.at(outer, row, i / kUnits))[i % kUnits] = Unit{};
#pragma unroll 1
    for (int head = ptx::lane(); p.fill_lse && head < T::kHeads; head += 32)
      *reinterpret_cast<float*>(p.lse.at(outer, row, head)) = -kInfinity;
  }
}

/// The same, shared among all of the grid's warps.
template <class T, class Unit = uint4>
HF_INLINE void fill_padding(const AttentionParams& p) {
  const u32 warps = blockDim.x / 32;
  // The largest grids have more warps than 32 bits can count.
  constexpr u32 kMaxBlocks = 1 << 20;
  if (blockIdx.x < kMaxBlocks)
    fill_padding<T, Unit>(p, blockIdx.x * warps + threadIdx.x / 32,
                          least(gridDim.x, u32{kMaxBlocks}) * warps);
}

}  // namespace hotforge::attention
