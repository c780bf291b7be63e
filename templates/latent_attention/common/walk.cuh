// A block's way through its team's share. Every warp works it out alone, from the lengths on the device.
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
#pragma unroll 2
    for (int first = 0; first < p.sequences; first += 32) {
      const Demand d = of_lane(p, first);
      items += d.items;
      tiles += d.items * d.tiles;
      longest = most(longest, d.items != 0 ? d.tiles : 0);
    }
    plan_ = Plan::of(__reduce_add_sync(ptx::kAllLanes, items), __reduce_add_sync(ptx::kAllLanes, tiles),
                     __reduce_max_sync(ptx::kAllLanes, longest), p.teams, p.least_share);
    at_ = team(p) * plan_.share;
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
    while (sequence_ < p.sequences && at_ < (team(p) + 1) * plan_.share) {
      const Sequence s = sequence_of<T::kSparse>(p, sequence_);
      const Demand d = demand_of(s, T::kHeads, p.team_size, kTiling);
      const u32 cost = plan_.charge + d.tiles;
      const u32 item = (at_ - origin_) / cost;
      const u32 start = origin_ + item * cost;
      if (d.items != 0) at_ = start + cost;
      if (item + 1 >= d.items) {
        ++sequence_;
        origin_ = at_;
      }
      Part part = T::kBatchInvariant ? plan_.whole_of(team(p), start, d.tiles) : plan_.part_of(team(p), start, d.tiles);
      const auto first = static_cast<int>(item * p.team_size + blockIdx.x % p.team_size) * kTiling.rows;
      const int count = least(s.queries * T::kHeads - first, kTiling.rows);
      if (!ptx::any(count > 0 && part.first_tile < part.end_tile)) continue;
      const int keys = most(keys_seen(p, s, (first + count - 1) / T::kHeads), 0);
      part.end_tile = clamped(ceil_div(keys, kTiling.keys), part.first_tile + 1, part.end_tile);
      // So that the compiler knows the loop over tiles to be uniform.
      part.first_tile = ptx::uniform(part.first_tile);
      part.end_tile = ptx::uniform(part.end_tile);
      segment = {{s.outer, s.token, first, count}, part, keys_seen(p, s, 0), keys};
      return true;
    }
    return false;
  }

 private:
  HF_INLINE static u32 team(const Params& p) { return blockIdx.x / p.team_size; }

  HF_INLINE static Demand of_lane(const Params& p, int first) {
    const int index = first + ptx::lane();
    return index < p.sequences ? demand_of(sequence_of<T::kSparse>(p, index), T::kHeads, p.team_size, kTiling) : Demand{};
  }

  Plan plan_;
  int sequence_ = 0;
  /// On the line: where that sequence starts, and how far the block has come.
  u32 origin_ = 0;
  u32 at_;
};

}  // namespace hotforge::latent
