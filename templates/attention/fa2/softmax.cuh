// The online softmax over a thread's two accumulator rows.
#pragma once

#include "templates/attention/softmax.cuh"

namespace hotforge::attention::fa2 {

/// Weights are relative to a reference score that follows the row's maximum only when that has grown a
/// lot. So most tiles need no shuffle and no rescaling of the output. A row's bits never depend on its
/// neighbours, which only decide whether the slow path is looked at.
class Softmax {
 public:
  HF_INLINE void reset() {
    reference_[0] = reference_[1] = -kInfinity;
    sum_[0] = sum_[1] = 0.0F;
  }

  /// Replaces scores by their weights. `scale` is positive. If the result is true, which it is for a whole
  /// warp or none of it, rescale() must reach the output before these weights do.
  template <int kCount>
  HF_INLINE bool weigh(float (&scores)[kCount], float scale) {
    const float c = scale * kLog2E;
    float top[2];
    float offset[2];
    bool unusual = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      top[r] = row_max(scores, r);
      offset[r] = reference_[r] * c;
      unusual |= is_huge(offset[r]) | (fmaf(top[r], c, -offset[r]) > kHeadroom);
    }
    unusual = ptx::any(unusual);
    if (unusual) follow(scores, top, offset, c);

#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], c, -offset[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
    return unusual;
  }

  template <int kCount>
  HF_INLINE void rescale(float (&output)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] *= factor_[i / 2 % 2];
  }

  /// The unscaled score that a row's weights are relative to, and their sum. Every lane of the warp asks.
  [[nodiscard]] HF_INLINE float reference(int row) const { return reference_[row]; }
  [[nodiscard]] HF_INLINE float sum(int row) const { return ptx::quad_sum(sum_[row]); }

 private:
  /// Weights may reach 2^8, which fp16 holds.
  static constexpr float kHeadroom = 8.0F;

  template <int kCount>
  HF_INLINE void follow(float (&scores)[kCount], const float (&top)[2], float (&offset)[2], float c) {
    float shift[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float highest = fminf(ptx::quad_max(top[r]), kLargestFloat);
      const float growth = (highest - reference_[r]) * c;
      const bool moves = (is_huge(offset[r]) ? growth : fmaf(highest, c, -offset[r])) > kHeadroom;
      factor_[r] = moves ? ptx::exp2(-growth) : 1.0F;
      reference_[r] = moves ? highest : reference_[r];
      sum_[r] *= factor_[r];
      offset[r] = reference_[r] * c;
      shift[r] = is_huge(offset[r]) && reference_[r] != -kInfinity ? reference_[r] : 0.0F;
      offset[r] = is_huge(offset[r]) ? 0.0F : offset[r];
    }
    if (ptx::any(shift[0] != 0 || shift[1] != 0)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        scores[i] = ptx::min_or_nan(scores[i], kLargestFloat) - shift[i / 2 % 2];
    }
  }

  float reference_[2];
  float sum_[2];
  float factor_[2];
};

}  // namespace hotforge::attention::fa2
