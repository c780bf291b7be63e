// Latent attention on the host: what is compiled in, what chooses the config, and what its families share.
#pragma once

#include "framework/batch.h"
#include "framework/declaration.h"
#include "hotforge/latent_attention.h"
#include "templates/common/slots.cuh"
#include "templates/latent_attention/common/plan.cuh"

namespace hotforge::latent {

constexpr int kMaxHeads = 256;
constexpr int kMaxSequences = 1 << 22;
constexpr int kMaxKeys = 1 << 30;
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;
/// More tokens with indices than this are taken to be a prompt's.
constexpr int kMostDecoding = 512;
/// An e4m3_656 row's bytes, and where its rotary part starts.
constexpr int kScaledRowBytes = 656;
constexpr int kScaledRotaryAt = 528;

struct Variant {
  DType dtype = DType::bf16;
  /// `dtype`, e4m3, or u8 for e4m3_656.
  DType kv_dtype = DType::bf16;
  DType out_dtype = DType::bf16;
  int heads = 0;
  int depth = 0;
  int value_depth = 0;
  bool sparse = false;
  bool batch_invariant = false;

  [[nodiscard]] bool scaled() const { return kv_dtype == DType::u8; }
  /// The cache's last dimension.
  [[nodiscard]] int columns() const { return scaled() ? kScaledRowBytes : depth; }
  [[nodiscard]] int row_bytes() const { return columns() * size_of(kv_dtype); }
  friend bool operator==(const Variant&, const Variant&) = default;
};

/// By the caller's bounds, which may be wrong. With indices each token is a sequence, and `keys` is k.
struct Sizes {
  std::int64_t batch = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
};

struct Call {
  const LatentAttentionArgs& args;
  Variant variant;
  Sizes sizes;
  bool empty = false;
  /// Over all sequences.
  std::int64_t tokens = 0;
  /// All but the schedule.
  Params params{};
};

struct LatentProblem {
  using Args = LatentAttentionArgs;
  using Call = latent::Call;

  Variant variant;
  Sizes sizes;
  Batch batch;
  int page = 64;
  int top_k = 0;
  bool sinks = false;
  bool lse = false;
};

using LatentFamily = Family<LatentProblem>;

extern const Declared<LatentProblem>& kOperation;
extern const LatentFamily kWgmma, kMma, kNaive;

Call check(const LatentAttentionArgs& args);
/// Refuses depths that the kernels are not written for.
void check_depths(int depth, int value_depth);
Work work_of(const LatentProblem& problem);
void add_cases(ModelCases& cases);
void make_test_inputs(const LatentProblem& problem, LatentAttentionArgs args, TestData& data);

/// A tensor-core family's kernel, as its launch sees it.
struct Blocks {
  Tiling tiling;
  int threads = 0;
  int shared_bytes = 0;
  /// That run at once.
  int count = 0;
  int least_share = 1;
  /// In one TMA copy; 0 if it makes none.
  int box_keys = 0;
};

/// The two halves of such a family: its kernel is followed by the one that merges parts.
void write_combiner(const LatentProblem& problem, const Gpu& gpu, const Config& config, SourceWriter& writer);
Launch<Call> launch_of(const LatentFamily& family, const Variant& variant, const Blocks& blocks,
                       const driver::Module& module);

}  // namespace hotforge::latent
