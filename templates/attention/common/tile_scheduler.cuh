// The tile scheduler for batches whose sequences are alike, which needs no look at their lengths.
//
// A replacement has its constructor, next() and its two constants. Every lane of one warp calls the first
// two.
#pragma once

#include "templates/attention/common/schedule.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

template <class T, Tiling kTiling, Scheduler kKind, bool kSplitKv>
class PrefillScheduler {
 public:
  /// Whether a block can get more than one work tile.
  static constexpr bool kPersistent = kKind != Scheduler::transient;
  /// Whether it is slow enough, or large enough, to be kept apart from the warp that loads K.
  static constexpr bool kWantsOwnWarp = false;

  HF_INLINE PrefillScheduler(const AttentionParams& p, const Schedule& schedule, Notes /*notes*/ = {})
      : p_(p), schedule_(schedule) {}

  /// False when the work has ended.
  HF_INLINE bool next(WorkTile& work) {
#pragma unroll 1
    for (;;) {
      const u32 index = taken_++ == 0 ? blockIdx.x : draw();
      if (index >= length()) return false;
      work = work_at(index);
      const bool found = ptx::uniform(work.key_tiles) != 0;
      if (found || !kPersistent) return found;
    }
  }

 private:
  HF_INLINE u32 parts() const { return kSplitKv ? schedule_.parts : 1; }
  HF_INLINE u32 length() const { return schedule_.work_tiles * parts(); }

  HF_INLINE u32 draw() const {
    if constexpr (kKind == Scheduler::transient) return length();
    if constexpr (kKind == Scheduler::tiled) return strided_index(blockIdx.x, gridDim.x, taken_ - 1);
    // Every block draws until it is past the end. So the number of draws is known, and the last one wraps the
    // counter to zero.
    u32 drawn = 0;
    if (ptx::lane() == 0) drawn = atomicInc(schedule_.counters, length() - 1);
    return gridDim.x + ptx::uniform(drawn);
  }

  /// It has no key tiles if the index names no work.
  HF_INLINE WorkTile work_at(u32 index) const {
    const u32 tile = index / parts();
    const BatchSpan span = batch_span_at(p_, kTiling, tile / (T::kHeads / kTiling.heads));
    if (span.blocks == 0) return {};
    WorkTile work = make_work_tile<typename T::Mask>(
        p_, kTiling, place_in(span, schedule_.section, kTiling, T::kHeads, tile));
    if constexpr (kSplitKv) cut(work, kTiling, tile * parts(), index % parts(), parts());
    return work;
  }

  const AttentionParams& p_;
  const Schedule& schedule_;
  u32 taken_ = 0;
};

}  // namespace hotforge::attention
