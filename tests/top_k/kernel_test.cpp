// The kernel's own code on a model of a GPU, and its index maths.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "tests/top_k/harness/instance.h"
#include "tests/top_k/harness/model.h"

namespace hotforge::topk {
namespace {

using testing::ModelKernel;
using testing::Scores;

class TopKModel : public ::testing::Test {
 protected:
  void SetUp() override {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "ThreadSanitizer cannot follow fibers";
#endif
  }

  /// Returns the most barriers that a row took.
  static int expect_exact(const ModelKernel& kernel, const testing::TopKSpec& spec, unsigned seed) {
    testing::TopKInstance instance(spec, seed);
    const Params p = kOperation.check(instance.args).params;
    int barriers = 0;
    for (int row = 0; row < p.rows; ++row)
      barriers = std::max(barriers, kernel.run(p.row(row), p.k, seed + row));
    EXPECT_EQ(instance.check(), "") << "items " << kernel.settings.items << ", cluster "
                                    << kernel.settings.cluster;
    return barriers;
  }
};

TEST_F(TopKModel, IsExactOnEveryKindOfScoresInOneTileOrMany) {
  for (const ModelKernel& kernel : testing::small_kernels()) {
    const int held = kernel.settings.tile() * kernel.settings.cluster;
    unsigned seed = 0;
    for (const int k : {1, 37, kernel.room - 1, kernel.room}) {
      expect_exact(kernel, {.shortest = k + 1, .longest = held, .k = k}, ++seed);
      expect_exact(kernel, {.shortest = held, .longest = 3 * held, .k = k}, ++seed);
    }
  }
}

TEST_F(TopKModel, IsExactAtTheEdgesOfKAndOfATile) {
  for (const ModelKernel& kernel : testing::small_kernels()) {
    const int k = kernel.room - 5;
    for (const int edge : {2, k, kernel.settings.tile(), kernel.settings.tile() * kernel.settings.cluster})
      expect_exact(kernel, {.shortest = std::max(edge - 4, 0), .longest = edge + 2, .k = k}, edge);
  }
}

TEST_F(TopKModel, WildRangesAndTablesStayInsideTheirTensors) {
  for (unsigned seed = 0; seed < 24; ++seed)
    expect_exact(testing::small_kernels()[seed % 4], {.rows = 6, .longest = 900, .k = 100, .wild = true},
                 seed);
}

TEST_F(TopKModel, RealConfigsAreExact) {
  for (const int longest : {4000, 17000, 50000})
    expect_exact(testing::real_kernels()[0], {.shortest = 2049, .longest = longest, .k = 2048}, longest);
  for (const Scores scores : {Scores::normal, Scores::levels, Scores::any_bits})
    expect_exact(testing::real_kernels()[1], {1, 131072, 140000, 4096, scores}, 2);
}

TEST_F(TopKModel, UsualScoresNeedOneHistogram) {
  // One at the start, one for the sample, two for the histogram, three to rank the few, and two to list the
  // winners.
  for (const Scores scores : {Scores::normal, Scores::narrow, Scores::rounded, Scores::rising})
    EXPECT_LE(expect_exact(testing::real_kernels()[0], {12, 2100, 8000, 2048, scores}, 3), 9);
}

TEST(TopKDefinition, TiesGoToTheLowerIndexAndNanIsLowest) {
  const float nan = std::nanf("");
  const std::vector<float> scores{nan, -0.0F, -kInfinity, 0.0F, 2, -nan, -0.0F, 2};
  using ::testing::ElementsAre;
  EXPECT_THAT(exact_top_k(scores, 1), ElementsAre(4));
  EXPECT_THAT(exact_top_k(scores, 3), ElementsAre(1, 4, 7));
  EXPECT_THAT(exact_top_k(scores, 6), ElementsAre(1, 2, 3, 4, 6, 7));
  EXPECT_THAT(exact_top_k(scores, 7), ElementsAre(0, 1, 2, 3, 4, 6, 7));
  EXPECT_EQ(exact_top_k(scores, 9).size(), 8);
}

u32 any_word() { return *rc::gen::resize(100, rc::gen::arbitrary<u32>()); }
int between(int low, int high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); }

RC_GTEST_PROP(TopKMaths, KeysAndBinsKeepTheOrderOfScores, ()) {
  const auto any_score = [] {
    const u32 special = *rc::gen::element(0U, kSignBit, kInfinityBits, kInfinityBits | kSignBit, ~0U, 1U);
    return bit_cast<float>(between(0, 3) == 0 ? special : any_word());
  };
  const float a = any_score();
  const float b = any_score();
  const bool lower = std::isnan(a) ? !std::isnan(b) : a < b;
  RC_ASSERT((key_of(bit_cast<u32>(a)) < key_of(bit_cast<u32>(b))) == lower);
  RC_ASSERT(std::isnan(a) || score_of(key_of(bit_cast<u32>(a))) == a);

  const Scale scale =
      Scale::around(any_score(), any_score(), Scale::margin(between(1, 4096), between(4096, 1 << 20)));
  const u32 bin = Scale::code(scale.level(a)) - Scale::kFirstCode;
  RC_ASSERT(bin < u32{kBins});
  RC_ASSERT(!lower || bin <= Scale::code(scale.level(b)) - Scale::kFirstCode);
  for (const u32 edge : {std::max(bin, 1U), bin + 1})
    RC_ASSERT((Scale::shortfall(scale.level(a), static_cast<float>(edge)) >= kSignBit) == (bin < edge));
}

RC_GTEST_PROP(TopKMaths, AWindowsBinsHoldEachOfItsKeysOnce, ()) {
  const u32 key = any_word();
  const Window window{key - std::min(key, any_word() >> between(0, 31)),
                      key + std::min(~key, any_word() >> between(0, 31))};
  RC_PRE(window.low < window.high);
  const u32 index = (key - window.low) >> window.shift();
  const Window bin = window.bin(index);
  RC_ASSERT(index < u32{kBins} && bin.low <= key && key <= bin.high && bin.high <= window.high);
  RC_ASSERT(bin.high == window.high || window.bin(index + 1).low == bin.high + 1);
}

RC_GTEST_PROP(TopKMaths, TilesCoverARowOnceInOrderFromAlignedAddresses, ()) {
  const int blocks = between(1, 16);
  const Settings s{.threads = 256 << between(0, 2), .items = 32 >> between(0, 1), .cluster = blocks};
  const int k = between(1, s.tile() / 2);
  const std::intptr_t first = between(4, 7);
  const Row row{reinterpret_cast<const float*>(4 * first), between(k + 1, 1 << 20), nullptr};
  int next = 0;
  for (int rank = 0; rank < blocks; ++rank) {
    Share share(row, s, rank, blocks);
    for (Span span = share.next(s, 0);; span = share.next(s, k)) {
      RC_ASSERT(span.carried_places <= span.fresh.begin && span.fresh.end <= s.tile());
      RC_ASSERT(span.fresh.size() == 0 ||
                (span.fresh.begin + span.offset == next && (first + span.offset) % 4 == 0));
      RC_ASSERT(span.last || (span.fresh.size() >= k && share.has_several_tiles()));
      next += span.fresh.size();
      if (span.last) break;
    }
  }
  RC_ASSERT(next == row.size);
}

}  // namespace
}  // namespace hotforge::topk
