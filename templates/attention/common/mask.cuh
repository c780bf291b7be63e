// Masks, as types. The host joins them into one expression, such as Both<Chunked<0>, Causal>.
//
// A mask gives each query a range of keys, which kernels apply with a few instructions a row and use to skip
// tiles. It may also filter single keys inside that range, and change scores. Its run-time values are words
// of AttentionParams::mask, from the index that is its template argument.
#pragma once

#include "templates/attention/common/params.cuh"
#include "templates/common/range.cuh"

namespace hotforge::attention {

/// One score. `query` counts within the sequence; `position` is that query's place among the keys.
struct Position {
  int batch;
  int head;
  int query;
  int position;
  int key;
};

/// A box of scores, with inclusive bounds.
struct Tile {
  int batch;
  int first_head;
  int last_head;
  int first_query;
  int last_query;
  int first_position;
  int last_position;
  int first_key;
  int last_key;
};

/// How much of a tile is visible. `some` is always a safe answer.
enum class Visible { none, some, all };

/// Sees everything. The other masks override parts of it.
struct Unmasked {
  /// Whether a range can begin after key 0.
  static constexpr bool kBoundsBelow = false;
  /// Whether visible(), classify() and score() do anything.
  static constexpr bool kFilters = false;
  static constexpr bool kClassifies = false;
  static constexpr bool kScores = false;
  /// Whether each query sees one unbroken run of keys, which holds its own position.
  static constexpr bool kRunAtQuery = false;

  /// Neither bound may fall as the position rises.
  HF_INLINE static Range range(const u64* /*words*/, int /*batch*/, int /*position*/) {
    return {0, kMaxLength};
  }
  /// These two speak only of keys inside the range.
  HF_INLINE static bool visible(const u64* /*words*/, const Position& /*at*/) { return true; }
  HF_INLINE static Visible classify(const u64* /*words*/, const Tile& /*tile*/) { return Visible::all; }
  HF_INLINE static float score(const u64* /*words*/, const Position& /*at*/, float value) { return value; }
};

/// The keys that some query from `first` to `last` may see, and those that all of them may.
template <class M>
HF_INLINE Range keys_of_any(const u64* words, int batch, int first, int last) {
  return {M::range(words, batch, first).begin, M::range(words, batch, last).end};
}

template <class M>
HF_INLINE Range keys_of_all(const u64* words, int batch, int first, int last) {
  return {M::range(words, batch, last).begin, M::range(words, batch, first).end};
}

/// The range and the filter together.
template <class M>
HF_INLINE bool sees(const u64* words, const Position& at) {
  return M::range(words, at.batch, at.position).holds(at.key) && M::visible(words, at);
}

template <class M>
HF_INLINE Visible sees(const u64* words, const Tile& tile) {
  const Range any = keys_of_any<M>(words, tile.batch, tile.first_position, tile.last_position);
  if (tile.last_key < any.begin || tile.first_key >= any.end) return Visible::none;
  const Range all = keys_of_all<M>(words, tile.batch, tile.first_position, tile.last_position);
  const bool inside = all.holds(tile.first_key) && all.holds(tile.last_key);
  return least(inside ? Visible::all : Visible::some, M::classify(words, tile));
}

struct Causal : Unmasked {
  static constexpr bool kRunAtQuery = true;

  HF_INLINE static Range range(const u64* /*words*/, int /*batch*/, int position) {
    return {0, position + 1};
  }
};

/// Words: left, right. An unlimited side is 2^30.
template <int kWord>
struct Window : Unmasked {
  static constexpr bool kRunAtQuery = true;
  static constexpr bool kBoundsBelow = true;
  HF_INLINE static Range range(const u64* words, int /*batch*/, int position) {
    return {position - static_cast<int>(words[kWord]), position + static_cast<int>(words[kWord + 1]) + 1};
  }
};

/// Words: the chunk's size, at most 2^30.
template <int kWord>
struct Chunked : Unmasked {
  static constexpr bool kBoundsBelow = true;
  HF_INLINE static Range range(const u64* words, int /*batch*/, int position) {
    if (position < 0) return {0, 0};
    const auto size = static_cast<u32>(words[kWord]);
    const u32 begin = static_cast<u32>(position) / size * size;
    return {static_cast<int>(begin), static_cast<int>(begin + size)};
  }
};

/// Words: those of Chunked, then the address of the key at which one of each sequence's chunks starts.
template <int kWord>
struct ShiftedChunks : Unmasked {
  static constexpr bool kBoundsBelow = true;
  HF_INLINE static Range range(const u64* words, int batch, int position) {
    const auto size = static_cast<int>(words[kWord]);
    const int start = bounded(bit_cast<const u32*>(words[kWord + 1])[batch], kMaxLength);
    // Key 0 lies this far into its chunk.
    const int shift = (size - start % size) % size;
    if (position + shift < 0) return {0, 0};
    const int begin = position - (position + shift) % size;
    return {begin, begin + size};
  }
};

/// Words: the addresses of each sequence's first key and end, or null.
template <int kWord>
struct KeyRange : Unmasked {
  static constexpr bool kBoundsBelow = true;
  HF_INLINE static Range range(const u64* words, int batch, int /*position*/) {
    const auto* first = bit_cast<const u32*>(words[kWord]);
    const auto* end = bit_cast<const u32*>(words[kWord + 1]);
    return {first != nullptr ? bounded(first[batch], kMaxLength) : 0,
            end != nullptr ? bounded(end[batch], kMaxLength) : kMaxLength};
  }
};

/// Words: the address of the bounds, their strides between sequences and between spans, and the count of
/// spans.
template <int kWord>
struct Spans : Unmasked {
  static constexpr bool kRunAtQuery = true;
  static constexpr bool kBoundsBelow = true;

  HF_INLINE static Range range(const u64* words, int batch, int position) {
    const u32* bounds = bit_cast<const u32*>(words[kWord]) + static_cast<i64>(batch * words[kWord + 1]);
    Range seen{position, position + 1};
#pragma unroll 1
    for (auto left = static_cast<int>(words[kWord + 3]); left > 0; --left, bounds += words[kWord + 2]) {
      const Range span{bounded(bounds[0], kMaxLength), bounded(bounds[1], kMaxLength)};
      if (span.holds(position)) seen = {least(seen.begin, span.begin), most(seen.end, span.end)};
    }
    return seen;
  }
};

/// Words: the address; strides of batch, head, query and key; the last query and key, 32 bits each.
template <int kWord, class T>
struct Materialized : Unmasked {
  static constexpr bool kFilters = kSame<T, bool>;
  static constexpr bool kScores = !kFilters;

  HF_INLINE static bool visible(const u64* words, const Position& at) {
    return kScores || read(words, at) != 0;
  }
  HF_INLINE static Visible classify(const u64* /*words*/, const Tile& /*tile*/) {
    return kFilters ? Visible::some : Visible::all;
  }
  HF_INLINE static float score(const u64* words, const Position& at, float value) {
    return kScores ? value + read(words, at) : value;
  }

 private:
  HF_INLINE static float read(const u64* words, const Position& at) {
    const u64* w = words + kWord;
    const int query = least(at.query, static_cast<int>(w[5]));
    const int key = least(at.key, static_cast<int>(w[5] >> 32));
    const auto index = static_cast<i64>(at.batch * w[1] + at.head * w[2] + query * w[3] + key * w[4]);
    if constexpr (kFilters) {
      return bit_cast<const u8*>(w[0])[index] != 0 ? 1.0F : 0.0F;
    } else {
      return bit_cast<const T*>(w[0])[index];
    }
  }
};

/// Words: the slopes' address, and their stride between sequences.
template <int kWord>
struct Alibi : Unmasked {
  static constexpr bool kScores = true;
  HF_INLINE static float score(const u64* words, const Position& at, float value) {
    const float slope =
        bit_cast<const float*>(words[kWord])[static_cast<i64>(at.batch * words[kWord + 1]) + at.head];
    return value - slope * fabsf(static_cast<float>(at.position - at.key));
  }
};

template <class T, class Wanted>
concept Exactly = kSame<T, Wanted>;
template <class T>
concept Number = requires(T value) {
  value * 1.0F;
};

/// A user's functor. Words: its fields. Members are found by name, so a wrong signature is an error
/// instead of being passed over.
template <int kWord, class F>
struct Custom : Unmasked {
  static constexpr bool kFilters = requires { &F::visible; };
  static constexpr bool kClassifies = requires { &F::classify; };
  static constexpr bool kScores = requires { &F::score; };
  static_assert(
      kFilters || kScores,
      "a mask functor defines bool visible(Position at), float score(Position at, float s), or both");
  static_assert(kFilters || !kClassifies, "a mask functor with classify must define visible too");
  static_assert(
      !kFilters ||
          requires(F f, const Position at) {
            { f.visible(at) } -> Number;
          },
      "a mask functor's visible must be bool visible(Position at) const");
  static_assert(
      !kClassifies ||
          requires(F f, const Tile tile) {
            { f.classify(tile) } -> Exactly<Visible>;
          },
      "a mask functor's classify must be Visible classify(Tile tile) const");
  static_assert(
      !kScores ||
          requires(F f, const Position at) {
            { f.score(at, 0.0F) } -> Number;
          },
      "a mask functor's score must be float score(Position at, float s) const");

  HF_INLINE static bool visible(const u64* words, const Position& at) {
    if constexpr (kFilters) return F::from(words + kWord).visible(at);
    return true;
  }
  HF_INLINE static Visible classify(const u64* words, const Tile& tile) {
    if constexpr (kClassifies) return F::from(words + kWord).classify(tile);
    return kFilters ? Visible::some : Visible::all;
  }
  HF_INLINE static float score(const u64* words, const Position& at, float value) {
    if constexpr (kScores) return F::from(words + kWord).score(at, value);
    return value;
  }
};

template <class A, class B>
struct Joined {
  static constexpr bool kRunAtQuery = A::kRunAtQuery && B::kRunAtQuery;
  static constexpr bool kScores = A::kScores || B::kScores;
  HF_INLINE static float score(const u64* words, const Position& at, float value) {
    return B::score(words, at, A::score(words, at, value));
  }
};

template <class A, class B>
struct Both : Joined<A, B> {
  static constexpr bool kBoundsBelow = A::kBoundsBelow || B::kBoundsBelow;
  static constexpr bool kFilters = A::kFilters || B::kFilters;
  static constexpr bool kClassifies = A::kClassifies || B::kClassifies;

  HF_INLINE static Range range(const u64* words, int batch, int position) {
    const Range a = A::range(words, batch, position);
    const Range b = B::range(words, batch, position);
    return {most(a.begin, b.begin), least(a.end, b.end)};
  }
  HF_INLINE static bool visible(const u64* words, const Position& at) {
    return A::visible(words, at) && B::visible(words, at);
  }
  HF_INLINE static Visible classify(const u64* words, const Tile& tile) {
    return least(A::classify(words, tile), B::classify(words, tile));
  }
};

/// The range spans both sides' ranges, and the filter hides any gap between them.
template <class A, class B>
struct Either : Joined<A, B> {
  static constexpr bool kBoundsBelow = A::kBoundsBelow && B::kBoundsBelow;
  static constexpr bool kFilters = !Joined<A, B>::kRunAtQuery;
  static constexpr bool kClassifies = kFilters;

  HF_INLINE static Range range(const u64* words, int batch, int position) {
    const Range a = A::range(words, batch, position);
    const Range b = B::range(words, batch, position);
    return {least(a.begin, b.begin), most(a.end, b.end)};
  }
  HF_INLINE static bool visible(const u64* words, const Position& at) {
    return !kFilters || sees<A>(words, at) || sees<B>(words, at);
  }
  HF_INLINE static Visible classify(const u64* words, const Tile& tile) {
    return kFilters ? most(sees<A>(words, tile), sees<B>(words, tile)) : Visible::all;
  }
};

}  // namespace hotforge::attention
