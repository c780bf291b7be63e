// Checks latent attention's arguments, and turns them into the kernels' parameters.
#include <cmath>

#include "framework/views.h"
#include "ops/latent_attention/operation.h"

namespace hotforge::latent {
namespace {

using Args = LatentAttentionArgs;

void expect_aligned(std::string_view name, const Tensor& tensor) {
  expect_rows(name, tensor);
  if (!rows_aligned(tensor, 16))
    refuse("{} is {}, whose rows do not all start on 16 bytes; make it contiguous", name, describe(tensor));
}

// For a tensor with another's shape, but for its last dimension.
void expect_beside(std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                   const Tensor& other, std::string_view meaning) {
  const auto& shape = other.shape;
  if (other.rank == 4) {
    expect(name, tensor, dtypes, {shape[0], shape[1], shape[2], kAnySize}, meaning);
  } else {
    expect(name, tensor, dtypes, {shape[0], shape[1], kAnySize}, meaning);
  }
  expect_aligned(name, tensor);
}

// For a tensor that starts with q's dimensions of tokens. Tokens that are each a sequence go along `outer`.
Strided by_token(const Tensor& tensor, const Args& args) {
  if (!tensor) return {};
  const int lead = args.q.rank - 2;
  const auto stride = [&](int i) { return i < tensor.rank ? tensor.strides[i] * size_of(tensor.dtype) : 0; };
  auto* const data = static_cast<char*>(tensor.data);
  if (lead == 2) return {data, stride(0), stride(1), stride(2)};
  return args.q_offsets ? Strided{data, 0, stride(0), stride(1)} : Strided{data, stride(0), 0, stride(1)};
}

// For a tensor whose first two dimensions are the only ones that pick a row.
Strided by_rows(const Tensor& tensor) {
  if (!tensor) return {};
  const i64 size = size_of(tensor.dtype);
  return {static_cast<char*>(tensor.data), tensor.strides[0] * size, tensor.strides[1] * size, 0};
}

SplitRows split(const Strided& latent, const Strided& rotary, int rotary_at) {
  if (rotary.data != nullptr) return {latent, rotary};
  return {latent, {latent.data + rotary_at, latent.outer, latent.row, latent.head}};
}

Strided check_statistic(std::string_view name, const Tensor& tensor, const Args& args) {
  if (!tensor) return {};
  const Tensor& q = args.q;
  if (q.rank == 4) {
    expect(name, tensor, {DType::f32}, {q.shape[0], q.shape[2], q.shape[1]}, "[B, H, Sq]");
  } else {
    expect(name, tensor, {DType::f32}, {q.shape[1], q.shape[0]}, "[H, tokens]");
  }
  Strided view = strided_lse(tensor);
  if (q.rank == 3 && !args.q_offsets) std::swap(view.outer, view.row);
  return view;
}

void check_queries(const Args& args, Call& call) {
  const Tensor& q = args.q;
  if (q.rank == 4 && !args.q_offsets) {
    expect("q", q, {DType::bf16, DType::f16}, {kAnySize, kAnySize, kAnySize, kAnySize}, "[B, Sq, H, D]");
  } else {
    expect("q", q, {DType::bf16, DType::f16}, {kAnySize, kAnySize, kAnySize},
           "[tokens, H, D], or without q_offsets [B, Sq, H, D]");
  }
  expect_aligned("q", q);
  if (args.q_rotary) expect_beside("q_rotary", args.q_rotary, {q.dtype}, q, "as q, with depth R");
  expect_beside("out", args.out, {q.dtype, DType::f32}, q, "as q, with depth V");
  const std::int64_t heads = from_end(q, 2);
  if (heads < 1 || heads > kMaxHeads)
    refuse("q is {}, with {} heads; pass 1 to {}", describe(q), heads, kMaxHeads);
  call.tokens = q.shape[0] * (q.rank == 4 ? q.shape[1] : 1);
  expect_at_most("q", q, "rows over all heads", call.tokens * heads, kMaxRows);

  const auto small = [](std::int64_t size) {
    return static_cast<int>(std::min<std::int64_t>(size, kMaxKeys - 1));
  };
  Variant& v = call.variant;
  v = {.dtype = q.dtype,
       .kv_dtype = args.cache.dtype,
       .out_dtype = args.out.dtype,
       .heads = static_cast<int>(heads),
       .depth = small(from_end(q, 1)) + (args.q_rotary ? small(from_end(args.q_rotary, 1)) : 0),
       .value_depth = small(from_end(args.out, 1)),
       .sparse = bool(args.indices)};
  check_depths(v.depth, v.value_depth);
  if (args.q_rotary && from_end(q, 1) != v.value_depth)
    refuse("q is {} beside q_rotary; pass the latent part alone, of depth {}", describe(q), v.value_depth);

  Params& p = call.params;
  p.q = split(by_token(q, args), by_token(args.q_rotary, args), 2 * v.value_depth);
  p.out = by_token(args.out, args);
  p.lse = check_statistic("lse", args.lse, args);
  p.max_scores = check_statistic("max_scores", args.max_scores, args);
  p.tokens =
      Divisor::of(q.rank == 4 || args.q_offsets ? std::clamp<std::int64_t>(from_end(q, 3), 1, kMaxRows) : 1);
}

void check_cache(const Args& args, Call& call) {
  const Tensor& cache = args.cache;
  Variant& v = call.variant;
  const std::initializer_list<DType> dtypes{v.dtype, DType::e4m3, DType::u8};
  if (cache.rank == 4) {
    expect("cache", cache, dtypes, {kAnySize, kAnySize, 1, kAnySize}, "[pages, page, 1, D]");
  } else {
    expect("cache", cache, dtypes, {kAnySize, kAnySize, kAnySize}, "[pages, page, D]");
  }
  // FlashMLA's callers give such rows either dtype.
  if (cache.dtype == DType::e4m3 && from_end(cache, 1) == kScaledRowBytes) v.kv_dtype = DType::u8;
  if (v.scaled() && (v.depth != 576 || v.value_depth != 512 || args.cache_rotary ||
                     from_end(cache, 1) != kScaledRowBytes)) {
    refuse(
        "cache is {}; bytes must be rows of {}, for a q of depth 576 and no cache_rotary. View plain e4m3 "
        "values as e4m3",
        describe(cache), kScaledRowBytes);
  }
  if (const int wanted = args.cache_rotary ? v.value_depth : v.columns(); from_end(cache, 1) != wanted)
    refuse("cache is {}; for this q and out its rows must have {} elements", describe(cache), wanted);
  expect_aligned("cache", cache);
  if (args.cache_rotary) {
    expect_beside("cache_rotary", args.cache_rotary, {cache.dtype}, cache, "as cache, with depth R");
    if (from_end(args.cache_rotary, 1) != v.depth - v.value_depth)
      refuse("cache_rotary is {}; q's rotary part has depth {}", describe(args.cache_rotary),
             v.depth - v.value_depth);
  }
  expect_at_most("cache", cache, "rows", cache.shape[0] * cache.shape[1], std::int64_t{1} << 31);
  if (args.descale) {
    if (v.kv_dtype != DType::e4m3) refuse("descale is given, but cache is {}; drop it", describe(cache));
    expect("descale", args.descale, {DType::f32}, {1}, "[1]");
  }

  Params& p = call.params;
  p.cache = split(by_rows(cache), by_rows(args.cache_rotary),
                  v.scaled() ? kScaledRotaryAt : v.value_depth * size_of(v.kv_dtype));
  p.descale = args.descale ? static_cast<const float*>(args.descale.data) : nullptr;
  p.page = Divisor::of(std::clamp<std::int64_t>(cache.shape[1], 1, std::int64_t{1} << 31));
  p.pages = cache.shape[1] == 0 ? 0 : cache.shape[0];
}

void check_indices(const Args& args, Call& call) {
  if (args.page_table || args.kv_lengths || args.q_offsets)
    refuse("indices name rows of the whole pool; drop page_table, kv_lengths and q_offsets");
  const auto& shape = args.q.shape;
  if (args.q.rank == 4) {
    expect("indices", args.indices, kIndices, {shape[0], shape[1], kAnySize}, "[B, Sq, k]");
    if (args.index_counts)
      expect("index_counts", args.index_counts, kIndices, {shape[0], shape[1]}, "[B, Sq]");
  } else {
    expect("indices", args.indices, kIndices, {shape[0], kAnySize}, "[tokens, k]");
    if (args.index_counts) expect("index_counts", args.index_counts, kIndices, {shape[0]}, "[tokens]");
  }
  expect_rows("indices", args.indices);
  const std::int64_t k = from_end(args.indices, 1);
  expect_at_most("indices", args.indices, "for each token", k, kMaxKeys);
  call.sizes = {call.tokens, 1, k};
  Params& p = call.params;
  p.table = by_token(args.indices, args);
  p.lengths = by_token(args.index_counts, args);
  p.most_keys = static_cast<int>(k);
}

void check_sequences(const Args& args, Call& call) {
  if (args.index_counts) refuse("index_counts is given without indices; pass kv_lengths, or indices too");
  const std::int64_t batch = args.q_offsets ? batch_of_offsets("q_offsets", args.q_offsets) : args.q.shape[0];
  expect_indices("kv_lengths", args.kv_lengths, batch, "[B]");
  std::int64_t pages = 1;
  if (args.page_table) {
    if (!args.kv_lengths) refuse("page_table is given without kv_lengths; pass each sequence's keys too");
    expect("page_table", args.page_table, kIndices, {batch, kAnySize}, "[B, max_pages]");
    expect_rows("page_table", args.page_table);
    pages = std::min<std::int64_t>(args.page_table.shape[1], kMaxKeys);
  } else if (args.cache.shape[0] < batch) {
    refuse("cache is {}, for {} sequences; pass page_table or indices", describe(args.cache), batch);
  }
  Params& p = call.params;
  p.most_keys = static_cast<int>(std::min<std::int64_t>(pages * args.cache.shape[1], kMaxKeys));
  p.table = by_rows(args.page_table);
  p.lengths = by_rows(args.kv_lengths);
  p.q_offsets = indices(args.q_offsets);
  const auto bound = [](std::int64_t given, std::int64_t room) {
    return given > 0 ? std::min(given, room) : room;
  };
  call.sizes = {batch, args.q_offsets ? bound(args.max_queries, p.tokens.value) : p.tokens.value,
                bound(args.max_keys, p.most_keys)};
}

}  // namespace

void check_depths(int depth, int value_depth) {
  const int rotary = depth - value_depth;
  if ((value_depth != 256 && value_depth != 512) || rotary < 0 || rotary > 64 || rotary % 16 != 0) {
    refuse(
        "depth is {} and v_depth {}; v_depth, the output's depth, is 256 or 512, and q has 0, 16, 32, 48 or "
        "64 more",
        depth, value_depth);
  }
}

Call check(const Args& args) {
  Call call{args};
  check_queries(args, call);
  check_cache(args, call);
  args.indices ? check_indices(args, call) : check_sequences(args, call);
  expect_at_most("q", args.q, "sequences", call.sizes.batch, kMaxSequences);
  if (!args.scale) refuse("scale is absent; pass the model's, such as 192 ** -0.5 for DeepSeek V3's heads");
  if (!(std::abs(*args.scale) <= 1e30F)) refuse("scale is {}; pass a finite number", *args.scale);
  if (args.max_queries < 0 || args.max_keys < 0)
    refuse("max_queries is {} and max_keys {}; pass 0 or more", args.max_queries, args.max_keys);
  if (args.sinks) {
    expect("sinks", args.sinks, {args.q.dtype, DType::f32}, {call.variant.heads}, "[H]");
    expect_rows("sinks", args.sinks);
  }

  Params& p = call.params;
  p.sequences = static_cast<int>(call.sizes.batch) + (args.q_offsets ? 2 : 0);
  p.scale = *args.scale;
  p.causal = args.causal;
  p.sinks = args.sinks ? args.sinks.data : nullptr;
  p.sinks_are_fp32 = args.sinks.dtype == DType::f32;
  call.empty = call.tokens == 0;
  return call;
}

}  // namespace hotforge::latent
