// Random tokens for a paged cache, checked against the definition on the host.
#include "base/tensor.h"
#include "ops/append_kv/operation.h"

namespace hotforge::append {
namespace {

constexpr int kPage = 16;
constexpr float kDescale = 0.5F;

// Where each new token belongs.
struct Destination {
  std::int64_t cache_row;
  int position;
};

// Expects each token's heads of `from` in its row of `to`, and nothing in other rows.
void expect_moved(std::string_view name, const Tensor& from, const Tensor& to,
                  const std::vector<Destination>& destinations, const AppendKvArgs& args, int rotary,
                  TestData& data) {
  const std::vector<float> source = data.download(from);
  const std::vector<float> cos = rotary != 0 ? data.download(args.rotary_cos) : std::vector<float>();
  const std::vector<float> sin = rotary != 0 ? data.download(args.rotary_sin) : std::vector<float>();
  const std::int64_t heads = from.shape[1];
  const std::int64_t depth = from.shape[2];
  const bool cached = to.rank == 4;
  std::vector<float> expected(elements(to), bit_cast<float>(0xFFFFFFFFU));
  for (std::int64_t i = 0; i < std::ssize(destinations) * heads; ++i) {
    const auto [cache_row, position] = destinations[i / heads];
    const float* const x = &source[i * depth];
    float* const y = &expected[(cached ? cache_row * heads + i % heads : i) * depth];
    std::copy_n(x, depth, y);
    for (int pair = 0; pair < rotary / 2; ++pair) {
      const int a = args.rotary_interleaved ? 2 * pair : pair;
      const int b = args.rotary_interleaved ? a + 1 : a + rotary / 2;
      const std::int64_t angle = std::int64_t{position} * (rotary / 2) + pair;
      y[a] = x[a] * cos[angle] - x[b] * sin[angle];
      y[b] = x[a] * sin[angle] + x[b] * cos[angle];
    }
    if (cached && args.k_descale) std::for_each(y, y + depth, [](float& value) { value /= kDescale; });
  }
  const float subnormal = to.dtype == DType::e4m3 ? 0x1p-10F : 0;
  data.expect(name, to, data.floats(expected, shape_of(to)), {unit_roundoff(to.dtype), 0, 1e-5F + subnormal});
}

}  // namespace

void make_test_inputs(const AppendProblem& problem, AppendKvArgs args, TestData& data) {
  const Variant& v = problem.variant;
  data.expect_room(static_cast<std::size_t>(work_of(problem).bytes));
  std::vector<int> lengths;
  std::vector<int> counts;
  std::vector<int> pages;
  for (int b = 0; b < problem.sequences; ++b) {
    lengths.push_back(7 * b % kPage);
    counts.push_back((problem.tokens + b) / problem.sequences);
    pages.push_back(ceil_div(lengths[b] + counts[b], kPage));
  }
  const std::vector<int> first_pages = offsets_of(pages);
  const std::vector<int> order = shuffled(first_pages.back());
  std::vector<Destination> destinations;
  std::vector<float> new_lengths;
  for (int b = 0; b < problem.sequences; ++b) {
    for (int key = lengths[b]; key < lengths[b] + counts[b]; ++key)
      destinations.push_back({std::int64_t{order[first_pages[b] + key / kPage]} * kPage + key % kPage, key});
    new_lengths.push_back(static_cast<float>(lengths[b] + counts[b]));
  }

  args.kv_lengths = data.integers(lengths);
  args.out_lengths = data.output(DType::i32, {problem.sequences});
  args.new_key_offsets = data.integers(offsets_of(counts));
  args.page_table = data.page_table(pages, std::ranges::max(pages));
  if (v.kv_dtype != v.dtype) args.k_descale = args.v_descale = data.floats({kDescale}, {1});
  for (Tensor* angles : {&args.rotary_cos, &args.rotary_sin}) {
    if (v.rotary != 0) *angles = data.random(v.rotary_dtype, {kPage + counts.back(), v.rotary / 2}, 0.7F);
  }
  args.rotary_interleaved = problem.interleaved;
  while (data.wants_set(work_of(problem).bytes)) {
    args.k = data.random(v.dtype, {problem.tokens, v.kv_heads, v.depth});
    args.v = data.random(v.dtype, {problem.tokens, v.kv_heads, v.value_depth});
    args.k_cache = data.output(v.kv_dtype, {first_pages.back(), kPage, v.kv_heads, v.depth});
    args.v_cache = data.output(v.kv_dtype, {first_pages.back(), kPage, v.kv_heads, v.value_depth});
    if (v.heads != 0) {
      args.q = data.random(v.q_dtype, {problem.tokens, v.heads, v.depth});
      args.q_out = data.output(v.q_dtype, shape_of(args.q));
      args.q_offsets = args.new_key_offsets;
    }
    data.add_set(args);
    if (data.copies() > 1) continue;
    expect_moved("k_cache", args.k, args.k_cache, destinations, args, v.rotary, data);
    expect_moved("v_cache", args.v, args.v_cache, destinations, args, 0, data);
    if (args.q) expect_moved("q_out", args.q, args.q_out, destinations, args, v.rotary, data);
    data.expect("out_lengths", args.out_lengths, data.floats(new_lengths, {problem.sequences}), {0x1p-23F});
  }
}

}  // namespace hotforge::append
