// The decode kernel's sharing of work, by brute force: every team is asked about every item.
#include "templates/attention/decode/balance.cuh"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <vector>

namespace hotforge::attention::decode {
namespace {

constexpr int kStepKeys = 64;
constexpr int kFixedCuts = -1;

struct Piece {
  int team;
  int first;
  int end;
  Reduction reduction;
};

struct Sharing {
  StreamK stream_k{};
  std::vector<TileSteps> items;
  std::vector<std::vector<Piece>> pieces;
  /// The steps that each team takes.
  std::vector<i64> loads;

  Sharing(const std::vector<int>& steps, int teams, int partitions, float step_cost = 1e6F) : loads(teams) {
    u64 length = 0;
    for (const int count : steps) {
      items.push_back({length, count,
                       partitions == kFixedCuts ? fixed_grain_of(count, kStepKeys)
                       : partitions == 0        ? 1
                                                : grain_of(count, partitions)});
      length += count;
    }
    stream_k = StreamK::among(teams, length, static_cast<int>(steps.size()), step_cost);
    for (const TileSteps& item : items) {
      pieces.emplace_back();
      for (int team = 0; team < teams; ++team) {
        const int first = item.cut_after(item.step_at(stream_k.share_of(team).begin));
        const int end = item.cut_after(item.step_at(stream_k.share_of(team).end));
        if (first >= end) continue;
        pieces.back().push_back(
            {team, first, end, stream_k.reduction(item, team, first, partitions == kFixedCuts)});
        loads[team] += end - first;
      }
    }
  }
};

template <class T>
T drawn(T least, T most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(least, most + 1));
}

std::vector<int> drawn_steps() {
  std::vector<int> steps(drawn(1, *rc::gen::element(2, 8, 80)));
  for (int& count : steps) count = drawn(1, *rc::gen::element(2, 2, 30, 30, 700, 1 << 25));
  return steps;
}

// What is wrong with a sharing, if anything.
std::string fault_of(const std::vector<int>& steps, int teams, int partitions, float step_cost) {
  const Sharing sharing(steps, teams, partitions, step_cost);
  const bool fixed = partitions == kFixedCuts;
  std::set<int> counters;
  // A slot is for one shared item, or for the items that one team has to itself, which take turns.
  std::map<int, std::pair<bool, std::size_t>> owners;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const std::vector<Piece>& pieces = sharing.pieces[i];
    const int grain = sharing.items[i].grain;
    if (pieces.empty()) return "an item has no team";
    const Reduction& reduction = pieces[0].reduction;
    int next_step = 0;
    int next_slot = 0;
    for (const Piece& piece : pieces) {
      const Reduction& m = piece.reduction;
      if (piece.first != next_step || piece.first % grain != 0)
        return "a step is missed, repeated or cut wrongly";
      if (m.teams != std::ssize(pieces)) return "a counter waits for the wrong number of teams";
      if (m.counter != reduction.counter || m.first_slot != reduction.first_slot ||
          m.slots != reduction.slots)
        return "teams meet in different places";
      if (m.mine != next_slot) return "partials are out of key order";
      next_step = piece.end;
      next_slot += fixed ? ceil_div(piece.end - piece.first, grain) : 1;
    }
    if (next_step != steps[i] || next_slot != reduction.slots)
      return "the last steps or partials are missing";
    if (partitions > 0 && reduction.slots > partitions) return "more parts than were asked for";
    const bool shared = reduction.teams > 1;
    if (shared && (reduction.counter >= teams || !counters.insert(reduction.counter).second))
      return "a counter is not the item's own";
    for (int slot = reduction.first_slot;
         reduction.slots > 1 && slot < reduction.first_slot + reduction.slots; ++slot) {
      const std::pair owner(shared, shared ? i : static_cast<std::size_t>(pieces[0].team));
      if (slot >= teams * slots_per_team(fixed)) return "a slot is outside the workspace";
      if (owners.try_emplace(slot, owner).first->second != owner) return "a slot has two owners";
    }
  }
  return {};
}

TEST(DecodeBalance, EverySmallBatchIsSharedSoundly) {
  for (const int partitions : {kFixedCuts, 0, 1, 2, 3, 100}) {
    for (int teams = 1; teams <= 9; ++teams) {
      for (int code = 0; code < 8 * 8 * 8; ++code) {
        const int scale = partitions == kFixedCuts ? 5 : 1;
        const std::vector steps{1 + code % 8 * scale, 1 + code / 8 % 8 * scale, 1 + code / 64 * 3 * scale};
        ASSERT_EQ(fault_of(steps, teams, partitions, 1e6F), "")
            << teams << " teams, " << partitions << " partitions, code " << code;
      }
    }
  }
}

RC_GTEST_PROP(DecodeBalance, AnyBatchIsSharedSoundly, ()) {
  const int partitions = *rc::gen::element(kFixedCuts, kFixedCuts, 0, 0, 1, 2, 7, 32, 1 << 20);
  RC_ASSERT(fault_of(drawn_steps(), drawn(1, 300), partitions, *rc::gen::element(0.5F, 16.0F)) == "");
}

RC_GTEST_PROP(DecodeBalance, NoTeamHasMoreThanItsShare, ()) {
  const std::vector<int> steps = drawn_steps();
  const int teams = drawn(1, 300);
  const Sharing sharing(steps, teams, 0);
  RC_ASSERT(*std::max_element(sharing.loads.begin(), sharing.loads.end()) <=
            ceil_div<i64>(sharing.stream_k.length, teams));
}

RC_GTEST_PROP(DecodeBalance, FixedCutsGiveTheSamePartsInAnyCompany, ()) {
  const std::vector<int> steps = drawn_steps();
  const auto index = drawn<std::size_t>(0, steps.size() - 1);
  const Sharing crowd(steps, drawn(1, 300), kFixedCuts);
  const Sharing alone({steps[index]}, drawn(1, 300), kFixedCuts);
  RC_ASSERT(crowd.pieces[index][0].reduction.slots == alone.pieces[0][0].reduction.slots);
  RC_ASSERT(alone.pieces[0][0].reduction.slots <= kFixedParts);
}

TEST(DecodeBalance, OneLongSequenceAmongShortOnesReachesMostTeams) {
  std::vector<int> steps(31, 16);
  steps.push_back(1024);
  const Sharing sharing(steps, 16, 0, 16);
  EXPECT_EQ(sharing.pieces.back().size(), 11);
  EXPECT_GE(*std::min_element(sharing.loads.begin(), sharing.loads.end()), 95);
}

TEST(DecodeBalance, EqualSequencesThatDivideEvenlyAreNotCut) {
  for (const std::vector<Piece>& pieces : Sharing(std::vector(64, 64), 16, 0, 16).pieces)
    EXPECT_EQ(pieces.size(), 1);
}

TEST(DecodeBalance, AShortLineIsNotSpreadOverPartialsThatCostMoreThanItsKeys) {
  EXPECT_EQ(Sharing({512}, 132, 0, 8).pieces[0].size(), 65);
  EXPECT_EQ(Sharing(std::vector(32, 16), 132, 0, 8).stream_k.teams, 132);
}

}  // namespace
}  // namespace hotforge::attention::decode
