// How work is shared out (stream-K), for the host and the device alike.
//
// An item is a team's rows against all their keys. Items lie end to end on a line, each a charge for its
// start and then its key tiles, and each team takes an equal share of the line. So a team has at most two
// parts of items that are cut: one that it continues, and one that it begins.
#pragma once

#include "templates/common/slots.cuh"
#include "templates/latent_attention/common/params.cuh"

namespace hotforge::latent {

struct Tiling {
  /// A block's query rows, and the keys in a tile.
  int rows;
  int keys;
};

struct Demand {
  u32 items;
  /// Of each item. One with no keys has a tile too, so that kernels need no path of their own for it.
  u32 tiles;
};

HF_INLINE Demand demand_of(const Sequence& s, int heads, Divisor team_size, Tiling tiling) {
  const u32 blocks = ceil_div<u32>(s.queries * heads, tiling.rows);
  return {team_size.ceiling(blocks), most(ceil_div<u32>(s.keys, tiling.keys), 1U)};
}

/// A team's part of an item. It is empty if first_tile is not below end_tile.
struct Part {
  int first_tile;
  int end_tile;
  int index;
  int count;
};

/// In key tiles: what starting an item costs, and what uneven cuts do.
constexpr u32 kCharge = 1;
constexpr u32 kCutCost = 3;

struct Plan {
  u32 share;
  u32 charge;

  /// `tiles` is the sum over all items, and `longest` the most in one.
  HF_INLINE static Plan of(u32 items, u32 tiles, u32 longest, const Sharing& s) {
    const u32 least_share = most(s.least_share.value, ceil_div<u32>(longest, kMaxMergedParts - 1));
    const Plan any{most(s.teams.ceiling(tiles + items * kCharge), least_share), kCharge};
    if (items == 0 || tiles != u64{items} * longest) return any;
    // Items that are alike can be cut alike, or not at all, for the price of a few idle teams.
    const u32 parts =
        clamped(s.teams.value / items, 1U, least<u32>(s.least_share.ceiling(longest), kMaxMergedParts));
    const u32 each = s.teams.ceiling(items);
    const u32 part_tiles = ceil_div(longest, parts);
    const Plan even{each * part_tiles, parts * part_tiles - longest};
    return even.share + each * kCharge <= any.share + kCutCost ? even : any;
  }

  /// For the item at `start`, which reaches into the team's share.
  HF_INLINE Part part_of(u32 team, u32 start, u32 tiles) const {
    const u32 origin = start + charge;
    const u32 first = origin / share;
    return {static_cast<int>(most(team * share, origin) - origin),
            static_cast<int>(least((team + 1) * share, origin + tiles) - origin),
            static_cast<int>(team - first), static_cast<int>((origin + tiles - 1) / share - first + 1)};
  }

  /// The same where nothing is cut: an item goes to the team that has its middle.
  HF_INLINE Part whole_of(u32 team, u32 start, u32 tiles) const {
    return {0, (start + (charge + tiles) / 2) / share == team ? static_cast<int>(tiles) : 0, 0, 1};
  }
};

/// The merging kernel has so many blocks for each slot.
constexpr int kMergingBlocks = 2;

}  // namespace hotforge::latent
