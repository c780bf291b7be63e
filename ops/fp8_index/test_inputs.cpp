// Random inputs for an indexer problem. The scalar kernel gives the answer, and fp64 samples vouch for it.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "base/tensor.h"
#include "ops/fp8_index/operation.h"

namespace hotforge::indexer {
namespace {

// Of the RMS score. FP8 tensor cores keep fewer bits than fp32.
constexpr double kTolerance = 0.005;
constexpr int kSamples = 8;
constexpr int kDistinctPages = 67;

// Each sequence's lengths. Keys that are not paged count as pages of one key, in order.
struct Lengths {
  explicit Lengths(const IndexProblem& problem)
      : queries(problem.batch.each(&BatchGroup::queries)),
        keys(problem.batch.each(&BatchGroup::keys)),
        pages(keys),
        masked(problem.mask != MaskKind::none) {
    const int page = std::max(problem.variant.page, 1);
    for (int& count : pages) count = ceil_div(count, page);
    const std::int64_t total = std::accumulate(pages.begin(), pages.end(), std::int64_t{0});
    if (total > kMaxKeys)
      fail(ErrorKind::out_of_memory, "test data of {} keys cannot fit on a GPU", total * page);
    first_tokens = offsets_of(queries);
    first_pages = offsets_of(pages);
  }

  // How many keys token i of sequence b sees.
  [[nodiscard]] int visible(std::size_t b, int i) const {
    return masked ? std::max(keys[b] - queries[b] + i + 1, 0) : keys[b];
  }

  std::vector<int> queries;
  std::vector<int> keys;
  std::vector<int> pages;
  bool masked;
  std::vector<int> first_tokens;
  std::vector<int> first_pages;
};

Tensor random_scales(const Shape& shape, TestData& data) { return data.random(DType::f32, shape, 0.1F, 1); }

// Each page's scales follow its keys, as engines keep them.
void add_pages(const Variant& v, const Lengths& lengths, Fp8IndexArgs& args, TestData& data) {
  const std::int64_t pages = lengths.first_pages.back();
  const std::int64_t page = v.page;
  const int element = size_of(v.dtype);
  const auto key_bytes = round_up<std::int64_t>(page * v.depth * element, 4);
  const auto page_bytes = round_up<std::int64_t>(key_bytes + 4 * page, 16);
  auto* const pool = static_cast<std::byte*>(data.random(v.dtype, {pages, page_bytes / element}).data);
  args.k = Tensor(pool, v.dtype, {pages, page, v.depth}, {page_bytes / element, v.depth, 1});
  args.k_s = Tensor(pool + key_bytes, DType::f32, {pages, page}, {page_bytes / 4, 1});
  // Each page's scales need a copy of their own, so a large pool repeats its first pages.
  const std::int64_t distinct = std::min<std::int64_t>(pages, kDistinctPages);
  const auto* const scales = static_cast<const float*>(random_scales({distinct, page}, data).data);
  for (std::int64_t i = 0; i < distinct; ++i)
    driver::copy(pool + i * page_bytes + key_bytes, scales + i * page, 4 * page, data.setup().stream);
  for (std::int64_t done = distinct; done < pages; done *= 2)
    driver::copy(pool + done * page_bytes, pool, std::min(done, pages - done) * page_bytes,
                 data.setup().stream);
  args.page_table = data.page_table(lengths.pages, std::ranges::max(lengths.pages));
  args.key_lengths = data.integers(lengths.keys);
}

void add_inputs(const IndexProblem& problem, const Lengths& lengths, Fp8IndexArgs& args, TestData& data) {
  const Variant& v = problem.variant;
  const int tokens = lengths.first_tokens.back();
  args.q = data.random(v.dtype, {tokens, v.heads, v.depth});
  args.q_s = data.random(DType::f32, {tokens, v.heads});
  if (v.page == 0 || std::ranges::min(lengths.queries) != std::ranges::max(lengths.queries))
    args.valid_length = data.integers(lengths.first_tokens);
  if (problem.mask == MaskKind::range) {
    std::vector<int> ends;
    for (std::size_t b = 0; b < lengths.keys.size(); ++b) {
      for (int i = 0; i < lengths.queries[b]; ++i) ends.push_back(lengths.visible(b, i));
    }
    args.key_starts = data.zeros(DType::i32, {tokens});
    args.key_ends = data.integers(ends);
  }
  if (v.page != 0) return add_pages(v, lengths, args, data);
  args.k = data.random(v.dtype, {lengths.first_pages.back(), v.depth});
  args.k_s = random_scales({lengths.first_pages.back()}, data);
  args.cache_row_offsets = data.integers(lengths.first_pages);
}

Verdict check_samples(const Variant& v, const Lengths& lengths, const Fp8IndexArgs& args, float tolerance,
                      const TestData& data) {
  const auto read = [&](const Tensor& tensor, std::int64_t first, int count) {
    return data.download(
        {static_cast<const std::byte*>(tensor.data) + first * size_of(tensor.dtype), tensor.dtype, {count}});
  };
  std::mt19937 random(1);
  for (int sample = 0; sample < kSamples; ++sample) {
    const std::size_t b = random() % lengths.keys.size();
    const int i = static_cast<int>(random() % std::max(lengths.queries[b], 1));
    if (lengths.queries[b] == 0 || lengths.visible(b, i) == 0) continue;
    const std::int64_t token = lengths.first_tokens[b] + i;
    const int key = static_cast<int>(random() % lengths.visible(b, i));
    int outer = lengths.first_pages[b] + key;
    const std::int64_t row = v.page != 0 ? key % v.page : 0;
    if (const auto* const table = static_cast<const int*>(args.page_table.data))
      driver::download(&outer, table + b * args.page_table.strides[0] + key / v.page, sizeof(outer),
                       data.setup().stream);

    const std::vector<float> k = read(args.k, outer * args.k.strides[0] + row * v.depth, v.depth);
    const std::vector<float> q = read(args.q, token * v.heads * v.depth, v.heads * v.depth);
    const std::vector<float> weights = read(args.q_s, token * v.heads, v.heads);
    double exact = 0;
    for (int head = 0; head < v.heads; ++head)
      exact += weights[head] * std::max(std::inner_product(k.begin(), k.end(), &q[head * v.depth], 0.0), 0.0);
    exact *= read(args.k_s, outer * args.k_s.strides[0] + row, 1)[0];
    const float actual = read(args.out, token * args.out.strides[0] + key, 1)[0];
    if (const double error = std::abs(actual - exact) / tolerance; !(error <= 1))
      return {false, error, fmt::format("out[{}, {}] is {:.6g}, not {:.6g}", token, key, actual, exact)};
  }
  return {.ok = true};
}

// Whether some tokens' results name their best scores, as far as the tolerance lets anyone tell.
Verdict check_choices(const Lengths& lengths, const Fp8IndexArgs& args, const Tensor& scores, float tolerance,
                      const TestData& data) {
  const auto row_of = [&]<class T>(const Tensor& tensor, std::int64_t row, T /*type*/) {
    std::vector<T> values(tensor.shape[1]);
    driver::download(values.data(), static_cast<const T*>(tensor.data) + row * tensor.strides[0],
                     4 * values.size(), data.setup().stream);
    return values;
  };
  std::mt19937 random(2);
  for (int sample = 0; sample < 4 * kSamples; ++sample) {
    const std::size_t b = random() % lengths.keys.size();
    const int i = static_cast<int>(random() % std::max(lengths.queries[b], 1));
    if (lengths.queries[b] == 0 || lengths.visible(b, i) == 0) continue;
    const int token = lengths.first_tokens[b] + i;
    const std::vector<float> exact = row_of(scores, token, 0.0F);
    const std::vector<int> named = row_of(args.out, token, 0);
    const std::vector<int> pages = args.pool_rows ? row_of(args.page_table, b, 0) : std::vector<int>();
    const auto page = static_cast<int>(args.k.shape[1]);
    int found = 0;
    float worst_chosen = kInfinity;
    float best_other = -kInfinity;
    for (int key = 0; key < lengths.visible(b, i); ++key) {
      const bool chosen = found < args.top_k &&
                          named[found] == (args.pool_rows ? pages[key / page] * page + key % page : key);
      if (chosen) ++found;
      chosen ? worst_chosen = std::min(worst_chosen, exact[key])
             : best_other = std::max(best_other, exact[key]);
    }
    if (found != std::min(args.top_k, lengths.visible(b, i)) || best_other > worst_chosen + 2 * tolerance)
      return {false, kInfinity, fmt::format("out[{}] does not name that token's best keys in order", token)};
  }
  return {.ok = true};
}

// Expects -1, which has the bits of poison, in just those places of the result that have no key.
void expect_padding(const Lengths& lengths, const Tensor& out, TestData& data) {
  const std::int64_t k = out.shape[1];
  std::vector<float> expected(elements(out), bit_cast<float>(0xFFFFFFFFU));
  for (std::size_t b = 0; b < lengths.keys.size(); ++b) {
    for (int i = 0; i < lengths.queries[b]; ++i)
      std::fill_n(&expected[(lengths.first_tokens[b] + i) * k],
                  std::min<std::int64_t>(lengths.visible(b, i), k), 0.0F);
  }
  data.expect("out", out, data.floats(expected, shape_of(out)), {.absolute = 0x1p31F});
  data.before_check(
      [out, stream = data.setup().stream] { driver::fill(out.data, 0x7F, 4 * elements(out), stream); });
}

}  // namespace

void make_test_inputs(const IndexProblem& problem, Fp8IndexArgs args, TestData& data) {
  const Variant v = problem.variant;
  const Lengths lengths(problem);
  args.causal = problem.mask == MaskKind::causal;
  args.fill = problem.fill;
  const Shape scores{lengths.first_tokens.back(), std::ranges::max(lengths.keys)};
  args.out = problem.top_k != 0 ? data.output(DType::i32, {scores[0], problem.top_k})
                                : data.output(DType::f32, scores);
  add_inputs(problem, lengths, args, data);
  Fp8IndexArgs exact = args;
  args.top_k = problem.top_k;
  args.pool_rows = problem.pool_rows;
  if (problem.top_k != 0) args.max_num_keys = problem.batch.key_bound();
  data.add_set(args);

  exact.out = data.output(DType::f32, scores);
  kOperation.run_reference(kScalar, exact, data.setup());
  // With standard normal q, k and q_s, each head adds D / 2 to a score's mean square.
  const auto tolerance = static_cast<float>(kTolerance * std::sqrt(v.heads * v.depth / 2.0));
  if (problem.top_k != 0) {
    expect_padding(lengths, args.out, data);
    data.expect([=, &data] { return check_choices(lengths, args, exact.out, tolerance, data); });
  } else {
    data.expect("out", args.out, exact.out, {.absolute = tolerance});
  }
  data.expect(
      [=, &data] { return check_samples(v, lengths, problem.top_k != 0 ? exact : args, tolerance, data); });

  // Only inputs rotate: a model's layers each have their own keys, and take turns with one buffer of scores.
  const double rows =
      std::accumulate(lengths.keys.begin(), lengths.keys.end(), static_cast<double>(elements(args.q_s)));
  while (data.wants_set(rows * (v.depth * size_of(v.dtype) + 4))) {
    add_inputs(problem, lengths, args, data);
    data.add_set(args);
  }
}

}  // namespace hotforge::indexer
