// Attention by plain loops in fp32: the fallback for what no other kernel takes, and the tuner's reference.
// It shares no tiling with the fast kernels, and the host can run it too.
#pragma once

#include "templates/attention/common/mask.cuh"
#include "templates/common/numeric.cuh"

namespace hotforge::attention::naive {

/// A thread computes up to this many columns of one output row.
constexpr int kMaxColumns = 128;
constexpr int kThreads = 64;

HF_INLINE constexpr i64 thread_count(const AttentionParams& p, int heads, int value_depth) {
  return static_cast<i64>(p.q_offsets != nullptr ? 1 : p.batch) * p.q_rows * heads *
         ceil_div(value_depth, kMaxColumns);
}

template <class T>
class Naive {
 public:
  HF_INLINE static void run(const AttentionParams& p, i64 thread) {
    // Neighbouring threads share a KV head, so they read the same keys.
    const auto take = [&](int size) {
      const auto part = static_cast<int>(thread % size);
      thread /= size;
      return part;
    };
    const int member = take(kGroup);
    const int row = take(p.q_rows);
    const int head = take(T::kKvHeads) * kGroup + member;
    const int first_column = take(ceil_div(T::kValueDepth, kMaxColumns)) * kMaxColumns;
    const int batch = p.q_offsets != nullptr ? sequence_holding(p, row) : static_cast<int>(thread);
    const Sequence sequence = sequence_of(p, batch);
    const int query = row - sequence.q_row;
    if (query < 0 || query >= sequence.queries) return;
    attend(p, sequence, {batch, head, query, sequence.start + query, 0}, first_column);
  }

 private:
  using Element = typename T::Element;
  using KvElement = typename T::KvElement;
  using Output = typename T::Output;
  using M = typename T::Mask;
  static constexpr int kGroup = T::kHeads / T::kKvHeads;
  /// Elements that are loaded at a time.
  static constexpr int kRun = T::kUnaligned ? 1 : 16 / sizeof(Element);
  static constexpr int kColumns = least(T::kValueDepth, kMaxColumns);
  /// Keys taken together, so that a piece of the query is loaded once for all of them.
  static constexpr int kKeys = 8;

  template <class E>
  struct alignas(kRun * sizeof(E)) Run {
    E at[kRun];
  };

  template <class E>
  HF_INLINE static Run<E> load(const char* row, int column) {
    return reinterpret_cast<const Run<E>*>(row)[column / kRun];
  }

  /// Scores of the keys from at.key up; -infinity for those hidden or past `end`.
  HF_INLINE static void score(const AttentionParams& p, const Sequence& sequence, Position at, int end,
                              float (&scores)[kKeys]) {
    const char* const q = p.q.at(at.batch, sequence.q_row + at.query, at.head);
    const char* keys[kKeys];
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      const KeyPlace place =
          place_of<T::kPage>(p, sequence.kv_slot, sequence.kv_row, least(at.key + j, end - 1));
      keys[j] = p.k.at(place.outer, place.row, at.head / kGroup);
      scores[j] = 0;
    }
#pragma unroll 1
    for (int column = 0; column < T::kDepth; column += kRun) {
      const auto a = load<typename T::QElement>(q, column);
#pragma unroll
      for (int j = 0; j < kKeys; ++j) {
        const auto b = load<KvElement>(keys[j], column);
#pragma unroll
        for (int i = 0; i < kRun; ++i) scores[j] += a.at[i] * b.at[i];
      }
    }
#pragma unroll 1
    for (int j = 0; j < kKeys; ++j, ++at.key) {
      float value = scores[j] * p.k_descale.at(at.batch, at.head / kGroup) *
                    p.q_descale.at(at.batch, at.head / kGroup) * p.scale;
      if (p.softcap > 0) value = p.softcap * tanhf(value / p.softcap);
      const bool visible = at.key < end && M::visible(p.mask, at);
      scores[j] = visible ? least(M::score(p.mask, at, value), kLargestFloat) : -kInfinity;
    }
  }

  HF_INLINE static void attend(const AttentionParams& p, const Sequence& sequence, Position at,
                               int first_column) {
    const Range keys = within(M::range(p.mask, at.batch, at.position), sequence.keys);
    float top = sink_of<Element>(p, at.head);
    float sum = top == -kInfinity ? 0.0F : 1.0F;
    float values[kColumns] = {};
    for (at.key = keys.begin; at.key < keys.end; at.key += kKeys) {
      float scores[kKeys];
      score(p, sequence, at, keys.end, scores);
#pragma unroll 1
      for (int j = 0; j < kKeys; ++j) {
        if (scores[j] == -kInfinity) continue;
        if (scores[j] > top) {
          const float factor = expf(top - scores[j]);
          top = scores[j];
          sum *= factor;
#pragma unroll
          for (float& value : values) value *= factor;
        }
        const float weight = expf(scores[j] - top);
        sum += weight;
        const KeyPlace place = place_of<T::kPage>(p, sequence.kv_slot, sequence.kv_row, at.key + j);
        const char* const v = p.v.at(place.outer, place.row, at.head / kGroup);
#pragma unroll
        for (int column = 0; column < kColumns; column += kRun) {
          const auto run = load<KvElement>(v, T::kValueDepth % kColumns == 0
                                                  ? first_column + column
                                                  : least(first_column + column, T::kValueDepth - kRun));
#pragma unroll
          for (int i = 0; i < kRun; ++i) values[column + i] += weight * run.at[i];
        }
      }
    }

    const int row = sequence.q_row + at.query;
    Output* const out = reinterpret_cast<Output*>(p.out.at(at.batch, row, at.head)) + first_column;
    const float factor = sum == 0 ? 0.0F : p.v_descale.at(at.batch, at.head / kGroup) / sum;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (first_column + column < T::kValueDepth) out[column] = Output(values[column] * factor);
    }
    if (p.lse.data != nullptr && first_column == 0) {
      *reinterpret_cast<float*>(p.lse.at(at.batch, row, at.head)) = top + logf(sum);
    }
  }
};

}  // namespace hotforge::attention::naive
