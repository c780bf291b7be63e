// What the top-k kernel is given.
#pragma once

#include "templates/common/range.cuh"

namespace hotforge::topk {

/// One row's scores, and what its indices turn into.
struct Row {
  const float* scores;
  int size;
  int* out;
  /// Added to every index.
  int offset = 0;
  /// Keys in a page; 0 if the results are not rows of a pool.
  int page = 0;
  /// Its pages hold fewer than 2^31 keys.
  int table_width = 0;
  const int* table = nullptr;

  /// Turns indices into results. That is -1 for a negative index, and where the table has no entry, a
  /// negative one, or one whose row does not fit in 31 bits.
  template <int kCount>
  HF_INLINE void translate(int (&indices)[kCount]) const {
#pragma unroll
    for (int& index : indices) index = index < 0 ? -1 : index + offset;
    if (page == 0) return;
    u32 pages[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 entry = static_cast<u32>(indices[i]) / page;
      pages[i] = entry < static_cast<u32>(table_width) ? table[entry] : ~0U;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u64 row = u64{pages[i]} * static_cast<u32>(page) + static_cast<u32>(indices[i]) % page;
      indices[i] = row <= 0x7FFFFFFF ? static_cast<int>(row) : -1;
    }
  }
};

/// Strides count elements.
struct Params {
  const float* scores;
  int* out;
  const int* starts;
  const int* ends;
  const int* page_table;
  const int* row_sequences;
  i64 scores_row;
  i64 out_row;
  i64 table_row;
  int rows;
  int columns;
  int k;
  int page;
  int table_width;
  int sequences;
  /// Of each sequence, if there is no `row_sequences`.
  int rows_each;

  /// Scores that the row's range is likely to start with.
  HF_INLINE Row guess(int index) const {
    return {scores + index * scores_row, starts != nullptr ? 0 : columns, nullptr};
  }

  /// Whatever the device's arrays hold, this keeps every access inside its tensor.
  HF_INLINE Row row(int index) const {
    const Range range =
        within({starts != nullptr ? starts[index] : 0, ends != nullptr ? ends[index] : columns}, columns);
    Row result{scores + index * scores_row + range.begin, range.size(), out + index * out_row, 0, page};
    if (page == 0) return result;
    const u32 sequence =
        row_sequences != nullptr ? row_sequences[index] : static_cast<u32>(index) / rows_each;
    result.table_width = sequence < static_cast<u32>(sequences) ? table_width : 0;
    result.table = page_table + (sequence < static_cast<u32>(sequences) ? sequence * table_row : 0);
    return result;
  }
};

}  // namespace hotforge::topk
