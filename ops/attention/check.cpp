// Checks a call's arguments, and finds its variant and sizes.
#include <algorithm>
#include <cmath>

#include "framework/views.h"
#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

// That of Q, or beside an e4m3 Q that of a 16-bit output.
DType working_dtype(const AttentionArgs& args) {
  if (args.q.dtype != DType::e4m3) return args.q.dtype;
  return args.out.dtype == DType::f16 ? DType::f16 : DType::bf16;
}

// Checks q, out and lse, and returns the batch size.
std::int64_t check_queries(const AttentionArgs& args) {
  const Tensor& q = args.q;
  std::int64_t batch = q.shape[0];
  if (args.q_offsets) {
    expect("q", q, {DType::bf16, DType::f16, DType::f32, DType::e4m3}, {kAnySize, kAnySize, kAnySize},
           "[total, H, D] (as q_offsets is given)");
    batch = batch_of_offsets("q_offsets", args.q_offsets);
  } else {
    expect("q", q, {DType::bf16, DType::f16, DType::f32, DType::e4m3},
           {kAnySize, kAnySize, kAnySize, kAnySize}, "[B, Sq, H, D] (or give q_offsets)");
  }
  expect_rows("q", q);
  if (from_end(q, 1) < 1 || from_end(q, 2) < 1)
    refuse("q is {}; heads and depth must be at least 1", describe(q));
  expect_at_most("q", q, "columns", from_end(q, 1), kMaxDepth);
  expect_at_most("q", q, "heads", from_end(q, 2), kMaxHeads);
  expect_at_most("q", q, "rows", from_end(q, 3), kMaxLength);
  expect_at_most("q", q, "sequences", batch, kMaxBatch);
  expect_indices("q_lengths", args.q_lengths, batch, "[B]");
  return batch;
}

// Checks k, v and what locates them.
void check_keys(const AttentionArgs& args, std::int64_t batch) {
  const Tensor& k = args.k;
  const std::int64_t depth = from_end(args.q, 1);
  if (int{bool(args.kv_offsets)} + int{bool(args.slot_table)} + int{bool(args.page_table)} > 1) {
    refuse(
        "more than one of kv_offsets, slot_table and page_table is given; keep the one that describes k and "
        "v");
  }
  const bool cached = args.slot_table || args.page_table;
  if (args.kv_offsets) {
    expect("k", k, {args.q.dtype, DType::e4m3}, {kAnySize, kAnySize, depth},
           "[total, Hkv, D] (as kv_offsets is given)");
    expect("v", args.v, {k.dtype}, {k.shape[0], k.shape[1], kAnySize}, "[total, Hkv, Dv]");
  } else {
    const std::string_view meaning = args.page_table ? "[pages, page, Hkv, D]"
                                     : cached        ? "[slots, max_len, Hkv, D]"
                                                     : "[B, Sk, Hkv, D]";
    expect("k", k, {args.q.dtype, DType::e4m3}, {cached ? kAnySize : batch, kAnySize, kAnySize, depth},
           meaning);
    expect("v", args.v, {k.dtype}, {k.shape[0], k.shape[1], k.shape[2], kAnySize}, "k's shape with depth Dv");
  }
  expect_rows("k", k);
  expect_rows("v", args.v);
  if (from_end(k, 2) < 1 || from_end(args.q, 2) % from_end(k, 2) != 0) {
    refuse("k has {} heads and q has {}; give q a multiple of k's heads", from_end(k, 2),
           from_end(args.q, 2));
  }
  if (from_end(args.v, 1) < 1) refuse("v is {}; its depth must be at least 1", describe(args.v));
  expect_at_most("v", args.v, "columns", from_end(args.v, 1), kMaxDepth);
  expect_at_most("k", k, "rows", from_end(k, 3), kMaxLength);
  expect_at_most("k", k, "slots", k.shape[0], kMaxLength);

  expect_indices("kv_offsets", args.kv_offsets, batch + 1, "[B + 1]");
  expect_indices("kv_lengths", args.kv_lengths, batch, "[B]");
  expect_indices("slot_table", args.slot_table, batch, "[B]");
  expect_indices("new_key_offsets", args.new_key_offsets, batch + 1, "[B + 1]");
  if (!args.kv_lengths && (cached || args.lengths_exclude_new)) {
    refuse("kv_lengths is absent; pass int32 [B] with {}",
           cached ? "a slot_table or page_table" : "lengths_exclude_new");
  }
  if (!args.page_table || k.shape[0] == 0) return;
  expect("page_table", args.page_table, kIndices, {batch, kAnySize}, "[B, max_pages]");
  expect_rows("page_table", args.page_table);
  if (k.shape[1] < 1) refuse("k is {}; a page holds at least 1 key", describe(k));
}

void check_outputs(const AttentionArgs& args) {
  const auto& shape = args.q.shape;
  const std::int64_t value_depth = from_end(args.v, 1);
  if (args.q_offsets) {
    expect("out", args.out, kFloats, {shape[0], shape[1], value_depth}, "[total, H, Dv]");
    if (args.lse) expect("lse", args.lse, {DType::f32}, {shape[1], shape[0]}, "[H, total]");
  } else {
    expect("out", args.out, kFloats, {shape[0], shape[1], shape[2], value_depth}, "[B, Sq, H, Dv]");
    if (args.lse) expect("lse", args.lse, {DType::f32}, {shape[0], shape[2], shape[1]}, "[B, H, Sq]");
  }
  expect_rows("out", args.out);
}

void check_scalars(const AttentionArgs& args) {
  if (args.scale && !std::isfinite(*args.scale)) refuse("scale is {}; pass a finite number", *args.scale);
  if (args.softcap != 0 && !(args.softcap > 1e-30F && args.softcap < 1e30F)) {
    refuse("softcap is {}; pass a positive number below 1e30, or 0 for none", args.softcap);
  }
  if (args.max_queries < 0) refuse("max_queries is {}; pass an upper bound, or 0", args.max_queries);
  if (args.max_keys < 0) refuse("max_keys is {}; pass an upper bound, or 0", args.max_keys);
  if (args.partitions < 0 || args.partitions > kMaxPartitions)
    refuse("partitions is {}; pass 1 to {}, or 0 for automatic", args.partitions, kMaxPartitions);
  if (args.batch_invariant && args.partitions != 0)
    refuse("partitions is {}, but batch_invariant fixes the cuts; pass 0", args.partitions);
  if (args.sinks) {
    expect("sinks", args.sinks, {working_dtype(args), DType::f32}, {from_end(args.q, 2)}, "[H]");
    expect_rows("sinks", args.sinks);
  }
}

bool is_aligned(const Tensor& tensor) {
  return from_end(tensor, 1) * size_of(tensor.dtype) % 16 == 0 &&
         (elements(tensor) == 0 || rows_aligned(tensor, 16));
}

}  // namespace

Call check(const AttentionArgs& args) {
  Call call{args};
  Sizes& sizes = call.sizes;
  sizes.batch = check_queries(args);
  check_keys(args, sizes.batch);
  check_outputs(args);
  check_scalars(args);
  if (args.q_descale && args.q.dtype != DType::e4m3)
    refuse("q_descale is given, but q is {}, not e4m3; drop it", to_string(args.q.dtype));
  expect_descale("q_descale", args.q_descale, args.k, sizes.batch);
  expect_descale("k_descale", args.k_descale, args.k, sizes.batch);
  expect_descale("v_descale", args.v_descale, args.k, sizes.batch);

  const std::int64_t rows = from_end(args.q, 3);
  const std::int64_t room = key_room(args.k, args.page_table, kMaxLength);
  sizes.queries = args.max_queries > 0 ? std::min(args.max_queries, rows) : rows;
  sizes.keys = args.max_keys > 0 ? std::min(args.max_keys, room) : room;
  sizes.total_queries = std::min(sizes.batch * sizes.queries, args.q_offsets ? rows : sizes.batch * rows);
  const std::int64_t heads = from_end(args.q, 2);
  expect_at_most("q", args.q, "rows over all heads",
                 (args.q_offsets ? rows + sizes.batch : rows * sizes.batch) * heads, kMaxRows);
  check_mask(args.mask, sizes, heads);
  if (is_all_padding(args)) sizes = {1, rows, sizes.keys, rows};
  sizes.span = reach_of(args.mask).span();
  sizes.partitions = args.partitions;

  call.variant = {
      .dtype = working_dtype(args),
      .q_dtype = args.q.dtype,
      .kv_dtype = args.k.dtype,
      .out_dtype = args.out.dtype,
      .heads = static_cast<int>(heads),
      .kv_heads = static_cast<int>(from_end(args.k, 2)),
      .depth = static_cast<int>(from_end(args.q, 1)),
      .value_depth = static_cast<int>(from_end(args.v, 1)),
      .page = args.page_table ? static_cast<int>(args.k.shape[1]) : 0,
      .softcap = args.softcap != 0,
      .any_scale = args.scale && !(*args.scale > 1e-30F && *args.scale < 1e30F),
      .unaligned = !(is_aligned(args.q) && is_aligned(args.k) && is_aligned(args.v) && is_aligned(args.out)),
      .mask = mask_digest(args.mask)};
  call.empty = sizes.total_queries == 0;
  return call;
}

}  // namespace hotforge::attention
