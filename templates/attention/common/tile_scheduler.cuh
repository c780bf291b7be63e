// The tile scheduler of the prefill kernels. A replacement has its constructor, next() and kPersistent; every
// lane of one warp calls the first two.
#pragma once

#include "templates/attention/common/schedule.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

template <class T, Tiling kTiling, Scheduler kKind, bool kSplitKv, bool kLongestFirst>
class PrefillScheduler {
 public:
  /// Whether a block can get more than one work tile.
  static constexpr bool kPersistent = kKind != Scheduler::transient;

  HF_INLINE PrefillScheduler(const AttentionParams& p, const Schedule& schedule)
      : p_(p),
        schedule_(schedule),
        short_(has_two_queues() && blockIdx.x % 2 != 0),
        index_(has_two_queues() ? blockIdx.x / 2 : blockIdx.x) {
    if (sorts()) sort_sequences();
  }

  /// False when the work has ended.
  HF_INLINE bool next(WorkTile& work) {
#pragma unroll 1
    for (;;) {
      if (taken_++ > 0) index_ = draw();
      if (index_ < length()) {
        work = work_at_index();
        const bool found = ptx::uniform(work.key_tiles) != 0;
        if (found || !kPersistent) return found;
      } else if (has_two_queues() && short_ == (blockIdx.x % 2 != 0)) {
        short_ = !short_;
      } else {
        return false;
      }
    }
  }

 private:
  HF_INLINE bool has_two_queues() const {
    return kKind == Scheduler::queued && !kSplitKv && schedule_.short_tiles != 0;
  }

  /// A long sequence that starts last keeps a few blocks busy while the others idle, which matters most in a
  /// small batch. So up to 32 ragged sequences go in order of their keys, each kept by a lane.
  HF_INLINE bool sorts() const { return kLongestFirst && p_.q_offsets != nullptr && p_.batch <= 32; }

  HF_INLINE void sort_sequences() {
    const int lane = ptx::lane();
    const Sequence mine = sequence_of(p_, least(lane, p_.batch - 1));
    blocks_ = lane < p_.batch ? ceil_div<u32>(mine.queries, kTiling.tokens) : 0;
#pragma unroll 1
    for (int other = 0; other < p_.batch; ++other) {
      const int keys = __shfl_sync(ptx::kAllLanes, mine.keys, other);
      const u32 blocks = __shfl_sync(ptx::kAllLanes, blocks_, other);
      if (keys > mine.keys || (keys == mine.keys && other < lane)) first_slot_ += blocks;
    }
  }

  HF_INLINE BatchSpan sorted_span_at(u32 slot) const {
    const u32 holder = __ballot_sync(ptx::kAllLanes, slot - first_slot_ < blocks_);
    const int batch = 31 - __clz(static_cast<int>(holder | 1));
    const u32 blocks = __shfl_sync(ptx::kAllLanes, blocks_, batch);
    return {static_cast<u32>(batch), 1, __shfl_sync(ptx::kAllLanes, first_slot_, batch),
            holder != 0 ? blocks : 0};
  }

  HF_INLINE u32 parts() const { return kSplitKv ? schedule_.parts : 1; }
  HF_INLINE u32 length() const { return short_ ? schedule_.short_tiles : schedule_.work_tiles * parts(); }

  HF_INLINE u32 draw() const {
    if constexpr (kKind == Scheduler::transient) return length();
    if constexpr (kKind == Scheduler::tiled) return strided_index(blockIdx.x, gridDim.x, taken_ - 1);
    // The blocks that start on a queue take its first indices without drawing, and every block goes on until
    // it is past the end. So the number of draws is known, and the last one wraps the counter to zero.
    const u32 starters = has_two_queues() ? (gridDim.x + (short_ ? 0 : 1)) / 2 : gridDim.x;
    u32 drawn = 0;
    if (ptx::lane() == 0)
      drawn = atomicInc(schedule_.counters + (short_ ? 1 : 0), length() - starters + gridDim.x - 1);
    return starters + ptx::uniform(drawn);
  }

  /// It has no key tiles if the index names no work for this queue.
  HF_INLINE WorkTile work_at_index() const {
    constexpr u32 kGroups = T::kHeads / kTiling.heads;
    TileCoord place{static_cast<int>(index_ / kGroups), static_cast<int>(index_ % kGroups) * kTiling.heads,
                    0};
    if (!short_) {
      const u32 index = index_ / parts();
      const BatchSpan span =
          sorts() ? sorted_span_at(index / kGroups) : batch_span_at(p_, kTiling, index / kGroups);
      if (span.blocks == 0) return {};
      place = place_in(span, schedule_, kTiling, T::kHeads, index);
    }
    WorkTile work = make_work_tile<typename T::Mask>(p_, kTiling, place);
    if (has_two_queues() && short_ != (work.query == 0 && work.queries < kTiling.tokens)) work.key_tiles = 0;
    if constexpr (kSplitKv) cut(work, kTiling, index_, parts());
    return work;
  }

  const AttentionParams& p_;
  const Schedule& schedule_;
  bool short_;
  u32 index_;
  u32 taken_ = 0;
  u32 first_slot_ = 0;
  u32 blocks_ = 0;
};

}  // namespace hotforge::attention
