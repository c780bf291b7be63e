// What the threads that hold a row work out together: those of one block, or of a whole cluster.
#pragma once

#include "templates/top_k/layout.cuh"

namespace hotforge::topk {

template <class T>
using SharedOf = Shared<T::kRoom>;

/// Sums of a value over the team's threads, in their order.
struct Sums {
  u32 before_thread;
  u32 before_block;
  u32 through_block;
};

/// All of the team's threads call each function. A block reads another's memory only between two barriers of
/// the cluster, the last of which is in sums(), so that any block may leave after that.
template <class T, class M>
class Team {
 public:
  HF_INLINE explicit Team(bool whole_cluster) : clustered_(kBlocks > 1 && whole_cluster) {}

  /// Where the best `wanted` end, in the histograms that the blocks have just filled with at least so many.
  HF_INLINE Cut cut(u32 wanted) const {
    SharedOf<T>& s = shared();
    M::sync_block();
    // Lane 0 has the best 32 bins, and then the best bin of the group that is found.
    const u32 turn = 31 - lane();
    u32 in_group = warp() == 0 ? group_sum(s.bins + 32 * turn) : 0;
    if (clustered()) {
      if (warp() == 0) {
        s.groups[turn] = in_group;
        s.cluster_groups[lane()] = s.cluster_bins[lane()] = 0;
      }
      M::sync_cluster();
      in_group = over_blocks(s.groups + turn, s.cluster_groups);
    }
    u32 bin = 0;
    u32 above = 0;
    if (warp() < (clustered() ? kBlocks : 1)) {
      const u32 through_group = M::prefix_sum(in_group);
      const int found = lowest_bit(M::ballot(through_group >= wanted));
      bin = 32 * (31 - found) + turn;
      above = M::shuffle(through_group - in_group, found);
    }
    const u32 count = clustered() ? over_blocks(s.bins + bin, s.cluster_bins) : s.bins[bin];
    if (warp() == 0) {
      above += M::prefix_sum(count) - count;
      if (above < wanted && wanted <= above + count) s.cut = {bin, above, count};
    }
    M::sync_block();
    return s.cut;
  }

  /// The least window that holds every thread's.
  HF_INLINE Window joined(Window own) const {
    SharedOf<T>& s = shared();
    const auto over_lanes = [](Window each) { return Window{M::warp_min(each.low), M::warp_max(each.high)}; };
    const Window of_warp = over_lanes(own);
    if (lane() == 0) s.warp_windows[warp()] = of_warp;
    M::sync_block();
    const Window of_block = over_lanes(s.warp_windows[lane() % kWarps]);
    if (!clustered()) return of_block;
    share_out(s.block_windows, of_block);
    return over_lanes(s.block_windows[lane() % kBlocks]);
  }

  HF_INLINE Sums sums(u32 value) const {
    SharedOf<T>& s = shared();
    const u32 through_lane = M::prefix_sum(value);
    if (lane() == 31) s.warp_totals[warp()] = through_lane;
    M::sync_block();
    const u32 of_warp = lane() < kWarps ? s.warp_totals[lane()] : 0;
    const u32 before_warp = M::warp_sum(lane() < warp() ? of_warp : 0);
    const u32 of_block = M::warp_sum(of_warp);
    u32 before_block = 0;
    if (clustered()) {
      share_out(s.block_totals, of_block);
      before_block = M::warp_sum(lane() < M::rank() ? s.block_totals[lane()] : 0);
    }
    return {before_block + before_warp + through_lane - value, before_block, before_block + of_block};
  }

  /// Lists the `count` scores that the threads' `open` masks hold, and returns the best `wanted` as such
  /// masks. `index_of` turns a bit of this thread's mask into an index in the row.
  HF_INLINE u32 winners(const float* scores, u32 open, u32 count, u32 wanted, auto index_of) const {
    SharedOf<T>& s = shared();
    const u32 thread = thread_;
    u32 slot = 0;
    int index = 0;
    const auto gather = [&](SharedOf<T>& first, auto sync) {
      if (open != 0) slot = M::add(&first.contender_count, count_bits(open));
#pragma unroll 1
      for (u32 rest = open, to = slot; rest != 0; rest &= rest - 1)
        first.contenders[to++] = index_of(lowest_bit(rest));
      sync();
      if (thread < count) index = first.contenders[thread];
    };
    if (clustered()) {
      gather(*M::in_block(&s, 0), [] { M::sync_cluster(); });
    } else {
      gather(s, [] { M::sync_block(); });
    }

    // The list is ranked in whole steps, so its last one is padded with losers.
    const u64 own = thread < count ? (u64{key_of(bit_cast<u32>(scores[index]))} << 31) - index : 0;
    if (thread < round_up(count, kRankStep)) s.ranked[thread] = own;
    M::sync_block();
    if (thread < count) {
      u32 better = 0;
#pragma unroll 1
      for (u32 first = 0; first < count; first += kRankStep) {
#pragma unroll
        for (u32 i = 0; i < kRankStep; ++i) better += static_cast<u32>((own - s.ranked[first + i]) >> 63);
      }
      s.won[thread] = better < wanted;
    }
    M::sync_block();
    u32 result = 0;
#pragma unroll 1
    for (u32 rest = open; rest != 0; rest &= rest - 1) result |= s.won[slot++] ? rest & (0 - rest) : 0;
    return result;
  }

 private:
  static constexpr int kBlocks = T::kSettings.cluster;
  static constexpr int kWarps = T::kSettings.threads / 32;
  static constexpr u32 kRankStep = 16;

  HF_INLINE static SharedOf<T>& shared() { return M::template shared<SharedOf<T>>(); }
  HF_INLINE int lane() const { return thread_ & 31; }
  HF_INLINE int warp() const { return thread_ >> 5; }
  HF_INLINE bool clustered() const { return kBlocks > 1 && clustered_; }

  /// Of 32 bins. Each lane starts at another four, so that no two share a bank.
  HF_INLINE u32 group_sum(const u32* bins) const {
    struct alignas(16) Four {
      u32 counts[4];
    };
    u32 sum = 0;
#pragma unroll 4
    for (int i = 0; i < 8; ++i) {
      const Four four = reinterpret_cast<const Four*>(bins)[i ^ (lane() & 7)];
      sum += four.counts[0] + four.counts[1] + four.counts[2] + four.counts[3];
    }
    return sum;
  }

  /// Each lane's sum of a word over the cluster. A warp reads each block, so that the reads overlap.
  HF_INLINE u32 over_blocks(u32* own, u32* zeros) const {
    if (warp() < kBlocks) {
      u32 sum = 0;
#pragma unroll
      for (int first = 0; first < kBlocks; first += kWarps) sum += *M::in_block(own, first + warp());
      M::add(zeros + lane(), sum);
    }
    M::sync_block();
    return zeros[lane()];
  }

  /// Gives every block of the cluster each one's value.
  template <class Value>
  HF_INLINE void share_out(Value* by_rank, Value value) const {
    if (thread_ < kBlocks) *M::in_block(by_rank + M::rank(), thread_) = value;
    M::sync_cluster();
  }

  bool clustered_;
  int thread_ = M::fresh_thread();
};

}  // namespace hotforge::topk
