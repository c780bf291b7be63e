// Checks a call's arguments, and turns them into kernel parameters.
#include <bit>

#include "framework/views.h"
#include "ops/top_k/operation.h"

namespace hotforge::topk {
namespace {

const int* read_indices(std::string_view name, const Tensor& tensor, int rows) {
  expect_indices(name, tensor, rows, "[rows]");
  return tensor ? static_cast<const int*>(tensor.data) : nullptr;
}

void read_pool(const TopKArgs& args, Params& p) {
  const Tensor& table = args.page_table;
  if (!table) {
    if (args.page_size != 0)
      refuse("page_size is {}, but there is no page_table; pass one, or drop it", args.page_size);
    if (args.row_sequences)
      refuse("row_sequences is given, but there is no page_table; pass one, or drop it");
    return;
  }
  expect("page_table", table, kIndices, {kAnySize, kAnySize}, "[B, max_pages]");
  expect_rows("page_table", table);
  expect_at_most("page_table", table, "sequences", table.shape[0], kMaxRows);
  if (args.page_size < 1 || args.page_size > kMaxKeys)
    refuse("page_size is {}; with a page_table, pass the keys in a page, from 1 to {}", args.page_size,
           kMaxKeys);
  p.page = args.page_size;
  p.page_table = static_cast<const int*>(table.data);
  p.table_row = table.strides[0];
  p.table_width = static_cast<int>(std::min<std::int64_t>(table.shape[1], ceil_div(p.columns, p.page)));
  p.sequences = static_cast<int>(table.shape[0]);
  p.row_sequences = read_indices("row_sequences", args.row_sequences, p.rows);
  p.rows_each = p.rows / std::max(p.sequences, 1);
  if (!args.row_sequences && p.rows_each * p.sequences != p.rows) {
    refuse("scores has {} rows, which page_table's {} sequences cannot share equally; pass row_sequences",
           p.rows, p.sequences);
  }
}

}  // namespace

Variant variant_for(std::string_view name, int k) {
  if (k < 1 || k > kMaxK) refuse("{} is {}; pass 1 to {}", name, k, kMaxK);
  return {std::max(static_cast<int>(std::bit_ceil<unsigned>(k)), kLeastRoom)};
}

Call check(const TopKArgs& args) {
  Call call{};
  Params& p = call.params;
  expect("scores", args.scores, {DType::f32}, {kAnySize, kAnySize}, "[rows, columns]");
  expect_rows("scores", args.scores);
  expect_at_most("scores", args.scores, "rows", args.scores.shape[0], kMaxRows);
  expect_at_most("scores", args.scores, "columns", args.scores.shape[1], kMaxKeys);
  call.variant = variant_for("k", args.k);
  p.scores = static_cast<const float*>(args.scores.data);
  p.scores_row = args.scores.strides[0];
  p.rows = static_cast<int>(args.scores.shape[0]);
  p.columns = static_cast<int>(args.scores.shape[1]);
  p.k = args.k;
  p.starts = read_indices("key_starts", args.key_starts, p.rows);
  p.ends = read_indices("key_ends", args.key_ends, p.rows);
  read_pool(args, p);
  if (args.max_num_keys < 0)
    refuse("max_num_keys is {}; pass an upper bound, or 0 to take it from the shapes", args.max_num_keys);
  // Last, as a binding may have taken its shape from the others.
  expect("out", args.out, {DType::i32}, {p.rows, p.k}, "[rows, k]");
  expect_rows("out", args.out);
  p.out = static_cast<int*>(args.out.data);
  p.out_row = args.out.strides[0];

  call.sizes = {p.rows,
                args.max_num_keys == 0 ? p.columns : std::min<std::int64_t>(args.max_num_keys, p.columns)};
  call.empty = p.rows == 0;
  return call;
}

}  // namespace hotforge::topk
