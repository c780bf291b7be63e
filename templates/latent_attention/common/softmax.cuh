// The online softmax of a thread's two rows, in units of log2. s[i] is row i / 2 % 2, and key
// 8 * (i / 4) + 2 * (lane % 4) + i % 2 of the tile.
#pragma once

#include "templates/common/slots.cuh"
#include "templates/latent_attention/common/walk.cuh"
#include "templates/ptx/math.cuh"

namespace hotforge::latent {

template <class T, int kKeys>
class Softmax {
 public:
  using Bits = Select<(kKeys > 32), u64, u32>;

  /// `row` is the first of the two, within the block. The second is 8 on.
  HF_INLINE Softmax(const Params& p, const Segment& segment, int row)
      : scale_(p.scale * kLog2E * (kNarrow<T> ? descale_of(p) : 1.0F)) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = static_cast<int>(static_cast<u32>(segment.rows.first + row + 8 * r) / T::kHeads);
      ends_[r] = p.causal ? segment.keys_of_first + token : segment.keys;
    }
  }

  /// Turns a tile's scores into weights, as the A of the next product. `present` has a bit for each key that
  /// is not skipped. The sums so far must then be multiplied by `factors`, which are nearly always 1.
  HF_INLINE void add(float (&s)[kKeys / 2], int tile, Bits present, u32 (&weights)[kKeys / 4],
                     float (&factors)[2]) {
#pragma unroll
    for (float& score : s) score *= scale_;
    if (ptx::any(~present != 0 || (!T::kSparse && ends_[0] < (tile + 1) * kKeys))) mask(s, tile, present);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float tops[2]{top_[r], top_[r]};
#pragma unroll
      for (int i = 2 * r; i < kKeys / 2; i += 4) {
        tops[0] = fmaxf(tops[0], s[i]);
        tops[1] = fmaxf(tops[1], s[i + 1]);
      }
      top_[r] = ptx::quad_max(fmaxf(tops[0], tops[1]));
      // Weights may reach 256 before the base moves.
      const bool moves = top_[r] - base_[r] > 8;
      factors[r] = moves ? ptx::exp2(base_[r] - top_[r]) : 1.0F;
      base_[r] = moves ? top_[r] : base_[r];
      sum_[r] *= factors[r];
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const float a = ptx::exp2(s[2 * i] - base_[i % 2]);
      const float b = ptx::exp2(s[2 * i + 1] - base_[i % 2]);
      sum_[i % 2] += a + b;
      weights[i] = pack<typename T::Element>(a, b);
    }
  }

  HF_INLINE RowTotal total(int r) const { return {base_[r], ptx::quad_sum(sum_[r]), top_[r]}; }

  HF_INLINE void adopt(int r, RowTotal total) {
    base_[r] = total.reference;
    sum_[r] = ptx::lane() % 4 == 0 ? total.sum : 0.0F;
    top_[r] = total.top;
  }

 private:
  HF_INLINE void mask(float (&s)[kKeys / 2], int tile, Bits present) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int count = T::kSparse ? kKeys : most(ends_[r] - tile * kKeys, 0);
      const Bits seen = (count < kKeys ? present & ((Bits{1} << count) - 1) : present) >> ptx::lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = s[i / 2 * 4 + 2 * r + i % 2];
        score = (seen >> (i / 2 * 8 + i % 2) & 1) != 0 ? score : -kInfinity;
      }
    }
  }

  float scale_;
  /// The keys that each row sees.
  int ends_[2];
  float top_[2]{-kInfinity, -kInfinity};
  float base_[2]{-kLargestFloat, -kLargestFloat};
  float sum_[2]{};
};

template <int kCount>
HF_INLINE void rescale(float (&output)[kCount], const float (&factors)[2]) {
  if (!ptx::any(factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) output[i] *= factors[i / 2 % 2];
}

}  // namespace hotforge::latent
