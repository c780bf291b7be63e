// Prefill attention for SM80 and later, after FlashAttention-2: a block takes one work tile at a time, and
// all its warps copy with cp.async and multiply with mma.sync.
#pragma once

#include "templates/attention/common/padding.cuh"
#include "templates/attention/common/tile_scheduler.cuh"
#include "templates/attention/sm80/warp.cuh"

namespace hotforge::attention::fa2 {

template <class Whole, class T = Slice<Whole>, class Loader = CpAsyncLoader<T>,
          class TileScheduler = PrefillScheduler<T, kLayout<T>.tiling, Scheduler::transient,
                                                 /*kSplitKv=*/false>,
          class Softmax = LazySoftmax<typename T::Element>>
struct Kernel : LaunchBounds<kLayout<T>.threads, 1> {
  HF_INLINE static void run(const Params& params) {
    const AttentionParams& p = params.attention;
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    if (blockIdx.y == 0) fill_padding<Whole>(p);

    Task& task = *ptx::shared_at<Task>(kLayout<T>.task);
    TileScheduler scheduler(p, params.schedule);
    do {
      if constexpr (TileScheduler::kPersistent) __syncthreads();
      if (WorkTile work; threadIdx.x < 32) {
        const bool found = scheduler.next(work);
        if (threadIdx.x == 0) task = found ? task_of(p, work) : Task{};
      }
      __syncthreads();
      if (ptx::uniform(task.work.key_tiles) == 0) return;

      Warp<T, Softmax> warp(p, task);
      if (ptx::uniform(task.work.keys.begin < task.work.keys.end)) main_loop(p, task, warp);
      warp.store();
    } while (TileScheduler::kPersistent);
  }

  HF_INLINE static Task task_of(const AttentionParams& p, WorkTile work) {
    work.slice = T::kSlices > 1 ? blockIdx.y : 0;
    const int kv_head = work.head / kGroup<T>;
    const int outer = T::kPage == 0 ? work.kv_slot : 0;
    return {work, p.k.at(outer, work.kv_row, kv_head),
            p.v.at(outer, work.kv_row, kv_head) + work.slice * T::kValueDepth * sizeof(typename T::KvElement),
            kE4m3<T> ? score_descale<T>(p, work.batch, kv_head) : 1.0F,
            kE4m3<T> ? p.v_descale.at(work.batch, kv_head) : 1.0F};
  }

  /// With one stage, V is copied during Q K^T and the next K during P V. With two, the next K and V are both
  /// copied during a whole step, which then has one barrier instead of two. Each barrier both publishes the
  /// tiles that have landed and frees those that the next copies overwrite.
  HF_INLINE static void main_loop(const AttentionParams& p, const Task& task, Warp<T, Softmax>& warp) {
    const WorkTile& work = task.work;
    const typename Loader::Keys keys(p, task);
    const typename Loader::Values values(p, task);
    TileWalk<typename T::Mask, kLayout<T>.tiling> walk;
    walk.start(p, work);

    u32 stage = kLayout<T>.stages;
    load_queries<T>(p, work);
    keys.start(walk.tile().first_key, stage);
    if constexpr (T::kSettings.stages == 2) values.start(walk.tile().first_key, stage);
    if constexpr (T::kSettings.q_registers) {
      ptx::finish_copies();
      __syncthreads();
      warp.hold_queries();
    }

#pragma unroll 1
    for (bool more = true; more;) {
      const KeyTile tile = walk.tile();
      more = walk.advance(p, work);
      ptx::finish_copies();
      keys.finish(stage);
      if constexpr (T::kSettings.stages == 1) {
        __syncthreads();
        values.start(tile.first_key, stage);
        warp.multiply_keys(stage);
        ptx::finish_copies();
        values.finish(stage);
        __syncthreads();
        if (more) keys.start(walk.tile().first_key, stage);
        warp.weigh(tile);
        warp.multiply_values(stage);
      } else {
        values.finish(stage);
        __syncthreads();
        const u32 next = 2 * kLayout<T>.stages + kLayout<T>.stage_bytes - stage;
        if (more) {
          keys.start(walk.tile().first_key, next);
          values.start(walk.tile().first_key, next);
        }
        warp.multiply_keys(stage);
        warp.weigh(tile);
        warp.multiply_values(stage);
        stage = next;
      }
    }
  }
};

}  // namespace hotforge::attention::fa2
