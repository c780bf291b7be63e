// How the output's tiles are dealt out. A worker is a block, or a cluster of them.
//
// Whole waves of tiles go to the workers in turn. The tiles left over would keep only some workers busy, so
// their steps along K, and perhaps those of one wave, are shared out evenly (stream-K). The parts of each
// tile are added up in the order of K.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::gemv::gemm {

/// A worker's run of steps in one tile.
struct Segment {
  int tile;
  int first_step;
  int end_step;
  /// Which of the tile's parts this is, in the order of K.
  int part;
  int parts;
  /// Where the tile's first part keeps its sums; the others follow it.
  int first_slot;
};

struct TilePlace {
  int row_tile;
  int token_tile;
};

struct Schedule {
  int row_tiles;
  int token_tiles;
  /// The tokens in a tile.
  int width;
  /// Tiles are numbered within bands of so many token tiles, whose activations stay in L2.
  int band;
  /// In a tile.
  int steps;
  int workers;
  /// The first `shared_tiles` tiles are shared by the first `sharers` workers, which get a step or more each.
  int shared_tiles;
  int sharers;

  HF_INLINE constexpr int tiles() const { return row_tiles * token_tiles; }
  /// Each slot holds a tile's sums.
  HF_INLINE constexpr int slots() const { return shared_tiles + sharers; }

  HF_INLINE constexpr TilePlace place(int tile) const {
    const int first = tile / (band * row_tiles) * band;
    const int within = tile - first * row_tiles;
    const int across = least(band, token_tiles - first);
    return {within / across, first + within % across};
  }

  /// The shared tiles' steps are counted as one list. A worker takes those from its own start to the next's.
  HF_INLINE constexpr int start_of(int worker) const { return worker * shared_tiles * steps / sharers; }
  HF_INLINE constexpr int owner_of(int step) const {
    return ((step + 1) * sharers - 1) / (shared_tiles * steps);
  }
};

/// A worker's segments: its shared ones first, so that the next tile's loads overlap their sums.
class Walk {
 public:
  HF_INLINE constexpr Walk(const Schedule& s, int worker)
      : worker_(worker),
        step_(worker < s.sharers ? s.start_of(worker) : 0),
        end_(worker < s.sharers ? s.start_of(worker + 1) : 0),
        whole_(s.shared_tiles + worker) {}

  HF_INLINE constexpr bool done(const Schedule& s) const { return step_ == end_ && whole_ >= s.tiles(); }

  HF_INLINE constexpr Segment next(const Schedule& s) {
    if (step_ == end_) {
      whole_ += s.workers;
      return {whole_ - s.workers, 0, s.steps, 0, 1, 0};
    }
    const int tile = step_ / s.steps;
    const int origin = tile * s.steps;
    const int first_step = step_ - origin;
    step_ = least(end_, origin + s.steps);
    const int first = s.owner_of(origin);
    // A worker or a tile begins at each cut, so their sum never repeats.
    return {tile,
            first_step,
            step_ - origin,
            worker_ - first,
            s.owner_of(origin + s.steps - 1) - first + 1,
            tile + first};
  }

 private:
  int worker_;
  int step_;
  int end_;
  int whole_;
};

}  // namespace hotforge::gemv::gemm
