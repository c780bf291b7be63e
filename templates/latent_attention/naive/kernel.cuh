// Latent attention in plain fp32, with a warp for each query row. It gives the tuner its reference.
#pragma once

#include "templates/latent_attention/common/params.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::latent::naive {

template <class T>
struct Kernel : LaunchBounds<128> {
  HF_INLINE static void run(const Params& p) {
    for (int index = static_cast<int>(blockIdx.x); index < p.sequences;
         index += static_cast<int>(gridDim.x)) {
      const Sequence s = sequence_of<T::kSparse>(p, index);
      for (u32 row = 4 * blockIdx.y + threadIdx.x / 32; row < static_cast<u32>(s.queries * T::kHeads);
           row += 4 * gridDim.y)
        attend(p, s, static_cast<int>(row));
    }
  }

 private:
  static constexpr int kOwn = ceil_div(T::kDepth, 32);

  /// This lane's columns of a row, which are every 32nd.
  template <class Latent, class Rotary>
  HF_INLINE static void read(const char* latent, const char* rotary, float (&row)[kOwn]) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int column = 32 * i + ptx::lane();
      if (32 * i < T::kValueDepth) {
        row[i] = reinterpret_cast<const Latent*>(latent)[column];
      } else {
        row[i] = column < T::kDepth ? reinterpret_cast<const Rotary*>(rotary)[column - T::kValueDepth] : 0.0F;
      }
    }
  }

  HF_INLINE static void read_key(const Params& p, Place place, float (&key)[kOwn]) {
    const char* const latent = row_at(p.cache.latent, place);
    using Kv = typename T::KvElement;
    read<Select<kScaled<T>, E4M3, Kv>, Select<kScaled<T>, BFloat16, Kv>>(latent,
                                                                         row_at(p.cache.rotary, place), key);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const auto* const scales = reinterpret_cast<const float*>(latent + T::kValueDepth);
      key[i] *= kScaled<T> && 32 * i < T::kValueDepth ? scales[32 * i / kScaledTogether] : descale_of(p);
    }
  }

  HF_INLINE static void attend(const Params& p, const Sequence& s, int row) {
    const QueryRows rows{s.outer, s.token, row, 1};
    const auto at = [&](const Strided& tensor) { return rows.in<T::kHeads>(tensor, 0); };
    float q[kOwn];
    read<typename T::Element, typename T::Element>(at(p.q.latent), at(p.q.rotary), q);
    const float sink = sink_of<T>(p, row % T::kHeads);
    float base = fmaxf(sink, -kLargestFloat);
    float sum = expf(sink - base);
    float top = -kInfinity;
    float output[kOwn]{};
    for (int j = 0; j < keys_seen(p, s, row / T::kHeads); ++j) {
      const Place place = place_of<T::kSparse>(p, entry_of<T::kSparse>(p, s.outer, s.token, j), j);
      if (place.page >= p.pages) continue;
      float key[kOwn];
      read_key(p, place, key);
      float score = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) score += q[i] * key[i];
      score = ptx::warp_sum(score) * p.scale;
      top = fmaxf(top, score);
      const float kept = expf(base - fmaxf(base, score));
      base = fmaxf(base, score);
      const float weight = expf(score - base);
      sum = sum * kept + weight;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) output[i] = output[i] * kept + weight * key[i];
    }
    using Output = typename T::Output;
#pragma unroll
    for (int i = 0; i < T::kValueDepth / 32; ++i)
      reinterpret_cast<Output*>(at(p.out))[32 * i + ptx::lane()] = Output(sum == 0 ? 0.0F : output[i] / sum);
    if (ptx::lane() != 0) return;
    if (p.lse.data != nullptr) *reinterpret_cast<float*>(at(p.lse)) = base + logf(sum);
    if (p.max_scores.data != nullptr) *reinterpret_cast<float*>(at(p.max_scores)) = top;
  }
};

}  // namespace hotforge::latent::naive
