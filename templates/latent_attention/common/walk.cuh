// A block's way through its team's share. A warp works it out alone, from the lengths on the device.
#pragma once

#include "templates/latent_attention/common/plan.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::latent {

/// A block's rows against a run of key tiles, which is never empty.
struct Segment {
  QueryRows rows;
  Part part;
  /// The keys that the sequence's first token sees, and that the last of these rows does.
  int keys_of_first;
  int keys;
};

template <class T, Tiling kTiling>
class Walk {
 public:
  HF_INLINE explicit Walk(const Params& p) {
    u32 items = 0;
    u32 tiles = 0;
    u32 longest = 0;
#pragma unroll 1
    for (int first = 0; first < p.sequences; first += 32) {
      if (first % 1024 == 0) prefetch(p, least(first + 32 * ptx::lane(), p.sequences - 1));
      const Demand d = of_lane(p, first);
      items += d.items;
      tiles += d.items * d.tiles;
      longest = most(longest, d.items != 0 ? d.tiles : 0);
    }
    plan_ = Plan::of(__reduce_add_sync(ptx::kAllLanes, items), __reduce_add_sync(ptx::kAllLanes, tiles),
                     __reduce_max_sync(ptx::kAllLanes, longest), p.sharing);
    at_ = blockIdx.y * plan_.share;
#pragma unroll 1
    for (; sequence_ < p.sequences; sequence_ += 32) {
      const Demand d = of_lane(p, sequence_);
      const u32 cost = d.items * (plan_.charge + d.tiles);
      if (const u32 end = origin_ + __reduce_add_sync(ptx::kAllLanes, cost); end <= at_) {
        origin_ = end;
        continue;
      }
      const bool before = origin_ + ptx::inclusive_scan(cost) <= at_;
      sequence_ += __popc(__ballot_sync(ptx::kAllLanes, before));
      origin_ += __reduce_add_sync(ptx::kAllLanes, before ? cost : 0);
      break;
    }
  }

  /// False when the share has ended.
  HF_INLINE bool next(const Params& p, Segment& segment) {
#pragma unroll 1
    while (sequence_ < p.sequences && at_ < (blockIdx.y + 1) * plan_.share) {
      Sequence s = sequence_of<T::kSparse>(p, sequence_);
      // So that the compiler knows the loops to be uniform.
      s.queries = T::kSparse ? 1 : ptx::uniform(s.queries);
      s.keys = ptx::uniform(s.keys);
      const Demand d = demand_of(s, T::kHeads, p.sharing.team_size, kTiling);
      const u32 cost = plan_.charge + d.tiles;
      const u32 item = (at_ - origin_) / cost;
      const u32 start = origin_ + item * cost;
      if (d.items != 0) at_ = start + cost;
      if (item + 1 >= d.items) {
        ++sequence_;
        origin_ = at_;
      }
      Part part = T::kBatchInvariant ? plan_.whole_of(blockIdx.y, start, d.tiles)
                                     : plan_.part_of(blockIdx.y, start, d.tiles);
      const auto first = static_cast<int>(item * gridDim.x + blockIdx.x) * kTiling.rows;
      const int count = least(s.queries * T::kHeads - first, kTiling.rows);
      if (count <= 0 || part.first_tile >= part.end_tile) continue;
      const int keys = most(keys_seen(p, s, (first + count - 1) / T::kHeads), 0);
      part.end_tile = clamped(ceil_div(keys, kTiling.keys), part.first_tile + 1, part.end_tile);
      segment = {{s.outer, s.token, first, count}, part, keys_seen(p, s, 0), keys};
      return true;
    }
    return false;
  }

 private:
  /// So that only the first 32 lengths keep the warp waiting.
  HF_INLINE static void prefetch(const Params& p, int index) {
    if (p.q_offsets != nullptr) ptx::prefetch_l1(p.q_offsets + most(index - 1, 0));
    if (p.q_offsets != nullptr && index >= p.sequences - 2) return;
    const u32 outer = T::kSparse ? p.tokens.quotient(index) : index;
    if (p.lengths.data != nullptr) ptx::prefetch_l1(p.lengths.at(static_cast<int>(outer), 0, 0));
  }

  HF_INLINE static Demand of_lane(const Params& p, int first) {
    const int index = first + ptx::lane();
    return index < p.sequences
               ? demand_of(sequence_of<T::kSparse>(p, index), T::kHeads, p.sharing.team_size, kTiling)
               : Demand{};
  }

  Plan plan_;
  int sequence_ = 0;
  /// On the line: where that sequence starts, and how far the block has come.
  u32 origin_ = 0;
  u32 at_;
};

}  // namespace hotforge::latent
