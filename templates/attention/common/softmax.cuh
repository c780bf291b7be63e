// The online softmax over a thread's two accumulator rows. Every lane of a warp calls each function.
//
// A row's weights are exp2(c * (score - reference)), where c is the scale times log2(e), and is positive. A
// kernel's Softmax is a SoftmaxState with a rule for when the reference moves, and any of them serves any
// kernel:
//
//   add(scores, weights, output, c, await)
//     Weighs a key tile, packs the weights as an operand of P V, and rescales `output` if the reference
//     moved. Before it writes `weights` or `output` it calls await(again, ahead), where `again` is false the
//     first time and `ahead` depends on the work that is meant to precede the wait.
//   start(scores, weights, c)
//     Optional: a quicker reset() and add() for a first tile.
//
// A row's bits never depend on its neighbours, which only decide whether a slow path is looked at.
#pragma once

#include "templates/attention/common/fragment.cuh"
#include "templates/common/numeric.cuh"
#include "templates/ptx/math.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention {

/// The weight of a score, or of a partial result with that reference. Subtracting first keeps it exact
/// however large the scores are.
HF_INLINE float weight_of(float score, float reference, float c) {
  return ptx::exp2((score - (reference == -kInfinity ? 0.0F : reference)) * c);
}

/// The `await` of a kernel whose products are synchronous.
struct NoWait {
  HF_INLINE void operator()(bool /*again*/, float /*ahead*/) const {}
};

class SoftmaxState {
 public:
  HF_INLINE void reset() { restore({-kInfinity, -kInfinity, 0.0F, 0.0F}); }

  /// The unscaled score that a row's weights are relative to, and their sum.
  HF_INLINE float reference(int row) const { return reference_[row]; }
  HF_INLINE float sum(int row) const { return ptx::quad_sum(sum_[row]); }

  /// A thread's references, then its shares of the sums.
  HF_INLINE float4 save() const { return {reference_[0], reference_[1], sum_[0], sum_[1]}; }
  HF_INLINE void restore(float4 state) {
    reference_[0] = state.x;
    reference_[1] = state.y;
    sum_[0] = state.z;
    sum_[1] = state.w;
  }

 protected:
  /// An exponent's offset is the rounded product of a reference and the scale, whose error goes straight into
  /// the exponent. Past this size the reference is subtracted before the multiply instead.
  HF_INLINE static bool is_huge(float offset) { return fabsf(offset) > 1024.0F; }

  /// The largest of this thread's scores in a row.
  template <int kCount>
  HF_INLINE static float thread_max(const float (&scores)[kCount], int row) {
    float even = scores[register_of(row, 0)];
    float odd = scores[register_of(row, 1)];
#pragma unroll
    for (int slot = 2; slot < kCount / 2; slot += 2) {
      even = fmaxf(even, scores[register_of(row, slot)]);
      odd = fmaxf(odd, scores[register_of(row, slot + 1)]);
    }
    return fmaxf(even, odd);
  }

  HF_INLINE static float row_max(float of_thread) { return fminf(ptx::quad_max(of_thread), kLargestFloat); }

  /// Finds the exponents' offsets, first subtracting huge references from the scores.
  template <int kCount>
  HF_INLINE void find_offsets(float (&scores)[kCount], float (&offset)[2], float c) const {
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

  template <int kCount>
  HF_INLINE static void rescale(float (&output)[kCount], const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] *= factor[i / 2 % 2];
  }

  /// Each four registers are the A operand of a product over 16 keys.
  template <class Weight, int kCount>
  HF_INLINE static void pack_all(u32 (&weights)[kCount / 2], const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) weights[i] = pack<Weight>(values[2 * i], values[2 * i + 1]);
  }

  float reference_[2];
  float sum_[2];
};

/// The textbook rule: the reference is the row's maximum. With memory as the limit, its shuffles are free.
template <class Weight>
struct RunningMaxSoftmax : SoftmaxState {
  template <int kCount>
  HF_INLINE void add(float (&scores)[kCount], auto& weights, auto& output, float c, auto await) {
    float factor[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = reference_[r];
#pragma unroll
      for (int slot = 0; slot < kCount / 2; ++slot) {
        float& score = scores[register_of(r, slot)];
        score = least(score, kLargestFloat);
        top = fmaxf(top, score);
      }
      top = ptx::quad_max(top);
      factor[r] = top == reference_[r] ? 1.0F : weight_of(reference_[r], top, c);
      reference_[r] = top;
      sum_[r] *= factor[r];
#pragma unroll
      for (int slot = 0; slot < kCount / 2; ++slot) {
        float& score = scores[register_of(r, slot)];
        score = weight_of(score, top, c);
        sum_[r] += score;
      }
    }
    await(false, sum_[0] + sum_[1]);
    if (ptx::any(factor[0] != 1 || factor[1] != 1)) rescale(output, factor);
    pack_all<Weight>(weights, scores);
  }
};

/// Conditional rescaling: the reference follows the row's maximum only when that has grown a lot. So most
/// tiles need no shuffle, and leave the output alone.
template <class Weight>
struct LazySoftmax : SoftmaxState {
  /// Weights may reach 2^8, which fp16 holds.
  static constexpr float kHeadroom = 8.0F;

  template <int kCount>
  HF_INLINE void add(float (&scores)[kCount], auto& weights, auto& output, float c, auto await) {
    float top[2];
    float offset[2];
    float factor[2]{1.0F, 1.0F};
    bool unusual = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      top[r] = thread_max(scores, r);
      offset[r] = reference_[r] * c;
      unusual |= is_huge(offset[r]) | (fmaf(top[r], c, -offset[r]) > kHeadroom);
    }
    unusual = ptx::any(unusual);
    if (unusual) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float highest = row_max(top[r]);
        const float growth = (highest - reference_[r]) * c;
        const bool moves = (is_huge(offset[r]) ? growth : fmaf(highest, c, -offset[r])) > kHeadroom;
        factor[r] = moves ? ptx::exp2(-growth) : 1.0F;
        reference_[r] = moves ? highest : reference_[r];
        sum_[r] *= factor[r];
      }
      find_offsets(scores, offset, c);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], c, -offset[i / 2 % 2]));
      sum_[i / 2 % 2] += scores[i];
    }
    await(false, sum_[0] + sum_[1]);
    if (unusual) rescale(output, factor);
    pack_all<Weight>(weights, scores);
  }
};

/// The reference is the maximum of the row's first tile, and later tiles take no maximum. Only if their
/// weights come out too large does the reference move, and the tile is weighed again. `kEarly` exponentials
/// are done before the wait.
template <class Weight, int kEarly = 0>
class OptimisticSoftmax : public SoftmaxState {
 public:
  HF_INLINE void start(auto& scores, auto& weights, float c) {
#pragma unroll
    for (int r = 0; r < 2; ++r) reference_[r] = row_max(thread_max(scores, r));
    float offset[2];
    find_offsets(scores, offset, c);
    exponentiate<0>(scores, weights, sum_, offset, c, [](float /*ahead*/) {});
  }

  HF_INLINE void add(auto& scores, auto& weights, auto& output, float c, auto await) {
    float offset[2];
    float sum[2];
    // An offset of -infinity makes the first try fail.
#pragma unroll
    for (int r = 0; r < 2; ++r) offset[r] = is_huge(reference_[r] * c) ? -kInfinity : reference_[r] * c;
#pragma unroll 1
    for (bool again = false;; again = true) {
      exponentiate<kEarly>(scores, weights, sum, offset, c, [&](float ahead) { await(again, ahead); });
      if (!ptx::any(!again && !(sum[0] <= kLimit && sum[1] <= kLimit))) break;
      float factor[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool moves = ptx::quad_max(sum[r] <= kLimit ? 0.0F : 1.0F) != 0;
        const float highest = row_max(thread_max(scores, r));
        factor[r] = moves && highest > reference_[r] ? ptx::exp2((reference_[r] - highest) * c) : 1.0F;
        reference_[r] = moves ? fmaxf(reference_[r], highest) : reference_[r];
        sum_[r] *= factor[r];
      }
      rescale(output, factor);
      find_offsets(scores, offset, c);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) sum_[r] += sum[r];
  }

 private:
  /// The most that a thread's weights in one row of a tile may add up to.
  static constexpr float kLimit = kSame<Weight, Half> ? 0x1p15F : 0x1p20F;

  template <int kAhead, int kCount>
  HF_INLINE static void exponentiate(const float (&scores)[kCount], auto& weights, float (&sum)[2],
                                     const float (&offset)[2], float c, auto await) {
    float values[kCount];
    const auto compute = [&](int i) {
      const int r = i / 2 % 2;
      values[i] = ptx::exp2(fmaf(scores[i], c, -offset[r]));
      sum[r] = i == 2 * r ? values[i] : sum[r] + values[i];
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) compute(i);
    await(kAhead > 0 ? sum[0] + sum[1] : 0.0F);
#pragma unroll
    for (int i = kAhead; i < kCount; ++i) compute(i);
    pack_all<Weight>(weights, values);
  }
};

}  // namespace hotforge::attention
