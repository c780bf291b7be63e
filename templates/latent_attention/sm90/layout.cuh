// The wgmma family's settings and shared memory: Q, a ring of key tiles, a tile's weights and scales, and the
// barriers.
#pragma once

#include "templates/common/swizzle.cuh"
#include "templates/latent_attention/common/plan.cuh"

namespace hotforge::latent::wgmma {

constexpr Tiling kTiling{64, 64};
constexpr SwizzledTile kTile{64, 128};
/// The keys of one loading warp, and of one TMA copy.
constexpr int kBoxKeys = 16;
constexpr int kMaxStages = 4;
constexpr int kBlockThreads = 384;
constexpr int kControlBytes = 2048;

struct Settings {
  int stages;
  /// Whether runs of 16 keys are copied by TMA, where the pages allow it.
  bool tma;
  /// Whether L2 drops them first.
  bool streaming;
  /// Whether the second consumer multiplies during the next softmax, and not at once.
  bool lag;
  int least_share;
};

struct Layout {
  int depth;
  int stages;

  HF_INLINE constexpr int stage(int index) const { return (1 + index) * kTile.bytes(2 * depth); }
  HF_INLINE constexpr int weights() const { return stage(stages); }
  HF_INLINE constexpr int scales() const { return weights() + 2 * kTiling.rows * kTiling.keys; }
  HF_INLINE constexpr int control() const { return scales() + 16 * kTiling.keys; }
  HF_INLINE constexpr int total() const { return control() + kControlBytes; }
};

}  // namespace hotforge::latent::wgmma
