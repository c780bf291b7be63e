// One warp's rows of a work tile: both products and the softmax.
#pragma once

#include "templates/attention/common/store.cuh"
#include "templates/attention/sm80/loader.cuh"
#include "templates/ptx/mma.cuh"

namespace hotforge::attention::fa2 {

/// The rows come in bands of 16. Each fragment of K and V serves all bands, so two of them halve the reads of
/// shared memory, which otherwise set the pace.
template <class T, class Softmax>
class Warp {
 public:
  HF_INLINE Warp(const AttentionParams& p, const Task& task) : p_(p), task_(task) {
#pragma unroll
    for (Softmax& softmax : softmax_) softmax.reset();
  }

  /// Once Q is in shared memory.
  HF_INLINE void hold_queries() {
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) read_queries(step);
  }

  /// S = Q K^T.
  HF_INLINE void multiply_keys(u32 stage) {
    const u32 origin = kKeys.swizzle().offset(ptx::lane() / 16 * 8 + ptx::lane() % 8, ptx::lane() / 8 % 2);
#pragma unroll
    for (auto& band : scores_) {
#pragma unroll
      for (float& score : band) score = 0;
    }
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      if constexpr (!T::kSettings.q_registers) read_queries(step);
#pragma unroll
      for (int key = 0; key < T::kSettings.bn; key += 16) {
        u32 keys[4];
        ptx::load_matrices(keys, ptx::address_at(stage) + kKeys.moved(origin, key, 2 * step));
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          multiply(scores_[band] + key / 2, queries_[step][band], keys);
      }
    }
  }

  /// Turns the scores into weights.
  HF_INLINE void weigh(KeyTile tile) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if constexpr (kE4m3<T>) {
#pragma unroll
        for (float& score : scores_[band]) score *= task_.k_descale;
      }
      mask_scores<T>(scores_[band], p_, task_.work, task_.work.common, tile, {row(band, 0), row(band, 1)});
      softmax_[band].add(scores_[band], weights_[band], output_[band], late_scale_log2<T>(p_), NoWait{});
    }
  }

  /// O += P V.
  HF_INLINE void multiply_values(u32 stage) {
    const u32 origin = kValues.swizzle().offset(ptx::lane() % 16, ptx::lane() / 16);
#pragma unroll
    for (int key = 0; key < T::kSettings.bn; key += 16) {
#pragma unroll
      for (int step = 0; step < kValues.steps(); ++step) {
        u32 values[4];
        ptx::load_matrices_transposed(
            values, ptx::address_at(stage + kKeys.bytes()) + kValues.moved(origin, key, 2 * step));
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          multiply(output_[band] + 8 * step, weights_[band] + key / 4, values);
      }
    }
  }

  HF_INLINE void store() const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      float factor[2];
      finish_rows<T>(p_, task_.work, softmax_[band], {row(band, 0), row(band, 1)}, late_scale<T>(p_), factor);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        store_row<T>(p_, task_.work, output_[band], r, row(band, r),
                     kE4m3<T> ? factor[r] * task_.v_descale : factor[r]);
      }
    }
  }

 private:
  static constexpr SharedTile kQueries = kLayout<T>.q_tile;
  static constexpr SharedTile kKeys = kLayout<T>.k_tile;
  static constexpr SharedTile kValues = kLayout<T>.v_tile;
  static constexpr int kBands = T::kSettings.warp_rows / 16;
  static constexpr int kDepthSteps = kKeys.steps();

  HF_INLINE static u32 first_row() { return threadIdx.x / 32 * T::kSettings.warp_rows; }

  HF_INLINE static Row row(int band, int r) {
    return row_at(first_row() + 16 * band + 8 * r + ptx::lane() / 4, T::kSettings.pack);
  }

  /// A 16 x 16 x 16 product.
  HF_INLINE static void multiply(float* sums, const u32* a, const u32 (&b)[4]) {
    ptx::mma<typename T::Element>(sums, a, b[0], b[1]);
    ptx::mma<typename T::Element>(sums + 4, a, b[2], b[3]);
  }

  HF_INLINE void read_queries(int step) {
    const u32 origin = kQueries.swizzle().offset(first_row() + ptx::lane() % 16, ptx::lane() / 16);
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      ptx::load_matrices(queries_[step][band], ptx::address_at(kQueries.moved(origin, 16 * band, 2 * step)));
  }

  const AttentionParams& p_;
  const Task& task_;
  Softmax softmax_[kBands];
  u32 queries_[kDepthSteps][kBands][4];
  float scores_[kBands][T::kSettings.bn / 2];
  u32 weights_[kBands][T::kSettings.bn / 4];
  float output_[kBands][8 * kValues.steps()] = {};
};

}  // namespace hotforge::attention::fa2
