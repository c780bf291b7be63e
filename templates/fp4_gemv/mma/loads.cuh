// How a warp of the mma family brings its weights and activations into shared memory.
#pragma once

#include "templates/fp4_gemv/common/decode.cuh"
#include "templates/fp4_gemv/mma/layout.cuh"
#include "templates/ptx/shared.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::gemv::mma {

template <class T>
constexpr Layout kLayout = layout_of(T::kSettings, T::kTokens, T::kK);

/// Copies kBytes, or writes zeros without reading. Only 4 bytes and more can go asynchronously.
template <int kBytes>
HF_INLINE void copy(u8* to, const u8* from, bool present) {
  if constexpr (kBytes == 16) {
    ptx::copy_streaming<16>(ptx::shared_address(to), from, present);
  } else if constexpr (kBytes >= 4) {
    ptx::copy_async_small<kBytes>(ptx::shared_address(to), from, present);
  } else {
    using Piece = Select<kBytes == 2, u16, u8>;
    *reinterpret_cast<Piece*>(to) = present ? *reinterpret_cast<const Piece*>(from) : 0;
  }
}

/// Which slab of K is a warp's i-th. Neighbouring warps read neighbouring memory.
template <class T>
HF_INLINE int slab_of(int warp, int i) {
  return (static_cast<int>(blockIdx.x % T::kSettings.splits) * kLayout<T>.slabs + i) * T::kSettings.warps +
         warp;
}

/// One lane's part in copying kRows rows of one slab, in the widest pieces that the rows' alignment allows.
template <class T, int kRows, int kSlabBytes, int kRowBytes, int kLeastPiece, int (*kOffset)(int, int)>
class SlabCopier {
 public:
  HF_INLINE SlabCopier(const Matrix& from, int first_row, int slab)
      : top_(ptx::kept(ptx::lane() / kAcross)),
        offset_(ptx::kept(kOffset(top(), left()))),
        source_(from.row(first_row + top()) + (slab * kSlabBytes + left())) {}

  /// Rows from `rows` on, and bytes past the end of a row, become zeros.
  HF_INLINE void copy_to(u8* to, const Matrix& from, int rows, int slab) const {
    constexpr bool kWhole =
        kRowBytes == T::kSettings.splits * T::kSettings.warps * kLayout<T>.slabs * kSlabBytes;
    if (kDown > kRows && top_ >= kRows) return;
#pragma unroll 1
    for (int byte = 0; byte < kSlabBytes; byte += kAcross * kPiece) {
      const bool within = kWhole || slab * kSlabBytes + byte + left() < kRowBytes;
#pragma unroll
      for (int row = 0; row < kRows; row += kDown) {
        const int phase = row % kPeriod;
        const int offset = byte == 0 && phase == 0 ? offset_ : kOffset(top() + phase, left() + byte);
        copy<kPiece>(to + offset + (row - phase) * kSlabBytes, source_ + (row * from.stride + byte),
                     within && top_ < rows - row);
      }
    }
  }

  HF_INLINE void move(const Matrix& from, int rows, int slabs) {
    source_ += rows * from.stride + slabs * kSlabBytes;
  }

 private:
  static constexpr int kPiece = T::kUnaligned ? kLeastPiece : natural_alignment(kRowBytes);
  static constexpr int kAcross = least(kSlabBytes / kPiece, 32);
  static constexpr int kDown = 32 / kAcross;

  HF_INLINE static int top() { return ptx::lane() / kAcross; }
  HF_INLINE static int left() { return ptx::lane() % kAcross * kPiece; }

  int top_;
  int offset_;
  const u8* source_;
};

/// Walks a warp's units in the order of their use.
template <class T>
class WeightStream {
 public:
  HF_INLINE WeightStream(const Params& p, int warp, int first_row)
      : codes_(p.packed, first_row, slab_of<T>(warp, 0)),
        scales_(p.scales, first_row, slab_of<T>(warp, 0)),
        warp_(warp),
        rows_(T::kN - first_row) {}

  /// Commits one group of copies, which is empty once the units have run out.
  HF_INLINE void fetch(const Params& p, u8* unit) {
    if (rows_ > 0) {
      scales_.copy_to(unit, p.scales, rows_, slab_of<T>(warp_, slab_));
      codes_.copy_to(unit, p.packed, rows_, slab_of<T>(warp_, slab_));
      const bool last = kLayout<T>.slabs == 1 || slab_ == kLayout<T>.slabs - 1;
      const int down = last ? p.row_step : 0;
      const int across = last ? 1 - kLayout<T>.slabs : 1;
      scales_.move(p.scales, down, across * T::kSettings.warps);
      codes_.move(p.packed, down, across * T::kSettings.warps);
      rows_ -= down;
      slab_ += across;
    }
    ptx::commit_copies();
  }

 private:
  SlabCopier<T, kTileRows, kSlabCodeBytes, T::kK / 2, 1, code_offset> codes_;
  SlabCopier<T, kTileRows, kSlabScaleBytes, T::kK / kBlock, 1, scale_offset> scales_;
  int warp_;
  int rows_;
  int slab_ = 0;
};

/// Commits one group: all of a warp's activations.
template <class T>
HF_INLINE void fetch_activations(const Params& p, u8* shared, int warp, int first_token) {
  SlabCopier<T, T::kTokens, 2 * kSlab, 2 * T::kK, 2, activation_offset> copier(p.a, first_token,
                                                                               slab_of<T>(warp, 0));
#pragma unroll 1
  for (int i = 0; i < kLayout<T>.slabs; ++i) {
    copier.copy_to(shared + kLayout<T>.activations(warp, i), p.a, p.end_token - first_token,
                   slab_of<T>(warp, i));
    copier.move(p.a, 0, T::kSettings.warps);
  }
  ptx::commit_copies();
}

}  // namespace hotforge::gemv::mma
