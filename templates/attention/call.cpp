#include "templates/attention/call.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/overlap.h"
#include "base/tensor.h"
#include "templates/attention/mask_expression.h"

namespace hotforge::attention {
namespace {

std::int64_t from_end(const Tensor& tensor, int index) { return tensor.shape[tensor.rank - index]; }

void expect_at_most(std::string_view name, const Tensor& tensor, std::string_view what, std::int64_t value,
                    std::int64_t limit) {
  if (value > limit) {
    refuse("{} is {}, with {} {}; the limit is {}, so split the call", name, hotforge::describe(tensor),
           value, what, limit);
  }
}

void expect_indices(std::string_view name, const Tensor& tensor, std::int64_t count,
                    std::string_view meaning) {
  if (!tensor) return;
  expect(name, tensor, kIndices, {count}, meaning);
  expect_rows(name, tensor);
}

// Checks q, out and lse, and returns the batch size.
std::int64_t check_queries(const AttentionArgs& args) {
  const Tensor& q = args.q;
  std::int64_t batch = q.shape[0];
  if (args.q_offsets) {
    expect("q", q, kFloats, {kAnySize, kAnySize, kAnySize}, "[total, H, D] (as q_offsets is given)");
    expect_indices("q_offsets", args.q_offsets, std::max<std::int64_t>(args.q_offsets.shape[0], 1),
                   "[B + 1]");
    batch = args.q_offsets.shape[0] - 1;
  } else {
    expect("q", q, kFloats, {kAnySize, kAnySize, kAnySize, kAnySize}, "[B, Sq, H, D] (or give q_offsets)");
  }
  expect_rows("q", q);
  if (from_end(q, 1) < 1 || from_end(q, 2) < 1)
    refuse("q is {}; heads and depth must be at least 1", hotforge::describe(q));
  expect_at_most("q", q, "columns", from_end(q, 1), kMaxDepth);
  expect_at_most("q", q, "heads", from_end(q, 2), kMaxHeads);
  expect_at_most("q", q, "rows", from_end(q, 3), kMaxLength);
  expect_at_most("q", q, "sequences", batch, kMaxBatch);
  expect_indices("q_lengths", args.q_lengths, batch, "[B]");
  return batch;
}

// Checks k, v and what locates them, and returns how many keys a sequence has room for.
std::int64_t check_keys(const AttentionArgs& args, std::int64_t batch) {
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
  if (from_end(args.v, 1) < 1) refuse("v is {}; its depth must be at least 1", hotforge::describe(args.v));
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
  if (cached && k.shape[0] == 0) return 0;
  if (!args.page_table) return from_end(k, 3);
  expect("page_table", args.page_table, kIndices, {batch, kAnySize}, "[B, max_pages]");
  expect_rows("page_table", args.page_table);
  if (k.shape[1] < 1) refuse("k is {}; a page holds at least 1 key", hotforge::describe(k));
  return std::min<std::int64_t>(std::min<std::int64_t>(args.page_table.shape[1], kMaxLength) * k.shape[1],
                                kMaxLength);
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
  expect_distinct("out", args.out);
  expect_distinct("lse", args.lse);
}

void check_descale(std::string_view name, const Tensor& descale, const Tensor& k, std::int64_t batch) {
  if (!descale) return;
  if (k.dtype != DType::e4m3)
    refuse("{} is given, but k and v are {}, not e4m3; drop it", name, to_string(k.dtype));
  if (descale.rank == 1 && descale.shape[0] == 1) return expect(name, descale, {DType::f32}, {1}, "[1]");
  expect(name, descale, {DType::f32},
         {descale.shape[0] == 1 ? 1 : batch, descale.shape[1] == 1 ? 1 : from_end(k, 2)}, "[B, Hkv]");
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
    expect("sinks", args.sinks, {args.q.dtype, DType::f32}, {from_end(args.q, 2)}, "[H]");
    expect_rows("sinks", args.sinks);
  }
}

// There are rows to fill, but no sequence. Kernels need one, so one with no queries stands in.
bool is_all_padding(const AttentionArgs& args) {
  return args.q_offsets && args.q_offsets.shape[0] == 1 && (args.fill_out || args.fill_lse);
}

void check_overlap(const AttentionArgs& args) {
  const Written out("out", args.out);
  const Written lse("lse", args.lse);
  for_each_tensor(args, [&](std::string_view name, const Tensor& tensor) {
    out.expect_apart(name, tensor);
    lse.expect_apart(name, tensor);
  });
}

bool is_aligned(const Tensor& tensor) {
  return from_end(tensor, 1) * size_of(tensor.dtype) % 16 == 0 &&
         (elements(tensor) == 0 || rows_aligned(tensor, 16));
}

const u32* indices(const Tensor& tensor) { return tensor ? static_cast<const u32*>(tensor.data) : nullptr; }

Descale descale_of(const Tensor& tensor) {
  if (!tensor) return {};
  const auto stride = [&](int i) { return i >= tensor.rank || tensor.shape[i] == 1 ? 0 : tensor.strides[i]; };
  return {static_cast<const float*>(tensor.data), stride(0), stride(1)};
}

}  // namespace

std::string describe(const Variant& v) {
  std::string text = fmt::format("{} heads={}/{} depth={}", to_string(v.dtype), v.heads, v.kv_heads, v.depth);
  if (v.value_depth != v.depth) text += fmt::format(" v_depth={}", v.value_depth);
  if (v.out_dtype != v.dtype) text += fmt::format(" out={}", to_string(v.out_dtype));
  if (v.e4m3_kv) text += " kv=e4m3";
  if (v.page != 0) text += fmt::format(" page={}", v.page);
  if (v.softcap) text += " softcap";
  if (v.any_scale) text += " any_scale";
  if (!v.aligned) text += " unaligned";
  if (v.batch_invariant) text += " batch_invariant";
  return text;
}

Call check_call(const AttentionArgs& args) {
  Call call;
  Sizes& sizes = call.sizes;
  sizes.batch = check_queries(args);
  const std::int64_t key_room = check_keys(args, sizes.batch);
  check_outputs(args);
  check_scalars(args);
  check_descale("k_descale", args.k_descale, args.k, sizes.batch);
  check_descale("v_descale", args.v_descale, args.k, sizes.batch);

  const std::int64_t rows = call.query_room = from_end(args.q, 3);
  sizes.queries = args.max_queries > 0 ? std::min(args.max_queries, rows) : rows;
  sizes.keys = args.max_keys > 0 ? std::min(args.max_keys, key_room) : key_room;
  sizes.total_queries = std::min(sizes.batch * sizes.queries, args.q_offsets ? rows : sizes.batch * rows);
  const std::int64_t heads = from_end(args.q, 2);
  expect_at_most("q", args.q, "rows over all heads",
                 (args.q_offsets ? rows + sizes.batch : rows * sizes.batch) * heads, kMaxRows);
  check_mask(args.mask, sizes, heads);
  if (is_all_padding(args)) sizes = {1, rows, sizes.keys, rows};

  call.variant = {
      .dtype = args.q.dtype,
      .out_dtype = args.out.dtype,
      .heads = static_cast<int>(heads),
      .kv_heads = static_cast<int>(from_end(args.k, 2)),
      .depth = static_cast<int>(from_end(args.q, 1)),
      .value_depth = static_cast<int>(from_end(args.v, 1)),
      .page = args.page_table ? static_cast<int>(args.k.shape[1]) : 0,
      .softcap = args.softcap != 0,
      .any_scale = args.scale && !is_ordinary_scale(*args.scale),
      .aligned = is_aligned(args.q) && is_aligned(args.k) && is_aligned(args.v) && is_aligned(args.out),
      .mask = mask_digest(args.mask),
      .e4m3_kv = args.k.dtype == DType::e4m3,
      .batch_invariant = args.batch_invariant};
  return call;
}

Call check_call(const AttentionArgs& args, const Variant& compiled) {
  Call call = check_call(args);
  call.variant.prompts_only = compiled.prompts_only;
  // A kernel that assumes less than the call offers can run it.
  Variant relaxed = call.variant;
  relaxed.any_scale |= compiled.any_scale;
  relaxed.aligned &= compiled.aligned;
  if (relaxed.mask != compiled.mask) {
    refuse("mask is {}, which is not the kind that the plan was prepared for; prepare another plan",
           mask_text(args.mask));
  }
  if (relaxed != compiled) {
    refuse("the arguments are \"{}\" but the plan is for \"{}\"; prepare another plan",
           describe(call.variant), describe(compiled));
  }
  check_overlap(args);
  return call;
}

Strided strided(const Tensor& tensor) {
  const i64 size = size_of(tensor.dtype);
  const std::int64_t* const strides = tensor.strides.data() + tensor.rank - 3;
  return {static_cast<char*>(tensor.data), tensor.rank == 4 ? tensor.strides[0] * size : 0, strides[0] * size,
          strides[1] * size};
}

Strided strided_lse(const Tensor& lse) {
  if (!lse) return {};
  const std::int64_t* const strides = lse.strides.data() + lse.rank - 2;
  return {static_cast<char*>(lse.data), lse.rank == 3 ? lse.strides[0] * 4 : 0, strides[1] * 4,
          strides[0] * 4};
}

void fill_params(const AttentionArgs& args, const Call& call, AttentionParams& p) {
  p.q = strided(args.q);
  p.k = strided(args.k);
  p.v = strided(args.v);
  p.out = strided(args.out);
  p.lse = strided_lse(args.lse);
  p.sinks = args.sinks ? args.sinks.data : nullptr;
  p.k_descale = descale_of(args.k_descale);
  p.v_descale = descale_of(args.v_descale);
  p.q_offsets = indices(args.q_offsets);
  p.q_lengths = indices(args.q_lengths);
  p.kv_offsets = indices(args.kv_offsets);
  p.kv_lengths = indices(args.kv_lengths);
  p.new_key_offsets = indices(args.new_key_offsets);
  p.slot_table = indices(args.slot_table);
  p.page_table = indices(args.page_table);
  p.page_table_stride = args.page_table.strides[0];
  p.batch = static_cast<int>(call.sizes.batch);
  p.q_rows = static_cast<int>(from_end(args.q, 3));
  p.kv_slots = args.kv_offsets ? 1 : static_cast<int>(args.k.shape[0]);
  const std::int64_t pages =
      args.page_table ? std::min<std::int64_t>(args.page_table.shape[1], kMaxLength) : 1;
  p.kv_rows =
      p.kv_slots == 0 ? 0 : static_cast<int>(std::min<std::int64_t>(pages * from_end(args.k, 3), kMaxLength));
  p.fewest_queries = call.variant.prompts_only ? kDecodeQueries + 1 : 0;
  p.scale = args.scale ? *args.scale : 1.0F / std::sqrt(static_cast<float>(call.variant.depth));
  p.softcap = args.softcap;
  p.sinks_are_fp32 = args.sinks.dtype == DType::f32;
  p.lengths_exclude_new = args.lengths_exclude_new;
  p.top_left = args.top_left;
  const bool padded = args.q_offsets || args.q_lengths;
  p.fill_out = padded && args.fill_out;
  p.fill_lse = padded && args.fill_lse && args.lse;
  if (is_all_padding(args)) {
    p.q_offsets = p.q_lengths = p.kv_offsets = p.kv_lengths = p.new_key_offsets = p.slot_table = nullptr;
    p.k_descale = p.v_descale = {};
    p.fewest_queries = kMaxLength + 1;
  }
  fill_mask_words(args.mask, p.mask);
}

}  // namespace hotforge::attention
