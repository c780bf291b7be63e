// A worker is the warps that share a segment's keys. This says a warp's worker, and where its memory lies.
#pragma once

#include "templates/attention/common/traits.cuh"
#include "templates/attention/decode/layout.cuh"
#include "templates/ptx/shared.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::attention::decode {

template <class T>
constexpr Layout kLayout = layout_of(T::kSettings, T::kDepth, T::kValueDepth, kE4m3<T> ? 1 : 2, T::kPage);

template <class T>
struct Worker {
  static constexpr int kLocalWarps = T::kSettings.local_warps();
  static constexpr int kStepKeys = T::kSettings.step_keys();
  /// A WorkTile here covers a whole sequence, and counts its keys in the tiles of single warps.
  static constexpr Tiling kTiling{kMaxLength, T::kSettings.heads* kGroup<T>, T::kSettings.bn};

  /// This warp, within the block and within the worker.
  int warp;
  int rank;
  int team;
  /// The worker's place in its team, which gives its KV head and its rows.
  int column;

  HF_INLINE explicit Worker(const Params& p) : warp(ptx::uniform(threadIdx.x / 32)) {
    constexpr int kWarps = T::kSettings.worker_warps();
    const u32 in_grid = blockIdx.x * T::kSettings.warps + warp;
    const u32 columns = T::kKvHeads * p.row_tiles;
    rank = in_grid % kWarps;
    team = in_grid / kWarps / columns;
    column = in_grid / kWarps % columns;
  }

  HF_INLINE static char* memory_of(int warp) { return ptx::shared_at(warp * kLayout<T>.warp_bytes); }
  HF_INLINE static WarpStorage& storage_of(int warp) {
    return *reinterpret_cast<WarpStorage*>(memory_of(warp) + kLayout<T>.storage_offset);
  }
  HF_INLINE char* memory() const { return memory_of(warp); }
  HF_INLINE WarpStorage& storage() const { return storage_of(warp); }

  HF_INLINE int kv_head() const { return static_cast<u32>(column) % T::kKvHeads; }
  HF_INLINE int first_row(u32 round, int row_tiles) const {
    return (round * row_tiles + static_cast<u32>(column) / T::kKvHeads) * T::kSettings.bm;
  }
  /// The first key of this warp's tile in a step.
  HF_INLINE int first_key(const WorkTile& work, int step) const {
    return work.origin + step * kStepKeys + rank * T::kSettings.bn;
  }

  /// The worker's place among those that copy together.
  HF_INLINE u32 head_in_block() const { return static_cast<u32>(warp) / kLocalWarps % T::kSettings.heads; }

  /// These speak of the worker's warps in this block.
  HF_INLINE int first_warp() const { return warp - static_cast<u32>(warp) % kLocalWarps; }
  HF_INLINE static int thread() { return threadIdx.x % (32 * kLocalWarps); }
  /// The block's other workers need not come here.
  HF_INLINE void sync_alone() const {
    kLocalWarps > 1 ? ptx::barrier_sync(8 + head_in_block(), 32 * kLocalWarps) : __syncwarp();
  }
  HF_INLINE static void sync() { T::kSettings.warp_split_k ? __syncthreads() : __syncwarp(); }
};

}  // namespace hotforge::attention::decode
