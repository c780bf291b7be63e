// Prefill attention for SM80 and later, after FlashAttention-2: a block takes one item, and all its warps
// copy with cp.async and multiply with mma.sync. It needs kSettings and the constants of write_variant.
#pragma once

#include "templates/attention/fa2/warp.cuh"
#include "templates/attention/padding.cuh"

namespace hotforge::attention::fa2 {

/// Its item has no tiles if the block has no work.
HF_INLINE Task find_task(const AttentionParams& p, Schedule schedule) {
  ItemPlace place;
  if (!locate(p, schedule, kLayout.tiling, kHeads, blockIdx.x, place)) return {};
  const Item item = make_item<Mask>(p, kLayout.tiling, place);
  const int kv_head = item.head / kGroup;
  const int outer = kPage == 0 ? item.kv_slot : 0;
  return {item, p.k.at(outer, item.kv_row, kv_head), p.v.at(outer, item.kv_row, kv_head),
          kE4m3 ? p.k_descale.at(item.batch, kv_head) : 1.0F,
          kE4m3 ? p.v_descale.at(item.batch, kv_head) : 1.0F};
}

HF_INLINE void await_my_copies() {
  ptx::commit_copies();
  ptx::wait_copies<0>();
}

/// With one stage, V is copied during Q K^T and the next K during P V. With two, the next K and V are both
/// copied during a whole step, which then has one barrier instead of two. Each barrier both publishes the
/// tiles that have landed and frees those that the next copies overwrite.
HF_INLINE void attend(const AttentionParams& p, const Task& task, Warp& warp) {
  const Item& item = task.item;
  const KeyLoader<kLayout.k_tile, 0, kLayout.narrow_k> keys(p, item, p.k, task.k);
  const KeyLoader<kLayout.v_tile, kLayout.k_tile.bytes(), kLayout.narrow_v> values(p, item, p.v, task.v);
  TileWalk<Mask, kLayout.tiling> walk;
  walk.start(p, item);

  u32 stage = kLayout.stages;
  load_queries(p, item);
  keys.start(walk.tile().first_key, stage);
  if constexpr (kSettings.stages == 2) values.start(walk.tile().first_key, stage);
  if constexpr (kSettings.q_registers) {
    await_my_copies();
    __syncthreads();
    warp.hold_queries();
  }

#pragma unroll 1
  for (bool more = true; more;) {
    const KeyTile tile = walk.tile();
    more = walk.advance(p, item);
    await_my_copies();
    keys.finish(stage);
    if constexpr (kSettings.stages == 1) {
      __syncthreads();
      values.start(tile.first_key, stage);
      warp.multiply_keys(stage);
      await_my_copies();
      values.finish(stage);
      __syncthreads();
      if (more) keys.start(walk.tile().first_key, stage);
      warp.weigh(tile);
      warp.multiply_values(stage);
    } else {
      values.finish(stage);
      __syncthreads();
      const u32 next = 2 * kLayout.stages + kLayout.stage_bytes - stage;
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

extern "C" __global__ void __launch_bounds__(kLayout.threads, 1)
    attention_fa2(const __grid_constant__ Params params) {
  const AttentionParams& p = params.attention;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  fill_padding(p);

  Task& task = shared<Task>(kLayout.task);
  if (threadIdx.x == 0) task = find_task(p, params.schedule);
  __syncthreads();
  if (ptx::uniform(task.item.tiles) == 0) return;

  Warp warp(p, task);
  if (ptx::uniform(task.item.keys.begin < task.item.keys.end)) attend(p, task, warp);
  warp.store();
}

}  // namespace hotforge::attention::fa2
