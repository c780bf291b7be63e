// Random inputs for a latent attention problem, checked against the naive kernel.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "base/tensor.h"
#include "ops/latent_attention/operation.h"

namespace hotforge::latent {
namespace {

// Each token names rows of its own sequence, at random, until its keys run out.
std::vector<int> random_indices(const LatentProblem& problem) {
  std::minstd_rand random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  std::vector<int> indices;
  int first = 0;
  for (const BatchGroup& group : problem.batch.groups) {
    for (int i = 0; i < group.count; ++i, first += round_up(group.keys, problem.page)) {
      for (int seen = group.keys - group.queries + 1; seen <= group.keys; ++seen) {
        for (int j = 0; j < problem.top_k; ++j)
          indices.push_back(j < seen ? first + static_cast<int>(random() % seen) : -1);
      }
    }
  }
  return indices;
}

// Random bytes would hold NaNs and wild scales, so these rows are made on the host. They repeat after a
// while.
Tensor scaled_cache(std::int64_t pages, int page, TestData& data) {
  constexpr std::size_t kWords = kScaledRowBytes / 4;
  constexpr std::size_t kDistinctRows = 1021;
  data.expect_room(pages * page * kScaledRowBytes);
  std::minstd_rand random(2);  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  std::normal_distribution<float> normal;
  std::vector<int> words(pages * page * kWords);
  for (std::size_t i = 0; i < words.size(); ++i) {
    u32 word = 0;
    if (i >= kDistinctRows * kWords) {
      word = words[i - kDistinctRows * kWords];
    } else if (i % kWords < 512 / 4) {
      for (int byte = 0; byte < 4; ++byte) word = word << 8 | E4M3(normal(random)).bits;
    } else if (i % kWords < kScaledRotaryAt / 4) {
      word = std::bit_cast<u32>(1 + 0.2F * normal(random));
    } else {
      const float low = normal(random);
      word = pack<BFloat16>(low, normal(random));
    }
    words[i] = static_cast<int>(word);
  }
  return {data.integers(words).data, DType::u8, {pages, page, kScaledRowBytes}};
}

void expect_naive_answer(const Variant& v, const LatentAttentionArgs& args, TestData& data) {
  LatentAttentionArgs exact = args;
  exact.out = data.output(DType::f32, shape_of(args.out));
  if (args.lse) exact.lse = data.output(DType::f32, shape_of(args.lse));
  kOperation.run_reference(kNaive, exact, data.setup());
  // Rounding the weights moves a value by a share of its row's size. Scaled keys are rounded too.
  const float rounding = unit_roundoff(v.dtype) * (v.scaled() ? 4.0F : 1.0F);
  data.expect("out", args.out, exact.out, {unit_roundoff(v.out_dtype), 2 * rounding, 0.05F * rounding});
  if (args.lse) data.expect("lse", args.lse, exact.lse, {1e-5F, 0, 2e-3F + (v.scaled() ? rounding : 0)});
}

}  // namespace

void make_test_inputs(const LatentProblem& problem, LatentAttentionArgs args, TestData& data) {
  const Variant& v = problem.variant;
  const Batch& batch = problem.batch;
  const std::int64_t tokens = batch.tokens();
  std::vector<int> pages = batch.each(&BatchGroup::keys);
  for (int& count : pages) count = ceil_div(count, problem.page);
  const std::int64_t pool = std::accumulate(pages.begin(), pages.end(), std::int64_t{0});

  args.scale = 1 / std::sqrt(static_cast<float>(v.depth));
  args.q = data.random(v.dtype, {tokens, v.heads, v.depth});
  args.cache = v.scaled() ? scaled_cache(pool, problem.page, data)
                          : data.random(v.kv_dtype, {pool, problem.page, v.depth});
  args.out = data.output(v.out_dtype, {tokens, v.heads, v.value_depth});
  if (problem.lse) args.lse = data.output(DType::f32, {v.heads, tokens});
  if (problem.sinks) args.sinks = data.random(DType::f32, {v.heads});
  if (v.kv_dtype == DType::e4m3) args.descale = data.floats({0.8F}, {1});
  if (v.sparse) {
    data.expect_room(sizeof(int) * tokens * problem.top_k);
    args.indices = data.integers(random_indices(problem), {tokens, problem.top_k});
  } else {
    args.max_queries = batch.longest(&BatchGroup::queries);
    args.max_keys = batch.key_bound();
    args.q_offsets = data.integers(offsets_of(batch.each(&BatchGroup::queries)));
    args.kv_lengths = data.integers(batch.each(&BatchGroup::keys));
    args.page_table = data.page_table(pages, ceil_div<std::int64_t>(args.max_keys, problem.page));
  }
  data.add_set(args);
  expect_naive_answer(v, args, data);

  const auto held = static_cast<double>(pool * problem.page * v.row_bytes());
  while (data.wants_set(std::max(work_of(problem).bytes, held / 8))) {
    for (Tensor* tensor : {&args.q, &args.cache, &args.out}) *tensor = data.clone(*tensor);
    data.add_set(args);
  }
}

}  // namespace hotforge::latent
