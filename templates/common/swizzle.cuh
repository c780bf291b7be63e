// Tiles in shared memory, laid out as TMA writes them and wgmma reads them.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge {

/// A tile of `rows` rows, cut into panels that are `width` bytes wide: 32, 64 or 128. Within a panel the
/// 16-byte chunks of each row are permuted so that a column's chunks fall in different banks.
/// A panel starts at a multiple of 8 * width bytes.
struct SwizzledTile {
  int rows;
  int width;

  HF_INLINE constexpr int panel_bytes() const { return rows * width; }
  HF_INLINE constexpr int panels(int row_bytes) const { return ceil_div(row_bytes, width); }
  HF_INLINE constexpr int bytes(int row_bytes) const { return panels(row_bytes) * panel_bytes(); }

  /// Where chunk `chunk` of row `row` lies.
  HF_INLINE constexpr u32 offset(u32 row, u32 chunk) const {
    const u32 chunks = width / 16;
    const u32 key = row * width / 128 % chunks;
    return chunk / chunks * panel_bytes() + row * width + (chunk % chunks ^ key) * 16;
  }

  /// The wgmma descriptor of an operand whose rows run along the summed dimension (Q and K), for the
  /// 32 bytes of each row that step `step` consumes.
  HF_INLINE constexpr u64 k_major(u32 address, int step) const {
    const int steps = width / 32;
    return descriptor(address, step / steps * panel_bytes() + step % steps * 32, 0);
  }

  /// The same for an operand whose columns run along the summed dimension (V), for rows 16 * step and up.
  HF_INLINE constexpr u64 mn_major(u32 address, int step) const {
    return descriptor(address, 16 * width * step, panel_bytes());
  }

 private:
  HF_INLINE constexpr u64 descriptor(u32 address, u32 offset, u32 leading_bytes) const {
    const u32 mode = width == 128 ? 1 : width == 64 ? 2 : 3;
    const u32 high = mode << 30 | 8 * width >> 4;
    // Only the constant differs between steps, so each descriptor costs one add.
    const u32 low = ((address & 0x3FFFF) >> 4) + ((offset >> 4) + (leading_bytes >> 4 << 16));
    return static_cast<u64>(high) << 32 | low;
  }
};

}  // namespace hotforge
