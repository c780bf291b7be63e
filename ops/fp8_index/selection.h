// fp8_index with top_k: as many tokens as the workspace holds are scored and then selected from, in turn.
#pragma once

#include "ops/fp8_index/operation.h"
#include "templates/fp8_index/top_k/params.cuh"

namespace hotforge::indexer {

/// For each family's `source` and `load`. Without top_k, they change nothing.
void write_selection(const IndexProblem& problem, const Gpu& gpu, const Config& config, SourceWriter& writer);
Launch<Call> with_selection(const IndexProblem& problem, const Gpu& gpu, const driver::Module& module,
                            Launch<Call> scoring);

/// Each turn's parameters, for both kernels. Refuses a call of which one token's scores do not fit.
void for_each_turn(const Call& call, std::span<float> scratch, const auto& visit) {
  const IndexParams& all = call.params;
  const i64 stride = round_up(std::max(all.columns, 1), 32);
  const i64 fitting = std::ssize(scratch) / stride;
  if (fitting == 0) {
    refuse(
        "a token may see {} keys, but the plan has room for {} scores; prepare another plan, or pass "
        "max_num_keys",
        all.columns, scratch.size());
  }
  const auto each = static_cast<int>(ceil_div<i64>(all.tokens, ceil_div<i64>(all.tokens, fitting)));
  for (int first = 0; first < all.tokens; first += each) {
    SelectionParams turn{all,
                         call.top.out + first * call.top.out_token,
                         call.top.out_token,
                         std::min(each, all.tokens - first),
                         call.top.k,
                         call.top.relative,
                         call.top.pool_rows};
    IndexParams& p = turn.index;
    p.q = static_cast<const std::byte*>(all.q) + first * all.q_token * size_of(call.variant.dtype);
    p.q_s += first * all.q_s_token;
    if (p.key_starts != nullptr) p.key_starts += first;
    if (p.key_ends != nullptr) p.key_ends += first;
    p.tokens = turn.rows;
    p.tokens_before = first;
    p.tokens_after = all.tokens - first - turn.rows;
    p.out = scratch.data();
    p.out_token = stride;
    visit(turn);
  }
}

}  // namespace hotforge::indexer
