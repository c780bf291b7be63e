// The wgmma family: decoded weights are wgmma's A, from registers, and tokens are the columns of B.
//
// A producer warpgroup fills a ring of stages. Each consumer warpgroup has 64 rows of weights and all of the
// tile's tokens. It decodes and multiplies in turn, so one consumer's decoding runs under the others'
// products.
#pragma once

#include "templates/fp4_gemv/gemm/copy.cuh"
#include "templates/fp4_gemv/gemm/sm90/layout.cuh"
#include "templates/fp4_gemv/gemm/strip.cuh"
#include "templates/fp4_gemv/gemm/sums.cuh"
#include "templates/ptx/tma.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::gemv::wgmma {

using Params = gemm::GemmParams;

template <class T, Settings kSettings = T::kSettings>
struct Kernel : LaunchBounds<kSettings.threads(), 1> {
  HF_INLINE static void run(const Params& p) {
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    if (warp == 0) start_block(p);
    if constexpr (kCluster > 1) ptx::cluster_arrive();
    __syncthreads();
    if constexpr (kCluster > 1) ptx::cluster_wait();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (warp < 4) {
      if constexpr (kSettings.consumers() > 1) ptx::shrink_registers<kSettings.producer_registers()>();
      produce(p, warp);
    } else {
      if constexpr (kSettings.consumers() > 1) ptx::grow_registers<kSettings.consumer_registers()>();
      consume(p, warp - 4);
    }
  }

 private:
  using Ring = ptx::Ring<kSettings.stages>;
  static constexpr gemm::Stage kStage = kSettings.stage();
  static constexpr int kCluster = kSettings.cluster;
  static constexpr int kWarps = 4 * kSettings.consumers();
  static constexpr int kSteps = 4 * kSettings.panels;
  static constexpr bool kCodesByTma = T::kK % 32 == 0;
  using Sums = gemm::Sums<T, 1, kSettings.bm, kWarps * kCluster>;

  HF_INLINE static ptx::Barrier& full(u32 stage) {
    return ptx::shared_at<ptx::Barrier>(kSettings.barriers_at())[stage];
  }
  HF_INLINE static ptx::Barrier& empty(u32 stage) { return full(kMaxStages + stage); }
  HF_INLINE static int rank() { return static_cast<int>(blockIdx.x % kCluster); }
  HF_INLINE static int worker() { return static_cast<int>(blockIdx.x / kCluster); }
  HF_INLINE static int first_row(gemm::TilePlace place) {
    return (place.row_tile * kCluster + rank()) * kStage.rows;
  }

  HF_INLINE static void start_block(const Params& p) {
    if (ptx::lane() < kSettings.stages) {
      full(ptx::lane()).init(1 + 128);
      empty(ptx::lane()).init(kWarps * kCluster);
    }
    ptx::fence_barrier_init();
    if (ptx::elect()) {
      ptx::prefetch_map(p.a);
      if constexpr (kCodesByTma) ptx::prefetch_map(p.codes);
    }
  }

  HF_INLINE static void produce(const Params& p, int warp) {
    Ring ring;
#pragma unroll 1
    for (gemm::Walk walk(p.schedule, worker()); !walk.done(p.schedule);) {
      const gemm::Segment segment = walk.next(p.schedule);
      const gemm::TilePlace place = p.schedule.place(segment.tile);
      const int row = first_row(place);
#pragma unroll 1
      for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
        const int offset = static_cast<int>(ring.stage()) * kStage.bytes();
        ptx::Barrier& landed = full(ring.stage());
        empty(ring.stage()).wait(ring.phase() ^ 1);
        if (warp == 0 && ptx::elect())
          load_boxes(p, ptx::address_at(offset), landed, row, place.token_tile, step);
        // A stage's scales are too few bytes of each row for TMA.
        const gemm::StageCopy<T, kStage, 128> copy{offset, step, static_cast<int>(threadIdx.x)};
        if constexpr (!kCodesByTma) copy.codes(p.gemv, row);
        copy.scales(p.gemv, row);
        if constexpr (gemm::copies_async(T::kK / kBlock)) {
          landed.arrive_after_copies();
        } else {
          if constexpr (!kCodesByTma) ptx::finish_copies();
          landed.arrive();
        }
      }
    }
    ptx::finish_copies();
    // A block must outlast its peer's arrivals on its barriers.
    if constexpr (kCluster > 1) {
      for (int i = 0; i < kSettings.stages; ++i, ring.advance()) empty(ring.stage()).wait(ring.phase() ^ 1);
    }
  }

  /// Each block of a cluster loads its share of the tokens into all of them.
  HF_INLINE static void load_boxes(const Params& p, u32 to, ptx::Barrier& landed, int row, int token_tile,
                                   int step) {
    const int width = p.schedule.width;
    landed.arrive_expecting(2 * width * kStage.depth + (kCodesByTma ? kStage.rows * kStage.depth / 2 : 0));
    if constexpr (kCodesByTma)
      ptx::tma_load(to + kStage.codes_at(), p.codes, landed, step * kStage.depth / 2, row);
    const int own = rank() * (width / kCluster);
#pragma unroll
    for (int panel = 0; panel < kStage.depth / gemm::kPanel; ++panel) {
      ptx::tma_load<kCluster>(to + panel * kStage.activations().panel_bytes() + own * 2 * gemm::kPanel, p.a,
                              landed, step * kStage.depth + panel * gemm::kPanel,
                              p.gemv.first_token + token_tile * width + own);
    }
  }

  HF_INLINE static void consume(const Params& p, int warp) {
    const gemm::StripDecoder<typename T::Element, kStage> strip(warp * gemm::kStripRows);
    Ring ring;
#pragma unroll 1
    for (gemm::Walk walk(p.schedule, worker()); !walk.done(p.schedule);) {
      const gemm::Segment segment = walk.next(p.schedule);
      Sums sums{};
#pragma unroll 1
      for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
        const int offset = static_cast<int>(ring.stage()) * kStage.bytes();
        full(ring.stage()).wait(ring.phase());
#pragma unroll
        for (int first = 0; first < kStage.depth / gemm::kPanel; first += kSettings.panels) {
          u32 a[4 * kSteps];
#pragma unroll
          for (int i = 0; i < kSettings.panels; ++i) strip.decode(a + 16 * i, offset, first + i);
          ptx::pin(a);
          multiply(sums.d[0], a, ptx::address_at(offset) + first * kStage.activations().panel_bytes(),
                   p.schedule.width);
        }
        release(ring.stage());
      }
      const gemm::TilePlace place = p.schedule.place(segment.tile);
      sums.finish(p, segment, rank() * kWarps + warp, first_row(place) + warp * gemm::kStripRows,
                  p.gemv.first_token + place.token_tile * p.schedule.width);
    }
  }

  /// wgmma's width is part of the instruction, so each has its own.
  template <int kNarrowing = 0>
  HF_INLINE static void multiply(float (&d)[kSettings.bm / 2], const u32* a, u32 activations, int width) {
    constexpr int kWidth = kSettings.bm - kNarrowing * kSettings.width_step();
    if constexpr (kNarrowing + 1 < kSettings.widths()) {
      if (width != kWidth) return multiply<kNarrowing + 1>(d, a, activations, width);
    }
    auto& used = reinterpret_cast<float(&)[kWidth / 2]>(d);
    ptx::pin(used);
    ptx::wgmma_fence();
    ptx::WgmmaRun<typename T::Element, kWidth, kSteps>::from_registers(
        used, a, [&](int step) { return kStage.activations().k_major(activations, step); }, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(used);
  }

  HF_INLINE static void release(u32 stage) {
    if constexpr (kCluster == 1) {
      empty(stage).arrive_as_warp();
    } else {
      empty(stage).arrive_in_blocks(kCluster);
    }
  }
};

}  // namespace hotforge::gemv::wgmma
