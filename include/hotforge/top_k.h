// The indices of each row's largest scores.
#pragma once

#include <cstdint>

#include "hotforge/plan.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// Row r of `out` gets the indices of the k largest of scores[r, key_starts[r] : key_ends[r]], counted from
/// key_starts[r] and in rising order. A row with fewer scores is padded with -1.
///
/// The result is exact, and the same with every config. Ties go to the lower index, -0 equals +0, and NaN
/// ranks below every number. Any strides are allowed but the last, which is 1. Ranges and tables are int32 or
/// uint32, live on the device, and are never read by the host.
struct TopKArgs {
  /// fp32 [rows, columns].
  Tensor scores;
  /// 1 to 4096.
  int k = 0;
  /// int32 [rows, k].
  Tensor out;

  /// [rows], each optional, and clamped to the row.
  Tensor key_starts;
  Tensor key_ends;

  /// Optional [B, max_pages]. Index i then becomes a row of the pool: page_table[b, i / page_size] *
  /// page_size + i % page_size. It becomes -1 where the table has no such entry, or a negative one.
  Tensor page_table;
  int page_size = 0;
  /// [rows]: each row's b. Without it, the sequences share the rows equally.
  Tensor row_sequences;

  /// An upper bound on any row's range. It only chooses the config. 0 takes the number of columns.
  std::int64_t max_num_keys = 0;
};

using TopKPlan = PlanFor<TopKArgs>;

/// Selects on `stream`, in one launch with no workspace. Compiles on first use.
HOTFORGE_API void top_k(const TopKArgs& args, Stream stream = nullptr, const CallOptions& options = {});

/// Chooses, compiles and loads the kernel that top_k would run, and launches nothing.
HOTFORGE_API TopKPlan prepare(const TopKArgs& args, const CallOptions& options = {});

}  // namespace hotforge
