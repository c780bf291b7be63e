// Random scores, checked against the definition on the host.
#include <cmath>
#include <numeric>

#include "base/tensor.h"
#include "ops/top_k/operation.h"

namespace hotforge::topk {
namespace {

// The host selects from so many rows, and the others repeat them.
constexpr int kDistinctRows = 61;

// Fills a row-major tensor with copies of the rows that start `first`.
void repeat_rows(const Tensor& to, const void* first, std::int64_t count, Stream stream) {
  auto* const data = static_cast<std::byte*>(to.data);
  const std::int64_t rows = to.shape[0];
  const std::int64_t row_bytes = to.shape[1] * size_of(to.dtype);
  if (row_bytes == 0) return;
  if (first != data) driver::copy(data, first, count * row_bytes, stream);
  for (std::int64_t done = count; done < rows; done *= 2)
    driver::copy(data + done * row_bytes, data, std::min(done, rows - done) * row_bytes, stream);
}

}  // namespace

std::vector<int> exact_top_k(std::span<const float> scores, int k) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  if (std::ssize(order) <= k) return order;
  std::ranges::nth_element(order, order.begin() + k, [&](int a, int b) {
    if (std::isnan(scores[a]) != std::isnan(scores[b])) return std::isnan(scores[b]);
    return scores[a] > scores[b] || (!(scores[a] < scores[b]) && a < b);
  });
  order.resize(k);
  std::ranges::sort(order);
  return order;
}

void make_test_inputs(const TopKProblem& problem, TopKArgs args, TestData& data) {
  const int distinct = std::min(problem.rows, kDistinctRows);
  const Stream stream = data.setup().stream;
  data.expect_room(std::size_t{4} * problem.rows * (std::size_t{2} * problem.k + problem.keys));
  std::vector<int> ends(problem.rows);
  for (int row = 0; row < problem.rows; ++row)
    ends[row] =
        problem.keys_of(static_cast<int>(std::int64_t{row % distinct + 1} * problem.rows / distinct - 1));
  const int page = std::max(problem.page, 1);
  const std::vector<int> pages =
      problem.page != 0 ? shuffled(ceil_div(problem.keys, page)) : std::vector<int>();
  if (problem.page != 0) args.page_table = data.integers(pages, {1, std::ssize(pages)});
  args.page_size = problem.page;
  args.k = problem.k;
  args.key_ends = data.integers(ends);
  args.out = data.output(DType::i32, {problem.rows, problem.k});
  args.scores = data.random(DType::f32, {problem.rows, problem.keys});
  repeat_rows(args.scores, args.scores.data, distinct, stream);
  data.add_set(args);

  // -1 has the bits of poison, which is how the comparison asks for it.
  std::vector<float> first_rows(std::size_t{1} * distinct * problem.k, bit_cast<float>(0xFFFFFFFFU));
  const std::vector<float> scores = data.download({args.scores.data, DType::f32, {distinct, problem.keys}});
  for (std::size_t row = 0; std::cmp_less(row, distinct); ++row) {
    float* to = &first_rows[row * problem.k];
    for (const int index : exact_top_k(std::span(scores).subspan(row * problem.keys, ends[row]), problem.k))
      *to++ = static_cast<float>(problem.page != 0 ? pages[index / page] * page + index % page : index);
  }
  const Tensor expected = data.zeros(DType::f32, shape_of(args.out));
  repeat_rows(expected, data.floats(first_rows, {distinct, problem.k}).data, distinct, stream);
  data.expect("out", args.out, expected, {});
  data.before_check([out = args.out, stream] { driver::fill(out.data, 0x7F, 4 * elements(out), stream); });

  while (data.wants_set(4.0 * problem.rows * std::max(problem.keys, 1))) {
    args.scores = data.random(DType::f32, shape_of(args.scores));
    data.add_set(args);
  }
}

}  // namespace hotforge::topk
