// What the top-k kernel is given after an indexer kernel has scored some tokens into the workspace.
#pragma once

#include "templates/fp8_index/common/schedule.cuh"
#include "templates/top_k/params.cuh"

namespace hotforge::indexer {

struct SelectionParams {
  /// Its scores are relative.
  IndexParams index;
  int* out;
  i64 out_token;
  int rows;
  int k;
  bool relative;
  bool pool_rows;

  HF_INLINE topk::Row guess(int token) const {
    return {index.out + token * index.out_token, index.columns, nullptr};
  }

  HF_INLINE topk::Row row(int token) const {
    const Sequence s = sequence_at(index, {1, 1}, token);
    const Range keys = s.tokens.holds(token) ? index.visible(s, token) : Range{0, 0};
    topk::Row result{index.out + token * index.out_token, keys.size(), out + token * out_token};
    if (pool_rows || !relative) result.offset = keys.begin;
    if (pool_rows) {
      result.page = index.page;
      result.table_width = index.capacity / index.page;
      result.table = index.page_table + s.index * index.table_row;
    }
    return result;
  }
};

}  // namespace hotforge::indexer
