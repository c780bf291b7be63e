// Whether to cut long work tiles, and how short. Times are counted in key tiles.
#pragma once

#include "templates/attention/common/schedule.cuh"

namespace hotforge::attention {

/// What a sequence asks of each group of heads.
struct Demand {
  /// Its tiles of queries.
  int blocks;
  /// The key tiles of its longest work tile, of an average one, and that its queries see between them.
  int longest;
  int mean;
  int read;
  /// The query rows of its first work tile.
  int rows;
};

template <class M>
HF_INLINE Demand demand_of(const AttentionParams& p, Tiling tiling, int batch) {
  if (batch >= p.batch) return {};
  const Sequence s = sequence_of(p, batch);
  if (s.queries == 0) return {};
  const int tokens = least(s.queries, tiling.tokens);
  const Range first = within(keys_of_any<M>(p.mask, batch, s.start, s.start + tokens - 1), s.keys);
  const int end = s.start + s.queries;
  const Range last = within(keys_of_any<M>(p.mask, batch, end - tokens, end - 1), s.keys);
  const auto tiles = [&](int keys) { return static_cast<int>(ceil_div<u32>(most(keys, 1), tiling.bn)); };
  const int of_first = tiles(first.end - first.begin);
  const int of_last = tiles(last.end - last.begin);
  return {static_cast<int>(ceil_div<u32>(s.queries, tiling.tokens)), most(of_first, of_last),
          (of_first + of_last + 1) / 2, tiles(last.end - first.begin), tokens * tiling.heads};
}

/// What finding a sequence's place in its queue takes, in a word if the numbers fit.
struct Brief {
  u32 queue;
  u32 blocks;
  int longest;

  static constexpr u32 kTooLarge = ~0U;
  HF_INLINE u32 word() const {
    return blocks < 4095 && longest < 1 << 19 ? static_cast<u32>(longest) << 13 | blocks << 1 | queue
                                              : kTooLarge;
  }
  HF_INLINE static Brief of(u32 word) { return {word % 2, word / 2 % 4096, static_cast<int>(word >> 13)}; }
};

/// A whole batch's, for one group of heads.
struct Totals {
  float time = 0;
  float read = 0;
  int longest = 0;

  HF_INLINE void add(const Demand& d) {
    // Starting and ending a work tile takes about as long as a key tile.
    time += static_cast<float>(d.blocks) * static_cast<float>(d.mean + 1);
    read += static_cast<float>(d.read);
    longest = most(longest, d.longest);
  }
};

/// The most key tiles in a part.
struct Limit {
  int tiles;
  float inverse;

  /// The parts of a work tile of up to kMaxParts times that, with no division.
  HF_INLINE u32 ceiling(int length) const {
    const auto near = static_cast<u32>(rintf(static_cast<float>(length) * inverse));
    return near + (near * tiles < static_cast<u32>(length) ? 1 : 0);
  }
};

/// What comes of allowing no part more than some number of key tiles, for one group of heads.
struct Cuts {
  /// The parts of work tiles that are cut, and their query rows.
  u32 parts = 0;
  u32 rows = 0;
  /// The parts, and whole work tiles, that come near the limit.
  u32 long_parts = 0;

  HF_INLINE static Cuts of(const Demand& d, Limit limit) {
    const u32 each = limit.ceiling(d.longest);
    // No workspace holds more, and sums over a batch then stay within 32 bits.
    const u32 all = least<u32>(d.blocks, kMaxSlots) * each;
    const bool near = 10 * static_cast<u32>(d.mean) > 7 * each * limit.tiles;
    return {each > 1 ? all : 0, each > 1 ? all * d.rows : 0, near ? all : 0};
  }
};

/// The GPU, as a launch has it. Exact divisions would be most of the code.
struct Capacity {
  float blocks;
  float per_block;
  /// One over the blocks that read as fast as memory can give.
  float per_reader;
  float groups;
  float kv_heads;

  HF_INLINE float share(const Totals& totals) const { return totals.time * groups * per_block; }

  /// Roughly how long the batch takes if its longest work tile has `parts` parts, of `limit` key tiles.
  /// `part_rows` is the rows of an average part.
  HF_INLINE float time(const Totals& totals, const Cuts& cuts, int parts, int limit, float part_rows) const {
    // A part is one more work tile, and its rows go to the workspace and back.
    const float added =
        (static_cast<float>(cuts.parts) + static_cast<float>(cuts.rows) / 64) * groups * per_block;
    const float even = share(totals) + added;
    const float long_parts = most(static_cast<float>(cuts.long_parts) * groups, 1.0F);
    const float waves = ceilf((long_parts - 0.5F) * per_block);
    const float slowest = waves * static_cast<float>(limit + (parts > 1 ? 2 : 1));
    // While the last wave runs on alone, it may be too few blocks to keep memory busy.
    const float idle = most(1 - (long_parts - (waves - 1) * blocks) * per_reader, 0.0F);
    const float reading = totals.read * kv_heads * per_reader + added + idle * most(slowest - even, 0.0F);
    const float working = most(even, slowest);
    const float merging = parts > 1 ? 1 + 0.05F * static_cast<float>(parts) + part_rows * (1.0F / 48) : 0;
    // Two limits that are near each other take longer than either.
    return most(working, reading) + 0.2F * least(working, reading) + merging;
  }
};

/// The counts of parts that a warp's lanes try for the longest work tile, from 1 to kMaxParts.
HF_INLINE constexpr int parts_of_choice(int choice) {
  return most(choice + 1, most(3 * choice - 13, 6 * choice - 58));
}
static_assert(parts_of_choice(31) == kMaxParts);

}  // namespace hotforge::attention
