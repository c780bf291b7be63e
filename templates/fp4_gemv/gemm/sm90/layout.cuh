// The wgmma family's settings, and its shared memory: a ring of stages, and then their barriers.
#pragma once

#include "templates/fp4_gemv/gemm/layout.cuh"

namespace hotforge::gemv::wgmma {

constexpr int kMaxStages = 16;
constexpr int kWarpgroupRows = 64;

struct Settings {
  /// A block's tile is `bm` tokens by `bn` rows of weights, and a stage is `bk` of K.
  int bm;
  int bn;
  int bk;
  int stages;
  /// Panels that a warpgroup decodes before it multiplies them.
  int panels;
  /// Blocks that share their activations, by multicast.
  int cluster;
  int band;
  int splits;

  HF_INLINE constexpr gemm::Stage stage() const { return {bm, bn, bk}; }
  HF_INLINE constexpr int consumers() const { return bn / kWarpgroupRows; }
  HF_INLINE constexpr int threads() const { return 128 * (1 + consumers()); }
  HF_INLINE constexpr int barriers_at() const { return stages * stage().bytes(); }
  HF_INLINE constexpr int shared_bytes() const { return barriers_at() + 2 * kMaxStages * 8; }

  /// A launch may narrow its tiles to bm less one, two or three of these, so that they divide M evenly.
  HF_INLINE constexpr int width_step() const { return most(bm / 8, 8 * cluster); }
  HF_INLINE constexpr int widths() const { return clamped(bm / 2 / width_step(), 1, 4); }

  HF_INLINE constexpr int producer_registers() const { return consumers() <= 2 ? 40 : 32; }
  HF_INLINE constexpr int consumer_registers() const {
    return consumers() <= 2 ? 232 : consumers() == 3 ? 160 : 112;
  }
};

}  // namespace hotforge::gemv::wgmma
