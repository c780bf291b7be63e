// A thread's scores, in registers, and the passes over them.
#pragma once

#include "templates/top_k/layout.cuh"

namespace hotforge::topk {

/// Sets of a thread's items, one bit each.
struct Split {
  /// Those in better bins than the cut's, and those in its own.
  u32 taken;
  u32 open;
};

/// A group of items / 4 lanes reads each run of `items` scores together, four to a lane. `transposed` turns a
/// mask of a thread's items into a mask of its own run, places thread * items and on, and back.
template <class T, class M>
class Tile {
 public:
  /// Places with no score get NaN, unless the warp has no score at all.
  HF_INLINE void load(const float* row, const Span& span, const float* carried) {
    const int segment = M::thread() / 32 * kSegment;
    // Registers that a warp left unset would stay reserved from one tile to the next.
    if (segment >= span.fresh.end) {
#pragma unroll
      for (u32& word : words_) word = 0;
      return;
    }
    if (segment < span.carried_places) return load_whole(carried + first_place());
    const float* const from = row + (span.offset + first_place());
    if (span.fresh.begin <= segment && segment + kSegment <= span.fresh.end) return load_whole(from);
    const u32 skipped = first_place() - span.fresh.begin;
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      words_[i] =
          skipped + step(i) < static_cast<u32>(span.fresh.size()) ? bit_cast<u32>(from[step(i)]) : kNanBits;
  }

  /// All bins below `floor` count as the one next to it. An atomic under a condition would need a branch, and
  /// lanes that count in one bin share one access.
  HF_INLINE void count(Scale scale, u32 floor, u32* bins) const {
#pragma unroll
    for (const u32 word : words_) {
      const u32 code = Scale::code(scale.level(bit_cast<float>(word)));
      M::count(bins, most(code, Scale::kFirstCode + floor - 1), Scale::kFirstCode);
    }
  }

  /// For bin 0, only `taken` has a meaning.
  HF_INLINE Split split(Scale scale, u32 bin) const {
    const auto edge = static_cast<float>(bin);
    u32 below = 0;
    u32 not_above = 0;
#pragma unroll
    for (int i = kItems - 1; i >= 0; --i) {
      const float level = scale.level(bit_cast<float>(words_[i]));
      below = M::append_sign(below, Scale::shortfall(level, edge));
      not_above = M::append_sign(not_above, Scale::shortfall(level, edge + 1));
    }
    return {~not_above & kAllItems, not_above & ~below};
  }

  /// The three passes below need this first.
  HF_INLINE void turn_into_keys() {
#pragma unroll
    for (u32& word : words_) word = key_of(word);
  }

  HF_INLINE Window window(u32 open) const {
    u32 below_low = ~0U - 1;
    u32 high = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const u32 key = M::masked(words_[i], open, i);
      below_low = least(below_low, key - 1);
      high = most(high, key);
    }
    return {below_low + 1, high};
  }

  HF_INLINE void count(Window window, u32 open, u32* bins) const {
    const int shift = window.shift();
#pragma unroll
    for (int i = 0; i < kItems; ++i)
      M::count(bins, (open >> i & 1) != 0 ? (words_[i] - window.low) >> shift : kBins, 0);
  }

  HF_INLINE Split split(Window bin, u32 open) const {
    u32 above = 0;
    u32 below = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (words_[i] > bin.high) above |= 1U << i;
      if (words_[i] < bin.low) below |= 1U << i;
    }
    return {open & above, open & ~above & ~below};
  }

  /// For a whole warp.
  HF_INLINE static u32 transposed(u32 mask) {
#pragma unroll
    for (int distance = 1; distance < kGroup; distance *= 2) {
      const u32 even = distance == 1 ? 0x0F0F0F0F : distance == 2 ? 0x00FF00FF : 0x0000FFFF;
      const u32 other = M::shuffle_xor(mask, distance);
      mask = (M::thread() & distance) == 0 ? (mask & even) | (other & even) << 4 * distance
                                           : (mask & ~even) | (other & ~even) >> 4 * distance;
    }
    return mask;
  }

  /// The places of this thread's run that lie in a range.
  HF_INLINE static u32 run_within(Range places) {
    const Range own =
        within({places.begin - M::thread() * kItems, places.end - M::thread() * kItems}, kItems);
    return static_cast<u32>((u64{1} << own.end) - (u64{1} << own.begin));
  }

 private:
  static constexpr int kItems = T::kSettings.items;
  static constexpr int kSegment = 32 * kItems;
  static constexpr int kGroup = kItems / 4;
  static constexpr u32 kAllItems = ~0U >> (32 - kItems);

  struct alignas(16) Four {
    float scores[4];
  };

  /// Item i lies at place first_place() + step(i).
  HF_INLINE static int first_place() {
    const u32 thread = M::thread();
    return static_cast<int>(thread / kGroup * kGroup * kItems + thread % kGroup * 4);
  }
  HF_INLINE static constexpr int step(int item) { return item / 4 * kItems + item % 4; }

  HF_INLINE void load_whole(const float* from) {
#pragma unroll
    for (int i = 0; i < kItems; i += 4) {
      const Four four = *reinterpret_cast<const Four*>(from + step(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) words_[i + j] = bit_cast<u32>(four.scores[j]);
    }
  }

  u32 words_[kItems];
};

}  // namespace hotforge::topk
