// Split-KV attention for few query rows (SM80 and later), in one launch whose grid does not depend on
// lengths.
//
// Each warp streams tiles of its own through its own ring, and waits for the others only at a segment's end.
#pragma once

#include "templates/attention/common/padding.cuh"
#include "templates/attention/decode/combine.cuh"
#include "templates/attention/decode/loader.cuh"
#include "templates/attention/decode/rows.cuh"
#include "templates/attention/decode/scheduler.cuh"

namespace hotforge::attention::decode {

template <class T, class Loader = CpAsyncLoader<T>,
          class TileScheduler = Select<T::kSettings.balance, StreamKScheduler<T>, RoundRobinScheduler<T>>,
          class Softmax = RunningMaxSoftmax<Operand<T>>>
struct Kernel : LaunchBounds<32 * T::kSettings.warps, 1> {
  HF_INLINE static void run(const Params& p) {
    const Worker<T> worker(p);
    ClusterReduction<T> cluster;
    prefetch_params(p, worker);
    TileScheduler scheduler(p, worker);
#pragma unroll 1
    for (; !scheduler.done(); scheduler.restore()) {
      u32 pending = scheduler.next();
      Loader loader(p.attention, worker, pending);
      scheduler.save();
#pragma unroll 1
      for (; pending != 0; pending &= pending - 1)
        run_segment(p, worker, scheduler, worker.storage().segments[__ffs(pending) - 1], loader, cluster);
    }
    if (p.attention.fill_out || p.attention.fill_lse) {
      // Hidden from the compiler, or it would keep the values that both need in registers all this while.
      const AttentionParams* hidden = &p.attention;
      asm volatile("" : "+l"(hidden));
      fill_padding<T>(*hidden);
    }
  }

  /// Brings the parameters into the constant cache while the previous kernel still runs.
  HF_INLINE static void prefetch_params(const Params& p, const Worker<T>& worker) {
    u32 mixed = worker.team + worker.column + p.most_queries;
#pragma unroll
    for (u32 i = 0; i < sizeof(Params) / 4; i += 16) mixed ^= reinterpret_cast<const u32*>(&p)[i];
    if (ptx::lane() == 0) *static_cast<volatile u32*>(&worker.storage().ticket) = mixed;
  }

  HF_INLINE static void run_segment(const Params& p, const Worker<T>& worker, const TileScheduler& scheduler,
                                    const Segment& segment, Loader& loader, ClusterReduction<T>& cluster) {
    loader.refill_all();
    Combiner<T, TileScheduler::kSplits> combiner(p, worker, scheduler.reduction(segment), segment);
    loader.wait();
    Rows<T, Softmax> rows(loader.stage(), segment);
    int step = segment.first;
    do {
      const int end = T::kBatchInvariant ? least(step + segment.steps.grain, segment.end) : segment.end;
      rows.reset();
#pragma unroll 1
      do {
        loader.refill();
        loader.wait();
        if (loader.visible() == Visible::none) continue;
        rows.attend(p.attention, segment, loader.stage(),
                    {worker.first_key(segment.work, step), loader.visible() == Visible::some});
      } while (++step < end);
      combiner.merge_warps(rows, loader.offset(), step == segment.end, cluster);
    } while (T::kBatchInvariant && step < segment.end);
    combiner.finish();
  }
};

}  // namespace hotforge::attention::decode
