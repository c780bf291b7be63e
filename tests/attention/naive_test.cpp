// The naive kernel's body and the merge's arithmetic, run on the host against fp64.
#include "templates/attention/naive/naive.cuh"

#include "templates/merge_attention/params.cuh"
#include "tests/attention/host.h"

namespace hotforge::testing {
namespace {

using namespace attention;
using merge::merge_weights;

template <class M, int kPageKeys, class T, class Out, int kQkDepth, int kVDepth, bool kAligned, class Kv>
struct Traits {
  using Element = T;
  using QElement = T;
  using KvElement = Kv;
  using Output = Out;
  using Mask = M;
  static constexpr int kHeads = 6;
  static constexpr int kKvHeads = 2;
  static constexpr int kDepth = kQkDepth;
  static constexpr int kValueDepth = kVDepth;
  static constexpr int kPage = kPageKeys;
  static constexpr bool kUnaligned = !kAligned;
};

// Runs every thread of the kernel. The template arguments must agree with the case.
template <class M, int kPage = 0, class T = Half, class Output = T, int kDepth = 8, int kValueDepth = 16,
          bool kAligned = false, class Kv = T>
std::string run_naive(Case c) {
  c.heads = 6;
  c.kv_heads = 2;
  c.depth = kDepth;
  c.value_depth = kValueDepth;
  c.page = kPage;
  Instance instance(c);
  const AttentionParams p = params_of(instance.args());
  for (i64 thread = 0; thread < naive::thread_count(p, 6, kValueDepth); ++thread) {
    naive::Naive<Traits<M, kPage, T, Output, kDepth, kValueDepth, kAligned, Kv>>::run(p, thread);
  }
  return instance.check();
}

Case uneven(const TestMask& mask = {}) {
  return {.queries = {5, 0, 9, 1}, .keys = {21, 4, 6, 0}, .mask = mask, .sharpness = 3};
}

TEST(AttentionNaive, TakesEveryOperandWithAnyStrides) {
  for (const Strides strides :
       {Strides::contiguous, Strides::transposed, Strides::interleaved, Strides::misaligned}) {
    for (const bool ragged_queries : {false, true}) {
      Case c = uneven(window(6, 1));
      c.strides = strides;
      c.ragged_queries = ragged_queries;
      for (const Operand operand : {Operand::dense, Operand::ragged, Operand::continuous}) {
        c.operand = operand;
        EXPECT_EQ(run_naive<Window<0>>(c), "");
      }
      c.operand = Operand::paged;
      EXPECT_EQ((run_naive<Window<0>, 1>(c)), "");
      EXPECT_EQ((run_naive<Window<0>, 3>(c)), "");
    }
  }
}

TEST(AttentionNaive, FollowsEveryConventionOfLengths) {
  for (int choice = 0; choice < 8; ++choice) {
    const Case c{.queries = {5, 2, 3},
                 .keys = {21, 4, 6},
                 .mask = causal(),
                 .operand = Operand::continuous,
                 .lengths_exclude_new = (choice & 1) != 0,
                 .new_keys = (choice & 2) != 0 ? std::vector{7, 0, 6} : std::vector<int>{},
                 .top_left = (choice & 4) != 0};
    EXPECT_EQ(run_naive<Causal>(c), "");
  }
}

TEST(AttentionNaive, AppliesMasksAfterTheCapAndSinksLast) {
  Case c = uneven(padded() & materialized(DType::f32, true));
  c.softcap = 2;
  c.sinks = {1, -3, 1000};
  EXPECT_EQ((run_naive<Both<KeyRange<0>, Materialized<2, float>>>(c)), "");
  c.mask = (chunked(4) | materialized(DType::boolean, false)) & alibi(true);
  c.fp32_sinks = false;
  c.scale = -0.5F;
  EXPECT_EQ((run_naive<Both<Either<Chunked<0>, Materialized<1, bool>>, Alibi<7>>>(c)), "");
}

TEST(AttentionNaive, TakesEveryDtypeAndDepth) {
  Case c = uneven();
  EXPECT_EQ((run_naive<Unmasked, 0, Half, Half, 127, 127>(c)), "");
  c.dtype = DType::f32;
  EXPECT_EQ((run_naive<Unmasked, 0, float, float, 12, 300, true>(c)), "");
  c.dtype = DType::bf16;
  c.out_dtype = DType::f32;
  EXPECT_EQ((run_naive<Unmasked, 0, BFloat16, float, 16, 136, true>(c)), "");
  c.sharpness = 1e18;
  EXPECT_EQ((run_naive<Unmasked, 0, BFloat16, float, 16, 136, true>(c)), "");
}

TEST(AttentionNaive, TakesAnE4m3CacheWithDescales) {
  Case c = uneven(causal());
  c.e4m3_kv = true;
  c.k_descales = {0.5F, 3, -1};
  c.v_descales = {0.25F};
  EXPECT_EQ((run_naive<Causal, 0, Half, Half, 8, 16, false, E4M3>(c)), "");
}

TEST(AttentionNaive, TheReferenceRejectsAnotherMask) { EXPECT_NE(run_naive<Unmasked>(uneven(causal())), ""); }

TEST(AttentionMerge, WeighsBothSidesAsFp64Does) {
  for (const double base : {0.0, 200.0, -18100.0}) {
    for (const double gap : {0.0, 0.25, -3.0, 60.0, -200.0}) {
      const merge::Weights weights = merge_weights(static_cast<float>(base), static_cast<float>(base + gap));
      const double share = 1 / (1 + std::exp(gap));
      EXPECT_NEAR(weights.mix(3, -5), 3 * share - 5 * (1 - share), 1e-5);
      EXPECT_NEAR(weights.lse, base + std::log1p(std::exp(gap)), 1e-6 * (1 + std::abs(base) + std::abs(gap)));
    }
  }
}

TEST(AttentionMerge, ANanIsNotLostBesideASideWithNoKeys) {
  EXPECT_TRUE(std::isnan(merge_weights(-kInfinity, NAN).mix(0, 7)));
  EXPECT_TRUE(std::isnan(merge_weights(NAN, -kInfinity).mix(7, 0)));
}

TEST(AttentionMerge, ASideWithNoKeysCountsForNothing) {
  EXPECT_EQ(merge_weights(-kInfinity, 2).mix(NAN, 7), 7);
  EXPECT_EQ(merge_weights(2, -kInfinity).mix(7, NAN), 7);
  EXPECT_EQ(merge_weights(2, -kInfinity).lse, 2);
  EXPECT_EQ(merge_weights(-kInfinity, -kInfinity).mix(NAN, NAN), 0);
  EXPECT_EQ(merge_weights(-kInfinity, -kInfinity).lse, -kInfinity);
}

}  // namespace
}  // namespace hotforge::testing
