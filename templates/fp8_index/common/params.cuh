// What every indexer kernel is given, and which keys each token sees.
#pragma once

#include "templates/common/range.cuh"

namespace hotforge::indexer {

struct Sequence {
  int index;
  /// Among the tokens of all sequences.
  Range tokens;
  /// The row of its first key, if keys are not paged.
  int first_key;
  int keys;
};

/// Strides count elements. Keys that are not paged are one page that holds them all.
struct IndexParams {
  const void* q;
  const float* q_s;
  const void* k;
  const float* k_s;
  float* out;
  const int* token_offsets;
  const int* key_offsets;
  const int* page_table;
  const int* key_lengths;
  const int* key_starts;
  const int* key_ends;
  i64 q_token;
  i64 q_head;
  i64 q_s_token;
  i64 k_page;
  i64 k_row;
  i64 k_s_page;
  i64 out_token;
  i64 table_row;
  int batch;
  int tokens;
  /// Of each sequence, if there are no token offsets.
  int tokens_each;
  int heads;
  int depth;
  int pages;
  int page;
  /// The most keys that a sequence has room for.
  int capacity;
  int columns;
  /// A call may take several launches. These count its tokens that others take, which offsets include.
  int tokens_before;
  int tokens_after;
  bool causal;
  bool relative;
  bool fill;
  /// With `fill`: the rows of no sequence are filled too.
  bool fill_padding;

  /// Whatever the device's arrays hold, these keep every access inside its tensor.
  HF_INLINE int offset_of(int sequence) const {
    const int all = tokens_before + tokens + tokens_after;
    return (token_offsets != nullptr ? clamped(token_offsets[sequence], 0, all) : sequence * tokens_each) -
           tokens_before;
  }
  HF_INLINE int first_token(int sequence) const { return clamped(offset_of(sequence), 0, tokens); }

  HF_INLINE Sequence sequence(int index) const {
    const int end = offset_of(index + 1);
    Sequence s{index, {first_token(index), clamped(end, 0, tokens)}, 0, capacity};
    if (key_offsets != nullptr) {
      s.first_key = clamped(key_offsets[index], 0, capacity);
      s.keys = clamped(key_offsets[index + 1], s.first_key, capacity) - s.first_key;
    }
    if (key_lengths != nullptr) s.keys = clamped(key_lengths[index], 0, s.keys);
    // Only the tokens of later launches see the last keys.
    if (causal) s.keys -= clamped(end - tokens, 0, s.keys);
    return s;
  }

  HF_INLINE int table_entry(int sequence, int entry) const {
    return page_table[sequence * table_row + entry];
  }
  HF_INLINE int page_in_pool(int entry) const { return static_cast<int>(least<u32>(entry, pages - 1)); }
  HF_INLINE int page_at(int sequence, int entry) const { return page_in_pool(table_entry(sequence, entry)); }

  /// The keys that get a score in a token's row; {0, 0} if there are none.
  HF_INLINE Range visible(const Sequence& s, int token) const {
    const int begin = key_starts != nullptr ? clamped(key_starts[token], 0, capacity) : 0;
    int end = causal ? s.keys - (s.tokens.end - 1 - token) : s.keys;
    if (key_ends != nullptr) end = least(end, key_ends[token]);
    end = least(end, relative ? begin + columns : columns);
    return begin < end ? Range{begin, end} : Range{0, 0};
  }

  /// The column of the first of a token's visible keys.
  HF_INLINE int first_column(Range keys) const { return relative ? 0 : keys.begin; }
};

}  // namespace hotforge::indexer
