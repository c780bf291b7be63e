// How the blocks divide the work, from lengths that only the device knows.
//
// A work tile is a run of one sequence's tokens with the keys that any of them sees, counted in steps. Work
// tiles lie in numbered slots, and each block takes an equal, contiguous share of all their steps.
#pragma once

#include "templates/fp8_index/common/params.cuh"

namespace hotforge::indexer {

/// What starting a work tile costs, in steps.
constexpr int kStartCost = 2;

struct Tiling {
  /// The most tokens in a work tile.
  int tokens;
  /// Keys in a step. Steps start at its multiples.
  int step;

  /// Each sequence is given room to round its tokens up, so its first slot needs no sum over the others.
  HF_INLINE constexpr int first_slot(int sequence, int first_token) const {
    return static_cast<int>(static_cast<u32>(first_token + sequence * (tokens - 1)) / tokens);
  }
  HF_INLINE int slots(const IndexParams& p) const { return first_slot(p.batch, p.tokens); }
};

struct WorkTile {
  Sequence sequence;
  /// Empty in a spare slot.
  Range tokens;
  int first_key;
  int steps;

  HF_INLINE u32 cost() const { return steps == 0 ? 0 : steps + kStartCost; }
};

/// The last sequence that starts at or before a slot. The first guess is right for even batches.
HF_INLINE Sequence sequence_at(const IndexParams& p, Tiling tiling, int slot) {
  const float place = (static_cast<float>(slot) + 0.99F) * static_cast<float>(p.batch);
#ifdef __CUDACC__
  int guess = static_cast<int>(__fdividef(place, static_cast<float>(tiling.slots(p))));
#else
  int guess = static_cast<int>(place / static_cast<float>(tiling.slots(p)));
#endif
  for (int low = 0, high = p.batch - 1;; guess = (low + high) / 2) {
    const Sequence s = p.sequence(least(guess, high));
    if (s.index > low && slot < tiling.first_slot(s.index, s.tokens.begin)) {
      high = s.index - 1;
    } else if (s.index < high && slot >= tiling.first_slot(s.index + 1, s.tokens.end)) {
      low = s.index + 1;
    } else {
      return s;
    }
  }
}

HF_INLINE WorkTile work_tile_at(const IndexParams& p, Tiling tiling, int slot) {
  const Sequence s = sequence_at(p, tiling, slot);
  const int first = s.tokens.begin + (slot - tiling.first_slot(s.index, s.tokens.begin)) * tiling.tokens;
  if (first < s.tokens.begin || first >= s.tokens.end) return {s, {0, 0}, 0, 0};
  const Range tokens{first, least(first + tiling.tokens, s.tokens.end)};

  // Without ranges, the last token sees all that the others do.
  const bool ranged = p.key_starts != nullptr || p.key_ends != nullptr;
  Range keys{p.capacity, 0};
#pragma unroll 1
  for (int token = ranged ? tokens.begin : tokens.end - 1; token < tokens.end; ++token) {
    const Range seen = p.visible(s, token);
    if (seen.end != 0) keys = {least(keys.begin, seen.begin), most(keys.end, seen.end)};
  }
  const int first_step = static_cast<int>(static_cast<u32>(keys.begin) / tiling.step);
  const int steps = keys.end == 0 ? 0 : static_cast<int>(ceil_div<u32>(keys.end, tiling.step)) - first_step;
  return {s, tokens, first_step * tiling.step, steps};
}

/// A block's share: `cost` units, starting `skip` units after the start of `slot`.
struct Share {
  int slot;
  u32 skip;
  u32 cost;
  WorkTile work;
  /// Whether `work` is already that of `slot`. The first is, which gets the first keys on their way sooner.
  bool known;

  /// Moves `work` on, and cuts it down to this share's steps. False when the share is used up.
  HF_INLINE bool next(const IndexParams& p, Tiling tiling) {
    while (cost != 0 && slot < tiling.slots(p)) {
      if (!known) work = work_tile_at(p, tiling, slot);
      known = false;
      ++slot;
      const u32 from = least(skip, work.cost());
      const u32 to = from + least(cost, work.cost() - from);
      skip -= from;
      cost -= to - from;
      const int first = most(static_cast<int>(from) - kStartCost, 0);
      work.first_key += first * tiling.step;
      work.steps = static_cast<int>(to) - kStartCost - first;
      if (work.steps > 0) return true;
    }
    return false;
  }
};

/// The slots that one of a block's threads adds up.
struct Tally {
  int first_slot;
  u32 cost = 0;
  WorkTile first_work{};

  HF_INLINE Tally(const IndexParams& p, Tiling tiling, int thread, int threads) {
    const int each = static_cast<int>(ceil_div<u32>(tiling.slots(p), threads));
    first_slot = thread * each;
#pragma unroll 1
    for (int slot = least(first_slot + each, tiling.slots(p)) - 1; slot >= first_slot; --slot) {
      first_work = work_tile_at(p, tiling, slot);
      cost += first_work.cost();
    }
  }

  /// Writes the block's share if it starts in these slots. `before` is the cost of all earlier ones.
  HF_INLINE void claim(u32 before, u32 total, u32 block, u32 blocks, Share& share) const {
    const u32 each = ceil_div(total, blocks);
    const u32 start = block * each;
    if (start - before < cost)
      share = {first_slot, start - before, least(each, total - start), first_work, true};
  }
};

}  // namespace hotforge::indexer
