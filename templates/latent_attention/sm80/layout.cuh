// The mma family's settings and shared memory: a ring of key tiles, each warp's partial scores, and the
// tiles' scales and bits of keys that are not skipped.
#pragma once

#include "templates/common/swizzle.cuh"
#include "templates/latent_attention/common/plan.cuh"

namespace hotforge::latent::mma {

constexpr int kKeys = 32;
constexpr SwizzledTile kTile{kKeys, 128};
constexpr int kMaxStages = 5;

struct Settings {
  int bm;
  int stages;
  int blocks;
  int least_share;

  HF_INLINE constexpr Tiling tiling() const { return {bm, kKeys}; }
  /// Four for each 16 rows.
  HF_INLINE constexpr int warps() const { return bm / 4; }
  HF_INLINE constexpr int stage_at(int depth, int index) const { return index * kTile.bytes(2 * depth); }
  HF_INLINE constexpr int scores_at(int depth) const { return stage_at(depth, stages); }
  HF_INLINE constexpr int scales_at(int depth, int index) const {
    return scores_at(depth) + (warps() * 64 + index * 16) * kKeys;
  }
  HF_INLINE constexpr int present_at(int depth) const { return scales_at(depth, stages); }
  HF_INLINE constexpr int shared_bytes(int depth) const { return present_at(depth) + 8 * kMaxStages; }
};

}  // namespace hotforge::latent::mma
