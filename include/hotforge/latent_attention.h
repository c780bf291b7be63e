// DeepSeek's multi-head latent attention, with the projections absorbed. All heads share one cache row for
// each token: the whole row is the key, and its first elements, the latent part, are the value.
#pragma once

#include <cstdint>
#include <optional>

#include "hotforge/plan.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// H is the heads, V the depth of the latent part (256 or 512), R that of the rotary part (a multiple of 16
/// up to 64), and D = V + R. Any strides are allowed but the last, which is 1; rows start on 16 bytes.
/// Offsets, lengths, tables and indices are int32 or uint32, live on the device, and are never read by the
/// host.
struct LatentAttentionArgs {
  /// fp16 or bf16 [B, Sq, H, D] or [tokens, H, D]. Without `q_offsets`, each of those tokens is a sequence.
  Tensor q;
  /// [pages, page, D] or [pages, page, 1, D], in q's dtype or e4m3. Or uint8 rows of 656 bytes: 512 e4m3
  /// values, an fp32 scale for each 128 of them, and 64 bf16 rotary values.
  Tensor cache;
  /// Required, as it comes from the model's depth before the projections were absorbed.
  std::optional<float> scale;
  /// As `q`, with depth V; in its dtype, or fp32.
  Tensor out;

  /// The rotary part of `q`, or of `cache`, where it lies apart. That tensor then has depth V.
  Tensor q_rotary;
  Tensor cache_rotary;
  /// Optional fp32 [1], for an e4m3 cache: what its values are multiplied by.
  Tensor descale;

  /// [B, max_pages]: each sequence's pages. Without it, sequence b has page b.
  Tensor page_table;
  /// [B]: how many keys each sequence has. Required with a page table.
  Tensor kv_lengths;
  /// [B + 1]: where each sequence's tokens start. Tokens of no sequence see no key.
  Tensor q_offsets;
  /// Whether a token sees only the keys up to its own. The last token is aligned with the last key.
  bool causal = true;
  /// Upper bounds on any one sequence's tokens and keys. They only choose the config.
  std::int64_t max_queries = 0;
  std::int64_t max_keys = 0;

  /// In place of all those: [B, Sq, k] or [tokens, k], the rows of the pool (page * page size + offset) that
  /// each token sees. An index outside the pool is skipped, and a repeated one counts twice.
  Tensor indices;
  /// Optional [B, Sq] or [tokens], with any strides: how many of each token's indices count.
  Tensor index_counts;

  /// Optional [H] in q's dtype or fp32: one more logit in each row's denominator, with no value row.
  Tensor sinks;
  /// Optional fp32 outputs, [B, H, Sq] or [H, tokens]: the log of the softmax denominator, and the top score.
  Tensor lse;
  Tensor max_scores;
  /// Gives each token the same bits whatever else is in the batch, and whatever has been tuned.
  bool batch_invariant = false;
};

using LatentAttentionPlan = PlanFor<LatentAttentionArgs>;

HOTFORGE_API void latent_attention(const LatentAttentionArgs& args, Stream stream = nullptr,
                                   const CallOptions& options = {});
HOTFORGE_API LatentAttentionPlan prepare(const LatentAttentionArgs& args, const CallOptions& options = {});

}  // namespace hotforge
