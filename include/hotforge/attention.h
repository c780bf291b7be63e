// Attention: softmax(scale * Q K^T + mask) V.
#pragma once

#include <cstdint>
#include <optional>

#include "hotforge/mask.h"
#include "hotforge/plan.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// B is the batch, H the query heads, Hkv the KV heads, D the depth and Dv that of V.
/// Any strides are allowed but the last, which is 1. Offsets, lengths and tables are int32 or uint32,
/// live on the device, and are never read by the host.
struct AttentionArgs {
  /// [B, Sq, H, D], or [total, H, D] with `q_offsets`.
  Tensor q;
  /// Dense: [B, Sk, Hkv, D]. With `kv_offsets`: [total, Hkv, D]. With `slot_table`: [slots, max_len, Hkv, D].
  /// With `page_table`: [pages, page, Hkv, D]. In q's dtype, or e4m3.
  Tensor k;
  /// As `k`, with depth Dv.
  Tensor v;
  /// As `q`, with depth Dv; fp16, bf16 or fp32.
  Tensor out;
  Mask mask;
  /// D^-0.5 by default.
  std::optional<float> scale;
  /// If positive, a score s becomes softcap * tanh(s / softcap) before the mask.
  float softcap = 0;
  /// Optional fp32 output, the log of the softmax denominator: [B, H, Sq], or [H, total] with `q_offsets`.
  Tensor lse;
  /// Optional [H] in q's dtype or fp32: one more logit in each row's denominator, with no value row.
  Tensor sinks;

  /// [B + 1]: where each sequence's queries start in a ragged `q`.
  Tensor q_offsets;
  /// [B]: how many queries each sequence has.
  Tensor q_lengths;
  /// [B + 1]: where each sequence's keys start in ragged `k` and `v`.
  Tensor kv_offsets;
  /// [B]: how many keys each sequence has. Required with a slot or page table.
  Tensor kv_lengths;
  /// [B]: each sequence's slot in a continuous-batching cache.
  Tensor slot_table;
  /// [B, max_pages]: each sequence's pages.
  Tensor page_table;
  /// Set if `kv_lengths` does not count the new tokens yet. Their keys must already be in the cache.
  bool lengths_exclude_new = false;
  /// [B + 1], for cross attention: offsets that count the new keys, in place of the query count.
  Tensor new_key_offsets;
  /// Puts the first query at position 0. By default the last query is aligned with the last key.
  bool top_left = false;

  /// Upper bounds on any one sequence's queries and keys (new tokens included). They only choose the config.
  /// 0 takes the bound that the shapes give.
  std::int64_t max_queries = 0;
  std::int64_t max_keys = 0;

  /// Optional fp32 [B, Hkv], for e4m3 `k` and `v`: what their values are multiplied by. Either size may be 1,
  /// either stride 0, and a single value may be [1].
  Tensor k_descale;
  Tensor v_descale;
  /// The same for an e4m3 q, which needs e4m3 k and v. It too has a value for each KV head.
  Tensor q_descale;
  /// The most parts that a sequence's keys are cut into, to run side by side. 1 never cuts; 0 is automatic.
  int partitions = 0;
  /// Gives each sequence the same bits whatever else is in the batch, and whatever has been tuned.
  /// It fixes the cuts, so `partitions` must be 0.
  bool batch_invariant = false;

  /// Writes zeros to the rows of `out` that are no sequence's queries: those past a length or outside the
  /// offsets. By default they stay unwritten.
  bool fill_out = false;
  /// The same for `lse`, with -inf.
  bool fill_lse = false;
};

using AttentionPlan = PlanFor<AttentionArgs>;

/// Runs attention on `stream`, with the fastest kernel family that applies. Compiles on first use.
HOTFORGE_API void flash_attention(const AttentionArgs& args, Stream stream = nullptr,
                                  const CallOptions& options = {});

/// Chooses, compiles and loads the kernel that flash_attention would run, and launches nothing.
HOTFORGE_API AttentionPlan prepare(const AttentionArgs& args, const CallOptions& options = {});

/// flash_attention held to Hopper's kernels, FA3 and split-K decode: where they do not apply, an error that
/// says why.
HOTFORGE_API void mha_sm90(const AttentionArgs& args, Stream stream = nullptr,
                           const CallOptions& options = {});

/// Two attention results over disjoint keys. Values are [B, S, H, Dv] or [total, H, Dv], all of one dtype;
/// LSEs are fp32 [B, H, S] or [H, total].
struct MergeArgs {
  Tensor a;
  Tensor a_lse;
  Tensor b;
  Tensor b_lse;
  /// May be `a` or `b`.
  Tensor out;
  /// Optional; may be `a_lse` or `b_lse`.
  Tensor out_lse;
};

using MergePlan = PlanFor<MergeArgs>;

/// Writes the result that attention over both sets of keys would give.
HOTFORGE_API void merge_attention(const MergeArgs& args, Stream stream = nullptr,
                                  const CallOptions& options = {});
HOTFORGE_API MergePlan prepare(const MergeArgs& args, const CallOptions& options = {});

}  // namespace hotforge
