// What every attention kernel is given, and how it finds a sequence's queries and keys in it.
#pragma once

#include "templates/common/strided.cuh"

namespace hotforge::attention {

/// The most queries or keys in one sequence. It leaves room to add a window to a position in 32 bits.
constexpr int kMaxLength = 1 << 29;
/// Room for the run-time values of the largest mask: five tensors and a functor with every field.
constexpr int kMaskWords = 46;

/// Absent arguments are null. Ragged tensors have an outer stride of 0.
struct AttentionParams {
  Strided q;
  Strided k;
  Strided v;
  Strided out;
  Strided lse;
  const void* sinks;
  Descale q_descale;
  Descale k_descale;
  Descale v_descale;
  const u32* q_offsets;
  const u32* q_lengths;
  const u32* kv_offsets;
  const u32* kv_lengths;
  const u32* new_key_offsets;
  const u32* slot_table;
  const u32* page_table;
  i64 page_table_stride;
  int batch;
  /// The rows that Q has room for, and that K has: for each sequence, or in all when ragged.
  int q_rows;
  int kv_rows;
  /// K's outer size.
  int kv_slots;
  /// Sequences with fewer queries count as having none.
  int fewest_queries;
  float scale;
  /// Times log2(e). As a constant, it needs no load and no register in a main loop.
  float scale_log2;
  float softcap;
  bool sinks_are_fp32;
  bool lengths_exclude_new;
  bool top_left;
  /// Set only where there can be padding.
  bool fill_out;
  bool fill_lse;
  u64 mask[kMaskWords];
};

struct Sequence {
  int queries;
  int keys;
  /// The first query's position.
  int start;
  /// The first query's row in Q.
  int q_row;
  /// Where key 0 lies in unpaged K and V. With pages, `kv_slot` is the row of the page table.
  int kv_slot;
  int kv_row;
};

/// For ragged queries whose offsets never fall.
HF_INLINE int sequence_holding(const AttentionParams& p, int row) {
  return last_at_most(p.batch, row, [&](int b) { return bounded(p.q_offsets[b], p.q_rows); });
}

/// Only `queries` and `q_row` are final.
HF_INLINE Sequence queries_of(const AttentionParams& p, int b) {
  Sequence sequence{p.q_rows, p.kv_rows, 0, 0, b, 0};
  if (p.q_offsets != nullptr) {
    sequence.q_row = bounded(p.q_offsets[b], p.q_rows);
    sequence.queries = most(bounded(p.q_offsets[b + 1], p.q_rows) - sequence.q_row, 0);
  }
  if (p.q_lengths != nullptr) sequence.queries = bounded(p.q_lengths[b], sequence.queries);
  if (sequence.queries < p.fewest_queries) sequence.queries = 0;
  return sequence;
}

HF_INLINE Sequence sequence_of(const AttentionParams& p, int b) {
  Sequence sequence = queries_of(p, b);
  if (p.kv_offsets != nullptr) {
    sequence.kv_slot = 0;
    sequence.kv_row = bounded(p.kv_offsets[b], p.kv_rows);
    sequence.keys = most(bounded(p.kv_offsets[b + 1], p.kv_rows) - sequence.kv_row, 0);
  }
  if (p.slot_table != nullptr) sequence.kv_slot = bounded(p.slot_table[b], most(p.kv_slots - 1, 0));

  const bool cross = p.new_key_offsets != nullptr;
  const int fresh =
      cross ? bounded(p.new_key_offsets[b + 1] - p.new_key_offsets[b], kMaxLength) : sequence.queries;
  if (p.kv_lengths != nullptr) {
    sequence.keys =
        least(bounded(p.kv_lengths[b], kMaxLength) + (p.lengths_exclude_new ? fresh : 0), sequence.keys);
  }
  sequence.start = p.top_left || (cross && !p.lengths_exclude_new) ? 0 : sequence.keys - fresh;
  return sequence;
}

/// Where a key lies: its outer index and row in K and V.
struct KeyPlace {
  int outer;
  int row;

  /// From the address of outer index 0 and row 0. Unsigned products take fewer instructions.
  HF_INLINE const char* address(const char* base, const Strided& view) const {
    return base + static_cast<u32>(outer) * view.outer + static_cast<u32>(row) * view.row;
  }
};

/// A key's entry in the page table. Entries outside a sequence's keys may not exist.
template <int kPage>
HF_INLINE const u32* page_entry(const AttentionParams& p, int kv_slot, int key) {
  return p.page_table + static_cast<u32>(kv_slot) * p.page_table_stride + static_cast<u32>(key) / kPage;
}

/// Given what that entry holds.
template <int kPage>
HF_INLINE KeyPlace place_in_page(const AttentionParams& p, u32 page, int key) {
  return {static_cast<int>(least<u32>(page, p.kv_slots - 1)),
          static_cast<int>(static_cast<u32>(key) % kPage)};
}

/// `kPage` is 0 for unpaged operands. `key` must be one of the sequence's.
template <int kPage>
HF_INLINE KeyPlace place_of(const AttentionParams& p, int kv_slot, int kv_row, int key) {
  if constexpr (kPage == 0) {
    return {kv_slot, kv_row + key};
  } else {
    return place_in_page<kPage>(p, *page_entry<kPage>(p, kv_slot, key), key);
  }
}

/// The head's sink logit, or -infinity if there are no sinks.
template <class Element>
HF_INLINE float sink_of(const AttentionParams& p, int head) {
  if (p.sinks == nullptr) return -kInfinity;
  if (p.sinks_are_fp32) return static_cast<const float*>(p.sinks)[head];
  return static_cast<const Element*>(p.sinks)[head];
}

}  // namespace hotforge::attention
