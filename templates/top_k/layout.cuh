// The top-k kernel's settings, its shared memory, and how a row is cut into tiles.
#pragma once

#include "templates/top_k/order.cuh"
#include "templates/top_k/params.cuh"

namespace hotforge::topk {

constexpr int kMaxK = 4096;
/// The most scores that a cluster holds at once. Their count shares a word with a count up to kMaxK.
constexpr int kMaxHeld = 1 << 18;
constexpr int kMaxFew = 256;

struct Settings {
  int threads;
  /// Scores in each thread's registers.
  int items;
  /// Blocks that share a long row.
  int cluster;
  /// The longest row that one block of a cluster takes alone, in sixteenths of a tile.
  int alone;
  /// Up to so many contenders are ranked against each other, in place of another histogram.
  int few;
  /// Asks for a row's first scores while its range is read, and for a block's next tile during this one.
  bool prefetch;
  /// Lets the next kernel start even before the previous one has ended.
  bool eager;

  HF_INLINE constexpr int segment() const { return 32 * items; }
  HF_INLINE constexpr int tile() const { return threads * items; }
};

/// The bin of the wanted-th best score, with the number of scores in better bins, and in it.
struct alignas(16) Cut {
  u32 bin;
  u32 above;
  u32 count;
};

/// Which scores lie at the places of a block's tile: first any carried ones, then a run of the row.
struct Span {
  /// A whole number of segments, which are a warp's places.
  int carried_places;
  Range fresh;
  /// What turns a fresh place into an index in the row.
  int offset;
  bool last;
};

/// The part of a row that a block has yet to read.
class Share {
 public:
  Share() = default;
  HF_INLINE Share(const Row& row, Settings s, int rank, int blocks) {
    const auto skew = static_cast<int>(bit_cast<u64>(row.scores) / 4 % 4);
    const auto each = static_cast<int>(
        round_up<u32>(blocks > 1 ? ceil_div<u32>(row.size + skew, s.cluster) : row.size + skew, s.segment()));
    rest_ = {least(rank * each - skew, row.size), least((rank + 1) * each - skew, row.size)};
    several_ = each > s.tile();
  }

  /// How many of a row's blocks have work.
  HF_INLINE static int blocks_for(const Row& row, Settings s) {
    return row.size > s.alone * (s.tile() / 16) ? s.cluster : 1;
  }

  /// Whether any of the row's blocks needs more than one tile.
  HF_INLINE bool has_several_tiles() const { return several_; }
  /// It starts on a 16-byte boundary, which at first may lie before the row.
  HF_INLINE Range rest() const { return rest_; }

  HF_INLINE Span next(Settings s, int carried) {
    const auto first = static_cast<int>(round_up<u32>(carried, s.segment()));
    const int count = least(rest_.size(), s.tile() - first);
    const Span span{
        first, {first - least(rest_.begin, 0), first + count}, rest_.begin - first, count == rest_.size()};
    rest_.begin += count;
    return span;
  }

 private:
  Range rest_{};
  bool several_ = false;
};

/// Where a block is in its row.
struct Progress {
  Row row;
  Share share;
  Span span;
  int blocks;
  /// Those that have not left.
  int threads;
};

/// `kRoom` is the largest k.
template <int kRoom>
struct Shared {
  /// The last is for scores that do not count.
  alignas(16) u32 bins[kBins + 1];
  /// The best k of a block's earlier tiles, in the row's order.
  alignas(16) float carried_scores[kRoom];
  int carried_indices[kRoom];
  /// The places in the tile of the scores that it gives to the result, and a slot that is never read.
  u16 picked[kRoom + 1];
  /// The few contenders: their indices, numbers below 2^63 that rank them, and whether they won.
  int contenders[kMaxFew];
  alignas(16) u64 ranked[kMaxFew];
  bool won[kMaxFew];
  u32 contender_count;
  Cut cut;
  alignas(16) u32 sample[128];
  float margin;
  Scale scale;
  /// A tile leaves no registers for it.
  Progress progress;
  /// What warps and blocks pass to each other.
  u32 groups[32];
  u32 cluster_groups[32];
  u32 cluster_bins[32];
  u32 warp_totals[32];
  u32 block_totals[32];
  Window warp_windows[32];
  Window block_windows[32];
};

HF_INLINE constexpr int shared_bytes(int room) {
  return room == 1024 ? sizeof(Shared<1024>) : room == 2048 ? sizeof(Shared<2048>) : sizeof(Shared<kMaxK>);
}

}  // namespace hotforge::topk
