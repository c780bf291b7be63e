// The kernels' own index maths and the whole scalar kernel, compiled for the host.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <set>

#include "ops/fp8_index/tensor_core.h"
#include "templates/ptx/tcgen05.cuh"
#include "tests/fp8_index/harness/instance.h"
#include "tests/fp8_index/harness/shares.h"

namespace hotforge::indexer {
namespace {

using testing::IndexCase;
using testing::IndexInstance;

int between(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

std::string scalar_fault(const IndexCase& c, int blocks = 5) {
  IndexInstance instance(c);
  instance.run_scalar_on_host(blocks);
  return instance.check(1e-4);
}

RC_GTEST_PROP(Fp8IndexScalar, MatchesFp64OnAnyShapeAndOption, ()) {
  IndexCase c = testing::random_index_case(between(0, 1 << 30), *rc::gen::element(1, 4, 9, 20, 64, 67),
                                           between(1, 40), *rc::gen::element(0, 0, 1, 5, 16, 64), 300);
  c.dtype = *rc::gen::element(DType::e4m3, DType::f16, DType::bf16);
  RC_ASSERT(scalar_fault(c, between(1, 20)) == "");
}

TEST(Fp8IndexScalar, TakesTheShapesOfModels) {
  for (const int heads : {4, 8, 32, 64, 128}) {
    EXPECT_EQ(scalar_fault({.queries = {5, 5, 5}, .keys = {33, 33, 33}, .heads = heads}), "");
    EXPECT_EQ(scalar_fault({.queries = {1}, .keys = {64}, .heads = heads, .depth = 64}), "");
  }
  EXPECT_EQ(scalar_fault({.queries = {2, 1}, .keys = {100, 0}, .fill = true, .columns = 9001, .gaps = true}),
            "");
}

TEST(Fp8IndexScalar, FillsTheRowsOfABatchWithNoSequence) {
  for (const int page : {0, 16})
    EXPECT_EQ(scalar_fault({.page = page, .columns = 70, .gaps = true, .fill_all = true}), "");
}

TEST(Fp8IndexScalar, ANanKeyScoresNan) {
  IndexInstance instance({.queries = {1}, .keys = {3}, .heads = 5});
  testing::write(instance.args().k, instance.args().k.strides[0], NAN);
  instance.run_scalar_on_host(1);
  for (int key = 0; key < 3; ++key) EXPECT_EQ(std::isnan(instance.out(0, key)), key == 1);
}

TEST(Fp8IndexScalar, TheCheckSeesAWrongScoreAndAStrayWrite) {
  IndexInstance instance({.queries = {2}, .keys = {9}, .causal = true});
  for (const int column : {0, 8}) {
    instance.run_scalar_on_host(1);
    ASSERT_EQ(instance.check(0.005), "");
    testing::write(instance.args().out, column, column == 0 ? instance.out(0, 0) + 1 : 0);
    EXPECT_NE(instance.check(0.005), "");
  }
}

RC_GTEST_PROP(Fp8IndexSchedule, SharesAreEqualAndHoldEachVisibleStepOnce, ()) {
  IndexCase c = testing::random_index_case(between(0, 1 << 30), 1, 1, 0, 2000);
  for (int more = between(0, 40); more > 0; --more) {
    c.queries.push_back(between(0, 2));
    c.keys.push_back(between(0, 1) * 70);
  }
  const IndexInstance instance(c);
  const IndexParams p = kOperation.check(instance.args()).params;
  const Tiling tiling{between(1, 16), *rc::gen::element(64, 128)};
  const int blocks = between(1, 140);

  std::set<std::pair<int, int>> scored;
  u32 total = 0;
  u32 largest = 0;
  for (Share share : testing::shares_of(p, tiling, blocks, between(1, 40))) {
    total += share.cost;
    largest = most(largest, share.cost);
    while (share.next(p, tiling)) {
      const WorkTile& item = share.work;
      RC_ASSERT(item.first_key % tiling.step == 0);
      RC_ASSERT(item.first_key + (item.steps - 1) * tiling.step < item.sequence.keys);
      for (int token = item.tokens.begin; token < item.tokens.end; ++token) {
        for (int step = 0; step < item.steps; ++step)
          RC_ASSERT(scored.emplace(token, item.first_key / tiling.step + step).second);
      }
    }
  }
  RC_ASSERT(largest == ceil_div<u32>(total, blocks));
  for (int b = 0; b < p.batch; ++b) {
    const Sequence s = p.sequence(b);
    for (int token = s.tokens.begin; token < s.tokens.end; ++token) {
      const Range keys = p.visible(s, token);
      for (int step = keys.begin / tiling.step; step * tiling.step < keys.end; ++step)
        RC_ASSERT(scored.contains({token, step}));
    }
  }
}

TEST(Fp8IndexSchedule, HiddenStepsAreSkipped) {
  const IndexInstance instance({.queries = {256}, .keys = {256}, .heads = 1, .depth = 1, .causal = true});
  const IndexParams p = kOperation.check(instance.args()).params;
  for (int slot = 0; slot < 32; ++slot) EXPECT_EQ(work_tile_at(p, {8, 64}, slot).steps, slot / 8 + 1);
}

RC_GTEST_PROP(Fp8IndexSchedule, GarbageOffsetsStayInsideTheTensors, ()) {
  IndexCase c = testing::random_index_case(between(0, 1 << 30), 1, 1, 0, 200);
  c.gaps = true;
  const IndexInstance instance(c);
  const Fp8IndexArgs& args = instance.args();
  for (const Tensor& array : {args.valid_length, args.cache_row_offsets, args.key_starts, args.key_ends}) {
    for (int i = 0; i < array.shape[0]; ++i)
      testing::write(array, i, *rc::gen::element(INT32_MIN, INT32_MAX, between(-5, 300), between(0, 20)));
  }
  const IndexParams p = kOperation.check(args).params;
  for (Share share : testing::shares_of(p, {4, 64}, 3, 32)) {
    while (share.next(p, {4, 64})) {
      const WorkTile& item = share.work;
      RC_ASSERT(item.tokens.begin >= 0 && item.tokens.end <= p.tokens);
      RC_ASSERT(item.sequence.first_key >= 0 && item.sequence.first_key + item.sequence.keys <= p.page);
      for (int token = item.tokens.begin; token < item.tokens.end; ++token) {
        const Range keys = p.visible(item.sequence, token);
        RC_ASSERT(keys.begin >= 0 && keys.end <= item.sequence.keys);
        RC_ASSERT(p.first_column(keys) + keys.size() <= p.columns);
      }
    }
  }
}

// The layout of every candidate, for both families and every count of heads.
std::vector<Layout> all_layouts() {
  std::vector<Layout> layouts;
  for (const auto& [gpu, family] : {std::pair{"h100", "family=wgmma"}, {"b200", "family=tcgen05"}}) {
    for (int heads = 4; heads <= 128; heads += 4) {
      for (const int queries : {1, 2, 4, 8, 64}) {
        const Variant v{DType::e4m3, heads, 32 << heads / 4 % 3, 16 * (heads / 4 % 5)};
        const auto problem = kOperation.erased({.variant = v, .batch = {{{1, queries, 4096}}}});
        for (const Config& config : problem->select(known_gpu(gpu), Config(family)).candidates)
          layouts.push_back(layout_of(v, config));
      }
    }
  }
  return layouts;
}

TEST(Fp8IndexLayout, TheQueryBoxPutsEachHeadInTheColumnThatWeighsIt) {
  for (const Layout& l : all_layouts()) {
    const IndexParams p{.q_token = 1 << 20, .q_head = 256, .tokens = 99, .heads = l.heads, .depth = l.depth};
    const driver::TensorMapSpec map = query_map(l, p);
    ASSERT_EQ(map.box[1] * map.box[2] * map.box[3], l.columns());
    int real = 0;
    for (int column = 0; column < l.columns(); ++column) {
      const std::array<u64, 3> at{column % map.box[1], column / map.box[1] % map.box[2],
                                  column / map.box[1] / map.box[2]};
      ASSERT_EQ(at[0] < map.dims[1] && at[2] < map.dims[3], l.head_of(column) < l.heads);
      if (l.head_of(column) >= l.heads) continue;
      ++real;
      ASSERT_EQ(at[0] * map.byte_strides[0] + at[1] * map.byte_strides[1] + at[2] * map.byte_strides[2],
                l.token_of(column) * p.q_token + l.head_of(column) * p.q_head);
      // A wgmma lane holds columns 2 * lane and the next of every eight, and sums them as one token's.
      if (!l.tcgen05) {
        ASSERT_EQ(l.token_of(column), column % 8 / 2 / (4 / l.tokens));
      }
    }
    ASSERT_EQ(real, l.tokens * l.heads);
  }
}

TEST(Fp8IndexLayout, TilesAreAlignedAndResourcesSuffice) {
  for (const Layout& l : all_layouts()) {
    const int pattern = 8 * l.depth;
    ASSERT_EQ(l.box() * l.depth % pattern, 0);
    ASSERT_EQ(l.queries_at(0, 0) % pattern + l.queries_at(0, 1) % pattern, 0);
    ASSERT_EQ(l.page % l.box() + l.step() % l.box() + 32 * l.box() % l.bn, 0);
    ASSERT_EQ(l.control_at() % 16, 0);
    ASSERT_EQ(l.columns() % (l.tcgen05 ? 16 : 8), 0);
    if (l.moves_registers()) {
      ASSERT_GE(l.consumer_registers(), l.launch_registers());
      ASSERT_LE(l.consumers * l.consumer_registers() + l.producer_registers(),
                (l.consumers + 1) * l.launch_registers());
    }
    for (int i = 0; l.tcgen05 && i < 2 * l.consumers; ++i) {
      const int next = i + 1 < 2 * l.consumers ? l.accumulator_at((i + 1) / 2, (i + 1) % 2) : 512;
      ASSERT_LE(l.accumulator_at(i / 2, i % 2) + l.columns(), next);
    }
  }
}

TEST(Fp8IndexTcgen05, DescriptorsHaveTheDocumentedBits) {
  namespace tcgen05 = ptx::tcgen05;
  EXPECT_EQ(tcgen05::e4m3_product(128, 128), 0x08200010U);
  EXPECT_EQ(tcgen05::e4m3_product(128, 16), 0x08040010U);
  EXPECT_EQ(tcgen05::e4m3_product(128, 256), 0x08400010U);
  EXPECT_EQ(tcgen05::k_major(0x38400, 128, 0), 0x40004040'00003840U);
  EXPECT_EQ(tcgen05::k_major(0x400, 128, 3), 0x40004040'00000046U);
  EXPECT_EQ(tcgen05::k_major(0x400, 64, 1), 0x80004020'00000042U);
  EXPECT_EQ(tcgen05::k_major(0x1000400, 32, 0), 0xC0004010'00000040U);
  EXPECT_EQ(tcgen05::address(96, 384), 0x00600180U);
}

}  // namespace
}  // namespace hotforge::indexer
