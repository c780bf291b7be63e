// Stream-K for the decode kernel, from lengths that only the device knows.
//
// A work tile is some query rows of one sequence, and a step is the keys that a worker takes at a time. The
// steps of all work tiles are numbered end to end, and each team takes an equal share of them. A team has one
// worker for each KV head, so neighbouring heads are read at about the same time.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::attention::decode {

/// Batch-invariant calls cut a sequence by its own length, within these limits on parts and their keys.
constexpr int kFixedParts = 16;
constexpr int kFixedPartKeys = 512;

/// A work tile's place among all steps. It is cut into parts only at multiples of `grain`.
struct TileSteps {
  u64 start;
  int steps;
  int grain;

  HF_INLINE int parts() const { return static_cast<int>(ceil_div<u32>(steps, grain)); }

  /// The first of its steps at or after a point among all steps, and the first cut at or after a step.
  HF_INLINE int step_at(u64 point) const {
    return static_cast<int>(least<u64>(most(point, start) - start, steps));
  }
  HF_INLINE int cut_after(int step) const {
    return least(static_cast<int>(round_up<u32>(step, grain)), steps);
  }
};

/// For at most `partitions` parts.
HF_INLINE int grain_of(int steps, int partitions) {
  return static_cast<int>(ceil_div<u32>(steps, partitions));
}

HF_INLINE int fixed_grain_of(int steps, int step_keys) {
  return most(ceil_div(steps, kFixedParts), ceil_div(kFixedPartKeys, step_keys));
}

/// Where a team leaves its partial results for a work tile, and how it learns that it is the last to do so.
struct Reduction {
  /// How many teams have some of the work tile, and the counter that they share.
  int teams;
  int counter;
  /// The work tile's partials, in key order, and the team's first among them.
  int first_slot;
  int slots;
  int mine;
};

/// The slots that a team needs, however many work tiles there are.
HF_INLINE constexpr int slots_per_team(bool fixed_cuts) { return fixed_cuts ? 2 * kFixedParts : 2; }

/// A team's part of all steps.
struct Share {
  u64 begin;
  u64 end;
};

struct StreamK {
  /// The steps of all work tiles.
  u64 length;
  /// Those that get work. There are at least as many steps.
  u32 teams;

  /// One worker merges all of a work tile's partials, so with few, short work tiles more teams would take
  /// longer. `step_cost` is how many partials cost as much to read as one step.
  HF_INLINE static StreamK among(u32 teams, u64 length, int work_tiles, float step_cost) {
    const float room = static_cast<float>(length) * (static_cast<float>(work_tiles) * step_cost);
    if (room < static_cast<float>(teams * teams)) teams = least(static_cast<u32>(sqrtf(room)) + 1, teams);
    return {length, length < teams ? most(static_cast<u32>(length), 1U) : teams};
  }

  HF_INLINE Share share_of(u32 team) const {
    const u64 begin = length * least(team, teams);
    const u64 end = length * least(team + 1, teams);
#ifdef __CUDACC__
    // The first load waits for this.
    if (__popc(teams) == 1) return {begin >> __popc(teams - 1), end >> __popc(teams - 1)};
#endif
    return {begin / teams, end / teams};
  }

  HF_INLINE int team_at(u64 point) const { return static_cast<int>(((point + 1) * teams - 1) / length); }

  /// For a team whose steps of the work tile begin at `first`. With fixed cuts every part has its own
  /// partial, so that the sum does not depend on who took which. Otherwise a team's parts make one partial.
  HF_INLINE Reduction reduction(const TileSteps& work, int team, int first, bool fixed_cuts) const {
    const int parts = work.parts();
    const int part = static_cast<int>(static_cast<u32>(first) / work.grain);
    const int first_team = team_at(work.start);
    const int last_team = team_at(work.start + static_cast<u64>(parts - 1) * work.grain);
    // Either parts are short and no team between the two goes without, or no team has two of them.
    const int sharers = least(last_team - first_team + 1, parts);
    // At most one work tile starts in a team's share and leaves it, so its first team can name it.
    if (fixed_cuts)
      return {sharers, first_team, (2 * first_team + (sharers > 1 ? 1 : 0)) * kFixedParts, parts, part};
    return {sharers, first_team, 2 * first_team, sharers, least(team - first_team, part)};
  }
};

}  // namespace hotforge::attention::decode
