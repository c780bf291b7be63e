// A tile scheduler for any mix of prompts, drafts and decodes, from lengths that only the device knows.
//
// Every block works out the same plan. Work tiles that would outlast the rest are cut into parts, and blocks
// draw them from a counter, longest first. Sequences that do not fill a work tile are bound by memory and the
// others by the tensor cores, so each kind has a queue, and half of the blocks start on each.
//
// There is no list of work tiles. A queue is one pass over the batch for each class of length, and since a
// block's indices only rise, it finds them by moving a window of 32 sequences forward.
#pragma once

#include "templates/attention/common/balance.cuh"
#include "templates/attention/common/traits.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

/// Each work tile is taken `kSlices` times, once for each slice of V's columns.
template <class T, Tiling kTiling, bool kSplitKv, int kSlices>
class BalancedScheduler {
 public:
  static constexpr bool kPersistent = true;
  static constexpr bool kWantsOwnWarp = true;

  HF_INLINE BalancedScheduler(const AttentionParams& p, const Schedule& schedule)
      : p_(p), schedule_(schedule) {
    Totals totals;
    u32 classes[kQueues]{};
#pragma unroll 1
    for (int first = 0; first < p.batch; first += 32) {
      // The lanes take turns at the windows further on, so that their lengths are in L1 by then.
      if (first % 1024 == 0) prefetch(least(first + 32 * ptx::lane(), p.batch - 1));
      const Demand d = demand(first);
      totals.add(d);
      const u32 bit = d.blocks > 0 ? 1U << length_class(d) : 0;
      classes[0] |= queue_of(d) == 0 ? bit : 0;
      classes[1] |= queue_of(d) == 1 ? bit : 0;
    }
#pragma unroll
    for (u32& bits : classes) bits = __reduce_or_sync(ptx::kAllLanes, bits);
    if constexpr (kSplitKv) limit_ = choose_limit(totals);
    two_queues_ = classes[0] != 0 && classes[1] != 0;
    const u32 queue = two_queues_ ? blockIdx.x % 2 : classes[0] == 0;
    later_classes_ = queue == 0 ? classes[1] : classes[0];
    open(queue, queue == 0 ? classes[0] : classes[1]);
  }

  HF_INLINE bool next(WorkTile& work) {
#pragma unroll 1
    for (;;) {
      // A block's first index needs no draw.
      const u32 index = drawing_ ? draw() : two_queues_ ? blockIdx.x / 2 : blockIdx.x;
      drawing_ = true;
      if (seek(index)) {
        work = work_at(index);
        if (ptx::uniform(work.key_tiles) != 0) return true;
      } else if (later_classes_ != 0) {
        open(1 - queue_, later_classes_);
        later_classes_ = 0;
      } else {
        // The last block to get here leaves the counters zero.
        if (ptx::lane() == 0 && atomicInc(schedule_.counters + kQueues, gridDim.x - 1) == gridDim.x - 1)
          schedule_.counters[0] = schedule_.counters[1] = 0;
        return false;
      }
    }
  }

 private:
  static constexpr u32 kGroups = T::kHeads / kTiling.heads * kSlices;
  /// The class of the sequences that are cut, which go first. The others' is log2 of their length.
  static constexpr int kCut = 31;
  static constexpr int kWhole = 1 << 30;
  /// Sequences far shorter than a queue's longest share one class.
  static constexpr int kClassesBelow = 4;

  HF_INLINE Demand demand(int first) const {
    return demand_of<typename T::Mask>(p_, kTiling, first + ptx::lane());
  }
  HF_INLINE static u32 queue_of(const Demand& d) { return d.rows < kTiling.tokens * kTiling.heads ? 1 : 0; }
  HF_INLINE static int highest_bit(u32 bits) { return 31 - __clz(static_cast<int>(bits)); }
  HF_INLINE static int length_class(const Demand& d) { return highest_bit(d.longest | 1); }

  HF_INLINE void prefetch(int batch) const {
    if (p_.q_offsets != nullptr) ptx::prefetch_l1(p_.q_offsets + batch);
    if (const u32* keys = p_.kv_lengths != nullptr ? p_.kv_lengths : p_.kv_offsets)
      ptx::prefetch_l1(keys + batch);
  }

  /// The most key tiles in a part. Lane i weighs choice i.
  HF_INLINE int choose_limit(Totals totals) const {
    totals = {ptx::warp_sum(totals.time), ptx::warp_sum(totals.read),
              __reduce_max_sync(ptx::kAllLanes, totals.longest)};
    const Capacity capacity{static_cast<float>(gridDim.x), schedule_.saturating, kGroups, T::kKvHeads};
    const int parts = parts_of_choice(ptx::lane());
    const int limit = ceil_div(most(totals.longest, 1), parts);
    // Parts far below an even share gain nothing. A caller's count is taken as far as there is room.
    const bool asked = schedule_.parts != 0;
    const bool sensible = asked ? parts <= static_cast<int>(schedule_.parts)
                                : limit >= 2 && 4 * static_cast<float>(limit) >= capacity.share(totals);
    const int choices = __popc(__ballot_sync(ptx::kAllLanes, sensible && ptx::lane() < kChoices));
    if (choices <= 1) return kWhole;

    const int lowest = __shfl_sync(ptx::kAllLanes, limit, choices - 1);
    Cuts mine;
#pragma unroll 1
    for (int first = 0; first < p_.batch; first += 32) {
      const Demand d = demand(first);
      if (!ptx::any(2 * d.longest > lowest)) continue;
#pragma unroll 2
      for (int choice = 0; choice < choices; ++choice) {
        const Cuts each = Cuts::of(d, __shfl_sync(ptx::kAllLanes, limit, choice));
        const auto add = [&](u32& sum, u32 value) {
          value = __reduce_add_sync(ptx::kAllLanes, value);
          if (ptx::lane() == choice) sum = least(sum + value, 1U << 30);
        };
        add(mine.parts, each.parts);
        add(mine.rows, each.rows);
        add(mine.long_parts, each.long_parts);
      }
    }
    const bool fits = ptx::lane() < choices && mine.parts <= schedule_.slots / kGroups;
    const float time = asked ? static_cast<float>(limit) : capacity.time(totals, mine, parts, limit);
    // Positive floats are in the order of their bits, whose lowest make room for the lane.
    const u32 best =
        __reduce_min_sync(ptx::kAllLanes, fits ? bit_cast<u32>(time) / 32 * 32 + ptx::lane() : ~0U) % 32;
    return best == 0 ? kWhole : __shfl_sync(ptx::kAllLanes, limit, static_cast<int>(best));
  }

  HF_INLINE void open(u32 queue, u32 classes) {
    queue_ = queue;
    lowest_class_ = most(highest_bit(classes | 1) - kClassesBelow, 0);
    const u32 lowest = 1U << lowest_class_;
    classes_ =
        (classes & -lowest) | (classes % lowest != 0 ? lowest : 0) | (limit_ != kWhole ? 1U << kCut : 0);
    first_batch_ = -32;
    begin_ = end_ = 0;
  }

  HF_INLINE u32 draw() const {
    const u32 starters = two_queues_ ? (gridDim.x + 1 - queue_) / 2 : gridDim.x;
    u32 drawn = 0;
    if (ptx::lane() == 0) drawn = atomicAdd(schedule_.counters + queue_, 1);
    return starters + ptx::uniform(drawn);
  }

  /// Moves the window to the sequences that hold an index. False if the queue ends before it.
  HF_INLINE bool seek(u32 index) {
#pragma unroll 1
    while (index >= end_) {
      first_batch_ += 32;
      if (first_batch_ >= p_.batch) {
        classes_ &= ~(1U << highest_bit(classes_ | 1));
        first_batch_ = 0;
      }
      if (classes_ == 0) return false;
      const Demand d = demand(first_batch_);
      const int own_class = d.longest > limit_ ? kCut : most(length_class(d), lowest_class_);
      const bool here = queue_of(d) == queue_ && own_class == highest_bit(classes_);
      blocks_ = here ? d.blocks : 0;
      longest_ = d.longest;
      read_ = d.read;
      const u32 count = blocks_ * kGroups * parts_of(longest_);
      begin_ = end_ + ptx::inclusive_scan(count) - count;
      end_ = __shfl_sync(ptx::kAllLanes, begin_ + count, 31);
    }
    return true;
  }

  HF_INLINE u32 parts_of(int longest) const { return kSplitKv ? ceil_div<u32>(longest, limit_) : 1; }

  /// It has no key tiles if it is a part that its work tile is too short to have.
  HF_INLINE WorkTile work_at(u32 index) const {
    const int holder = highest_bit(__ballot_sync(ptx::kAllLanes, blocks_ != 0 && begin_ <= index));
    const auto held = [&](auto value) { return __shfl_sync(ptx::kAllLanes, value, holder); };
    const u32 begin = held(begin_);
    const u32 blocks = held(blocks_);
    // Neighbouring indices have the same part of neighbouring heads, which lie together in memory.
    const u32 tiles = blocks * kGroups;
    const u32 part = kSplitKv ? (index - begin) / tiles : 0;
    const u32 tile = index - begin - part * tiles;
    constexpr u32 kTileBytes =
        kTiling.bn * (T::kDepth + kSlices * T::kValueDepth) * sizeof(typename T::KvElement);
    const u32 section =
        section_of<u32>(T::kKvHeads, kSectionBytes / kTileBytes / held(read_)) * (kGroup<T> / kTiling.heads);
    const BatchSpan span{static_cast<u32>(first_batch_ + holder), 1, 0, blocks};
    WorkTile work = make_work_tile<typename T::Mask>(
        p_, kTiling, place_in(span, section, kTiling, T::kHeads, tile / kSlices));
    work.slice = tile % kSlices;
    if constexpr (kSplitKv) {
      const int longest = held(longest_);
      const u32 parts = parts_of(longest);
      // Parts come first in their queue, so their indices name slots: one queue's from each end.
      const u32 slot = begin + tile * parts;
      cut(work, kTiling, queue_ == 0 ? slot : schedule_.slots - slot - parts, part, parts, longest);
    }
    return work;
  }

  const AttentionParams& p_;
  const Schedule& schedule_;
  int limit_ = kWhole;
  bool two_queues_;
  bool drawing_ = false;
  u32 queue_;
  /// A bit for each class that the queue has still to pass over, and the same for the other queue.
  u32 classes_;
  u32 later_classes_;
  int lowest_class_;
  /// The window: its first sequence, the index at which this lane's sequence begins, and where the last ends.
  int first_batch_;
  u32 begin_;
  u32 end_;
  /// Of this lane's sequence. It has no blocks if it is of another class or queue.
  u32 blocks_ = 0;
  int longest_ = 0;
  u32 read_ = 0;
};

}  // namespace hotforge::attention
