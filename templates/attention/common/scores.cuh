// From a tile of dot products to masked scores.
#pragma once

#include "templates/attention/common/fragment.cuh"
#include "templates/attention/common/tile_walk.cuh"
#include "templates/attention/common/traits.cuh"
#include "templates/ptx/math.cuh"

namespace hotforge::attention {

/// Usually scores stay unscaled, and the scale rides on the exponential's multiply-add for free. That needs
/// a positive scale and nothing between the scale and the softmax.
template <class T>
constexpr bool kScalesEarly = T::kSoftcap || T::kAnyScale || T::Mask::kScores;

/// What the softmax must still multiply scores by.
template <class T>
HF_INLINE float late_scale(const AttentionParams& p) {
  return kScalesEarly<T> ? 1.0F : p.scale;
}
template <class T>
HF_INLINE float late_scale_log2(const AttentionParams& p) {
  return kScalesEarly<T> ? kLog2E : p.scale_log2;
}

/// One of a thread's two rows, counted from the work tile's first query and head.
struct Row {
  int token;
  int head;
};

/// A tile's rows go through `heads` heads of each token in turn.
HF_INLINE Row row_at(u32 index, u32 heads) {
  return {static_cast<int>(index / heads), static_cast<int>(index % heads)};
}

template <class T, int kCount>
HF_INLINE void mask_scores(float (&scores)[kCount], const AttentionParams& p, const WorkTile& work,
                           Range common, KeyTile tile, const Row (&rows)[2]) {
  using Mask = typename T::Mask;
  const int first_key = tile.first_key + 2 * (ptx::lane() % 4);
  if constexpr (kScalesEarly<T>) {
    const float scale = T::kSoftcap ? p.scale * ptx::reciprocal(p.softcap) : p.scale;
#pragma unroll
    for (float& score : scores) score = T::kSoftcap ? p.softcap * ptx::tanh(score * scale) : score * scale;
  }

  // Functors index their own memory, so rows and keys past the work tile's are clamped into it.
  const auto for_each_score = [&](auto change) {
    const Range keys = work.keys;
    if (ptx::uniform(keys.begin == keys.end)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = least(rows[r].token, work.queries - 1);
      Position at{work.batch, work.head + rows[r].head, work.query + token, work.position + token, 0};
#pragma unroll
      for (int slot = 0; slot < kCount / 2; ++slot) {
        at.key = least(first_key + column_of(slot), keys.end - 1);
        change(at, scores[register_of(r, slot)]);
      }
    }
  };
  if constexpr (Mask::kScores) {
    for_each_score([&](const Position& at, float& score) { score = Mask::score(p.mask, at, score); });
  }
  if constexpr (Mask::kFilters) {
    const auto filter = [&](const Position& at, float& score) {
      score = Mask::visible(p.mask, at) ? score : -kInfinity;
    };
    if (tile.filtered) for_each_score(filter);
  }

  if (tile.first_key < common.begin || tile.first_key + 2 * kCount > common.end) {
    Range keys[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      keys[r] = Mask::range(p.mask, work.batch, work.position + least(rows[r].token, work.queries - 1));
      keys[r] = {most(keys[r].begin, 0), least(keys[r].end, work.keys.end)};
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) keep_range<Mask::kBoundsBelow>(scores, r, first_key, keys[r]);
  }
}

}  // namespace hotforge::attention
