// The tiled family: a GEMM on mma.sync. Each warp decodes its own rows of weights, once for all of the tile's
// tokens.
#pragma once

#include "templates/fp4_gemv/gemm/copy.cuh"
#include "templates/fp4_gemv/gemm/sm80/layout.cuh"
#include "templates/fp4_gemv/gemm/strip.cuh"
#include "templates/fp4_gemv/gemm/sums.cuh"
#include "templates/ptx/mma.cuh"

namespace hotforge::gemv::tiled {

using Params = gemm::GemmParams;

template <class T, Settings kSettings = T::kSettings>
struct Kernel : LaunchBounds<kSettings.threads(), kSettings.blocks> {
  HF_INLINE static void run(const Params& p) {
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    const Decoder decoder(warp * kSettings.warp_rows);
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
#pragma unroll 1
    for (gemm::Walk walk(p.schedule, static_cast<int>(blockIdx.x)); !walk.done(p.schedule);) {
      const gemm::Segment segment = walk.next(p.schedule);
      const gemm::TilePlace place = p.schedule.place(segment.tile);
      const int row = place.row_tile * kStage.rows;
      const int token = p.gemv.first_token + place.token_tile * kStage.tokens;
      Sums sums{};
      // The loads run stages - 1 steps ahead, into the stage that was used last.
      int stage = 0;
#pragma unroll 1
      for (int step = segment.first_step - kAhead; step < segment.end_step; ++step) {
        ptx::wait_copies<kAhead - 1>();
        __syncthreads();
        if (step + kAhead < segment.end_step) load(p.gemv, stage * kStage.bytes(), step + kAhead, row, token);
        ptx::commit_copies();
        stage = stage == kAhead ? 0 : stage + 1;
        if (step >= segment.first_step) multiply(sums, stage * kStage.bytes(), decoder);
      }
      sums.finish(p, segment, warp, row + warp * kSettings.warp_rows, token);
    }
  }

 private:
  static constexpr gemm::Stage kStage = kSettings.stage();
  static constexpr int kAhead = kSettings.stages - 1;
  static constexpr int kStrips = kSettings.warp_rows / gemm::kStripRows;
  using Element = typename T::Element;
  using Decoder = gemm::StripDecoder<Element, kStage>;
  using Sums = gemm::Sums<T, kStrips, kStage.tokens, kSettings.threads() / 32>;

  HF_INLINE static void load(const gemv::Params& p, int offset, int step, int row, int token) {
    const gemm::StageCopy<T, kStage, kSettings.threads()> copy{offset, step, static_cast<int>(threadIdx.x)};
    copy.activations(p, token);
    copy.codes(p, row);
    copy.scales(p, row);
  }

  HF_INLINE static void multiply(Sums& sums, int offset, const Decoder& decoder) {
    // One load_matrices gives the B of two groups of eight tokens.
    const int own_token = ptx::lane() / 16 * 8 + ptx::lane() % 8;
    const int own_chunk = ptx::lane() / 8 % 2;
#pragma unroll
    for (int panel = 0; panel < kStage.depth / gemm::kPanel; ++panel) {
      u32 a[kStrips][16];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) decoder.decode(a[strip], offset, panel, strip);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const u32 chunk = ptx::address_at(offset) +
                          kStage.activations().offset(own_token, 8 * panel + 2 * step + own_chunk);
#pragma unroll
        for (int token = 0; token < kStage.tokens; token += 16) {
          u32 b[4];
          ptx::load_matrices(b, chunk + token * 2 * gemm::kPanel);
#pragma unroll
          for (int i = 0; i < 2 * kStrips; ++i)
            ptx::mma<Element>(&sums.d[i / 2][token / 2 + i % 2 * 4], &a[i / 2][4 * step], b[i % 2 * 2],
                              b[i % 2 * 2 + 1]);
        }
      }
    }
  }
};

}  // namespace hotforge::gemv::tiled
