// Walks a work tile's key tiles from last to first, passing over those that the mask hides.
#pragma once

#include "templates/attention/common/work_tile.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

struct KeyTile {
  int first_key;
  /// Whether the mask's filter must be asked about each score.
  bool filtered;
};

/// Every lane of a warp calls each function. Warps agree on a work tile's key tiles without talking.
template <class M, Tiling kTiling>
class TileWalk {
 public:
  /// Moves to the work tile's first tile. There always is one.
  HF_INLINE void start(const AttentionParams& p, const WorkTile& work) {
    origin_ = ptx::uniform(work.origin);
    index_ = ptx::uniform(work.key_tiles);
    if constexpr (M::kClassifies) kept_ = 0;
    if (!advance(p, work)) {
      index_ = 0;
      filtered_ = ~0U;
    }
  }

  /// False after the last tile.
  HF_INLINE bool advance(const AttentionParams& p, const WorkTile& work) {
    if constexpr (!M::kClassifies) {
      return --index_ >= 0;
    } else {
      // Each lane classifies one tile of an aligned run of 32, so a classifier's loads are paid once a run.
      while (kept_ == 0) {
        const int end = index_ == work.key_tiles ? index_ : index_ & ~31;
        if (end == 0) return false;
        index_ = (end - 1) & ~31;
        const int mine = index_ + ptx::lane();
        const Visible visible = mine < end ? classify_tile<M>(p, kTiling, work, mine) : Visible::none;
        kept_ = __ballot_sync(ptx::kAllLanes, visible != Visible::none);
        filtered_ = __ballot_sync(ptx::kAllLanes, visible != Visible::all);
      }
      const int bit = 31 - __clz(static_cast<int>(kept_));
      kept_ ^= 1U << bit;
      index_ = (index_ & ~31) + bit;
      return true;
    }
  }

  /// At most so many tiles follow this one.
  HF_INLINE int left() const { return index_; }

  HF_INLINE KeyTile tile() const {
    return {origin_ + index_ * kTiling.bn,
            M::kClassifies ? (filtered_ >> index_ % 32 & 1) != 0 : M::kFilters};
  }

 private:
  int origin_;
  int index_;
  u32 kept_;
  u32 filtered_;
};

}  // namespace hotforge::attention
