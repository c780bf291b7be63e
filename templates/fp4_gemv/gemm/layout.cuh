// What the two GEMM families share with the host: a stage of shared memory, and the parameters.
#pragma once

#include "templates/common/swizzle.cuh"
#include "templates/fp4_gemv/common/params.cuh"
#include "templates/fp4_gemv/gemm/schedule.cuh"

namespace hotforge::gemv::gemm {

/// A warp's rows of weights come in strips, which are the 16 rows of an MMA's A.
constexpr int kStripRows = 16;
/// The k that a lane decodes at once: four MMA steps, and a 128-byte panel of activations.
constexpr int kPanel = 64;

/// One step along K of a block's tile, which is `tokens` by `rows`.
struct Stage {
  int tokens;
  int rows;
  /// 64, 128 or 256.
  int depth;

  HF_INLINE constexpr SwizzledTile activations() const { return {tokens, 2 * kPanel}; }
  HF_INLINE constexpr SwizzledTile codes() const { return {rows, depth / 2}; }
  HF_INLINE constexpr int codes_at() const { return tokens * depth * 2; }
  HF_INLINE constexpr int scales_at() const { return codes_at() + rows * depth / 2; }
  HF_INLINE constexpr int scale_offset(int row, int byte) const { return row * depth / kBlock + byte; }
  HF_INLINE constexpr int bytes() const { return round_up(scales_at() + scale_offset(rows, 0), 1024); }
};

struct GemmParams {
  /// Of `a` and `packed`, on SM90.
  TensorMap a;
  TensorMap codes;
  Params gemv;
  Schedule schedule;
  /// For tiles that workers share: one for each warp of each tile. The sums go in gemv.partials.
  u32* counters;
};

}  // namespace hotforge::gemv::gemm
