// A few rows of activations times NVFP4 weights, read as checkpoints store them.
#pragma once

#include "hotforge/functor.h"
#include "hotforge/plan.h"
#include "hotforge/tensor.h"

namespace hotforge {

/// y[m, n] = multiplier * global_scale[n] * sum over k of a[m, k] * E2M1(code[n, k]) * |scales[n, k / 16]|
///
/// Sums are fp32. `bias`, `silu`, `residual` and `epilogue` then apply in that order, and the result is
/// rounded once. Rows may have any stride; the last stride is 1.
struct Fp4GemvArgs {
  /// bf16 or fp16 [M, K]. K is a multiple of 16. Any M works, and up to 16 rows share one pass over the
  /// weights.
  Tensor a;
  /// uint8 [N, K / 2]: two E2M1 codes a byte, the even k in the low nibble.
  Tensor packed;
  /// e4m3, or the same bytes as uint8, [N, K / 16]. Row-major, not swizzled.
  Tensor scales;
  /// bf16, fp16 or fp32 [M, N]. It may be absent if the epilogue defines `store`.
  Tensor out;
  /// Optional fp32 [1] or [N].
  Tensor global_scale;
  /// A global scale that the host knows.
  float multiplier = 1;

  /// Optional bf16, fp16 or fp32 [N], added.
  Tensor bias;
  /// Replaces y with y / (1 + exp(-y)).
  bool silu = false;
  /// Optional bf16, fp16 or fp32 [M, N], added. It may be `out`.
  Tensor residual;
  /// Optional. It is called once an element, in no particular order, and defines one or both of
  ///
  ///     float apply(int m, int n, float value) const   // gives the value to store
  ///     void store(int m, int n, float value) const    // replaces the store to `out`
  Functor epilogue;

  /// Promises that no unfinished kernel on the stream writes `packed` or `scales`. On SM90 and later, their
  /// loads then start before the previous kernel ends.
  bool constant_weights = false;
};

/// N, K, the dtypes and the epilogue are compiled in. M is not, but a plan is fastest near its own M.
using Fp4GemvPlan = PlanFor<Fp4GemvArgs>;

/// Runs the product on `stream`. Compiles on first use.
HOTFORGE_API void fp4_gemv(const Fp4GemvArgs& args, Stream stream = nullptr, const CallOptions& options = {});

/// Chooses, compiles and loads the kernel that fp4_gemv would run, and launches nothing.
HOTFORGE_API Fp4GemvPlan prepare(const Fp4GemvArgs& args, const CallOptions& options = {});

}  // namespace hotforge
