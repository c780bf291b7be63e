// The decode kernel's K/V loader: a warp's own ring of asynchronous copies, which keeps running from one
// segment into the next.
//
// A load that waits its turn behind the ring's copies would drain it. So queries take a stage like any tile,
// and a tile's page numbers arrive with the tile that used its stage before.
//
// The copies carry no L2 cache hint: with one, ptxas can emit a cp.async that SM90 rejects as illegal.
#pragma once

#include "templates/attention/decode/worker.cuh"

namespace hotforge::attention::decode {

/// A replacement has the same public functions. Every lane of the warp calls each.
template <class T>
class CpAsyncLoader {
 public:
  /// For the segments whose bits are set.
  HF_INLINE CpAsyncLoader(const AttentionParams& p, const Worker<T>& worker, u32 pending)
      : p_(p), worker_(worker), copy_cursor_{pending}, page_cursor_{pending} {
    if constexpr (T::kPage != 0) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) copy_pages(stage);
      ptx::commit_copies();
    }
  }

  /// Gives up the current stage for new copies, and moves to the next.
  HF_INLINE void refill() {
    sync();
    Visible seen = Visible::none;
    if (!copy_cursor_.at_queries()) {
      seen = copy_tile(copy_cursor_.segment(worker_).work, copy_cursor_.key);
      copy_cursor_.pass_tile();
    } else if (copy_cursor_.pending != 0) {
      copy_queries(copy_cursor_.segment(worker_));
      copy_cursor_.pass_queries(worker_);
    }
    visibilities_ = visibilities_ << 2 | static_cast<u32>(seen);
    if constexpr (T::kPage != 0) {
      __syncwarp();
      copy_pages(stage_);
    }
    ptx::commit_copies();
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
  }

  /// The same before a segment's queries. The first call fills all the stages.
  HF_INLINE void refill_all() {
#pragma unroll 1
    for (int i = started_ ? kStages - 1 : 0; i < kStages; ++i) {
      refill();
      // The first stage holds queries, whose copies need not wait for the first page numbers.
      if (T::kPage != 0 && i == 0) ptx::wait_copies<1>();
    }
    started_ = true;
  }

  HF_INLINE void wait() const {
    ptx::wait_copies<kStages - 1>();
    sync();
  }

  /// Where the current stage is in the warp's memory.
  HF_INLINE int offset() const { return stage_ * kLayout<T>.stage_bytes; }
  HF_INLINE char* stage() const { return worker_.memory() + offset(); }
  /// What the mask says of the current tile. A hidden one was not loaded.
  HF_INLINE Visible visible() const { return static_cast<Visible>(visibilities_ >> 2 * (kStages - 1) & 3); }

 private:
  static constexpr int kStages = T::kSettings.stages;
  static constexpr u32 kBlockHeads = T::kSettings.heads;
  /// The tiles leave no registers for addresses that the compiler would otherwise keep between copies.
  static constexpr bool kCrowded = kLayout<T>.tile_registers > 160;

  /// Goes through the segments whose bits are set: for each one its queries, and then this warp's tiles.
  struct Cursor {
    u32 pending;
    /// The tile's first key. It is `stop` at a segment's queries.
    int key = 0;
    int stop = 0;

    HF_INLINE bool at_queries() const { return key == stop; }
    HF_INLINE const Segment& segment(const Worker<T>& worker) const {
      return worker.storage().segments[__ffs(pending) - 1];
    }

    HF_INLINE void pass_queries(const Worker<T>& worker) {
      const Segment& s = segment(worker);
      key = worker.first_key(s.work, s.first);
      stop = worker.first_key(s.work, s.end);
    }

    HF_INLINE void pass_tile() {
      key += Worker<T>::kStepKeys;
      if (key == stop) pending &= pending - 1;
    }
  };

  /// The rows that one lane copies 16 bytes of each panel of. A pass is one row for every lane.
  template <SwizzledTile kTile, int kRowBytes>
  struct Copies {
    static constexpr u32 kLanes = kTile.width / 16;
    static constexpr u32 kPassRows = 32 / kLanes;
    static constexpr int kPasses = kTile.rows / kPassRows;

    const char* from[kPasses];
    u32 to[kPasses];
    bool present[kPasses];
    const u32 lane = kCrowded ? ptx::fresh_lane() : threadIdx.x % 32;

    HF_INLINE u32 lane_row() const { return lane / kLanes; }
    HF_INLINE u32 lane_chunk() const { return lane % kLanes; }

    /// Where the lane's bytes of a row go. The swizzle repeats every 8 rows, so most of a constant stays one.
    HF_INLINE u32 offset(u32 row, u32 constant) const {
      return constant / 8 * 8 * kTile.width + kTile.offset(row + constant % 8, lane_chunk());
    }

    /// Rows that are not present, and the padding after each row, become zeros.
    HF_INLINE void issue(u32 tile) const {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
        for (int byte = 0; byte < kRowBytes; byte += kTile.width) {
          const bool inside = byte + kTile.width <= kRowBytes || byte + lane_chunk() * 16 < kRowBytes;
          ptx::copy_async(tile + to[pass] + byte * kTile.rows, from[pass] + byte, present[pass] && inside);
        }
      }
    }
  };

  /// Waits for the warps that copy into this one's stages, and into whose stages it copies.
  HF_INLINE void sync() const {
    kBlockHeads > 1 ? ptx::barrier_sync(1 + worker_.rank, 32 * kBlockHeads) : __syncwarp();
  }

  HF_INLINE u32* pages_of(int stage) const {
    return reinterpret_cast<u32*>(worker_.memory() + kLayout<T>.pages_offset) + stage * kLayout<T>.runs;
  }

  HF_INLINE void copy_queries(const Segment& segment) const {
    const WorkTile& work = segment.work;
    Copies<kLayout<T>.q_tile, sizeof(typename T::QElement) * T::kDepth> q;
    const char* const first = p_.q.at(work.batch, work.q_row, work.head) + 16 * q.lane_chunk();
#pragma unroll
    for (int pass = 0; pass < q.kPasses; ++pass) {
      const u32 row = segment.first_row + pass * q.kPassRows + q.lane_row();
      q.to[pass] = q.offset(q.lane_row(), pass * q.kPassRows);
      q.from[pass] = first + row / kGroup<T> * p_.q.row + row % kGroup<T> * p_.q.head;
      q.present[pass] = row < work.queries * kGroup<T>;
    }
    q.issue(ptx::shared_address(stage()));
  }

  /// Finds this warp's share of a tile's keys, for all of the block's KV heads.
  HF_INLINE void locate(auto& copies, const Strided& tensor, const WorkTile& work, u32 first_key) const {
    const u32 lane_key =
        worker_.head_in_block() * (T::kSettings.bn / kBlockHeads) + copies.lane_row() / kBlockHeads;
    const int lane_heads = copies.lane_row() % kBlockHeads - worker_.head_in_block();
    const char* const base = tensor.data + static_cast<u32>(worker_.kv_head() + lane_heads) * tensor.head +
                             lane_key % kLayout<T>.run * tensor.row + 16 * copies.lane_chunk();
    const char* in_run = nullptr;
#pragma unroll
    for (int pass = 0; pass < copies.kPasses; ++pass) {
      const u32 keys = pass * copies.kPassRows / kBlockHeads;
      const u32 heads = pass * copies.kPassRows % kBlockHeads;
      if (keys % kLayout<T>.run == 0 && heads == 0) {
        if constexpr (T::kPage == 0) {
          in_run = place_of<0>(p_, work.kv_slot, work.kv_row, first_key).address(base, tensor);
        } else {
          const u32 run = kLayout<T>.runs == 1 ? 0 : keys / kLayout<T>.run + lane_key / kLayout<T>.run;
          const u32 key = T::kPage == kLayout<T>.run ? 0 : first_key + run * kLayout<T>.run;
          in_run = place_in_page<T::kPage>(p_, pages_of(stage_)[run], key).address(base, tensor);
        }
      }
      copies.from[pass] = in_run + keys % kLayout<T>.run * tensor.row + heads * tensor.head;
      copies.to[pass] = (lane_heads + heads) * Worker<T>::kLocalWarps * kLayout<T>.warp_bytes +
                        copies.offset(lane_key, keys);
      copies.present[pass] =
          first_key + lane_key + keys - work.keys.begin < static_cast<u32>(work.keys.end - work.keys.begin);
    }
  }

  HF_INLINE Visible copy_tile(WorkTile work, u32 first_key) const {
    // The workers that copy together must agree on whether the tile is hidden.
    work.head -= worker_.head_in_block() * kGroup<T>;
    const Visible seen = classify_tile<typename T::Mask>(p_, Worker<T>::kTiling, work,
                                                         (first_key - work.origin) / T::kSettings.bn);
    if (seen == Visible::none) return seen;
    Copies<kLayout<T>.k_tile, T::kDepth*(kE4m3<T> ? 1 : 2)> k;
    Copies<kLayout<T>.v_tile, T::kValueDepth*(kE4m3<T> ? 1 : 2)> v;
    locate(k, p_.k, work, first_key);
    k.issue(ptx::shared_address(stage()));
    locate(v, p_.v, work, first_key);
    v.issue(ptx::shared_address(stage()) + kLayout<T>.v_offset);
    return seen;
  }

  /// Fetches the page numbers of the tile that will next use a stage.
  HF_INLINE void copy_pages(int stage) {
    if (page_cursor_.at_queries()) {
      if (page_cursor_.pending != 0) page_cursor_.pass_queries(worker_);
      return;
    }
    const WorkTile& work = page_cursor_.segment(worker_).work;
    const Range keys = work.keys;
    const int slot = work.kv_slot;
#pragma unroll
    for (int first = 0; first < kLayout<T>.runs; first += 32) {
      const int run = first + ptx::lane();
      const int key = page_cursor_.key + run * kLayout<T>.run;
      if (run < kLayout<T>.runs && most(key, keys.begin) < least(key + kLayout<T>.run, keys.end))
        ptx::copy_async_small<4>(ptx::shared_address(pages_of(stage) + run),
                                 page_entry<T::kPage>(p_, slot, key), true);
    }
    page_cursor_.pass_tile();
  }

  const AttentionParams& p_;
  const Worker<T>& worker_;
  /// The next copies to issue, and a whole ring ahead of those, the next page numbers.
  Cursor copy_cursor_;
  Cursor page_cursor_;
  int stage_ = 0;
  bool started_ = false;
  /// Two bits for each stage in flight, the newest lowest.
  u32 visibilities_ = 0;
};

}  // namespace hotforge::attention::decode
