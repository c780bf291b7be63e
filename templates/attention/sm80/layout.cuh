// The FA2 kernel's settings, parameters and shared-memory map, for the host and the device alike.
#pragma once

#include "templates/attention/common/schedule.cuh"
#include "templates/common/swizzle.cuh"

namespace hotforge::attention::fa2 {

/// docs/attention.md describes each setting.
struct Settings {
  int bm;
  int bn;
  int warp_rows;
  int stages;
  int pack;
  bool q_registers;
};

/// A tile of 16-bit values in shared memory. Products read 16 columns at a time, so rows are padded to that.
struct SharedTile {
  int rows;
  int columns;

  HF_INLINE constexpr int steps() const { return ceil_div(columns, 16); }
  /// Narrow panels waste less on odd depths, and ldmatrix reads either kind without bank conflicts.
  HF_INLINE constexpr SwizzledTile swizzle() const {
    return {rows, round_up(steps(), 2) % 4 == 0 ? 128 : 64};
  }
  HF_INLINE constexpr int bytes() const { return swizzle().bytes(32 * steps()); }

  /// Where a chunk lies that is `down` rows (a multiple of 8) and `right` chunks from the one at `origin`.
  /// The origin's chunk and `right` must have no bit in common. With constant distances, this is one XOR
  /// that many addresses share, and an immediate.
  HF_INLINE constexpr u32 moved(u32 origin, int down, int right) const {
    const SwizzledTile tile = swizzle();
    const int chunks = tile.width / 16;
    return (origin ^ right % chunks * 16) + right / chunks * tile.panel_bytes() + down * tile.width;
  }
};

/// What a block works on. It lives in shared memory, as the accumulators leave few registers.
struct Task {
  WorkTile work;
  /// Key 0 of the work tile's KV head, or with pages that of page 0.
  const char* k;
  const char* v;
  float k_descale;
  float v_descale;
};

/// All that follows from the settings and the depths.
struct Layout {
  int threads;
  Tiling tiling;
  SharedTile q_tile;
  SharedTile k_tile;
  SharedTile v_tile;
  /// A stage is a K tile and then a V tile.
  int stage_bytes;
  /// Offsets in shared memory. Q is at 0.
  int stages;
  /// Where e4m3 keys and values land, to be widened into a stage.
  int narrow_k;
  int narrow_v;
  int task;
  int total;
};

HF_INLINE constexpr Layout layout_of(const Settings& s, int depth, int value_depth, bool e4m3) {
  Layout l{};
  l.threads = s.bm / s.warp_rows * 32;
  l.tiling = {s.bm / s.pack, s.pack, s.bn};
  l.q_tile = {s.bm, depth};
  l.k_tile = {s.bn, depth};
  l.v_tile = {s.bn, value_depth};
  l.stage_bytes = l.k_tile.bytes() + l.v_tile.bytes();
  l.stages = l.q_tile.bytes();
  l.narrow_k = l.stages + s.stages * l.stage_bytes;
  l.narrow_v = l.narrow_k + (e4m3 ? s.bn * round_up(depth, 64) : 0);
  l.task = l.narrow_v + (e4m3 ? s.bn * round_up(value_depth, 64) : 0);
  l.total = l.task + static_cast<int>(sizeof(Task));
  return l;
}

struct Params {
  Schedule schedule;
  AttentionParams attention;
};

}  // namespace hotforge::attention::fa2
