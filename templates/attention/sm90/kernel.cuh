// Prefill attention for Hopper, after FlashAttention-3: a producer warpgroup feeds shared memory by TMA, and
// consumer warpgroups run wgmma.
#pragma once

#include "templates/attention/common/tile_scheduler.cuh"
#include "templates/attention/sm90/consumer.cuh"
#include "templates/attention/sm90/loader.cuh"
#include "templates/attention/sm90/producer.cuh"

namespace hotforge::attention::fa3 {

template <class T, class Loader = Select<T::kSettings.load == Load::tma, TmaLoader<T>, GatherLoader<T>>,
          class TileScheduler = PrefillScheduler<T, kLayout<T>.tiling, T::kSettings.scheduler,
                                                 T::kSettings.split, /*kLongestFirst=*/true>,
          class Softmax = OptimisticSoftmax<typename T::Element, T::kSettings.early_exponentials>>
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
      if constexpr (kLayout<T>.consumers > 1) ptx::shrink_registers<kLayout<T>.producer_registers>();
      ptx::wait_for_previous_kernel();
      Producer<T, Loader, TileScheduler>::run(p, warp);
    } else {
      if constexpr (kLayout<T>.consumers > 1) ptx::grow_registers<kLayout<T>.consumer_registers>();
      ptx::wait_for_previous_kernel();
      Consumer<T, Loader, Softmax>(p, warp / 4 - 1).run();
    }
  }
};

}  // namespace hotforge::attention::fa3
