// Checks a call's arguments, and turns them into kernel parameters.
#include "framework/views.h"
#include "ops/append_kv/operation.h"

namespace hotforge::append {
namespace {

constexpr std::initializer_list<DType> kElements{DType::bf16, DType::f16, DType::f32, DType::e4m3};

// Checks k or q, and its offsets.
Tokens check_tokens(std::string_view name, const Tensor& rows, std::string_view offsets_name,
                    const Tensor& offsets, std::int64_t batch, std::int64_t depth) {
  expect_indices(offsets_name, offsets, batch + 1, "[B + 1]");
  offsets
      ? expect(name, rows, kElements, {kAnySize, kAnySize, depth}, "[total, heads, D] (as offsets are given)")
      : expect(name, rows, kElements, {batch, kAnySize, kAnySize, depth}, "[B, tokens, heads, D]");
  expect_rows(name, rows);
  if (from_end(rows, 1) < 1 || from_end(rows, 2) < 1)
    refuse("{} is {}; heads and depth must be at least 1", name, describe(rows));
  expect_at_most(name, rows, "columns", from_end(rows, 1), kMaxDepth);
  expect_at_most(name, rows, "heads", from_end(rows, 2), kMaxHeads);
  expect_at_most(name, rows, "rows in a sequence", from_end(rows, 3), kMaxRows);
  expect_at_most(name, rows, "rows", from_end(rows, 3) * (offsets ? 1 : batch), kMaxRows);
  expect_at_most(name, rows, "elements", elements(rows), kMaxElements);
  return {indices(offsets), static_cast<int>(from_end(rows, 3))};
}

// Requires the dtype and shape of `like`, but for the depth.
void expect_like(std::string_view name, const Tensor& tensor, const Tensor& like, std::int64_t depth,
                 std::string_view meaning) {
  const auto& s = like.shape;
  like.rank == 3 ? expect(name, tensor, {like.dtype}, {s[0], s[1], depth}, meaning)
                 : expect(name, tensor, {like.dtype}, {s[0], s[1], s[2], depth}, meaning);
  expect_rows(name, tensor);
}

void check_cache(const AppendKvArgs& args, Params& p) {
  const Tensor& cache = args.k_cache;
  const std::int64_t heads = from_end(args.k, 2);
  const std::int64_t depth = from_end(args.k, 1);
  if (int{bool(args.kv_offsets)} + int{bool(args.slot_table)} + int{bool(args.page_table)} > 1)
    refuse(
        "more than one of kv_offsets, slot_table and page_table is given; keep the one that describes the "
        "cache");
  if (cache && cache.dtype != args.k.dtype && cache.dtype != DType::e4m3)
    refuse("k is {}, and k_cache {}; pass k and v in the cache's dtype", to_string(args.k.dtype),
           to_string(cache.dtype));
  if (args.kv_offsets) {
    expect("k_cache", cache, {args.k.dtype, DType::e4m3}, {kAnySize, heads, depth},
           "[rows, Hkv, D] (as kv_offsets is given)");
  } else {
    const bool indexed = args.slot_table || args.page_table;
    expect("k_cache", cache, {args.k.dtype, DType::e4m3},
           {indexed ? kAnySize : p.batch, kAnySize, heads, depth},
           args.page_table ? "[pages, page, Hkv, D]"
           : indexed       ? "[slots, max_len, Hkv, D]"
                           : "[B, max_len, Hkv, D]");
  }
  expect_rows("k_cache", cache);
  expect_like("v_cache", args.v_cache, cache, from_end(args.v, 1), "k_cache's shape with v's depth");
  expect_at_most("k_cache", cache, "rows", from_end(cache, 3), kMaxRows);
  expect_at_most("k_cache", cache, "slots", cache.shape[0], kMaxRows);
  expect_indices("kv_offsets", args.kv_offsets, p.batch + 1, "[B + 1]");
  expect_indices("slot_table", args.slot_table, p.batch, "[B]");
  if (args.page_table) {
    expect("page_table", args.page_table, kIndices, {p.batch, kAnySize}, "[B, max_pages]");
    expect_rows("page_table", args.page_table);
  }
  for (const auto& [name, descale] :
       {std::pair{"k_descale", &args.k_descale}, {"v_descale", &args.v_descale}}) {
    if (*descale && args.k.dtype == DType::e4m3)
      refuse("{} is given, but k and v are e4m3 already; drop it", name);
    expect_descale(name, *descale, cache, p.batch);
  }
  p.k_cache = strided(cache);
  p.v_cache = strided(args.v_cache);
  p.k_descale = descale_of(args.k_descale);
  p.v_descale = descale_of(args.v_descale);
  p.kv_offsets = indices(args.kv_offsets);
  p.slot_table = indices(args.slot_table);
  p.page_table = indices(args.page_table);
  p.page_table_stride = args.page_table.strides[0];
  p.slots = static_cast<int>(cache.shape[0]);
  p.slot_rows = static_cast<int>(from_end(cache, 3));
  p.room = static_cast<int>(key_room(cache, args.page_table, kMaxRows));
}

// Returns the columns that rotate.
int check_rotary(const AppendKvArgs& args, Params& p) {
  const Tensor& cos = args.rotary_cos;
  expect_indices("rotary_positions", args.rotary_positions, p.batch, "[B]");
  if (!cos && !args.rotary_sin) return 0;
  expect("rotary_cos", cos, kFloats, {kAnySize, kAnySize}, "[positions, R / 2]");
  expect("rotary_sin", args.rotary_sin, {cos.dtype}, {cos.shape[0], cos.shape[1]}, "rotary_cos's shape");
  expect_rows("rotary_cos", cos);
  expect_rows("rotary_sin", args.rotary_sin);
  if (cos.shape[1] > from_end(args.k, 1) / 2)
    refuse("rotary_cos is {}, and k's depth is {}; pass at most half as many columns", describe(cos),
           from_end(args.k, 1));
  const auto table = [](const Tensor& angles) {
    return Strided{static_cast<char*>(angles.data), 0, angles.strides[0] * size_of(angles.dtype), 0};
  };
  p.cos = table(cos);
  p.sin = table(args.rotary_sin);
  p.positions = static_cast<int>(std::min<std::int64_t>(cos.shape[0], INT32_MAX));
  p.rotary_positions = indices(args.rotary_positions);
  p.interleaved = args.rotary_interleaved;
  return static_cast<int>(2 * cos.shape[1]);
}

void check_queries(const AppendKvArgs& args, Params& p) {
  if (!args.q) {
    if (args.q_out || args.q_offsets || args.out_q_lengths)
      refuse("q is absent; pass it, or drop q_out, q_offsets and out_q_lengths");
    return;
  }
  p.queries = check_tokens("q", args.q, "q_offsets", args.q_offsets, p.batch, from_end(args.k, 1));
  if (args.rotary_cos && !args.q_out)
    refuse("q_out is absent; pass one like q for the rotated queries, or q itself");
  if (args.q_out) expect_like("q_out", args.q_out, args.q, from_end(args.q, 1), "q's shape");
  p.q = strided(args.q);
  p.q_out = strided(args.q_out);
  p.q_same_position = args.q_same_position;
}

int* lengths_output(std::string_view name, const Tensor& lengths, std::int64_t batch) {
  if (!lengths) return nullptr;
  expect(name, lengths, {DType::i32}, {batch}, "[B]");
  expect_rows(name, lengths);
  return static_cast<int*>(lengths.data);
}

bool is_aligned(const AppendKvArgs& a) {
  return std::ranges::all_of(std::array{&a.k, &a.v, &a.k_cache, &a.v_cache, &a.rotary_cos, &a.rotary_sin,
                                        a.q_out ? &a.q : &a.q_out, &a.q_out},
                             [](const Tensor* tensor) {
                               return elements(*tensor) == 0 ||
                                      rows_aligned(*tensor, std::min(8 * size_of(tensor->dtype), 16));
                             });
}

}  // namespace

Call check(const AppendKvArgs& args) {
  Call call{};
  Params& p = call.params;
  expect("kv_lengths", args.kv_lengths, kIndices, {kAnySize}, "[B]");
  expect_rows("kv_lengths", args.kv_lengths);
  expect_at_most("kv_lengths", args.kv_lengths, "sequences", args.kv_lengths.shape[0], kMaxBatch);
  p.batch = static_cast<int>(args.kv_lengths.shape[0]);
  p.kv_lengths = indices(args.kv_lengths);
  p.keys = check_tokens("k", args.k, "new_key_offsets", args.new_key_offsets, p.batch, kAnySize);
  expect_like("v", args.v, args.k, kAnySize, "k's shape with depth Dv");
  check_tokens("v", args.v, "new_key_offsets", args.new_key_offsets, p.batch, kAnySize);
  p.k = strided(args.k);
  p.v = strided(args.v);
  check_cache(args, p);
  const int rotary = check_rotary(args, p);
  check_queries(args, p);
  p.out_lengths = lengths_output("out_lengths", args.out_lengths, p.batch);
  p.out_q_lengths = lengths_output("out_q_lengths", args.out_q_lengths, p.batch);

  call.variant = {.dtype = args.k.dtype,
                  .kv_dtype = args.k_cache.dtype,
                  .kv_heads = static_cast<int>(from_end(args.k, 2)),
                  .depth = static_cast<int>(from_end(args.k, 1)),
                  .value_depth = static_cast<int>(from_end(args.v, 1)),
                  .rotary = rotary,
                  .rotary_dtype = rotary != 0 ? args.rotary_cos.dtype : args.k.dtype,
                  .heads = args.q_out ? static_cast<int>(from_end(args.q, 2)) : 0,
                  .q_dtype = args.q_out ? args.q.dtype : args.k.dtype};
  call.variant.unaligned = !call.variant.has_whole_runs() || !is_aligned(args);
  call.empty = p.batch == 0;
  return call;
}

}  // namespace hotforge::append
