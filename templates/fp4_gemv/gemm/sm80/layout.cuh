// The tiled family's settings. Its shared memory is a ring of stages.
#pragma once

#include "templates/fp4_gemv/gemm/layout.cuh"

namespace hotforge::gemv::tiled {

struct Settings {
  /// A block's tile is `bm` tokens by `bn` rows of weights, and a stage is `bk` of K.
  int bm;
  int bn;
  int bk;
  int stages;
  /// Rows of weights for each warp.
  int warp_rows;
  /// Blocks an SM.
  int blocks;
  int band;
  int splits;

  HF_INLINE constexpr gemm::Stage stage() const { return {bm, bn, bk}; }
  HF_INLINE constexpr int threads() const { return 32 * bn / warp_rows; }
  HF_INLINE constexpr int shared_bytes() const { return stages * stage().bytes(); }
};

}  // namespace hotforge::gemv::tiled
