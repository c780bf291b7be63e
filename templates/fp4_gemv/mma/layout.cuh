// The mma family's shared memory.
//
// The unit of work is one tile of 16 rows by one slab of 256 k. Each warp owns some slabs: it keeps their
// activations, and streams their weights, tile after tile, through a ring of its own. So warps synchronise
// only to add up their sums.
#pragma once

#include "templates/fp4_gemv/common/params.cuh"

namespace hotforge::gemv::mma {

constexpr int kTileRows = 16;
constexpr int kSlab = 256;
constexpr int kSlabCodeBytes = kSlab / 2;
constexpr int kSlabScaleBytes = kSlab / kBlock;
constexpr int kUnitBytes = kTileRows * (kSlabCodeBytes + kSlabScaleBytes);
/// So many tiles' sums fit in the place of one slab's activations.
constexpr int kMaxBatch = 8;
constexpr int kJoinThreads = 256;

/// Where a warp keeps its activations.
enum class Activations { registers, shared };

struct Settings {
  int warps;
  /// Blocks that share the K of each tile.
  int splits;
  int stages;
  int batch;
  /// Blocks an SM.
  int blocks;
  Activations activations;
  /// Whether to leave room for the next launch's blocks.
  bool next_launch;

  /// The blocks that an SM must hold at once.
  HF_INLINE constexpr int resident() const { return next_launch ? 2 * blocks : blocks; }
};

struct Layout {
  int tokens;
  int warps;
  /// The slabs that a warp owns.
  int slabs;
  int stages;
  /// Whether activations move on to registers. A warp's sums then take their place.
  bool held;
  /// The tiles whose sums are gathered between two block barriers.
  int batch;

  HF_INLINE constexpr int ring(int warp) const { return warp * stages * kUnitBytes; }
  HF_INLINE constexpr int activations(int warp, int slab = 0) const {
    return ring(warps) + (warp * slabs + slab) * tokens * 2 * kSlab;
  }
  HF_INLINE constexpr int sums(int warp, int tile = 0) const {
    const int tile_bytes = tokens * kTileRows * 4;
    return (held ? activations(warp) : activations(warps) + warp * batch * tile_bytes) + tile * tile_bytes;
  }
  HF_INLINE constexpr int total() const { return sums(warps); }
};

HF_INLINE constexpr Layout layout_of(const Settings& s, int tokens, int k) {
  return {.tokens = tokens,
          .warps = s.warps,
          .slabs = ceil_div(ceil_div(k, int{kSlab}), s.warps * s.splits),
          .stages = s.stages,
          .held = s.activations == Activations::registers,
          .batch = s.batch};
}

// Lane (g, t) computes rows g and g + 8, on every fourth scale block from block t on. The XORs below spread
// the lanes of one access over all banks; in the first three, their pattern repeats after kPeriod rows.
constexpr int kPeriod = 4;

/// Where a byte of a row's codes, or of its scales, lies in a unit.
HF_INLINE constexpr int code_offset(int row, int byte) {
  return row * kSlabCodeBytes + (byte ^ (row % 4 * 32));
}

HF_INLINE constexpr int scale_offset(int row, int byte) {
  return kTileRows * kSlabCodeBytes + row * kSlabScaleBytes + byte;
}

/// Where a byte of a token's activations lies in a slab's buffer.
HF_INLINE constexpr int activation_offset(int token, int byte) {
  return token * 2 * kSlab + (byte ^ (token % 2 * 16));
}

/// Where one warp's sum for one tile lies. A lane's two rows are neighbours.
HF_INLINE constexpr int sum_offset(int token, int row) {
  return ((token * kTileRows + row % 8 * 2 + row / 8) ^ (token / 2 % 4 * 8)) * 4;
}

}  // namespace hotforge::gemv::mma
