// The fp4_gemv operation: its problem, its argument checks, and what its families share.
#pragma once

#include <optional>

#include "framework/declaration.h"
#include "hotforge/fp4_gemv.h"
#include "templates/fp4_gemv/common/params.cuh"

namespace hotforge::gemv {

inline constexpr int kMaxM = 1 << 24;
inline constexpr int kMaxN = 1 << 24;
inline constexpr int kMaxK = 1 << 20;
/// The most that blockIdx.z counts.
inline constexpr int kMaxGridZ = 65535;

struct Variant {
  DType dtype = DType::bf16;
  std::optional<DType> out_dtype;
  int n = 0;
  int k = 0;
  /// The rows of a, packed or scales are less aligned than contiguous ones would be.
  bool unaligned = false;
  std::optional<DType> bias;
  bool silu = false;
  std::optional<DType> residual;
  /// The functor's digest.
  std::uint64_t epilogue = 0;
  /// Those that share a pass over the weights: 1, 2, 4, 8 or 16.
  int tokens = 1;

  friend bool operator==(const Variant&, const Variant&) = default;
};

constexpr int tokens_for(std::int64_t m) {
  return static_cast<int>(Bucket::round(m < 1 ? 1 : m > kMaxTokens ? kMaxTokens : m));
}

struct Sizes {
  bool constant_weights = false;
  /// M, or 0 up to kMaxTokens, where the variant tells it.
  std::int64_t rows = 0;
};

constexpr Sizes sizes_for(std::int64_t m, bool constant_weights) {
  return {constant_weights, m > kMaxTokens ? m : 0};
}

struct Call {
  const Fp4GemvArgs& args;
  Variant variant;
  Sizes sizes;
  bool empty = false;
};

struct GemvProblem {
  using Args = Fp4GemvArgs;
  using Call = gemv::Call;

  Variant variant;
  Sizes sizes;
  int m = 1;
  bool constant_weights = false;
  /// Its tensors have no memory.
  Functor epilogue;
};

using GemvFamily = Family<GemvProblem>;

extern const Declared<GemvProblem>& kOperation;
extern const GemvFamily kMma, kWarp, kWgmma, kTiled;

Call check(const Fp4GemvArgs& args);
Work work_of(const GemvProblem& problem);
void make_test_inputs(const GemvProblem& problem, Fp4GemvArgs args, TestData& data);

/// For all of a call's tokens.
Params params_of(const Fp4GemvArgs& args);

/// A GEMV passes over the weights once for every kMaxTokens rows. With many, it is no match for a GEMM, and a
/// search would spend seconds on it.
inline bool is_outclassed(const GemvProblem& problem, const Config& pins) {
  const Variant& v = problem.variant;
  return problem.sizes.rows > 2 * kMaxTokens && pins.empty() && !v.unaligned && v.k > 0;
}

/// Calls launch(tiles) with the parameters narrowed to each run of at most `most_tiles` tiles of tokens.
template <class Launch>
void for_each_run(Params& params, int tokens, int most_tiles, const Launch& launch) {
  const int m = params.end_token;
  for (params.first_token = 0; params.first_token < m; params.first_token = params.end_token) {
    params.end_token = least(m, params.first_token + most_tiles * tokens);
    launch(static_cast<unsigned>(ceil_div(params.end_token - params.first_token, tokens)));
  }
}

}  // namespace hotforge::gemv
