// Attention on the host: what is compiled in, what chooses the config, and what its families share.
#pragma once

#include "framework/batch.h"
#include "framework/declaration.h"
#include "hotforge/attention.h"
#include "ops/attention/mask_expression.h"
#include "templates/attention/common/schedule.cuh"
#include "templates/attention/common/traits.cuh"

namespace hotforge::attention {

constexpr int kMaxDepth = 4096;
constexpr int kMaxHeads = 4096;
constexpr int kMaxBatch = 1 << 22;
constexpr int kMaxPack = 64;
constexpr int kMaxPartitions = 1 << 20;
/// The most queries in a sequence that count as decoding.
constexpr int kDecodeQueries = 16;
/// Query rows over all sequences and heads. Work tiles are counted in 32 bits.
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

/// Dense, ragged and continuous operands share their kernels, and so do calls with and without lengths, sinks
/// and LSE.
struct Variant {
  DType dtype = DType::bf16;
  /// `dtype`, or e4m3. `dtype` is then the type of sinks, and of any 16-bit product.
  DType q_dtype = DType::bf16;
  DType kv_dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  int heads = 0;
  int kv_heads = 0;
  int depth = 0;
  int value_depth = 0;
  /// Keys in a page; 0 if K and V are not paged.
  int page = 0;
  bool softcap = false;
  /// The scale may be zero or negative, and so cannot wait for the softmax, which takes the maximum first.
  bool any_scale = false;
  /// Some row of Q, K, V or the output does not start and end on a 16-byte boundary.
  bool unaligned = false;
  bool batch_invariant = false;
  /// mask_digest() of the mask.
  std::uint64_t mask = 0;

  [[nodiscard]] bool e4m3_kv() const { return kv_dtype == DType::e4m3; }
  [[nodiscard]] int group() const { return heads / kv_heads; }
  /// The columns of V that the prefill kernels take at a time.
  [[nodiscard]] int slice_depth() const { return value_depth / slices_of(value_depth); }
  [[nodiscard]] bool sliced() const { return slices_of(value_depth) > 1; }
  /// Of one key and its value, for one head.
  [[nodiscard]] int key_bytes() const { return (depth + value_depth) * size_of(kv_dtype); }
  friend bool operator==(const Variant&, const Variant&) = default;
};

/// By the caller's bounds, which may be wrong.
struct Sizes {
  std::int64_t batch = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t total_queries = 0;
  /// The mask's Reach::span().
  std::int64_t span = 0;
  std::int64_t partitions = 0;
};

struct Call {
  const AttentionArgs& args;
  Variant variant;
  Sizes sizes;
  bool empty = false;
  /// A launch may leave some sequences to another. The one that takes the shortest also fills the padding.
  int fewest_queries = 0;
  int most_queries = kMaxLength;
};

enum class Operand { dense, ragged, continuous, paged };

struct AttentionProblem {
  using Args = AttentionArgs;
  using Call = attention::Call;

  Variant variant;
  Sizes sizes;
  /// Its tensors and functors have no memory.
  Mask mask;
  Operand operand = Operand::dense;
  Batch batch;
  float softcap = 0;
  bool sinks = false;
  bool lse = false;
  /// Launchers take the count from their call, as a plan may be run with another.
  int partitions = 0;
};

using AttentionFamily = Family<AttentionProblem>;
using Families = std::vector<const AttentionFamily*>;

extern const Declared<AttentionProblem>& kOperation;
extern const AttentionFamily kFa3, kFa2, kDecode, kNaive, kInvariant;

// The parts of the declaration that are code.
Call check(const AttentionArgs& args);
AttentionProblem problem_of(const Call& call);
Sizes sizes_of(const AttentionProblem& problem);
Work work_of(const AttentionProblem& problem);
void reorder(const AttentionProblem& problem, Families& families);
std::string warning(const AttentionProblem& problem, const Config& pins, const Selection& selection);
void read_case(CaseReader& reader, AttentionProblem& problem);
void write_case(const AttentionProblem& problem, Json& object);
void add_cases(ModelCases& cases);
void make_test_inputs(const AttentionProblem& problem, AttentionArgs args, TestData& data);

void fill_params(const Call& call, AttentionParams& params);

/// There are rows to fill, but no sequence. Kernels need one, so one with no queries stands in.
inline bool is_all_padding(const AttentionArgs& args) {
  return args.q_offsets && args.q_offsets.shape[0] == 1 && (args.fill_out || args.fill_lse);
}

/// The one to prefer on Hopper. It looks only at the sizes' bucket.
const AttentionFamily& first_family(const Variant& variant, const Sizes& sizes);

/// Why a tensor-core kernel that goes up to that depth cannot take a problem; empty if it can.
std::string tensor_core_obstacle(const AttentionProblem& problem, int most_depth);
inline std::string prefill_obstacle(const AttentionProblem& problem) {
  return tensor_core_obstacle(problem, 512);
}
inline std::string decode_obstacle(const AttentionProblem& problem) {
  return tensor_core_obstacle(problem, 256);
}

/// How many heads of a group should share a tile of `bm` rows, which is filled in `parts` equal parts of
/// whole tokens. Sharing shortens a tile's run of tokens, so less of it hangs over a diagonal or a sequence's
/// end; it costs the rows that whole tokens leave over.
int best_pack(const AttentionProblem& problem, int bm, int parts = 1);

Schedule schedule_for(const Variant& variant, Tiling tiling, const AttentionParams& params,
                      const Sizes& sizes);

/// Whether a batch has so few and such narrow keys that a second pass over them costs less than a slower
/// start.
inline bool bound_by_latency(const Variant& v, const Sizes& sizes) {
  return v.key_bytes() <= 256 && Bucket::round(sizes.batch) * v.kv_heads <= 64;
}

}  // namespace hotforge::attention
