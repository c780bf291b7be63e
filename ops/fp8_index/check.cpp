// Checks a call's arguments, and turns them into kernel parameters.
#include <algorithm>

#include "framework/views.h"
#include "ops/fp8_index/operation.h"
#include "ops/top_k/operation.h"

namespace hotforge::indexer {
namespace {

int limited(std::string_view name, std::int64_t size, std::string_view unit, int least, int most) {
  if (size < least || size > most) refuse("{} has {} {}; pass {} to {}", name, size, unit, least, most);
  return static_cast<int>(size);
}

void read_queries(const Fp8IndexArgs& args, IndexParams& p) {
  expect("q", args.q, {DType::e4m3, DType::bf16, DType::f16}, {kAnySize, kAnySize, kAnySize}, "[T, H, D]");
  p.tokens = limited("q", args.q.shape[0], "tokens", 0, kMaxTokens);
  p.heads = limited("q", args.q.shape[1], "heads", 1, kMaxHeads);
  p.depth = limited("q", args.q.shape[2], "elements a head", 1, kMaxDepth);
  expect("q_s", args.q_s, {DType::f32}, {p.tokens, p.heads}, "[T, H]");
  expect_rows("q", args.q);
  expect_rows("q_s", args.q_s);
  p.q = args.q.data;
  p.q_token = args.q.strides[0];
  p.q_head = args.q.strides[1];
  p.q_s = static_cast<const float*>(args.q_s.data);
  p.q_s_token = args.q_s.strides[0];
}

struct Keys {
  /// [pages, page, D]
  Tensor values;
  /// [pages, page]
  Tensor scales;
};

// A packed page's shape only gives its size: all of its keys come before all of its scales.
Keys unpack_pages(const Fp8IndexArgs& args, int depth) {
  const Tensor& k = args.k;
  expect("k", k, {DType::u8}, {kAnySize, kAnySize, 1, depth + 4}, "[pages, page, 1, D + 4]");
  expect_rows("k", k);
  if (args.k_s) refuse("k_s is given, but packed uint8 pages hold their own scales; drop it");
  if (args.q.dtype != DType::e4m3)
    refuse("q is {}, but packed uint8 pages hold e4m3 keys; pass an e4m3 q", to_string(args.q.dtype));
  const std::int64_t page = limited("k", k.shape[1], "keys a page", 1, kMaxKeys);
  if (page > 1 && k.strides[1] != depth + 4)
    refuse("k has a stride of {} within a page; make each page contiguous", k.strides[1]);
  const std::uintptr_t scales = reinterpret_cast<std::uintptr_t>(k.data) + page * depth;
  if (scales % 4 != 0 || k.strides[0] % 4 != 0) {
    refuse("k starts at {} and has pages {} bytes apart, which misaligns their scales; use multiples of 4",
           k.data, k.strides[0]);
  }
  return {Tensor(k.data, DType::e4m3, {k.shape[0], page, depth}, {k.strides[0], depth, 1}),
          Tensor(reinterpret_cast<void*>(scales), DType::f32, {k.shape[0], page}, {k.strides[0] / 4, 1})};
}

Keys view_keys(const Fp8IndexArgs& args, int depth) {
  const Tensor& k = args.k;
  if (args.page_table && k.dtype == DType::u8) return unpack_pages(args, depth);
  if (args.page_table) {
    expect("k", k, {args.q.dtype}, {kAnySize, kAnySize, depth}, "[pages, page, D]");
    expect("k_s", args.k_s, {DType::f32}, {k.shape[0], k.shape[1]}, "[pages, page]");
  } else {
    k.rank == 3 ? expect("k", k, {args.q.dtype}, {kAnySize, 1, depth}, "[N, 1, D]")
                : expect("k", k, {args.q.dtype}, {kAnySize, depth}, "[N, D]");
    expect("k_s", args.k_s, {DType::f32}, {k.shape[0]}, "[N]");
  }
  expect_rows("k", k);
  expect_rows("k_s", args.k_s);
  if (args.page_table) return {k, args.k_s};
  return {Tensor(k.data, k.dtype, {1, k.shape[0], depth}, {0, k.strides[0], 1}),
          Tensor(args.k_s.data, DType::f32, {1, k.shape[0]}, {0, 1})};
}

void read_keys(const Keys& keys, bool paged, IndexParams& p) {
  p.pages = limited("k", keys.values.shape[0], "pages", 0, kMaxKeys);
  p.page = limited("k", keys.values.shape[1], paged ? "keys a page" : "keys", paged ? 1 : 0, kMaxKeys);
  p.capacity = p.page;
  p.k = keys.values.data;
  p.k_page = keys.values.strides[0];
  p.k_row = keys.values.strides[1];
  p.k_s = static_cast<const float*>(keys.scales.data);
  p.k_s_page = keys.scales.strides[0];
}

const int* read_indices(std::string_view name, const Tensor& tensor, std::int64_t count,
                        std::string_view meaning) {
  expect_indices(name, tensor, count, meaning);
  return tensor ? static_cast<const int*>(tensor.data) : nullptr;
}

void read_sequences(const Fp8IndexArgs& args, IndexParams& p) {
  p.batch = 1;
  if (const Tensor& table = args.page_table) {
    if (args.cache_row_offsets) refuse("cache_row_offsets is given together with page_table; pass only one");
    if (!args.key_lengths && !args.key_ends)
      refuse("page_table is given without lengths; pass key_lengths [B] or key_ends [T]");
    if (args.causal && !args.key_lengths)
      refuse(
          "causal is set with page_table, but counts back from each sequence's length; pass key_lengths [B]");
    expect("page_table", table, kIndices, {kAnySize, kAnySize}, "[B, max_pages]");
    expect_rows("page_table", table);
    p.batch = limited("page_table", table.shape[0], "sequences", 0, kMaxBatch);
    p.page_table = static_cast<const int*>(table.data);
    p.table_row = table.strides[0];
    const int width = limited("page_table", table.shape[1], "pages a sequence", 0, kMaxKeys / p.page);
    p.capacity = p.pages == 0 ? 0 : width * p.page;
  } else if (const Tensor& offsets = args.cache_row_offsets) {
    p.key_offsets = read_indices("cache_row_offsets", offsets, kAnySize, "[B + 1]");
    p.batch = limited("cache_row_offsets", offsets.shape[0], "entries", 1, kMaxBatch + 1) - 1;
  } else if (args.valid_length.rank == 1 && args.valid_length.shape[0] > 2) {
    refuse("valid_length has {} sequences, but the keys have one; pass cache_row_offsets or page_table",
           args.valid_length.shape[0] - 1);
  }
  p.token_offsets = read_indices("valid_length", args.valid_length, p.batch + 1, "[B + 1]");
  p.key_lengths = read_indices("key_lengths", args.key_lengths, p.batch, "[B]");
  p.key_starts = read_indices("key_starts", args.key_starts, p.tokens, "[T]");
  p.key_ends = read_indices("key_ends", args.key_ends, p.tokens, "[T]");
  p.tokens_each = p.tokens / std::max(p.batch, 1);
  if (!args.valid_length && p.tokens_each * p.batch != p.tokens) {
    refuse("q has {} tokens, which {} sequences cannot share equally; pass valid_length", p.tokens, p.batch);
  }
}

std::int64_t bound(std::string_view name, std::int64_t given, std::int64_t from_shapes) {
  if (given < 0) refuse("{} is {}; pass an upper bound, or 0 to take it from the shapes", name, given);
  return given == 0 ? from_shapes : std::min(given, from_shapes);
}

// These two return how many of a sequence's keys may be scored.
std::int64_t read_scores(const Fp8IndexArgs& args, IndexParams& p) {
  if (args.pool_rows) refuse("pool_rows is set, but top_k is 0; pass top_k, or drop it");
  expect("out", args.out, {DType::f32}, {p.tokens, kAnySize}, "[T, columns]");
  expect_rows("out", args.out);
  p.columns = limited("out", args.out.shape[1], "columns", 0, kMaxKeys);
  p.out = static_cast<float*>(args.out.data);
  p.out_token = args.out.strides[0];
  p.relative = args.relative && args.key_starts;
  p.fill = args.fill || args.fill_all;
  p.fill_padding = args.fill_all;

  const std::int64_t reach = p.relative ? p.capacity : std::min(p.capacity, p.columns);
  if (p.tokens * std::max<std::int64_t>(reach, p.columns) > kMaxPairs) {
    refuse("q has {} tokens for {} keys or columns, and the limit is {} pairs; split the call", p.tokens,
           std::max<std::int64_t>(reach, p.columns), kMaxPairs);
  }
  return reach;
}

std::int64_t read_top(const Fp8IndexArgs& args, IndexParams& p, Top& top) {
  if (args.pool_rows && !args.page_table)
    refuse("pool_rows is set, but there is no page_table; pass one, or drop it");
  expect("out", args.out, {DType::i32}, {p.tokens, args.top_k}, "[T, top_k]");
  expect_rows("out", args.out);
  top = {args.top_k, static_cast<int*>(args.out.data), args.out.strides[0], args.relative, args.pool_rows};
  p.columns = static_cast<int>(bound("max_num_keys", args.max_num_keys, p.capacity));
  if (p.columns > kMaxRankedKeys)
    refuse("a token may see {} keys, and top_k takes {}; pass a lower max_num_keys", p.columns,
           kMaxRankedKeys);
  // Without starts, no key lies past the columns.
  const std::int64_t reach = args.key_starts ? p.capacity : p.columns;
  const std::int64_t turn = std::min<std::int64_t>(p.tokens, kMostScratchBytes / 4 / std::max(p.columns, 32));
  if (turn * reach > kMaxPairs)
    refuse("q has {} tokens for {} keys, and the limit is {} pairs; split the call", p.tokens, reach,
           kMaxPairs);
  p.relative = true;
  return p.columns;
}

}  // namespace

Call check(const Fp8IndexArgs& args) {
  Call call{};
  IndexParams& p = call.params;
  read_queries(args, p);
  const Keys keys = view_keys(args, p.depth);
  read_keys(keys, bool(args.page_table), p);
  read_sequences(args, p);
  p.causal = args.causal;
  const int room = args.top_k != 0 ? topk::variant_for("top_k", args.top_k).room : 0;
  // Last, as a binding may have taken its shape from the others.
  const std::int64_t reach = room != 0 ? read_top(args, p, call.top) : read_scores(args, p);
  const bool aligned =
      p.depth * size_of(args.q.dtype) % 16 == 0 && rows_aligned(args.q, 16) && rows_aligned(keys.values, 16);
  call.variant = {args.q.dtype, p.heads, p.depth, args.page_table ? p.page : 0, !aligned, room};
  call.sizes = {p.batch, bound("max_seq_len", args.max_seq_len, ceil_div(p.tokens, std::max(p.batch, 1))),
                bound("max_num_keys", args.max_num_keys, reach)};
  if (p.batch == 0 && (args.fill_all || room != 0)) {
    // Kernels need a sequence, so one with no tokens or keys stands in.
    p.token_offsets = p.key_offsets = p.key_lengths = nullptr;
    p.batch = 1;
    p.tokens_each = p.capacity = 0;
  }
  call.empty = p.batch == 0 || p.tokens == 0 || (p.columns == 0 && room == 0);
  return call;
}

}  // namespace hotforge::indexer
