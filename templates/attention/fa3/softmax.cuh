// The online softmax over a thread's two accumulator rows.
#pragma once

#include "templates/attention/softmax.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::attention::fa3 {

/// Weights are relative to a reference score: the maximum of the row's first tile. Later tiles take no
/// maximum. Only if their weights come out too large does the reference move, and the tile is weighed again.
/// A row's bits never depend on its neighbours. Every lane of a warp calls each function.
template <class T, int kCount>
class Softmax {
 public:
  /// Weighs a row's first tile. `scale` is positive.
  HF_INLINE void start(float (&scores)[kCount], u32 (&weights)[kCount / 2], float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) reference_[r] = highest_of(scores, r);
    float offset[2];
    const float c = scale * kLog2E;
    settle(scores, offset, c);
    exponentiate<0>(scores, weights, sum_, offset, c, [] {});
  }

  /// Weighs a further tile, and rescales `output` if need be. `await(again)` is called on each try, once
  /// `kEarly` exponentials are done and before `output` or `weights` is written.
  template <int kEarly, int kOutputs, class Await>
  HF_INLINE void add(float (&scores)[kCount], u32 (&weights)[kCount / 2], float (&output)[kOutputs],
                     float scale, Await await) {
    const float c = scale * kLog2E;
    float offset[2];
    float sum[2];
    // An offset of -infinity makes the first try fail.
#pragma unroll
    for (int r = 0; r < 2; ++r) offset[r] = is_huge(reference_[r] * c) ? -kInfinity : reference_[r] * c;
#pragma unroll 1
    for (bool again = false;; again = true) {
      exponentiate<kEarly>(scores, weights, sum, offset, c, [&] { await(again); });
      if (!ptx::any(!again && !(sum[0] <= kLimit && sum[1] <= kLimit))) break;
      float factor[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool moves = ptx::quad_max(sum[r] <= kLimit ? 0.0F : 1.0F) != 0;
        const float highest = highest_of(scores, r);
        factor[r] = moves && highest > reference_[r] ? ptx::exp2((reference_[r] - highest) * c) : 1.0F;
        reference_[r] = moves ? fmaxf(reference_[r], highest) : reference_[r];
        sum_[r] *= factor[r];
      }
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) output[i] *= factor[i / 2 % 2];
      settle(scores, offset, c);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) sum_[r] += sum[r];
  }

  /// The unscaled score that a row's weights are relative to, and their sum.
  [[nodiscard]] HF_INLINE float reference(int row) const { return reference_[row]; }
  [[nodiscard]] HF_INLINE float sum(int row) const { return ptx::quad_sum(sum_[row]); }

  /// A thread's references, then its shares of the sums.
  [[nodiscard]] HF_INLINE float4 save() const { return {reference_[0], reference_[1], sum_[0], sum_[1]}; }
  HF_INLINE void restore(float4 state) {
    reference_[0] = state.x;
    reference_[1] = state.y;
    sum_[0] = state.z;
    sum_[1] = state.w;
  }

 private:
  /// The most that a thread's weights in one row of a tile may add up to.
  static constexpr float kLimit = kSame<T, Half> ? 0x1p15F : 0x1p20F;

  HF_INLINE static float highest_of(const float (&scores)[kCount], int row) {
    return fminf(ptx::quad_max(row_max(scores, row)), kLargestFloat);
  }

  /// Finds offsets for the references, first subtracting those that are huge from the scores.
  HF_INLINE void settle(float (&scores)[kCount], float (&offset)[2], float c) const {
    float shift[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool huge = is_huge(reference_[r] * c);
      shift[r] = huge && reference_[r] != -kInfinity ? reference_[r] : 0.0F;
      offset[r] = huge ? 0.0F : reference_[r] * c;
    }
    if (ptx::any(shift[0] != 0 || shift[1] != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scores[i] = ptx::min_or_nan(scores[i], kLargestFloat) - shift[i / 2 % 2];
    }
  }

  template <int kEarly, class Await>
  HF_INLINE static void exponentiate(const float (&scores)[kCount], u32 (&weights)[kCount / 2],
                                     float (&sum)[2], const float (&offset)[2], float c, Await await) {
    float values[kCount];
    const auto compute = [&](int i) {
      const int r = i / 2 % 2;
      values[i] = ptx::exp2(fmaf(scores[i], c, -offset[r]));
      sum[r] = i == 2 * r ? values[i] : sum[r] + values[i];
    };
#pragma unroll
    for (int i = 0; i < kEarly; ++i) compute(i);
    if constexpr (kEarly > 0) ptx::finish_before_wait(sum[0] + sum[1]);
    await();
#pragma unroll
    for (int i = kEarly; i < kCount; ++i) compute(i);
    pack_all<T>(weights, values);
  }

  float reference_[2];
  float sum_[2];
};

}  // namespace hotforge::attention::fa3
