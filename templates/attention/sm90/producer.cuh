// The producer warpgroup: one warp runs the tile scheduler and loads K, one loads V, one loads Q and stores
// output, and one fills the padding.
#pragma once

#include "templates/attention/common/padding.cuh"
#include "templates/attention/sm90/pipeline.cuh"

namespace hotforge::attention::fa3 {

template <class T, class Loader, class TileScheduler>
class Producer {
 public:
  HF_INLINE static void run(const Params& p, int warp) {
    if (warp == 0) schedule_and_load_k(p);
    if (warp == 1) load_v(p);
    if (warp == 2) load_q_and_store_output(p);
    if (warp == 3) fill_padding<T>(p.attention, blockIdx.x, gridDim.x);
    if constexpr (!Loader::kTma) ptx::finish_copies();
  }

 private:
  using Pipe = Pipeline<T>;
  static constexpr SwizzledTile kQTile = kLayout<T>.q_tile;
  static constexpr int kTokens = kLayout<T>.tokens;
  static constexpr int kPack = T::kSettings.pack;
  static constexpr int kPanelColumns = T::kSettings.swizzle / 2;

  /// A work tile is claimed only when the previous one's keys are all on their way. Claiming earlier would
  /// balance the blocks worse; later, the tensor cores would wait.
  HF_INLINE static void schedule_and_load_k(const Params& p) {
    // A batch-invariant launch takes only prompts and often has none; looking is quicker than drawing every
    // index. `fewest_queries` is never zero there, but NVRTC 12.3 spills registers without the test.
    if (T::kBatchInvariant && p.attention.fewest_queries != 0) {
      bool found = false;
#pragma unroll 1
      for (int b = ptx::lane(); b < p.attention.batch; b += 32)
        found |= queries_of(p.attention, b).queries != 0;
      if (!ptx::any(found)) return Pipe::publish(0, WorkTile{});
    }
    typename Pipe::KvRing ring;
    u32 count = 0;
    TileScheduler scheduler(p.attention, p.schedule);
#pragma unroll 1
    for (WorkTile work; scheduler.next(work);) {
      Pipe::publish(count, work);
      // Q's buffer will be free too late to hide a trip to memory.
      if (T::kSettings.q_buffers == 1 && count > 0 && ptx::elect()) prefetch_q(p, work);
      load_tiles</*kValues=*/false>(p, Pipe::work_at(count++), ring);
    }
    Pipe::publish(count, WorkTile{});
  }

  HF_INLINE static void load_v(const Params& p) {
    typename Pipe::KvRing ring;
#pragma unroll 1
    for (u32 count = 0; Pipe::await_work(count); ++count)
      load_tiles</*kValues=*/true>(p, Pipe::work_at(count), ring);
  }

  template <bool kValues>
  HF_INLINE static void load_tiles(const Params& p, const WorkTile& work, typename Pipe::KvRing& ring) {
    Stages& stages = kValues ? Pipe::control().v : Pipe::control().k;
    const auto acquire = [&]() -> ptx::Barrier& {
      stages.empty[ring.stage()].wait(ring.phase() ^ 1);
      return stages.full[ring.stage()];
    };
    const Loader loader(p.attention, work, kValues ? p.attention.v : p.attention.k);
    typename Pipe::Walk walk;
    walk.start(p.attention, work);
    auto next = loader.look_up(walk.tile().first_key);
#pragma unroll 1
    for (bool more = true; more; ring.advance()) {
      const int first_key = walk.tile().first_key;
      const auto found = next;
      more = walk.advance(p.attention, work);
      if (more) next = loader.look_up(walk.tile().first_key);
      const u32 to = kValues ? Pipe::v_address(ring.stage()) : Pipe::k_address(ring.stage());
      constexpr int kColumns = kValues ? T::kValueDepth : T::kDepth;
      loader.template copy<kColumns>(kValues ? p.v : p.k, found, first_key, to, acquire);
    }
  }

  /// Ragged Q has no dimension for the sequence.
  HF_INLINE static int q_sequence(const Params& p, const WorkTile& work) {
    return p.attention.q_offsets != nullptr ? 0 : work.batch;
  }

  HF_INLINE static void prefetch_q(const Params& p, const WorkTile& work) {
#pragma unroll 1
    for (int token = 0; token < work.queries; token += kTokens) {
      for (int column = 0; column < T::kDepth; column += kPanelColumns)
        ptx::tma_prefetch(p.q, column, 0, work.head / kPack, work.q_row + token, q_sequence(p, work));
    }
  }

  HF_INLINE static void load_q(const Params& p, const WorkTile& work, u32 buffer, int consumer) {
    constexpr int kPanels = kQTile.panels(2 * T::kDepth);
    constexpr int kStagePanels = kPanels / T::kSettings.num_qk_stages;
    const int row = work.q_row + consumer * kTokens;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::Barrier& full = Pipe::control().q[buffer][consumer].full[panel / kStagePanels];
      if (panel % kStagePanels == 0) full.arrive_expecting(kStagePanels * kTokens * kPack * kQTile.width);
      ptx::tma_load(Pipe::q_address(buffer, consumer) + panel * kQTile.panel_bytes(), p.q, full,
                    panel * kPanelColumns, 0, work.head / kPack, row, q_sequence(p, work));
    }
  }

  HF_INLINE static void store_output(const Params& p, const WorkTile& work, u32 buffer, int consumer) {
    const int token = consumer * kTokens;
    if (T::kSettings.store == Store::direct || token >= work.queries) return;
    ptx::fence_async_proxy();
    const Strided& out = p.attention.out;
    const Clip rows = clip(kTokens, out.at(work.batch, work.q_row + token, work.head) - out.data, out.row,
                           {0, work.queries - token});
#pragma unroll
    for (int panel = 0; panel < kQTile.panels(2 * T::kValueDepth); ++panel) {
      ptx::tma_store(Pipe::q_address(buffer, consumer) + panel * kQTile.panel_bytes(), p.out,
                     panel * kPanelColumns, 0, rows.window, rows.low, rows.high);
    }
    ptx::wait_stores_read();
  }

  /// Each turn empties a Q buffer of the work tile that used it last, and fills it for number `count`.
  HF_INLINE static void load_q_and_store_output(const Params& p) {
    constexpr u32 kBuffers = T::kSettings.q_buffers;
    typename Pipe::QRing ring;
    u32 total = ~0U - kBuffers;
#pragma unroll 1
    for (u32 count = 0; count < total + kBuffers; ++count, ring.advance()) {
#pragma unroll 1
      for (int consumer = 0; consumer < Pipe::kConsumers; ++consumer) {
        // With a spare buffer, the old output can leave long before the new work tile is known.
        if (count >= kBuffers) {
          Pipe::control().q[ring.stage()][consumer].done.wait(ring.phase() ^ 1);
          if (ptx::elect()) store_output(p, Pipe::work_at(count - kBuffers), ring.stage(), consumer);
        }
        if (count < total && !Pipe::await_work(count)) total = count;
        if (count < total && ptx::elect()) load_q(p, Pipe::work_at(count), ring.stage(), consumer);
      }
    }
  }
};

}  // namespace hotforge::attention::fa3
