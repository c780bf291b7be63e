// A warp's query rows: their two products with each tile, and the softmax between.
#pragma once

#include "templates/attention/decode/ring.cuh"
#include "templates/attention/scores.cuh"
#include "templates/attention/softmax.cuh"
#include "templates/ptx/convert.cuh"
#include "templates/ptx/mma.cuh"

namespace hotforge::attention::decode {

constexpr int kFragments = kSettings.bm / kFragmentRows;

template <bool kWidened>
struct OperandOf {
  using Type = Element;
};
/// e4m3 widens to fp16 in one instruction, and to bf16 in none.
template <>
struct OperandOf<true> {
  using Type = Half;
};

/// A score's weight, if `top` has weight 1. Subtracting first keeps it exact however large the scores are.
HF_INLINE float weight_of(float score, float top, float scale) {
  return ptx::exp2((score - (top == -kInfinity ? 0.0F : top)) * (scale * kLog2E));
}

/// Every lane of the warp calls each function.
class Rows {
 public:
  /// Takes the queries from a stage.
  HF_INLINE Rows(const char* stage, const Segment& segment) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (kE4m3) {
#pragma unroll
        for (int r = 0; r < 2; ++r) unscale_[f][r] = read_for_e4m3(stage, f, r) * segment.k_descale;
      } else {
        read(ptx::shared_address(stage), f);
      }
    }
  }

  HF_INLINE void reset() {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      states_[f][0] = states_[f][1] = {-kInfinity, 0.0F};
#pragma unroll
      for (float& value : values_[f]) value = 0;
    }
  }

  HF_INLINE void attend(const AttentionParams& p, const Segment& segment, const char* stage, KeyTile tile) {
    float scores[kFragments][kScores] = {};
    multiply_keys(scores, ptx::shared_address(stage));
    u32 weights[kFragments][kScores / 2];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (kE4m3) {
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[f][i] *= unscale_[f][i / 2 % 2];
      }
      const u32 row = segment.first_row + f * kFragmentRows + ptx::lane() / 4;
      mask_scores(scores[f], p, segment.item, segment.item.common, tile, {row_at(row), row_at(row + 8)});
      weigh(scores[f], f, late_scale(p));
      pack_all<Operand>(weights[f], scores[f]);
    }
    multiply_values(weights, ptx::shared_address(stage) + kLayout.v_offset);
  }

  /// Leaves the first `count` rows of a fragment in a stage, as kLayout.out_tile, and their states beside it.
  HF_INLINE void write(char* stage, RowState* states, int f, int count) const {
    const u32 place = ptx::lane() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 8 * r + ptx::lane() / 4;
      const float sum = ptx::quad_sum(states_[f][r].sum);
      if (row >= count) continue;
      if (place == 0) states[row] = {states_[f][r].top, sum};
      const float* const v = values_[f] + 2 * r;
      if constexpr (kE4m3) {
#pragma unroll
        for (int i = 0; i < kValueDepth / 2; i += 8) {
          *reinterpret_cast<float4*>(stage + kLayout.out_tile.offset(row, i / 2 + place)) = {
              v[i], v[i + 4], v[i + 1], v[i + 5]};
        }
      } else {
#pragma unroll
        for (int i = 0; i < kValueDepth / 2; i += 4) {
          *reinterpret_cast<float2*>(stage + kLayout.out_tile.offset(row, i / 2 + place / 2) +
                                     place % 2 * 8) = {v[i], v[i + 1]};
        }
      }
    }
  }

 private:
  using Operand = OperandOf<kE4m3>::Type;
  static constexpr int kScores = kSettings.bn / 2;
  static constexpr int kDepthSteps = kLayout.depth / 16;

  HF_INLINE static Row row_at(u32 index) {
    return {static_cast<int>(index / kGroup), static_cast<int>(index % kGroup)};
  }

  HF_INLINE void read(u32 stage, int f) {
    const u32 lane = ptx::lane();
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      ptx::load_matrices(queries_[f][step],
                         stage + kLayout.q_tile.offset(f * kFragmentRows + lane % 16, 2 * step + lane / 16));
    }
  }

  /// A lane gets four neighbouring columns of each e4m3 key, so it takes the same four of its query: a sum
  /// does not mind their order. A bf16 row is scaled into fp16's range, and the result undoes that.
  HF_INLINE float read_for_e4m3(const char* stage, int f, int r) {
    const u32 row = f * kFragmentRows + 8 * r + ptx::lane() / 4;
    const u32 place = ptx::lane() % 4;
    const auto low = [](u32 pair) { return bit_cast<float>(pair << 16); };
    const auto high = [](u32 pair) { return bit_cast<float>(pair & 0xFFFF0000); };
    float largest = 0x1p-100F;
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      uint2 four{};
      if (16 * step < kDepth)
        four = *reinterpret_cast<const uint2*>(stage + kLayout.q_tile.offset(row, 2 * step + place / 2) +
                                               place % 2 * 8);
      queries_[f][step][r] = four.x;
      queries_[f][step][r + 2] = four.y;
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(low(four.x)), fabsf(high(four.x)))),
                      fmaxf(fabsf(low(four.y)), fabsf(high(four.y))));
    }
    if constexpr (kSame<Element, Half>) return 1.0F;
    const u32 power = (bit_cast<u32>(ptx::quad_max(largest)) & 0x7F800000) - (14 << 23);
    const float inverse = bit_cast<float>((254U << 23) - power);
#pragma unroll
    for (int i = 0; i < 2 * kDepthSteps; ++i) {
      u32& pair = queries_[f][i / 2][r + i % 2 * 2];
      pair = pack<Half>(low(pair) * inverse, high(pair) * inverse);
    }
    return bit_cast<float>(power);
  }

  HF_INLINE void multiply_keys(float (&scores)[kFragments][kScores], u32 keys) const {
    const u32 lane = ptx::lane();
#pragma unroll
    for (int chunk = 0; chunk < kLayout.depth * sizeof(KvElement) / 16; chunk += 2) {
#pragma unroll
      for (int key = 0; key < kSettings.bn; key += 16) {
        u32 k[4];
        ptx::load_matrices(k, keys + key * kLayout.k_tile.width +
                                  kLayout.k_tile.offset(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            float* const to = scores[f] + key / 2 + 2 * i;
            if constexpr (kE4m3) {
              ptx::mma<Half>(to, queries_[f][chunk], ptx::widen_e4m3<Half>(k[i], false),
                             ptx::widen_e4m3<Half>(k[i], true));
              ptx::mma<Half>(to, queries_[f][chunk + 1], ptx::widen_e4m3<Half>(k[i + 1], false),
                             ptx::widen_e4m3<Half>(k[i + 1], true));
            } else {
              ptx::mma<Operand>(to, queries_[f][chunk / 2], k[i], k[i + 1]);
            }
          }
        }
      }
    }
  }

  /// With e4m3, transposing pairs of bytes gives a lane two columns of two keys. The even columns of each 16
  /// then make one product and the odd ones another; write() puts them back in order.
  HF_INLINE void multiply_values(const u32 (&weights)[kFragments][kScores / 2], u32 values) {
    const u32 lane = ptx::lane();
#pragma unroll
    for (int key = 0; key < kSettings.bn; key += 16) {
#pragma unroll
      for (int chunk = 0; chunk < kLayout.value_depth * sizeof(KvElement) / 16; chunk += 2) {
        u32 v[4];
        ptx::load_matrices_transposed(
            v, values + key * kLayout.v_tile.width + kLayout.v_tile.offset(lane % 16, chunk + lane / 16));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const u32* const a = weights[f] + key / 4;
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            if constexpr (kE4m3) {
              const u32 first = __byte_perm(v[i], 0, 0x3120);
              const u32 second = __byte_perm(v[i + 1], 0, 0x3120);
              ptx::mma<Half>(values_[f] + 8 * chunk + 4 * i, a, ptx::widen_e4m3<Half>(first, false),
                             ptx::widen_e4m3<Half>(second, false));
              ptx::mma<Half>(values_[f] + 8 * chunk + 4 * i + 4, a, ptx::widen_e4m3<Half>(first, true),
                             ptx::widen_e4m3<Half>(second, true));
            } else {
              ptx::mma<Operand>(values_[f] + 4 * chunk + 2 * i, a, v[i], v[i + 1]);
            }
          }
        }
      }
    }
  }

  /// Replaces scores by weights. Unlike Softmax it keeps each row's true maximum, which is what partials are
  /// merged by; with memory as the limit, the shuffles are free.
  HF_INLINE void weigh(float (&scores)[kScores], int f, float scale) {
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowState& state = states_[f][r];
      float top = state.top;
#pragma unroll
      for (int slot = 0; slot < kScores / 2; ++slot) {
        float& score = scores[register_of(r, slot)];
        score = least(score, kLargestFloat);
        top = fmaxf(top, score);
      }
      top = ptx::quad_max(top);
      factors[r] = top == state.top ? 1.0F : weight_of(state.top, top, scale);
      state = {top, state.sum * factors[r]};
#pragma unroll
      for (int slot = 0; slot < kScores / 2; ++slot) {
        float& score = scores[register_of(r, slot)];
        score = weight_of(score, top, scale);
        state.sum += score;
      }
    }
    if (ptx::any(factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kLayout.value_depth / 2; ++i) values_[f][i] *= factors[i / 2 % 2];
    }
  }

  u32 queries_[kFragments][kDepthSteps][4];
  float values_[kFragments][kLayout.value_depth / 2];
  /// The sums are this lane's share of its quad's.
  RowState states_[kFragments][2];
  /// From an e4m3 product to a true one.
  float unscale_[kFragments][2];
};

}  // namespace hotforge::attention::decode
