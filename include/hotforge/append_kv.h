// Writes new keys and values into a KV cache, with an optional rotary embedding.
#pragma once

#include "hotforge/plan.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// A sequence's new token i becomes its key kv_lengths[b] + i. A token with no place in the cache is dropped:
/// its sequence is full, or its length, slot or page is negative or outside the cache.
///
/// The caches and what locates them are as in AttentionArgs. Any strides are allowed but the last, which
/// is 1. Offsets, lengths and tables are int32 or uint32, live on the device, and are never read by the host.
struct AppendKvArgs {
  /// [B, S, Hkv, D], or [total, Hkv, D] with `new_key_offsets`: fp16, bf16, fp32 or e4m3.
  Tensor k;
  /// As `k`, with depth Dv.
  Tensor v;
  /// Dense: [B, max_len, Hkv, D]. With `kv_offsets`: [rows, Hkv, D]. With `slot_table`:
  /// [slots, max_len, Hkv, D]. With `page_table`: [pages, page, Hkv, D]. In k's dtype, or e4m3.
  Tensor k_cache;
  Tensor v_cache;
  /// [B]: how many keys each sequence has so far.
  Tensor kv_lengths;
  /// Optional int32 [B] output: how many it has afterwards, up to the first that was dropped.
  Tensor out_lengths;

  /// [B + 1]: where each sequence's tokens start in ragged `k` and `v`.
  Tensor new_key_offsets;
  /// [B + 1]: where each sequence's room starts in a ragged cache.
  Tensor kv_offsets;
  /// [B]: each sequence's slot.
  Tensor slot_table;
  /// [B, max_pages]: each sequence's pages.
  Tensor page_table;

  /// Optional fp32 [B, Hkv], for an e4m3 cache and wider `k` and `v`, which are divided by them. Either size
  /// may be 1, and a single value may be [1].
  Tensor k_descale;
  Tensor v_descale;

  /// Optional fp16, bf16 or fp32 [positions, R / 2]. They rotate the first R columns of `k` on its way into
  /// the cache. At a position outside them, those columns become NaN.
  Tensor rotary_cos;
  Tensor rotary_sin;
  /// Pairs columns 2i and 2i + 1, as GPT-J does. By default i pairs with i + R / 2, as in GPT-NeoX and Llama.
  bool rotary_interleaved = false;
  /// Optional [B]: the position of each sequence's first new token, in place of `kv_lengths`.
  Tensor rotary_positions;

  /// Optional [B, Sq, H, D], or [total, H, D] with `q_offsets`, in any of the dtypes of `k`.
  Tensor q;
  Tensor q_offsets;
  /// Gets `q`, rotated. It may be `q`, and is optional without `rotary_cos`. Rows of no sequence stay
  /// unwritten.
  Tensor q_out;
  /// Rotates all of a sequence's queries as its first one.
  bool q_same_position = false;
  /// Optional int32 [B] output: each sequence's queries, less one for each key that was dropped. As
  /// attention's `q_lengths`, it keeps the other queries at their positions.
  Tensor out_q_lengths;
};

using AppendKvPlan = PlanFor<AppendKvArgs>;

/// Appends on `stream`, in one launch. Compiles on first use.
HOTFORGE_API void append_kv(const AppendKvArgs& args, Stream stream = nullptr,
                            const CallOptions& options = {});

/// Chooses, compiles and loads the kernel that append_kv would run, and launches nothing.
HOTFORGE_API AppendKvPlan prepare(const AppendKvArgs& args, const CallOptions& options = {});

}  // namespace hotforge
