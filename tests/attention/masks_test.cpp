// The kernels' masks, classifiers and tile ranges, run on the host against plain statements of their meaning.
#include <set>

#include "templates/attention/common/work_tile.cuh"
#include "templates/common/numeric.cuh"
#include "tests/attention/draw.h"
#include "tests/attention/host.h"

namespace hotforge::testing {
namespace {

using namespace attention;

constexpr int kBatch = 2;
constexpr int kHeads = 2;

// Stands for a user's functor: keys before `edge` are visible.
struct Before {
  int edge;

  static Before from(const u64* words) { return {static_cast<int>(words[0])}; }
  [[nodiscard]] bool visible(Position at) const { return at.key < edge; }
  [[nodiscard]] Visible classify(Tile t) const {
    return t.last_key < edge ? Visible::all : t.first_key < edge ? Visible::some : Visible::none;
  }
};

TestMask before(int edge) {
  return {"before", [=](const MaskSetting&) -> MaskOracle {
            return {Mask::custom(Functor("before", "").bind("edge", edge)),
                    [=](const Position& at) { return at.key < edge; }};
          }};
}

TestMask any_window() { return window(between(0, 20), between(-1, 20)); }

// Two sequences of equal random lengths under one mask. M is the type that write_mask declares for it.
template <class M>
class Masked {
 public:
  explicit Masked(const TestMask& mask) : random_(between(0, 1 << 20)) {
    p_.batch = kBatch;
    p_.q_rows = between(1, 30);
    p_.kv_rows = between(0, 50);
    p_.top_left = between(0, 3) == 0;
    oracle_ = mask.make({arena_, random_, kBatch, kHeads, p_.q_rows, p_.kv_rows});
    fill_mask_words(oracle_.mask, p_.mask);
  }

  // `tight` if the mask is one range for each query, so that no tile is walked or masked in vain.
  void check(bool tight) const {
    const Tiling tiling{between(1, 12), kHeads, between(1, 4) * 4, 1 << between(0, 2)};
    for (int batch = 0; batch < kBatch; ++batch) {
      int queries = 0;
      for (int block = 0; block <= p_.q_rows / tiling.tokens; ++block) {
        const WorkTile item = make_work_tile<M>(p_, tiling, {batch, 0, block});
        if (item.key_tiles == 0) continue;
        RC_ASSERT(item.query == queries);
        RC_ASSERT(item.position == (p_.top_left ? 0 : p_.kv_rows - p_.q_rows) + queries);
        queries += item.queries;
        check_range(item, tiling);
        check_scores(item, tiling, tight);
      }
      RC_ASSERT(queries == p_.q_rows);
    }
  }

 private:
  void check_range(const WorkTile& item, Tiling tiling) const {
    RC_ASSERT(item.keys.begin <= item.keys.end && item.keys.end <= p_.kv_rows);
    RC_ASSERT(item.origin <= item.keys.begin && item.keys.end <= item.origin + item.key_tiles * tiling.bn);
    if (item.keys.begin == item.keys.end) return;
    // Keys before the first query's range may be garbage, and no tile is empty.
    RC_ASSERT(item.keys.begin >= oracle_.first_key(item.batch, item.position - item.query));
    RC_ASSERT(item.keys.begin < item.origin + tiling.bn);
    RC_ASSERT(item.keys.end > item.origin + (item.key_tiles - 1) * tiling.bn);
  }

  void check_scores(const WorkTile& item, Tiling tiling, bool tight) const {
    for (int key = 0; key < p_.kv_rows; ++key) {
      const Visible tile = item.keys.holds(key)
                               ? classify_tile<M>(p_, tiling, item, (key - item.origin) / tiling.bn)
                               : Visible::none;
      int seen = 0;
      for (int row = 0; row < item.queries * kHeads; ++row) {
        const Position at{item.batch, row % kHeads, item.query + row / kHeads, item.position + row / kHeads,
                          key};
        // A kernel takes every shortcut that the item and the classifier allow.
        const bool in_range = item.common.holds(key) || M::range(p_.mask, at.batch, at.position).holds(key);
        const bool visible =
            in_range && (tile == Visible::all || (tile == Visible::some && M::visible(p_.mask, at)));
        RC_ASSERT(visible == oracle_.visible(at));
        const double wanted = oracle_.score(at, 0.25);
        const double score = M::score(p_.mask, at, 0.25F);
        RC_ASSERT(score == wanted || std::abs(score - wanted) < 1e-5);
        seen += visible ? 1 : 0;
      }
      if (tight) {
        RC_ASSERT(item.keys.holds(key) == (seen > 0));
        RC_ASSERT(item.common.holds(key) == (seen == item.queries * kHeads));
      }
    }
  }

  Arena arena_;
  std::mt19937 random_;
  MaskOracle oracle_;
  AttentionParams p_{};
};

RC_GTEST_PROP(AttentionMasks, RangesAreExact, ()) {
  Masked<Unmasked>({}).check(true);
  Masked<Causal>(causal()).check(true);
  Masked<Window<0>>(any_window()).check(true);
  Masked<Chunked<0>>(chunked(between(1, 20))).check(true);
  Masked<ShiftedChunks<0>>(shifted_chunks(between(1, 20))).check(true);
  Masked<Both<ShiftedChunks<0>, Window<2>>>(shifted_chunks(between(1, 20)) & any_window()).check(true);
  Masked<Both<Chunked<0>, Causal>>(chunked(between(1, 20)) & causal()).check(true);
  Masked<KeyRange<0>>(padded()).check(true);
}

RC_GTEST_PROP(AttentionMasks, TensorsAndSlopesReachTheRightScore, ()) {
  const bool each = between(0, 1) == 1;
  Masked<Materialized<0, bool>>(materialized(DType::boolean, each)).check(false);
  Masked<Materialized<0, BFloat16>>(materialized(DType::bf16, each)).check(false);
  Masked<Both<Alibi<0>, Materialized<2, float>>>(alibi(each) & materialized(DType::f32, !each)).check(false);
}

RC_GTEST_PROP(AttentionMasks, JoinsAndClassifiersSkipNoVisibleKey, ()) {
  const int chunk = between(1, 20);
  const int edge = between(0, 40);
  Masked<Both<Causal, KeyRange<0>>>(causal() & padded()).check(false);
  Masked<Either<Window<0>, Chunked<2>>>(any_window() | chunked(chunk)).check(false);
  Masked<Either<KeyRange<0>, Window<2>>>(padded() | any_window()).check(false);
  Masked<Both<Either<Window<0>, Custom<2, Before>>, Causal>>((any_window() | before(edge)) & causal())
      .check(false);
  Masked<Either<Both<Chunked<0>, Materialized<1, bool>>, Custom<7, Before>>>(
      (chunked(chunk) & materialized(DType::boolean, true)) | before(edge))
      .check(false);
}

TEST(AttentionMasks, AUnionSkipsItsGapAndLeavesItsInsideUnmasked) {
  using M = Either<Window<0>, Custom<2, Before>>;
  const std::array<u64, 3> words{100, 0, 16};
  const auto classify = [&](int first_key) {
    return M::classify(words.data(), {0, 0, 0, 0, 7, 1000, 1007, first_key, first_key + 15});
  };
  EXPECT_EQ(classify(0), Visible::all);
  EXPECT_EQ(classify(16), Visible::none);
  EXPECT_EQ(classify(896), Visible::some);
  EXPECT_EQ(classify(912), Visible::all);
  EXPECT_EQ(classify(992), Visible::some);
  EXPECT_EQ(classify(1008), Visible::none);
}

TEST(AttentionMasks, TheLargestWindowsAndChunksDoNotOverflow) {
  constexpr int kHuge = std::numeric_limits<int>::max();
  std::array<u64, kMaskWords> words{};
  fill_mask_words(Mask::window(kHuge, kHuge) & Mask::chunked(kHuge), words.data());
  for (const int position : {0, kMaxLength - 1}) {
    const Range keys = within(Both<Window<0>, Chunked<2>>::range(words.data(), 0, position), kMaxLength);
    EXPECT_EQ(std::pair(keys.begin, keys.end), std::pair(0, kMaxLength));
  }
}

TEST(AttentionMasks, TheDeclaredTypeFindsEachPartsWords) {
  const Mask mask =
      (Mask::window(5, 6) | Mask::custom(Functor("f", "").bind("edge", 7))) & Mask::chunked_causal(8);
  SourceWriter writer;
  writer.kernel({"kernel.cuh", "scope", "kernel"});
  write_mask(writer, mask);
  EXPECT_THAT(writer.finish().text,
              ::testing::HasSubstr("Both<Either<Window<0>, Custom<2, Functor0>>, Both<Chunked<3>, Causal>>"));
  std::array<u64, 4> words{};
  fill_mask_words(mask, words.data());
  EXPECT_THAT(words, ::testing::ElementsAre(5, 6, 7, 8));
}

TEST(AttentionMasks, TheLargestMaskFitsItsWords) {
  Functor functor("wide", "");
  for (int i = 0; i < Functor::kMaxFields; ++i) functor.bind("field" + std::to_string(i), i);
  Mask mask = Mask::custom(functor);
  for (int i = 1; i < Mask::kMaxParts; ++i) mask = mask & Mask::tensor(unread(DType::f32, {1, 2, 2}));
  std::vector<u64> words(2 * kMaskWords, 0);
  fill_mask_words(mask, words.data());
  EXPECT_NE(words[kMaskWords - 1], 0);
  EXPECT_EQ(std::count(words.begin() + kMaskWords, words.end(), 0), kMaskWords);
  EXPECT_THAT(refusal([&] { mask = mask & Mask::causal(); }), ::testing::HasSubstr("joins 7 parts"));
}

TEST(AttentionMasks, KindsAreCompiledInAndValuesAreNot) {
  const auto functor = [](const char* source, auto value) {
    return Mask::custom(Functor("f", source).bind("x", value));
  };
  EXPECT_EQ(mask_digest(Mask::window(1, 2)), mask_digest(Mask::window(300, -1)));
  EXPECT_EQ(mask_digest(Mask::window(-1, 0)), mask_digest(Mask::causal()));
  EXPECT_EQ(mask_digest(functor("a\n", 1)), mask_digest(functor("a\r\n", 2)));
  std::set<std::uint64_t> digests;
  std::set<std::string> texts;
  const std::vector<Mask> different{{},
                                    Mask::causal(),
                                    Mask::window(1, 2),
                                    Mask::chunked(4),
                                    Mask::chunked(4, unread(DType::i32, {2})),
                                    Mask::chunked(4) & Mask::causal(),
                                    Mask::chunked(4) | Mask::causal(),
                                    Mask::tensor(unread(DType::f16, {1, 1, 1})),
                                    Mask::tensor(unread(DType::bf16, {1, 1, 1})),
                                    functor("a", 1),
                                    functor("b", 1),
                                    functor("a", 1.0F)};
  for (const Mask& mask : different) {
    digests.insert(mask_digest(mask));
    texts.insert(mask_text(mask));
  }
  EXPECT_EQ(digests.size(), different.size());
  EXPECT_EQ(texts.size(), different.size());
}

RC_GTEST_PROP(AttentionMasks, ReachCountsTheVisibleKeys, ()) {
  Arena arena;
  std::mt19937 random;
  const TestMask mask = between(0, 1) == 0 ? any_window() : any_window() & chunked(between(1, 20));
  const MaskOracle oracle = mask.make({arena, random, 1, 1, 1, 1});
  const int keys = between(0, 60);
  const int position = between(-10, 70);
  int visible = 0;
  for (int key = 0; key < keys; ++key) visible += oracle.visible({0, 0, 0, position, key}) ? 1 : 0;
  const Reach reach = reach_of(oracle.mask);
  RC_ASSERT(reach.visible(position, keys) == visible);
  RC_ASSERT(reach.span() == 0 || visible <= reach.span());
}

}  // namespace
}  // namespace hotforge::testing
