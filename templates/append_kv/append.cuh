// One thread's share of appending K and V. The host can run it too.
#pragma once

#include "templates/common/numeric.cuh"
#include "templates/common/strided.cuh"

namespace hotforge::append {

constexpr int kThreads = 128;

/// New rows of K and V, or of Q: `rows` for each sequence, or in all if there are offsets.
struct Tokens {
  const u32* offsets;
  int rows;

  struct Token {
    /// -1 if the row is no sequence's.
    int sequence;
    /// Within the sequence.
    int index;
    int row;
  };

  HF_INLINE i64 total(int batch) const { return offsets != nullptr ? rows : i64{rows} * batch; }
  HF_INLINE int first(int b) const { return bounded(offsets[b], rows); }
  HF_INLINE int count(int b) const { return offsets != nullptr ? most(first(b + 1) - first(b), 0) : rows; }

  HF_INLINE Token at(int flat, int batch) const {
    if (offsets == nullptr) return {flat / rows, flat % rows, flat % rows};
    const int b = last_at_most(batch, flat, [&](int i) { return first(i); });
    return {flat >= first(b) && flat < first(b + 1) ? b : -1, flat - first(b), flat};
  }
};

/// Absent arguments are null. Ragged tensors have an outer stride of 0.
struct Params {
  Strided k;
  Strided v;
  Strided k_cache;
  Strided v_cache;
  Strided q;
  Strided q_out;
  /// Only their row strides count.
  Strided cos;
  Strided sin;
  Descale k_descale;
  Descale v_descale;
  Tokens keys;
  Tokens queries;
  const u32* kv_lengths;
  const u32* rotary_positions;
  const u32* kv_offsets;
  const u32* slot_table;
  const u32* page_table;
  i64 page_table_stride;
  int* out_lengths;
  int* out_q_lengths;
  int batch;
  /// The cache's slots or pages, and the rows of each.
  int slots;
  int slot_rows;
  /// The keys that a sequence has room for, or that all have in a ragged cache.
  int room;
  /// The rows of `cos` and `sin`.
  int positions;
  bool interleaved;
  bool q_same_position;
};

/// A key's outer index and row in the cache. The outer index is -1 if it has no place.
struct Place {
  int outer;
  int row;
};

/// How many more keys a sequence's room holds, if its pages are valid.
HF_INLINE int room_left(const Params& p, int b) {
  const auto length = static_cast<int>(p.kv_lengths[b]);
  const bool has_slot = p.slot_table == nullptr || p.slot_table[b] < static_cast<u32>(p.slots);
  return length < 0 || !has_slot ? 0 : most(Tokens{p.kv_offsets, p.room}.count(b) - length, 0);
}

/// For an `index` below room_left().
HF_INLINE Place place_of(const Params& p, int b, int index) {
  const int key = static_cast<int>(p.kv_lengths[b]) + index;
  if (p.kv_offsets != nullptr) return {0, bounded(p.kv_offsets[b], p.room) + key};
  if (p.page_table == nullptr) return {p.slot_table != nullptr ? static_cast<int>(p.slot_table[b]) : b, key};
  const u32 page = p.page_table[b * p.page_table_stride + key / p.slot_rows];
  return {page < static_cast<u32>(p.slots) ? static_cast<int>(page) : -1, key % p.slot_rows};
}

/// The least of these over a warp's lanes is how many of a sequence's new tokens come before the first that
/// is dropped. Each lane looks at every 32nd page.
HF_INLINE int kept_tokens(const Params& p, int b, int lane) {
  int kept = least(p.keys.count(b), room_left(p, b));
  if (p.page_table == nullptr || kept == 0) return kept;
  const i64 before = p.kv_lengths[b] % p.slot_rows;
  for (i64 start = i64{lane} * p.slot_rows - before; start < kept; start += i64{32} * p.slot_rows) {
    const auto index = static_cast<int>(most<i64>(start, 0));
    if (place_of(p, b, index).outer < 0) kept = index;
  }
  return kept;
}

HF_INLINE void write_lengths(const Params& p, int b, int kept) {
  if (p.out_lengths != nullptr) p.out_lengths[b] = static_cast<int>(p.kv_lengths[b]) + kept;
  if (p.out_q_lengths != nullptr) p.out_q_lengths[b] = most(p.queries.count(b) - (p.keys.count(b) - kept), 0);
}

/// E4M3(value), in one instruction where there is one.
HF_INLINE E4M3 to_e4m3(float value) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return bit_cast<E4M3>(static_cast<u8>(pair));
#else
  return E4M3(value);
#endif
}

/// A thread moves one unit of a head: a run of columns, or two runs that rotate together.
struct Units {
  int run;
  int rotary;

  HF_INLINE constexpr int pairs() const { return rotary / 2 / run; }
  HF_INLINE constexpr int rotated(int depth) const { return depth / run - pairs(); }
  HF_INLINE constexpr int of_kv_head(int depth, int value_depth) const {
    return rotated(depth) + value_depth / run;
  }
};

HF_INLINE constexpr Units units_of(bool unaligned, int rotary) { return {unaligned ? 1 : 8, rotary}; }

/// T has the types Element, KvElement, Query and Angle, and kKvHeads, kDepth, kValueDepth, kHeads (0 without
/// q), kRotary and kUnaligned.
template <class T>
class Append {
  static constexpr Units kUnits = units_of(T::kUnaligned, T::kRotary);
  static constexpr int kRun = kUnits.run;
  static constexpr int kPairs = kUnits.pairs();
  static constexpr int kKeyUnits = kUnits.rotated(T::kDepth);
  static constexpr int kKvUnits = kUnits.of_kv_head(T::kDepth, T::kValueDepth);

 public:
  /// Units of K and V come first, then those of Q.
  HF_INLINE static void move_unit(const Params& p, i64 unit) {
    const i64 kv_units = p.keys.total(p.batch) * T::kKvHeads * kKvUnits;
    if (unit < kv_units) return move_kv(p, unit / kKvUnits, static_cast<int>(unit % kKvUnits));
    if constexpr (T::kHeads != 0) {
      const i64 head_row = (unit - kv_units) / kKeyUnits;
      if (head_row < p.queries.total(p.batch) * T::kHeads)
        move_q(p, head_row, static_cast<int>((unit - kv_units) % kKeyUnits));
    }
  }

 private:
  template <class E>
  struct alignas(least<int>(kRun * sizeof(E), 16)) Run {
    E values[kRun];
  };

  template <class E>
  HF_INLINE static Run<E> load(const char* row, int run) {
    return reinterpret_cast<const Run<E>*>(row)[run];
  }

  template <class To, class From>
  HF_INLINE static void store(char* row, int run, const From* values, float descale) {
    Run<To> result;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if constexpr (kSame<From, To>) {
        result.values[i] = values[i];
      } else if constexpr (kSame<To, E4M3>) {
        result.values[i] = to_e4m3(static_cast<float>(values[i]) / descale);
      } else {
        result.values[i] = To(values[i]);
      }
    }
    reinterpret_cast<Run<To>*>(row)[run] = result;
  }

  template <class To, class From, bool kInterleaved>
  HF_INLINE static void rotate(const Params& p, const char* from, char* to, int pair, i64 position,
                               float descale) {
    const int runs[2] = {kInterleaved ? 2 * pair : pair, kInterleaved ? 2 * pair + 1 : pair + kPairs};
    const Run<From> in[2] = {load<From>(from, runs[0]), load<From>(from, runs[1])};
    const bool known = position >= 0 && position < p.positions;
    Run<typename T::Angle> cos{};
    Run<typename T::Angle> sin{};
    if (known) {
      cos = load<typename T::Angle>(p.cos.data + position * p.cos.row, pair);
      sin = load<typename T::Angle>(p.sin.data + position * p.sin.row, pair);
    }
    float out[2 * kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int a = kInterleaved ? 2 * i : i;
      const int b = kInterleaved ? 2 * i + 1 : i + kRun;
      const float x = in[a / kRun].values[a % kRun];
      const float y = in[b / kRun].values[b % kRun];
      const float c = known ? static_cast<float>(cos.values[i]) : bit_cast<float>(0x7FC00000U);
      const float s = sin.values[i];
      out[a] = x * c - y * s;
      out[b] = x * s + y * c;
    }
    store<To>(to, runs[0], out, descale);
    store<To>(to, runs[1], out + kRun, descale);
  }

  /// For a row of K or Q, `index` positions after its sequence's first new token.
  template <class To, class From>
  HF_INLINE static void move_rotated(const Params& p, const char* from, char* to, int unit, int b, int index,
                                     float descale) {
    if (unit >= kPairs) return store<To>(to, unit + kPairs, load<From>(from, unit + kPairs).values, descale);
    if constexpr (kPairs != 0) {
      const i64 position =
          static_cast<int>((p.rotary_positions != nullptr ? p.rotary_positions : p.kv_lengths)[b]) +
          i64{index};
      p.interleaved ? rotate<To, From, true>(p, from, to, unit, position, descale)
                    : rotate<To, From, false>(p, from, to, unit, position, descale);
    }
  }

  HF_INLINE static void move_kv(const Params& p, i64 head_row, int unit) {
    using From = typename T::Element;
    using To = typename T::KvElement;
    const auto head = static_cast<int>(head_row % T::kKvHeads);
    const auto [b, index, row] = p.keys.at(static_cast<int>(head_row / T::kKvHeads), p.batch);
    if (b < 0 || index >= room_left(p, b)) return;
    const Place place = place_of(p, b, index);
    if (place.outer < 0) return;
    if (unit < kKeyUnits) {
      move_rotated<To, From>(p, p.k.at(b, row, head), p.k_cache.at(place.outer, place.row, head), unit, b,
                             index, p.k_descale.at(b, head));
    } else {
      const int run = unit - kKeyUnits;
      store<To>(p.v_cache.at(place.outer, place.row, head), run, load<From>(p.v.at(b, row, head), run).values,
                p.v_descale.at(b, head));
    }
  }

  HF_INLINE static void move_q(const Params& p, i64 head_row, int unit) {
    using Query = typename T::Query;
    const auto head = static_cast<int>(head_row % T::kHeads);
    const auto [b, index, row] = p.queries.at(static_cast<int>(head_row / T::kHeads), p.batch);
    if (b < 0) return;
    move_rotated<Query, Query>(p, p.q.at(b, row, head), p.q_out.at(b, row, head), unit, b,
                               p.q_same_position ? 0 : index, 1.0F);
  }
};

}  // namespace hotforge::append
