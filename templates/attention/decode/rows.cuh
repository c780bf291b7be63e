// A warp's query rows: their two products with each tile, the softmax between, and their partial results.
#pragma once

#include "templates/attention/common/scores.cuh"
#include "templates/attention/common/softmax.cuh"
#include "templates/attention/decode/worker.cuh"
#include "templates/ptx/convert.cuh"
#include "templates/ptx/mma.cuh"

namespace hotforge::attention::decode {

/// The type of the products' operands. e4m3 widens to fp16 in one instruction, and to bf16 in none.
template <class T>
using Operand = Select<kE4m3<T>, Half, typename T::Element>;

/// Four columns of one row over some of its keys, not yet divided by the sum.
struct Partial {
  RowState state{-kInfinity, 0.0F};
  float4 values{};
};

template <int kCount>
HF_INLINE Partial merged(const Partial (&parts)[kCount], float scale_log2) {
  Partial all;
#pragma unroll
  for (const Partial& part : parts) all.state.reference = fmaxf(all.state.reference, part.state.reference);
#pragma unroll
  for (const Partial& part : parts) {
    const float weight = weight_of(part.state.reference, all.state.reference, scale_log2);
    all.state.sum += weight * part.state.sum;
    all.values.x += weight * part.values.x;
    all.values.y += weight * part.values.y;
    all.values.z += weight * part.values.z;
    all.values.w += weight * part.values.w;
  }
  return all;
}

/// Every lane of the warp calls each function.
template <class T, class Softmax>
class Rows {
 public:
  /// Takes the queries from a stage.
  HF_INLINE Rows(const char* stage, const Segment& segment) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (kE4m3<T>) {
#pragma unroll
        for (int r = 0; r < 2; ++r) unscale_[f][r] = read_for_e4m3(stage, f, r) * segment.k_descale;
      } else {
        const u32 lane = ptx::lane();
        const u32 start = ptx::shared_address(stage);
#pragma unroll
        for (int step = 0; step < kDepthSteps; ++step) {
          const u32 offset = kLayout<T>.q_tile.offset(f * kFragmentRows + lane % 16, 2 * step + lane / 16);
          ptx::load_matrices(queries_[f][step], start + offset);
        }
      }
    }
  }

  HF_INLINE void reset() {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      softmax_[f].reset();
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
      if constexpr (kE4m3<T>) {
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[f][i] *= unscale_[f][i / 2 % 2];
      }
      const u32 row = segment.first_row + f * kFragmentRows + ptx::lane() / 4;
      mask_scores<T>(scores[f], p, segment.work, segment.work.common, tile,
                     {row_at(row, kGroup<T>), row_at(row + 8, kGroup<T>)});
      softmax_[f].add(scores[f], weights[f], values_[f], late_scale_log2<T>(p), NoWait{});
    }
    multiply_values(weights, ptx::shared_address(stage) + kLayout<T>.v_offset);
  }

  /// Leaves the first `count` rows of a fragment in a stage, as Layout::out_tile, and their states beside it.
  HF_INLINE void write(char* stage, RowState* states, int f, int count) const {
    const u32 place = ptx::lane() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 8 * r + ptx::lane() / 4;
      const float sum = softmax_[f].sum(r);
      if (row >= count) continue;
      if (place == 0) states[row] = {softmax_[f].reference(r), sum};
      const float* const v = values_[f] + 2 * r;
      if constexpr (kE4m3<T>) {
#pragma unroll
        for (int i = 0; i < T::kValueDepth / 2; i += 8) {
          *reinterpret_cast<float4*>(stage + kLayout<T>.out_tile.offset(row, i / 2 + place)) = {
              v[i], v[i + 4], v[i + 1], v[i + 5]};
        }
      } else {
#pragma unroll
        for (int i = 0; i < T::kValueDepth / 2; i += 4) {
          *reinterpret_cast<float2*>(stage + kLayout<T>.out_tile.offset(row, i / 2 + place / 2) +
                                     place % 2 * 8) = {v[i], v[i + 1]};
        }
      }
    }
  }

 private:
  static constexpr int kFragments = T::kSettings.bm / kFragmentRows;
  static constexpr int kChunkColumns = 16 / sizeof(typename T::KvElement);
  static constexpr int kScores = T::kSettings.bn / 2;
  static constexpr int kDepthSteps = kLayout<T>.depth / 16;

  HF_INLINE static u32 widen(u32 bytes, bool high) { return ptx::widen_e4m3<Half>(bytes, high); }

  /// A lane gets four neighbouring columns of each e4m3 key, so it takes the same four of its query: a sum
  /// does not mind their order. A bf16 row is scaled into fp16's range, and the result undoes that.
  HF_INLINE float read_for_e4m3(const char* stage, int f, int r) {
    const u32 row = f * kFragmentRows + 8 * r + ptx::lane() / 4;
    const u32 place = ptx::lane() % 4;
    if constexpr (kE4m3Queries<T>) {
#pragma unroll
      for (int step = 0; step < kDepthSteps; ++step) {
        const u32 four =
            *reinterpret_cast<const u32*>(stage + kLayout<T>.q_tile.offset(row, step) + 4 * place);
        queries_[f][step][r] = widen(four, false);
        queries_[f][step][r + 2] = widen(four, true);
      }
      return 1.0F;
    }
    const auto low = [](u32 pair) { return bit_cast<float>(pair << 16); };
    const auto high = [](u32 pair) { return bit_cast<float>(pair & 0xFFFF0000); };
    float largest = 0x1p-100F;
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      uint2 four{};
      if (16 * step < T::kDepth)
        four = *reinterpret_cast<const uint2*>(stage + kLayout<T>.q_tile.offset(row, 2 * step + place / 2) +
                                               place % 2 * 8);
      queries_[f][step][r] = four.x;
      queries_[f][step][r + 2] = four.y;
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(low(four.x)), fabsf(high(four.x)))),
                      fmaxf(fabsf(low(four.y)), fabsf(high(four.y))));
    }
    if constexpr (kSame<typename T::Element, Half>) return 1.0F;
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
    for (int chunk = 0; chunk < kLayout<T>.depth / kChunkColumns; chunk += 2) {
#pragma unroll
      for (int key = 0; key < T::kSettings.bn; key += 16) {
        u32 k[4];
        ptx::load_matrices(k, keys + key * kLayout<T>.k_tile.width +
                                  kLayout<T>.k_tile.offset(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            float* const to = scores[f] + key / 2 + 2 * i;
            if constexpr (kE4m3<T>) {
              ptx::mma<Half>(to, queries_[f][chunk], widen(k[i], false), widen(k[i], true));
              ptx::mma<Half>(to, queries_[f][chunk + 1], widen(k[i + 1], false), widen(k[i + 1], true));
            } else {
              ptx::mma<Operand<T>>(to, queries_[f][chunk / 2], k[i], k[i + 1]);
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
    for (int key = 0; key < T::kSettings.bn; key += 16) {
#pragma unroll
      for (int chunk = 0; chunk < kLayout<T>.value_depth / kChunkColumns; chunk += 2) {
        u32 v[4];
        ptx::load_matrices_transposed(v, values + key * kLayout<T>.v_tile.width +
                                             kLayout<T>.v_tile.offset(lane % 16, chunk + lane / 16));
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          const u32* const a = weights[f] + key / 4;
#pragma unroll
          for (int i = 0; i < 4; i += 2) {
            if constexpr (kE4m3<T>) {
              const u32 first = __byte_perm(v[i], 0, 0x3120);
              const u32 second = __byte_perm(v[i + 1], 0, 0x3120);
              ptx::mma<Half>(values_[f] + 8 * chunk + 4 * i, a, widen(first, false), widen(second, false));
              ptx::mma<Half>(values_[f] + 8 * chunk + 4 * i + 4, a, widen(first, true), widen(second, true));
            } else {
              ptx::mma<Operand<T>>(values_[f] + 4 * chunk + 2 * i, a, v[i], v[i + 1]);
            }
          }
        }
      }
    }
  }

  u32 queries_[kFragments][kDepthSteps][4];
  float values_[kFragments][kLayout<T>.value_depth / 2];
  Softmax softmax_[kFragments];
  /// From an e4m3 product to a true one.
  float unscale_[kFragments][2];
};

}  // namespace hotforge::attention::decode
