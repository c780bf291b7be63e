// Where a softmax that is cut along its keys leaves each part, for a later kernel to merge.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge {

constexpr int kMaxMergedParts = 128;
/// In a block of a merging kernel.
constexpr int kMergingWarps = 4;

/// A row's weights are exp2(c * (score - reference)), for a c that its kernel knows.
struct alignas(16) RowTotal {
  float reference;
  float sum;
  /// The highest score, for kernels that keep it.
  float top;
};

/// A slot holds a part's weighted values, as accumulators hold them, and then each row's total.
struct Slots {
  int rows;
  int value_depth;

  HF_INLINE constexpr int sixteens() const { return ceil_div(value_depth, 16); }
  /// Lane (g, t) has four floats: of row g in these 8, columns 2t, 2t + 1, 2t + 8 and 2t + 9 in these 16.
  HF_INLINE constexpr int values(int eight_rows, int sixteen_columns) const {
    return 128 * (eight_rows * sixteens() + sixteen_columns);
  }
  HF_INLINE constexpr int total(int row) const { return values(rows / 8, 0) + 4 * row; }
  HF_INLINE constexpr int floats() const { return total(rows); }
};

}  // namespace hotforge
