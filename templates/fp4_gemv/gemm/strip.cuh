// Decodes a strip of weights from a stage into the A operands of MMAs.
//
// Lane (g, t) takes rows 2g and 2g + 1 as A's rows g and g + 8, so that its results are neighbours in the
// output. K keeps its own order, so activations are used as they are stored: a lane needs bytes t and t + 4
// of each block.
#pragma once

#include "templates/fp4_gemv/common/decode.cuh"
#include "templates/fp4_gemv/gemm/layout.cuh"
#include "templates/ptx/shared.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::gemv::gemm {

template <class Element, Stage kStage>
class StripDecoder {
 public:
  /// `first_row` is within the stage.
  HF_INLINE explicit StripDecoder(int first_row) {
    const int row = first_row + ptx::lane() / 4 * 2;
    const int t = ptx::lane() % 4;
    // A shuffle hides where a value came from, so ptxas keeps it in a register instead of working it out
    // again.
    const auto opaque = [](u32 value) { return __shfl_sync(ptx::kAllLanes, value, ptx::lane()); };
    picks_ = opaque(picks_for(t));
    // The quad needs four scales of each of two rows. Each lane decodes two.
    scales_ = opaque(kStage.scales_at() + kStage.scale_offset(row + t / 2, t % 2 * 2));
    codes_ = opaque(kStage.codes_at() + kStage.codes().offset(row, 0));
  }

  /// Gives four registers for each of a panel's four steps, from the stage that lies at `offset`. That may be
  /// for a later strip.
  HF_INLINE void decode(u32* a, int offset, int panel, int strip = 0) const {
    const int below = strip * kStripRows;
    const u16 bytes = *ptx::shared_at<u16>(offset + scales_ + kStage.scale_offset(below, 4 * panel));
    const u32 own = decode_scales<Element>(permute_bytes(bytes, 0, 0x4140));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const int half = i / 2;
      const u32 scales = __shfl_sync(ptx::kAllLanes, own, 2 * row + half, 4);
      // The swizzle is linear over XOR, and this lane's first row is even.
      const u32 place = codes_ ^ kStage.codes().offset(row, 2 * panel + half);
      const uint4 codes = *ptx::shared_at<uint4>(offset + place + kStage.codes().offset(below, 0));
      u32* const to = a + 8 * half + row;
      decode_bytes<Element>({codes.x, codes.y}, picks_, broadcast(scales, 0), to[0], to[2]);
      decode_bytes<Element>({codes.z, codes.w}, picks_, broadcast(scales, 1), to[4], to[6]);
    }
  }

 private:
  u32 picks_;
  u32 scales_;
  u32 codes_;
};

}  // namespace hotforge::gemv::gemm
