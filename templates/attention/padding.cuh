// Fills the rows of the outputs that are no sequence's queries. No result lands there, so this needs no order
// with the attention itself. It needs the constants that write_variant declares.
#pragma once

#include "templates/attention/params.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

/// Whether any sequence passes the test. Every lane of a warp calls this.
template <class Test>
HF_INLINE bool any_sequence(const AttentionParams& p, Test test) {
  bool found = false;
#pragma unroll 1
  for (int b = ptx::lane(); b < p.batch; b += 32) found |= test(queries_of(p, b));
  return ptx::any(found);
}

HF_INLINE bool is_query(const AttentionParams& p, int outer, int row) {
  const auto holds = [&](const Sequence& s) {
    return static_cast<u32>(row - s.q_row) < static_cast<u32>(s.queries);
  };
  const bool ragged = p.q_offsets != nullptr;
  // Bisection can miss where offsets fall again, as when an engine pads them with 0 or -1.
  return holds(queries_of(p, ragged ? sequence_holding(p, row) : outer)) ||
         (ragged && any_sequence(p, holds));
}

/// The share of warp `warp` among the grid's `warps` that call this. A lane stores one `Unit` at a time.
template <class Unit = uint4>
HF_INLINE void fill_padding(const AttentionParams& p, u32 warp, u32 warps) {
  if (!p.fill_out && !p.fill_lse) return;
  ptx::wait_for_previous_kernel();
  const bool ragged = p.q_offsets != nullptr;
  if (ragged && p.q_lengths == nullptr && p.q_offsets[0] == 0 &&
      bounded(p.q_offsets[p.batch], p.q_rows) == p.q_rows) {
    return;
  }
  constexpr u32 kUnits = kValueDepth * sizeof(Output) / sizeof(Unit);
#pragma unroll 1
  for (u32 index = warp; index < static_cast<u32>(ragged ? 1 : p.batch) * p.q_rows; index += warps) {
    const auto outer = static_cast<int>(index / p.q_rows);
    const auto row = static_cast<int>(index % p.q_rows);
    if (is_query(p, outer, row)) continue;
#pragma unroll 1
    for (u32 i = ptx::lane(); p.fill_out && i < kHeads * kUnits; i += 32)
      reinterpret_cast<Unit*>(p.out.at(outer, row, i / kUnits))[i % kUnits] = Unit{};
#pragma unroll 1
    for (int head = ptx::lane(); p.fill_lse && head < kHeads; head += 32)
      *reinterpret_cast<float*>(p.lse.at(outer, row, head)) = -kInfinity;
  }
}

/// The same, shared among all of the grid's warps.
template <class Unit = uint4>
HF_INLINE void fill_padding(const AttentionParams& p) {
  const u32 warps = blockDim.x / 32;
  // The largest grids have more warps than 32 bits can count.
  constexpr u32 kMaxBlocks = 1 << 20;
  if (blockIdx.x < kMaxBlocks)
    fill_padding<Unit>(p, blockIdx.x * warps + threadIdx.x / 32, least(gridDim.x, u32{kMaxBlocks}) * warps);
}

}  // namespace hotforge::attention
