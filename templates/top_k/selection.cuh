// The exact top k of a row, from one reading of its scores.
//
// A block holds a tile of scores in registers. One histogram, whose range comes from a sample of the row,
// splits them into taken, open and lost. Few are open as a rule, and are ranked against each other. Otherwise
// histograms of their exact keys narrow them down until they are few, or all equal. Winners leave in the
// row's order, which also settles ties. If the block has more to read, they start its next tile.
#pragma once

#include "templates/top_k/team.cuh"
#include "templates/top_k/tile.cuh"

namespace hotforge::topk {

/// `M` is the machine: `Device` in kernel.cuh, or the tests' model of it.
template <class T, class M>
class Selection {
 public:
  /// Touches no global memory. Every thread calls it before run().
  HF_INLINE static void start() {
    reset();
    // For the warps that leave early.
    if (M::thread() < 32) {
      shared().warp_totals[M::thread()] = 0;
      shared().warp_windows[M::thread()] = {~0U, 0};
    }
    M::sync_block();
  }

  HF_INLINE static void run(const Row& row, int k) {
    const int blocks = row.size > k ? Share::blocks_for(row, T::kSettings) : 1;
    if (M::rank() >= blocks) return;
    if (row.size <= k) return write(row, 0, k, kThreads, [&](int i) { return i < row.size ? i : -1; });

    // A short row needs warps for its scores and one for the sample. Others would only slow those down.
    const int needed = static_cast<int>(ceil_div<u32>(row.size + 3, 32 * kItems) + 1) * 32;
    const int threads = blocks > 1 ? kThreads : clamped(needed, kFewestThreads, kThreads);
    if (M::thread() >= threads) return;
    const bool samples = M::thread() >= threads - 32;
    if (samples) fetch_sample(row);
    Progress now{row, {row, T::kSettings, M::rank(), blocks}, {}, blocks, threads};
    now.span = now.share.next(T::kSettings, 0);
    if (samples) {
      // A block's first tile may be unlike the rest of its row, so several tiles get the widest range.
      shared().margin = Scale::margin(k, now.share.has_several_tiles() ? k : row.size);
      shared().progress = now;
    }
    u32 floor = 1;
#pragma unroll 1
    for (;; now = carry(k)) {
      Scores tile;
      tile.load(M::global(now.row.scores), now.span, shared().carried_scores);
      if (now.span.carried_places == 0) {
        if (samples) publish_scale();
        M::sync_block();
      }
      if (T::kSettings.prefetch && !now.span.last) prefetch(shared().progress);
      const Range places = pick(now.span.last && now.blocks > 1, tile, holds_scores(now.span), k, floor);
      if (const Progress end = shared().progress; end.span.last)
        return write(end.row, places.begin, places.size(), end.threads,
                     [&](int i) { return index_at(end.span, shared().picked[i]); });
    }
  }

 private:
  using Scores = Tile<T, M>;

  static constexpr int kThreads = T::kSettings.threads;
  static constexpr int kFewestThreads = least(kThreads, kMaxFew);
  static constexpr int kItems = T::kSettings.items;
  /// A word counts taken scores below this bit, and open ones from it up.
  static constexpr int kOpenShift = 13;
  static_assert(kMaxK < 1 << kOpenShift && kMaxHeld < 1 << (32 - kOpenShift));

  HF_INLINE static SharedOf<T>& shared() { return M::template shared<SharedOf<T>>(); }

  HF_INLINE static void reset() {
    if (M::thread() >= kFewestThreads) return;
#pragma unroll
    for (int first = 0; first < kBins; first += kFewestThreads) shared().bins[first + M::thread()] = 0;
    if (M::thread() == 0) shared().contender_count = 0;
  }

  /// The same for all of a warp.
  HF_INLINE static bool holds_scores(const Span& span) {
    return M::thread() / 32 * 32 * kItems < span.fresh.end;
  }

  HF_INLINE static int index_at(const Span& span, int place) {
    return place < span.carried_places ? shared().carried_indices[place] : place + span.offset;
  }

  HF_INLINE static void prefetch(const Progress& now) {
    const Range rest = now.share.rest();
    const int index = rest.begin + 32 * M::thread();
    if (M::thread() < kThreads * kItems / 32 && index < rest.end) M::prefetch(now.row.scores + index);
  }

  /// The middles of 128 equal parts of the row. Its ends are where models force scores up.
  HF_INLINE static void fetch_sample(const Row& row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 part = 4 * (M::thread() & 31) + i;
      M::fetch(shared().sample + part,
               row.scores + (u64{(2 * part + 1) << 24} * static_cast<u32>(row.size) >> 32));
    }
  }

  /// The least of the lanes' best scores and the greatest of their runners-up: no outlier moves either far.
  HF_INLINE static void publish_scale() {
    M::wait_for_fetches();
    const u32* const sample = shared().sample + 4 * (M::thread() & 31);
    const auto finite = [&](int i) {
      const auto score = bit_cast<float>(sample[i]);
      return fabsf(score) < kInfinity ? score : -kInfinity;
    };
    const float left = fmaxf(finite(0), finite(1));
    const float right = fmaxf(finite(2), finite(3));
    const float best = fmaxf(left, right);
    const u32 middle = M::warp_min(key_of(bit_cast<u32>(best > -kInfinity ? best : kInfinity)));
    const u32 high = M::warp_max(key_of(bit_cast<u32>(fminf(left, right))));
    const Scale scale = Scale::around(score_of(middle), score_of(high), shared().margin);
    shared().scale = scale;
  }

  /// Lists this block's part of the team's best k in `picked`, and returns where they go among the k.
  /// No bin below `floor` can hold any of them, now or in a later tile.
  HF_INLINE static Range pick(bool together, Scores& tile, bool filled, int k, u32& floor) {
    const Scale scale = shared().scale;
    if (filled) tile.count(scale, floor, shared().bins);
    Cut cut = Team<T, M>(together).cut(k);
    floor = most(cut.bin, 1U);
    Split split = filled ? tile.split(scale, cut.bin) : Split{0, 0};
    if (cut.bin == 0) {
      // It also counted the places with no score.
      cut.count = ~0U;
      const Span span = shared().progress.span;
      const Range places = M::thread() * kItems < span.carried_places ? Range{0, k} : span.fresh;
      split.open = Scores::transposed(Scores::run_within(places)) & ~split.taken;
    }
    u32 wanted = k - cut.above;
    if (is_crowded(cut, wanted)) narrow(together, tile, split, cut, wanted);

    const Team<T, M> team(together);
    split = {Scores::transposed(split.taken), Scores::transposed(split.open)};
    if (cut.count != wanted && !is_crowded(cut, wanted)) {
      const Span span = shared().progress.span;
      const auto index_of = [&](int bit) { return index_at(span, M::thread() * kItems + bit); };
      const float* const scores = M::global(shared().progress.row.scores);
      split = {split.taken | team.winners(scores, split.open, cut.count, wanted, index_of), 0};
    }
    return list(team, split, wanted);
  }

  HF_INLINE static bool is_crowded(const Cut& cut, u32 wanted) {
    return cut.count != wanted && cut.count > static_cast<u32>(T::kSettings.few);
  }

  /// Ends when the open scores are few, all wanted or all equal. Each turn settles kBinBits of their keys.
  HF_INLINE static void narrow(bool together, Scores& tile, Split& split, Cut& cut, u32& wanted) {
    if (split.open != 0) tile.turn_into_keys();
#pragma unroll 1
    do {
      const Team<T, M> team(together);
      const Window window = team.joined(split.open != 0 ? tile.window(split.open) : Window{~0U, 0});
      if (window.low == window.high) return;
      reset();
      M::sync_block();
      if (split.open != 0) tile.count(window, split.open, shared().bins);
      cut = team.cut(wanted);
      wanted -= cut.above;
      if (split.open != 0) {
        const Split finer = tile.split(window.bin(cut.bin), split.open);
        split = {split.taken | finer.taken, finer.open};
      }
    } while (is_crowded(cut, wanted));
  }

  /// Picks the taken scores, and the team's first `wanted` open ones.
  HF_INLINE static Range list(Team<T, M> team, Split split, u32 wanted) {
    const Sums sums = team.sums(count_bits(split.taken) | count_bits(split.open) << kOpenShift);
    const auto picked = [&](u32 sum) {
      return static_cast<int>(sum % (1 << kOpenShift) + least(sum >> kOpenShift, wanted));
    };
    u32 lost = 0;
    if (const int room = static_cast<int>(wanted - (sums.before_thread >> kOpenShift));
        room < count_bits(split.open)) {
      lost = split.open;
#pragma unroll 1
      for (int i = 0; i < room; ++i) lost &= lost - 1;
    }
    u32 mask = split.taken | (split.open & ~lost);
#pragma unroll 1
    for (int slot = picked(sums.before_thread) - picked(sums.before_block); mask != 0; slot += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        shared().picked[mask != 0 ? slot + i : T::kRoom] =
            static_cast<u16>(M::thread() * kItems + lowest_bit(mask));
        mask &= mask - 1;
      }
    }
    M::sync_block();
    return {picked(sums.before_block), picked(sums.through_block)};
  }

  /// Moves on to the next tile, which starts with the picked scores.
  HF_INLINE static Progress carry(int k) {
    constexpr int kEach = T::kRoom / kThreads;
    SharedOf<T>& s = shared();
    const int thread = M::fresh_thread();
    Progress now = s.progress;
    int indices[kEach];
    float scores[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int slot = thread + i * kThreads;
      const int place = s.picked[least(slot, k - 1)];
      indices[i] = index_at(now.span, place);
      scores[i] =
          place < now.span.carried_places ? s.carried_scores[place] : M::global(now.row.scores)[indices[i]];
    }
    now.span = now.share.next(T::kSettings, k);
    reset();
    M::sync_block();
    if (M::thread() == 0) s.progress = now;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int slot = thread + i * kThreads;
      s.carried_indices[slot] = indices[i];
      s.carried_scores[slot] = slot < k ? scores[i] : bit_cast<float>(u32{kNanBits});
    }
    M::sync_block();
    return now;
  }

  /// So many threads write `count` results from `first` on. A negative index pads.
  HF_INLINE static void write(const Row& row, int first, int count, int threads, auto index_of) {
    // A batch's reads of the page table overlap.
    constexpr int kBatch = least(T::kRoom / kFewestThreads, 4);
#pragma unroll 1
    for (int start = M::thread(); start < count; start += kBatch * threads) {
      int results[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) results[i] = index_of(least(start + i * threads, count - 1));
      row.translate(results);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * threads < count) M::global(row.out)[first + start + i * threads] = results[i];
      }
    }
  }
};

}  // namespace hotforge::topk
