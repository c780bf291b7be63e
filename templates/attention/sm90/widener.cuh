// The warpgroup that widens an e4m3 cache to 16 bits, exactly, between the loaders and the consumers.
//
// A tile lands in the first panels of its own stage. Each row is read whole before it is written, by one
// warp, so widening needs no further memory.
#pragma once

#include "templates/attention/sm90/pipeline.cuh"
#include "templates/ptx/convert.cuh"

namespace hotforge::attention::fa3 {

template <class T>
class Widener {
 public:
  HF_INLINE static void run(const Params& p, int warp) {
    // A half-warp has two rows four apart, which the swizzle puts in different banks.
    const int row = warp / 2 * 8 + warp % 2 * 2 + ptx::lane() / 8 % 2 * 4 + ptx::lane() / 16;
    const u32 piece = ptx::lane() % 8;
    const Widener own{kTile.offset(row, piece / 2) + piece % 2 * 8, kTile.offset(row, piece)};
    typename Pipe::KvRing ring;
#pragma unroll 1
    for (u32 count = 0; Pipe::await_work(count); ++count) {
      const WorkTile& work = Pipe::work_at(count);
      typename Pipe::Walk walk;
      walk.start(p.attention, work);
#pragma unroll 1
      for (bool more = true; more; more = walk.advance(p.attention, work), ring.advance()) {
        if constexpr (kLayout<T>.widens_k)
          own.template widen<typename T::Element, T::kDepth>(
              Pipe::control().k, ring, kLayout<T>.k + ring.stage() * kLayout<T>.k_bytes);
        own.template widen<Half, T::kValueDepth>(Pipe::control().v, ring,
                                                 kLayout<T>.v + ring.stage() * kLayout<T>.v_bytes);
      }
    }
  }

  /// Where this lane's eight columns lie in the first panel of its first row, before and after.
  u32 narrow;
  u32 wide;

 private:
  using Pipe = Pipeline<T>;
  static constexpr SwizzledTile kTile = kLayout<T>.kv_tile;

  template <class Wide, int kColumns>
  HF_INLINE void widen(Stages& stages, const typename Pipe::KvRing& ring, u32 offset) const {
    constexpr int kPanels = kTile.panels(2 * kColumns);
    // The four warps have 16 rows between them at a time.
    constexpr int kBands = kTile.rows / 16;
    constexpr int kAtOnce = most(8 / kPanels, 1);
    stages.landed[ring.stage()].wait(ring.phase());
#pragma unroll
    for (int first = 0; first < kBands; first += kAtOnce) {
      uint2 bytes[kAtOnce * kPanels];
      const auto for_each_piece = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < least(kAtOnce, kBands - first) * kPanels; ++i)
          visit(bytes[i], offset + (first + i / kPanels) * 16 * kTile.width, i % kPanels);
      };
      for_each_piece([&](uint2& eight, u32 band, int panel) {
        eight = *ptx::shared_at<uint2>(band + (narrow ^ panel % 2 * 64) + panel / 2 * kTile.panel_bytes());
      });
      __syncwarp();
      for_each_piece([&](const uint2& eight, u32 band, int panel) {
        *ptx::shared_at<uint4>(band + wide + panel * kTile.panel_bytes()) = ptx::widen_eight<Wide>(eight);
      });
    }
    ptx::fence_async_proxy();
    __syncwarp();
    stages.full[ring.stage()].arrive_as_warp();
  }
};

}  // namespace hotforge::attention::fa3
