// The index maths that shares latent attention's work out, against plain counting.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "templates/latent_attention/common/plan.cuh"

namespace hotforge::latent {
namespace {

constexpr u32 kLimit = 1U << 31;

// From `least` to `most`, of any magnitude.
u32 any_size(u32 least, u32 most) {
  const u64 span =
      std::min<u64>(u64{most} - least + 1, u64{1} << *rc::gen::resize(100, rc::gen::inRange(0, 33)));
  return least + static_cast<u32>(*rc::gen::resize(100, rc::gen::inRange<u64>(0, span)));
}

TEST(Divisor, IsExactBelowTwoToThe31AndNeverTooLow) {
  EXPECT_TRUE(rc::check([] {
    const u32 power = 1U << any_size(0, 31);
    for (const u32 value :
         {any_size(1, kLimit), power, std::max(power - 1, 1U), std::min(power + 1, kLimit)}) {
      const Divisor d = Divisor::of(value);
      const u32 multiple = any_size(0, kLimit - 1) / value * value;
      const u32 last = (kLimit - 1) / value * value;
      for (const u32 n : {any_size(0, kLimit - 1), multiple, multiple - 1, last, last - 1, kLimit - 1}) {
        if (n >= kLimit) continue;
        RC_ASSERT(d.quotient(n) == n / value);
        RC_ASSERT(d.remainder(n) == n % value);
        if (u64{n} + value <= kLimit) RC_ASSERT(d.ceiling(n) == (n + value - 1) / value);
      }
      // So a negative index names a page past the pool's last.
      for (const u32 n : {kLimit, kLimit + any_size(0, kLimit - 1), ~0U})
        RC_ASSERT(d.quotient(n) >= n / value);
    }
  }));
}

// Each item's key tiles, on a line that some teams share.
struct Line {
  Line() {
    const bool alike = *rc::gen::arbitrary<bool>();
    const u32 longest = any_size(1, 2000);
    tiles.resize(any_size(1, 300));
    for (u32& each : tiles) each = alike ? longest : any_size(1, longest);
    plan = Plan::of(tiles.size(), std::accumulate(tiles.begin(), tiles.end(), 0U), std::ranges::max(tiles),
                    {Divisor::of(1), Divisor::of(teams), Divisor::of(any_size(1, 64))});
  }

  // Calls `visit` with each item's start and tiles, and the teams whose shares it reaches into.
  template <class Visit>
  void walk(Visit visit) const {
    u32 start = 0;
    for (const u32 own : tiles) {
      const u32 end = start + plan.charge + own;
      visit(start, own, start / plan.share, std::min((end - 1) / plan.share + 1, teams));
      start = end;
    }
  }

  u32 teams = any_size(1, 264);
  std::vector<u32> tiles;
  Plan plan{};
};

TEST(LatentPlan, EveryTileIsTakenOnceAndThePartsKnowTheirPlaces) {
  EXPECT_TRUE(rc::check([] {
    for (int round = 0; round < 10; ++round) {
      const Line line;
      std::vector<int> begun(line.teams);
      std::vector<int> continued(line.teams);
      line.walk([&](u32 start, u32 tiles, u32 first_team, u32 end_team) {
        std::vector<Part> parts;
        for (u32 team = first_team; team < end_team; ++team) {
          const Part part = line.plan.part_of(team, start, tiles);
          if (part.first_tile >= part.end_tile) continue;
          RC_ASSERT(part.first_tile == (parts.empty() ? 0 : parts.back().end_tile));
          RC_ASSERT(part.index == static_cast<int>(parts.size()));
          parts.push_back(part);
          // A team has a slot for each of these.
          if (part.count > 1) RC_ASSERT(++(part.index == 0 ? begun : continued)[team] == 1);
        }
        RC_ASSERT(!parts.empty());
        RC_ASSERT(std::ssize(parts) <= kMaxMergedParts);
        RC_ASSERT(parts.back().end_tile == static_cast<int>(tiles));
        for (const Part& part : parts) RC_ASSERT(part.count == static_cast<int>(parts.size()));
      });
    }
  }));
}

TEST(LatentPlan, WithoutCutsOneTeamTakesEachItemWhole) {
  EXPECT_TRUE(rc::check([] {
    const Line line;
    line.walk([&](u32 start, u32 tiles, u32 first_team, u32 end_team) {
      std::vector<int> taken;
      for (u32 team = first_team; team < end_team; ++team) {
        const Part part = line.plan.whole_of(team, start, tiles);
        if (part.first_tile < part.end_tile) taken.push_back(part.end_tile - part.first_tile);
      }
      RC_ASSERT(taken == std::vector{static_cast<int>(tiles)});
    });
  }));
}

TEST(LatentPlan, ItemsCoverEveryRowAndASequenceWithNoKeysStillHasATile) {
  const auto demand = [](int queries, int keys, u32 team) {
    const Demand d = demand_of({.queries = queries, .keys = keys}, 20, Divisor::of(team), {64, 32});
    return std::pair<int, int>(d.items, d.tiles);
  };
  EXPECT_EQ(demand(3, 32, 1), std::pair(1, 1));
  EXPECT_EQ(demand(4, 33, 1), std::pair(2, 2));
  EXPECT_EQ(demand(7, 0, 2), std::pair(2, 1));
  EXPECT_EQ(demand(0, 100, 2).first, 0);
}

}  // namespace
}  // namespace hotforge::latent
