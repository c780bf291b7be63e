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
#include "templates/ptx/math.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

/// Each work tile is taken `kSlices` times, once for each slice of V's columns.
template <class T, Tiling kTiling, bool kSplitKv, int kSlices>
class BalancedScheduler {
 public:
  static constexpr bool kPersistent = true;
  static constexpr bool kWantsOwnWarp = true;

  HF_INLINE BalancedScheduler(const AttentionParams& p, const Schedule& schedule, Notes notes)
      : p_(p), schedule_(schedule), notes_(notes) {
    Totals totals;
    u32 classes[kQueues]{};
#pragma unroll 1
    for (int first = 0; first < p.batch; first += 32) {
      // The lanes take turns at the windows further on, so that their lengths are in L1 by then.
      if (first % 1024 == 0) prefetch(least(first + 32 * ptx::lane(), p.batch - 1));
      const Demand d = demand(first);
      totals.add(d);
      if (first < notes.count) notes.words[first + ptx::lane()] = brief_of(d).word();
      const u32 bit = d.blocks > 0 ? 1U << length_class(d.longest) : 0;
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

  /// Its conditions are the same in every lane. The votes tell the compiler so.
  HF_INLINE bool next(WorkTile& work) {
#pragma unroll 1
    for (;;) {
      // A block's first index needs no draw.
      const u32 index = drawing_ ? draw() : two_queues_ ? blockIdx.x / 2 : blockIdx.x;
      drawing_ = true;
      if (ptx::any(seek(index))) {
        work = work_at(index);
        if (ptx::uniform(work.key_tiles) != 0) return true;
      } else if (ptx::any(later_classes_ != 0)) {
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
  static constexpr Limit kWhole{1 << 30, 0};
  /// Sequences far shorter than a queue's longest share one class.
  static constexpr int kClassesBelow = 4;
  /// Key tiles. Merging their parts would cost more than cutting saves.
  static constexpr int kTooShortToCut = 4;
  static constexpr int kManyParts = 32;

  HF_INLINE Demand demand(int first) const {
    return demand_of<typename T::Mask>(p_, kTiling, first + ptx::lane());
  }
  HF_INLINE static u32 queue_of(const Demand& d) { return d.rows < kTiling.tokens * kTiling.heads ? 1 : 0; }
  HF_INLINE static int highest_bit(u32 bits) { return 31 - __clz(static_cast<int>(bits)); }
  HF_INLINE static int length_class(int longest) { return highest_bit(longest | 1); }
  HF_INLINE static Brief brief_of(const Demand& d) {
    return {queue_of(d), static_cast<u32>(d.blocks), d.longest};
  }

  HF_INLINE Brief brief(int first) const {
    const u32 word = first < notes_.count ? notes_.words[first + ptx::lane()] : Brief::kTooLarge;
    return ptx::any(word == Brief::kTooLarge) ? brief_of(demand(first)) : Brief::of(word);
  }

  HF_INLINE void prefetch(int batch) const {
    if (p_.q_offsets != nullptr) ptx::prefetch_l1(p_.q_offsets + batch);
    if (const u32* keys = p_.kv_lengths != nullptr ? p_.kv_lengths : p_.kv_offsets)
      ptx::prefetch_l1(keys + batch);
  }

  /// Lane i weighs choice i.
  HF_INLINE Limit choose_limit(Totals totals) const {
    totals = {ptx::warp_sum(totals.time), ptx::warp_sum(totals.read),
              __reduce_max_sync(ptx::kAllLanes, totals.longest)};
    const bool asked = schedule_.parts != 0;
    if (!asked && totals.longest <= kTooShortToCut) return kWhole;
    const auto blocks = static_cast<float>(gridDim.x);
    const Capacity capacity{blocks, ptx::reciprocal(blocks), ptx::reciprocal(schedule_.saturating), kGroups,
                            T::kKvHeads};
    const int parts = parts_of_choice(ptx::lane());
    const int limit = static_cast<int>(ceil_div<u32>(most(totals.longest, 1), parts));
    // Parts far below an even share gain nothing. Very many must each be worth a share, and their merge.
    const float shortest = parts <= kManyParts ? most(capacity.share(totals) / 4, 2.0F)
                                               : most(capacity.share(totals), static_cast<float>(parts) / 16);
    // A caller's count is taken as far as there is room.
    const bool sensible =
        asked ? parts <= static_cast<int>(schedule_.parts) : static_cast<float>(limit) >= shortest;
    const int choices = __popc(__ballot_sync(ptx::kAllLanes, sensible));
    if (choices <= 1) return kWhole;

    const auto limit_of = [limit, inverse = ptx::reciprocal(static_cast<float>(limit))](int choice) {
      return Limit{__shfl_sync(ptx::kAllLanes, limit, choice), __shfl_sync(ptx::kAllLanes, inverse, choice)};
    };
    const int lowest = limit_of(choices - 1).tiles;
    Cuts mine;
#pragma unroll 1
    for (int first = 0; first < p_.batch; first += 32) {
      if (first < notes_.count &&
          !ptx::any(2 * Brief::of(notes_.words[first + ptx::lane()]).longest > lowest ||
                    notes_.words[first + ptx::lane()] == Brief::kTooLarge))
        continue;
      const Demand d = demand(first);
#pragma unroll 2
      for (int choice = 0; choice < choices; ++choice) {
        const Cuts each = Cuts::of(d, limit_of(choice));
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
    const float part_rows =
        static_cast<float>(mine.rows) * ptx::reciprocal(static_cast<float>(most(mine.parts, 1U)));
    const float time =
        asked ? static_cast<float>(limit) : capacity.time(totals, mine, parts, limit, part_rows);
    // Positive floats are in the order of their bits, whose lowest make room for the lane.
    const u32 best =
        __reduce_min_sync(ptx::kAllLanes, fits ? bit_cast<u32>(time) / 32 * 32 + ptx::lane() : ~0U) % 32;
    return best == 0 ? kWhole : limit_of(static_cast<int>(best));
  }

  HF_INLINE void open(u32 queue, u32 classes) {
    queue_ = queue;
    lowest_class_ = most(highest_bit(classes | 1) - kClassesBelow, 0);
    const u32 lowest = 1U << lowest_class_;
    classes_ = (classes & -lowest) | (classes % lowest != 0 ? lowest : 0) |
               (limit_.tiles != kWhole.tiles ? 1U << kCut : 0);
    first_batch_ = -32;
    end_ = 0;
  }

  HF_INLINE u32 draw() const {
    const u32 starters = two_queues_ ? (gridDim.x + 1 - queue_) / 2 : gridDim.x;
    u32 drawn = 0;
    if (ptx::lane() == 0) drawn = atomicInc(schedule_.counters + queue_, ~0U);
    return starters + ptx::uniform(drawn);
  }

  /// Moves the window to the sequences that hold an index. False if the queue ends before it.
  HF_INLINE bool seek(u32 index) {
#pragma unroll 1
    while (ptx::any(index >= end_)) {
      first_batch_ += 32;
      if (first_batch_ >= p_.batch) {
        classes_ &= ~(1U << highest_bit(classes_ | 1));
        first_batch_ = 0;
      }
      if (ptx::any(classes_ == 0)) return false;
      const Brief b = brief(first_batch_);
      const int own_class = b.longest > limit_.tiles ? kCut : most(length_class(b.longest), lowest_class_);
      blocks_ = b.queue == queue_ && own_class == highest_bit(classes_) ? b.blocks : 0;
      longest_ = b.longest;
      end_ += __reduce_add_sync(ptx::kAllLanes, count());
    }
    return true;
  }

  HF_INLINE u32 parts_of(int longest) const { return kSplitKv ? limit_.ceiling(longest) : 1; }
  /// The indices of this lane's sequence.
  HF_INLINE u32 count() const { return blocks_ * kGroups * parts_of(longest_); }

  /// It has no key tiles if it is a part that its work tile is too short to have.
  HF_INLINE WorkTile work_at(u32 index) const {
    const u32 own_begin =
        end_ - __reduce_add_sync(ptx::kAllLanes, count()) + ptx::inclusive_scan(count()) - count();
    const int holder = highest_bit(__ballot_sync(ptx::kAllLanes, blocks_ != 0 && own_begin <= index));
    const auto held = [&](auto value) { return __shfl_sync(ptx::kAllLanes, value, holder); };
    const u32 begin = held(own_begin);
    const u32 blocks = held(blocks_);
    // Neighbouring indices have the same part of neighbouring heads, which lie together in memory.
    const u32 tiles = blocks * kGroups;
    const u32 part = kSplitKv ? (index - begin) / tiles : 0;
    const u32 tile = index - begin - part * tiles;
    constexpr u32 kTileBytes =
        kTiling.bn * (T::kDepth + kSlices * T::kValueDepth) * sizeof(typename T::KvElement);
    const int longest = held(longest_);
    u32 kv_heads = T::kKvHeads;
    if (static_cast<u32>(longest) > kSectionBytes / kTileBytes / T::kKvHeads)
      kv_heads = section_of<u32>(T::kKvHeads, kSectionBytes / kTileBytes / longest);
    const u32 section = kv_heads * (kGroup<T> / kTiling.heads);
    const BatchSpan span{static_cast<u32>(first_batch_ + holder), 1, 0, blocks};
    WorkTile work = make_work_tile<typename T::Mask>(
        p_, kTiling, place_in(span, section, kTiling, T::kHeads, tile / kSlices));
    work.slice = tile % kSlices;
    if constexpr (kSplitKv) {
      const u32 parts = parts_of(longest);
      // Parts come first in their queue, so their indices name slots: one queue's from each end.
      const u32 slot = begin + tile * parts;
      cut(work, kTiling, queue_ == 0 ? slot : schedule_.slots - slot - parts, part, parts, longest);
    }
    return work;
  }

  const AttentionParams& p_;
  const Schedule& schedule_;
  /// The first sequences' briefs.
  const Notes notes_;
  Limit limit_ = kWhole;
  bool two_queues_;
  bool drawing_ = false;
  u32 queue_;
  /// A bit for each class that the queue has still to pass over, and the same for the other queue.
  u32 classes_;
  u32 later_classes_;
  int lowest_class_;
  /// The window: its first sequence, and the index at which its last ends.
  int first_batch_;
  u32 end_;
  /// Of this lane's sequence. It has no blocks if it is of another class or queue.
  u32 blocks_ = 0;
  int longest_ = 0;
};

}  // namespace hotforge::attention
