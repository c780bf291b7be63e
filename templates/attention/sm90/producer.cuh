// The producer warpgroup: one warp loads K, one loads V, one loads Q and stores output, and one fills the
// padding. The tile scheduler runs in the first or the last of them.
#pragma once

#include "templates/attention/common/padding.cuh"
#include "templates/attention/sm90/pipeline.cuh"

namespace hotforge::attention::fa3 {

template <class T, class Loader, class TileScheduler>
class Producer {
 public:
  HF_INLINE static void run(const Params& p, int warp) {
    // Code that the balanced scheduler's could flow into would be compiled as divergent, and be much slower.
    if (warp == 0) {
      kOwnWarp ? load</*kValues=*/false>(p) : schedule(p);
    } else if (warp == 1) {
      load</*kValues=*/true>(p);
    } else if (warp == 2) {
      load_q_and_store_output(p);
    } else {
      if constexpr (kOwnWarp) schedule(p);
      fill_padding<typename T::Whole>(p.attention, blockIdx.x, gridDim.x);
    }
    if constexpr (!Loader::kTma) ptx::finish_copies();
  }

 private:
  using Pipe = Pipeline<T>;
  static constexpr SwizzledTile kQTile = kLayout<T>.q_tile;
  static constexpr int kTokens = kLayout<T>.tokens;
  static constexpr int kPack = T::kSettings.pack;
  static constexpr int kQSize = sizeof(typename T::QElement);
  static constexpr bool kOwnWarp = TileScheduler::kWantsOwnWarp;

  /// A work tile is claimed only when the previous one's keys are nearly all on their way. Claiming earlier
  /// would balance the blocks worse; later, the tensor cores would wait.
  HF_INLINE static void schedule(const Params& p) {
    typename Pipe::KvRing ring;
    u32 count = 0;
    TileScheduler scheduler(
        p.attention, p.schedule,
        {ptx::shared_at<u32>(kLayout<T>.control + kControlBytes), kLayout<T>.kept_sequences});
#pragma unroll 1
    for (WorkTile work; scheduler.next(work); ++count) {
      Pipe::publish(p, count, work);
      // Q's buffer will be free too late to hide a trip to memory.
      if (T::kSettings.q_buffers == 1 && count > 0 && ptx::elect()) prefetch_q(p, work);
      if constexpr (kOwnWarp) {
        Pipe::control().work_wanted.wait(count % 2);
      } else {
        load_tiles</*kValues=*/false>(p, Pipe::work_at(count), ring);
      }
    }
    Pipe::publish(p, count, WorkTile{});
  }

  template <bool kValues>
  HF_INLINE static void load(const Params& p) {
    typename Pipe::KvRing ring;
#pragma unroll 1
    for (u32 count = 0; Pipe::await_work(count); ++count) load_tiles<kValues>(p, Pipe::work_at(count), ring);
  }

  template <bool kValues>
  HF_INLINE static void load_tiles(const Params& p, const WorkTile& work, typename Pipe::KvRing& ring) {
    Stages& stages = kValues ? Pipe::control().v : Pipe::control().k;
    const auto acquire = [&]() -> ptx::Barrier& {
      stages.empty[ring.stage()].wait(ring.phase() ^ 1);
      return ((kValues ? kLayout<T>.widens_v : kLayout<T>.widens_k) ? stages.landed
                                                                    : stages.full)[ring.stage()];
    };
    constexpr int kRowBytes = (kValues ? T::kValueDepth : T::kDepth) * sizeof(typename T::KvElement);
    const Loader loader(p.attention, work, kValues ? p.attention.v : p.attention.k,
                        kValues && T::kSlices > 1 ? work.slice * kRowBytes : 0);
    typename Pipe::Walk walk;
    walk.start(p.attention, work);
    // Finding the next work tile takes as long as a few key tiles. A short work tile cannot spare so many.
    const int lead = least(ptx::uniform(work.key_tiles) / 4, 512 / T::kSettings.bn);
    auto next = loader.look_up(walk.tile().first_key);
#pragma unroll 1
    for (bool more = true, asked = false; more; ring.advance()) {
      const int first_key = walk.tile().first_key;
      const auto found = next;
      more = walk.advance(p.attention, work);
      if constexpr (kOwnWarp && !kValues) {
        const bool ending = !more || walk.left() <= lead;
        Pipe::control().work_wanted.arrive_as_warp(ending && !asked);
        asked = ending;
      }
      if (more) next = loader.look_up(walk.tile().first_key);
      const u32 to = kValues ? Pipe::v_address(ring.stage()) : Pipe::k_address(ring.stage());
      loader.template copy<kRowBytes>(kValues ? p.v : p.k, found, first_key, to, acquire);
    }
  }

  /// Ragged Q has no dimension for the sequence.
  HF_INLINE static int q_sequence(const Params& p, const WorkTile& work) {
    return p.attention.q_offsets != nullptr ? 0 : work.batch;
  }

  HF_INLINE static void prefetch_q(const Params& p, const WorkTile& work) {
#pragma unroll 1
    for (int token = 0; token < work.queries; token += kTokens) {
      for (int column = 0; column < T::kDepth; column += kQTile.width / kQSize)
        ptx::tma_prefetch(p.q, column, 0, work.head / kPack, work.q_row + token, q_sequence(p, work));
    }
  }

  HF_INLINE static void load_q(const Params& p, const WorkTile& work, u32 buffer, int consumer) {
    constexpr int kPanels = kQTile.panels(kQSize * T::kDepth);
    constexpr int kStagePanels = kPanels / T::kSettings.num_qk_stages;
    const int row = work.q_row + consumer * kTokens;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::Barrier& full = Pipe::control().q[buffer][consumer].full[panel / kStagePanels];
      if (panel % kStagePanels == 0) full.arrive_expecting(kStagePanels * kTokens * kPack * kQTile.width);
      ptx::tma_load(Pipe::q_address(buffer, consumer) + panel * kQTile.panel_bytes(), p.q, full,
                    panel * kQTile.width / kQSize, 0, work.head / kPack, row, q_sequence(p, work));
    }
  }

  HF_INLINE static void store_output(const Params& p, const WorkTile& work, u32 buffer, int consumer) {
    const int token = consumer * kTokens;
    if (T::kSettings.store == Store::direct || token >= work.queries ||
        (T::kSettings.split && work.parts > 1))
      return;
    ptx::fence_async_proxy();
    const Strided& out = p.attention.out;
    const Clip rows = clip(kTokens, out.at(work.batch, work.q_row + token, work.head) - out.data, out.row,
                           {0, work.queries - token});
#pragma unroll
    for (int panel = 0; panel < kQTile.panels(2 * T::kValueDepth); ++panel) {
      ptx::tma_store(Pipe::q_address(buffer, consumer) + panel * kQTile.panel_bytes(), p.out,
                     panel * kQTile.width / 2, 0, rows.window, rows.low, rows.high);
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
