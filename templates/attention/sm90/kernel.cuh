// Prefill attention for Hopper, after FlashAttention-3: a producer warpgroup feeds shared memory by TMA, and
// consumer warpgroups run wgmma.
#pragma once

#include "templates/attention/common/balanced_scheduler.cuh"
#include "templates/attention/common/tile_scheduler.cuh"
#include "templates/attention/sm90/combine.cuh"
#include "templates/attention/sm90/consumer.cuh"
#include "templates/attention/sm90/loader.cuh"
#include "templates/attention/sm90/producer.cuh"
#include "templates/attention/sm90/widener.cuh"

namespace hotforge::attention::fa3 {

template <class T, Settings kSettings = T::kSettings, Tiling kTiling = kLayout<T>.tiling>
using SchedulerFor = Select<kSettings.scheduler == Scheduler::balanced,
                            BalancedScheduler<T, kTiling, kSettings.split, T::kSlices>,
                            PrefillScheduler<T, kTiling, kSettings.scheduler, kSettings.split>>;

template <class Whole, class T = Slice<Whole>,
          class Loader = Select<T::kSettings.load == Load::tma, TmaLoader<T>, GatherLoader<T>>,
          class TileScheduler = SchedulerFor<T>,
          class Softmax = OptimisticSoftmax<Weight<T>, T::kSettings.early_exponentials>>
struct Kernel : LaunchBounds<kLayout<T>.threads(), 1> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    if (warp == 1 && ptx::elect()) {
      ptx::prefetch_map(p.q);
      if constexpr (Loader::kTma) {
        ptx::prefetch_map(p.k);
        ptx::prefetch_map(p.v);
      }
      if constexpr (T::kSettings.store == Store::tma) ptx::prefetch_map(p.out);
    }
    Pipeline<T>::set_up(Loader::kTma ? 1 : 32);
    __syncthreads();

    if (warp < 4) {
      if constexpr (kLayout<T>.moves_registers()) ptx::shrink_registers<kLayout<T>.producer_registers>();
      ptx::wait_for_previous_kernel();
      Producer<T, Loader, TileScheduler>::run(p, warp);
    } else if (kLayout<T>.widens_v && warp >= 4 * (kLayout<T>.consumers + 1)) {
      if constexpr (kLayout<T>.widens_v) {
        ptx::shrink_registers<kLayout<T>.widener_registers>();
        ptx::wait_for_previous_kernel();
        Widener<T>::run(p, warp % 4);
      }
    } else {
      if constexpr (kLayout<T>.moves_registers()) ptx::grow_registers<kLayout<T>.consumer_registers>();
      ptx::wait_for_previous_kernel();
      Consumer<T, Loader, Softmax>(p, warp / 4 - 1).run();
    }
  }
};

}  // namespace hotforge::attention::fa3
