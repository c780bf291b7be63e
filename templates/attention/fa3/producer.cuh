// The producer warpgroup: one warp chooses items and loads K, one loads V, one loads Q and stores output,
// and one fills the padding.
#pragma once

#include "templates/attention/fa3/dispenser.cuh"
#include "templates/attention/fa3/operand.cuh"
#include "templates/attention/padding.cuh"

namespace hotforge::attention::fa3 {

HF_INLINE void publish(u32 count, const Item& item) {
  if (ptx::lane() == 0) {
    item_at(count) = item;
    control().item_full[count % kItemSlots].arrive();
  }
  __syncwarp();
}

/// Ragged Q has no dimension for the sequence.
HF_INLINE int q_sequence(const Params& p, const Item& item) {
  return p.attention.q_offsets != nullptr ? 0 : item.batch;
}

HF_INLINE void prefetch_q(const Params& p, const Item& item) {
#pragma unroll 1
  for (int token = 0; token < item.queries; token += kLayout.tokens) {
    for (int column = 0; column < kDepth; column += kPanelColumns) {
      ptx::tma_prefetch(p.q, column, 0, item.head / kSettings.pack, item.q_row + token, q_sequence(p, item));
    }
  }
}

/// An item is claimed only when the previous one's keys are all on their way. Claiming earlier would
/// balance the blocks worse; later, the tensor cores would wait.
HF_INLINE void schedule_and_load_k(const Params& p) {
  // A launch that is only for prompts often has none, and looking is quicker than drawing every index.
  // `fewest_queries` is never zero there, but NVRTC 12.3 spills registers without the test.
  if (kPromptsOnly && p.attention.fewest_queries != 0 &&
      !any_sequence(p.attention, [](const Sequence& s) { return s.queries != 0; })) {
    return publish(0, Item{});
  }
  ptx::Ring<kSettings.stages> ring;
  u32 count = 0;
  Dispenser dispenser(p);
#pragma unroll 1
  for (Item item; dispenser.next(item);) {
    publish(count, item);
    // Q's buffer will be free too late to hide a trip to memory.
    if (kSettings.q_buffers == 1 && count > 0 && ptx::elect()) prefetch_q(p, item);
    load_tiles<kDepth>(p.attention, item_at(count++), p.k, p.attention.k, control().k, ring, k_address(0));
  }
  publish(count, Item{});
}

HF_INLINE void load_v(const Params& p) {
  ptx::Ring<kSettings.stages> ring;
#pragma unroll 1
  for (u32 count = 0; await_item(count); ++count) {
    load_tiles<kValueDepth>(p.attention, item_at(count), p.v, p.attention.v, control().v, ring, v_address(0));
  }
}

HF_INLINE void load_q(const Params& p, const Item& item, u32 buffer, int consumer) {
  constexpr int kCopyBytes = kLayout.tokens * kSettings.pack * kSettings.swizzle;
  const int row = item.q_row + consumer * kLayout.tokens;
#pragma unroll
  for (int panel = 0; panel < kQPanels; ++panel) {
    ptx::Barrier& full = control().q[buffer][consumer].full[panel / kQPanelsPerStage];
    if (panel % kQPanelsPerStage == 0) full.arrive_expecting(kQPanelsPerStage * kCopyBytes);
    ptx::tma_load(q_address(buffer, consumer) + panel * kQTile.panel_bytes(), p.q, full,
                  panel * kPanelColumns, 0, item.head / kSettings.pack, row, q_sequence(p, item));
  }
}

HF_INLINE void store_output(const Params& p, const Item& item, u32 buffer, int consumer) {
  const int token = consumer * kLayout.tokens;
  if (kSettings.direct_store || token >= item.queries) return;
  ptx::fence_async_proxy();
  const Strided& out = p.attention.out;
  const Clip rows = clip(kLayout.tokens, out.at(item.batch, item.q_row + token, item.head) - out.data,
                         out.row, {0, item.queries - token});
#pragma unroll
  for (int panel = 0; panel < kQTile.panels(2 * kValueDepth); ++panel) {
    ptx::tma_store(q_address(buffer, consumer) + panel * kQTile.panel_bytes(), p.out, panel * kPanelColumns,
                   0, rows.window, rows.low, rows.high);
  }
  ptx::wait_stores_read();
}

/// Each turn empties a Q buffer of the item that used it last, and fills it for item `count`.
HF_INLINE void load_q_and_store_output(const Params& p) {
  constexpr u32 kBuffers = kSettings.q_buffers;
  ptx::Ring<kBuffers> ring;
  u32 items = ~0U - kBuffers;
#pragma unroll 1
  for (u32 count = 0; count < items + kBuffers; ++count, ring.advance()) {
    // With a spare buffer, the old output can leave long before the new item is known.
    const auto is_item = [&] {
      if (count < items && !await_item(count)) items = count;
      return count < items;
    };
#pragma unroll 1
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      if (count >= kBuffers) {
        control().q[ring.stage()][consumer].done.wait(ring.phase() ^ 1);
        if (ptx::elect()) store_output(p, item_at(count - kBuffers), ring.stage(), consumer);
      }
      if (is_item() && ptx::elect()) load_q(p, item_at(count), ring.stage(), consumer);
    }
  }
}

HF_INLINE void produce(const Params& p, int warp) {
  if (warp == 0) schedule_and_load_k(p);
  if (warp == 1) load_v(p);
  if (warp == 2) load_q_and_store_output(p);
  if (warp == 3) fill_padding(p.attention, blockIdx.x, gridDim.x);
  if constexpr (kSettings.box == 0) {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }
}

}  // namespace hotforge::attention::fa3
