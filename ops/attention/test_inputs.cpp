// Random inputs for an attention problem, checked against the naive kernel.
#include <algorithm>
#include <numeric>

#include "base/tensor.h"
#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

Shape joined(Shape shape, const Shape& rest) {
  shape.insert(shape.end(), rest.begin(), rest.end());
  return shape;
}

void add_queries(const AttentionProblem& problem, const Sizes& sizes, AttentionArgs& args, TestData& data) {
  const Variant& v = problem.variant;
  const std::vector<int> queries = problem.batch.each(&BatchGroup::queries);
  Shape rows{sizes.batch, sizes.queries};
  Shape lse{sizes.batch, v.heads, sizes.queries};
  const bool even = sizes.total_queries == sizes.batch * sizes.queries;
  if (problem.operand == Operand::ragged || (problem.operand != Operand::dense && !even)) {
    args.q_offsets = data.integers(offsets_of(queries));
    rows = {sizes.total_queries};
    lse = {v.heads, sizes.total_queries};
  } else if (!even) {
    args.q_lengths = data.integers(queries);
  }
  args.q = data.random(v.q_dtype, joined(rows, {v.heads, v.depth}));
  args.out = data.output(v.out_dtype, joined(rows, {v.heads, v.value_depth}));
  if (problem.lse) args.lse = data.output(DType::f32, lse);
}

// Adds what locates the keys, and returns the leading dimensions of K and V.
Shape place_keys(const AttentionProblem& problem, AttentionArgs& args, TestData& data) {
  std::vector<int> keys = problem.batch.each(&BatchGroup::keys);
  const std::int64_t batch = std::ssize(keys);
  const auto total = [&] { return std::accumulate(keys.begin(), keys.end(), std::int64_t{0}); };
  if (problem.operand == Operand::ragged) {
    // A total past 31 bits is refused with the rest of the arguments.
    args.kv_offsets = data.integers(total() <= kMaxLength ? offsets_of(keys) : std::vector<int>(batch + 1));
    return {total()};
  }
  if (problem.operand != Operand::dense || std::ranges::count(keys, args.max_keys) != batch)
    args.kv_lengths = data.integers(keys);
  if (problem.operand == Operand::continuous) args.slot_table = data.integers(shuffled(batch));
  if (problem.operand != Operand::paged) return {batch, std::ranges::max(keys)};

  const int page = problem.variant.page;
  for (int& length : keys) length = ceil_div(length, page);
  args.page_table = data.page_table(keys, ceil_div<std::int64_t>(args.max_keys, page));
  return {total(), page};
}

Mask stand_in(const Mask::Node& node, const Sizes& sizes, int heads, TestData& data) {
  switch (node.kind) {
    case Mask::Kind::chunked:
      return Mask::chunked(node.a, node.first ? data.zeros(DType::i32, {sizes.batch}) : Tensor());
    case Mask::Kind::key_range: return Mask::key_range(data.zeros(DType::i32, {sizes.batch}), {});
    case Mask::Kind::spans: {
      // An image at the end of the longest sequence, and the same keys of the others.
      const auto end = static_cast<int>(sizes.keys);
      return Mask::spans(Tensor(data.integers({std::max(end - 256, 0), end}).data, DType::i32,
                                {sizes.batch, 1, 2}, {0, 2, 1}));
    }
    case Mask::Kind::alibi: return Mask::alibi(data.random(DType::f32, {heads}, 0.002F, 0.01F));
    case Mask::Kind::custom: return Mask::custom(data.stand_in(node.functor, sizes.keys + sizes.queries));
    case Mask::Kind::tensor: {
      // Each row is the previous one shifted, which saves the memory of a full matrix.
      const Tensor values = data.random(node.first.dtype, {sizes.queries + sizes.keys + 1});
      return Mask::tensor(Tensor(values.data, values.dtype, {1, sizes.queries, sizes.keys}, {0, 1, 1}));
    }
    default: return mask_of(node);
  }
}

void expect_naive_answer(const Variant& v, const AttentionArgs& args, TestData& data) {
  AttentionArgs exact = args;
  exact.out = data.output(DType::f32, shape_of(args.out));
  if (args.lse) exact.lse = data.output(DType::f32, shape_of(args.lse));
  kOperation.run_reference(kNaive, exact, data.setup());
  // Rounding the weights moves a value by a share of its row's size. A short row says little about that size.
  const float weights = std::max(unit_roundoff(v.dtype), 0x1p-16F) * (v.softcap ? 2.0F : 1.0F);
  const float floor = v.value_depth < 32 ? 1.0F : 0.05F;
  data.expect("out", args.out, exact.out, {unit_roundoff(v.out_dtype), 2 * weights, floor * weights});
  if (args.lse) data.expect("lse", args.lse, exact.lse, {1e-5F, 0, 2e-3F});
}

}  // namespace

void make_test_inputs(const AttentionProblem& problem, AttentionArgs args, TestData& data) {
  const Variant& v = problem.variant;
  const Sizes sizes = sizes_of(problem);
  args.softcap = problem.softcap;
  args.max_queries = sizes.queries;
  args.max_keys = sizes.keys;
  args.partitions = problem.partitions;
  add_queries(problem, sizes, args, data);
  const Shape key_rows = place_keys(problem, args, data);
  args.k = data.random(v.kv_dtype, joined(key_rows, {v.kv_heads, v.depth}));
  args.v = data.random(v.kv_dtype, joined(key_rows, {v.kv_heads, v.value_depth}));
  for (Tensor* descale : {&args.k_descale, &args.v_descale}) {
    if (v.e4m3_kv()) *descale = data.random(DType::f32, {sizes.batch, v.kv_heads}, 0.1F, 0.8F);
  }
  if (v.q_dtype == DType::e4m3) args.q_descale = data.floats({1.25F}, {1});
  if (problem.sinks) args.sinks = data.random(DType::f32, {v.heads});
  args.mask =
      transform(problem.mask, [&](const Mask::Node& node) { return stand_in(node, sizes, v.heads, data); });
  data.add_set(args);
  expect_naive_answer(v, args, data);

  // Under a window, a call reads only a little of what each set takes.
  const auto held = static_cast<double>((elements(args.k) + elements(args.v)) * size_of(v.kv_dtype));
  while (data.wants_set(std::max(work_of(problem).bytes, held / 8))) {
    for (Tensor* tensor : {&args.q, &args.k, &args.v, &args.out}) *tensor = data.clone(*tensor);
    data.add_set(args);
  }
}

}  // namespace hotforge::attention
