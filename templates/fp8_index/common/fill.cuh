// Writes -inf to the columns that get no score. No score lands there, so it needs no order with the scoring.
#pragma once

#include "templates/fp8_index/common/schedule.cuh"

namespace hotforge::indexer {

/// The columns that a warp takes at a time.
constexpr int kFillColumns = 4096;

/// One lane's part of a run of columns.
HF_INLINE void fill_run(float* row, int begin, int end, int lane) {
  struct alignas(16) Four {
    float values[4];
  };
  const int first_four = least(begin + static_cast<int>((0 - bit_cast<u64>(row + begin) / 4) % 4), end);
  const int after_fours = end - (end - first_four) % 4;
  if (begin + lane < first_four) row[begin + lane] = -kInfinity;
  if (after_fours + lane < end) row[after_fours + lane] = -kInfinity;
#pragma unroll 2
  for (int column = first_four + 4 * lane; column < after_fours; column += 4 * 32)
    *reinterpret_cast<Four*>(row + column) = {{-kInfinity, -kInfinity, -kInfinity, -kInfinity}};
}

/// One lane's part, as a member of warp `warp` of the grid's `warps` filling warps.
HF_INLINE void fill_unscored(const IndexParams& p, u32 warp, u32 warps, int lane) {
  const u32 pieces = ceil_div<u32>(p.columns, kFillColumns);
#pragma unroll 1
  for (u32 piece = warp; piece < pieces * p.tokens; piece += warps) {
    const auto token = static_cast<int>(piece % p.tokens);
    const Sequence s = sequence_at(p, {1, 1}, token);
    const bool padding = token < s.tokens.begin || token >= s.tokens.end;
    if (padding && !p.fill_padding) continue;
    const Range keys = padding ? Range{0, 0} : p.visible(s, token);
    const int begin = static_cast<int>(piece / p.tokens) * kFillColumns;
    const int end = least(begin + kFillColumns, p.columns);
    float* const row = p.out + token * p.out_token;
    fill_run(row, begin, clamped(p.first_column(keys), begin, end), lane);
    fill_run(row, clamped(p.first_column(keys) + keys.size(), begin, end), end, lane);
  }
}

}  // namespace hotforge::indexer
