// DeepSeek's lightning indexer: a score for each query token and key.
#pragma once

#include <cstdint>

#include "hotforge/plan.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// out[t, j] = k_s[j] * sum over h of q_s[t, h] * max(dot(q[t, h], k[j]), 0), where j counts the keys of
/// token t's own sequence.
///
/// T is the query tokens of all sequences, B the batch, H the heads, D the depth and N the keys of all
/// sequences. Any strides are allowed but the last, which is 1. Offsets, lengths, ranges and tables are
/// int32 or uint32, live on the device, and are never read by the host.
struct Fp8IndexArgs {
  /// [T, H, D]: e4m3, or on the scalar kernel fp16 or bf16.
  Tensor q;
  /// fp32 [T, H].
  Tensor q_s;
  /// [N, D] or [N, 1, D] in q's dtype. With `page_table`: [pages, page, D], or the packed uint8
  /// [pages, page, 1, D + 4] in which a page holds page * D e4m3 bytes and then its fp32 scales.
  Tensor k;
  /// fp32 [N], or [pages, page] with `page_table`. Absent with packed pages.
  Tensor k_s;
  /// fp32 [T, columns]. Keys past the last column are not scored. With `top_k`: int32 [T, top_k].
  Tensor out;

  /// [B + 1]: where each sequence's tokens start. Without it, the sequences share the tokens equally.
  Tensor valid_length;
  /// [B + 1]: where each sequence's keys start. Without it or a page table, there is one sequence.
  Tensor cache_row_offsets;
  /// [B, max_pages]: each sequence's pages.
  Tensor page_table;
  /// [B]: how many keys each sequence has. A page table needs this, or `key_ends` and no `causal`.
  Tensor key_lengths;

  /// A sequence's last token sees all of its keys, and each earlier token one key fewer.
  bool causal = false;
  /// [T], each optional: token t sees only the keys from key_starts[t] up to, but without, key_ends[t].
  Tensor key_starts;
  Tensor key_ends;
  /// Puts key j in column j - key_starts[t].
  bool relative = false;
  /// Writes -inf to the columns of a token's row that get no score. By default they stay unwritten.
  bool fill = false;

  /// Upper bounds on any one sequence's tokens and keys. They only choose the config.
  /// 0 takes the bound that the shapes give.
  std::int64_t max_seq_len = 0;
  std::int64_t max_num_keys = 0;

  /// As `fill`, and also in the rows of tokens that belong to no sequence, so that all of `out` is written.
  bool fill_all = false;

  /// From 1 to 4096: `out` gets the columns of each token's best scores in their place, as top_k gives them.
  /// All of it is written. The scores pass through a workspace of at most 256 MiB, and a token's keys after
  /// its first `max_num_keys` are not scored.
  int top_k = 0;
  /// With `top_k` and `page_table`: keys are named by their rows of the pool, page * page size + offset.
  bool pool_rows = false;
};

using Fp8IndexPlan = PlanFor<Fp8IndexArgs>;

/// Scores on `stream`, in one launch, or with `top_k` in two for each turn. Compiles on first use.
HOTFORGE_API void fp8_index(const Fp8IndexArgs& args, Stream stream = nullptr,
                            const CallOptions& options = {});

/// Chooses, compiles and loads the kernel that fp8_index would run, and launches nothing.
HOTFORGE_API Fp8IndexPlan prepare(const Fp8IndexArgs& args, const CallOptions& options = {});

}  // namespace hotforge
