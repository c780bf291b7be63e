// Appending K and V on the host. The kind of cache is not compiled in, and one bucket serves all sizes.
#pragma once

#include "framework/declaration.h"
#include "hotforge/append_kv.h"
#include "templates/append_kv/append.cuh"

namespace hotforge::append {

constexpr int kMaxHeads = 4096;
constexpr int kMaxDepth = 4096;
constexpr int kMaxBatch = 1 << 22;
constexpr int kMaxRows = 1 << 29;
/// In each of k, v and q. It keeps the grid within 31 bits.
constexpr std::int64_t kMaxElements = std::int64_t{1} << 36;

struct Variant {
  DType dtype = DType::bf16;
  DType kv_dtype = DType::bf16;
  int kv_heads = 0;
  int depth = 0;
  int value_depth = 0;
  /// The columns that rotate.
  int rotary = 0;
  DType rotary_dtype = DType::bf16;
  /// Q's; 0 without it.
  int heads = 0;
  DType q_dtype = DType::bf16;
  /// Some row cannot be moved in aligned runs of 8 elements.
  bool unaligned = false;

  [[nodiscard]] bool has_whole_runs() const {
    return depth % 8 == 0 && value_depth % 8 == 0 && rotary % 16 == 0;
  }
  friend bool operator==(const Variant&, const Variant&) = default;
};

struct Sizes {};

struct Call {
  Variant variant;
  Sizes sizes;
  bool empty = false;
  Params params;
};

struct AppendProblem {
  using Args = AppendKvArgs;
  using Call = append::Call;

  Variant variant;
  Sizes sizes;
  int sequences = 1;
  /// New tokens, over all sequences.
  int tokens = 1;
  bool interleaved = false;
};

extern const Declared<AppendProblem>& kOperation;

Call check(const AppendKvArgs& args);
Work work_of(const AppendProblem& problem);
void make_test_inputs(const AppendProblem& problem, AppendKvArgs args, TestData& data);

/// The threads that move something, for a kernel compiled for `variant`.
std::int64_t unit_count(const Variant& variant, const Params& params);

}  // namespace hotforge::append
