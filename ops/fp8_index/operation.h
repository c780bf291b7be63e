// The indexer on the host: what is compiled in, and what chooses the config.
#pragma once

#include "framework/batch.h"
#include "framework/declaration.h"
#include "hotforge/fp8_index.h"
#include "templates/fp8_index/common/params.cuh"

namespace hotforge::indexer {

constexpr int kMaxHeads = 4096;
constexpr int kMaxDepth = 4096;
/// These keep slots, keys and the sum of all work tiles' costs within 32 bits.
constexpr int kMaxBatch = 1 << 22;
constexpr int kMaxTokens = 1 << 26;
constexpr int kMaxKeys = (1 << 30) - 1;
constexpr std::int64_t kMaxPairs = std::int64_t{1} << 37;
/// Of one token, with top_k.
constexpr int kMaxRankedKeys = 1 << 24;
/// Besides its counters, a workspace has room for the scores of a plan's sizes, but no more than this.
constexpr std::int64_t kMostScratchBytes = std::int64_t{256} << 20;

/// Masks, ranges and filling are run-time values.
struct Variant {
  DType dtype = DType::e4m3;
  int heads = 0;
  int depth = 0;
  /// Keys in a page; 0 if they are not paged.
  int page = 0;
  /// Some row of q or k does not start on a 16-byte boundary.
  bool unaligned = false;
  /// The largest top_k; 0 if the scores are the result.
  int room = 0;

  friend bool operator==(const Variant&, const Variant&) = default;
};

struct Sizes {
  std::int64_t batch = 0;
  /// Tokens in an average sequence. The longest says little: one prompt may sit among many decodes.
  std::int64_t queries = 0;
  /// A bound on any one sequence's keys.
  std::int64_t keys = 0;
};

/// With top_k, what becomes of the scores.
struct Top {
  int k = 0;
  int* out = nullptr;
  i64 out_token = 0;
  bool relative = false;
  bool pool_rows = false;
};

struct Call {
  Variant variant;
  Sizes sizes;
  bool empty = false;
  IndexParams params;
  Top top;
};

/// `range` gives each token a key range of its own; test data makes it the causal one.
enum class MaskKind { none, causal, range };

struct IndexProblem {
  using Args = Fp8IndexArgs;
  using Call = indexer::Call;

  Variant variant;
  Sizes sizes;
  Batch batch;
  MaskKind mask = MaskKind::none;
  bool fill = false;
  int top_k = 0;
  bool pool_rows = false;
};

using IndexFamily = Family<IndexProblem>;

extern const Declared<IndexProblem>& kOperation;
extern const IndexFamily kWgmma, kTcgen05, kScalar;

Call check(const Fp8IndexArgs& args);
void make_test_inputs(const IndexProblem& problem, Fp8IndexArgs args, TestData& data);

}  // namespace hotforge::indexer
