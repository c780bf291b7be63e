// Brings rows into a stage without TMA, whose rows must start on 16 bytes.
#pragma once

#include "templates/fp4_gemv/gemm/layout.cuh"
#include "templates/ptx/shared.cuh"

namespace hotforge::gemv::gemm {

/// Whether rows of so many bytes can be copied asynchronously. Otherwise they pass through registers.
HF_INLINE constexpr bool copies_async(int row_bytes) { return natural_alignment(row_bytes) >= 4; }

/// `kThreads` threads copy `kBytes` of each of `kRows` rows, from `first_row` and `first_byte` on. What lies
/// past `end_row`, or past a row's kRowBytes, becomes zeros. `to(row, byte)` gives an offset in shared
/// memory.
template <int kThreads, int kRows, int kBytes, int kRowBytes, class To>
HF_INLINE void copy_rows(const Matrix& from, int first_row, int end_row, int first_byte, int thread, To to) {
  constexpr int kPiece = least(natural_alignment(kRowBytes), kBytes);
  constexpr int kAcross = kBytes / kPiece;
  constexpr int kDown = kThreads / kAcross;
  constexpr int kTurns = ceil_div(kRows, kDown);
  const int byte = thread % kAcross * kPiece;
  const int top = thread / kAcross;
  const int rows = kRowBytes % kBytes == 0 || first_byte + byte < kRowBytes ? end_row - first_row : 0;
  const u8* const source = from.row(first_row + top) + (first_byte + byte);
  // Loads that pass through registers go in groups, so that their waits overlap.
  constexpr int kGroup = kPiece >= 4 ? kTurns : least(kTurns, 8);
#pragma unroll 1
  for (int first = 0; first < kTurns; first += kGroup) {
    using Small = Select<kPiece == 2, u16, u8>;
    [[maybe_unused]] Small held[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int row = top + (first + i) * kDown;
      if (kRows % (kGroup * kDown) != 0 && row >= kRows) break;
      const u8* const at = source + (first + i) * kDown * from.stride;
      if constexpr (kPiece >= 4) {
        ptx::copy_streaming<kPiece>(ptx::address_at(to(row, byte)), at, row < rows);
      } else {
        held[i] = row < rows ? *reinterpret_cast<const Small*>(at) : 0;
      }
    }
    if constexpr (kPiece < 4) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const int row = top + (first + i) * kDown;
        if (kRows % (kGroup * kDown) == 0 || row < kRows) *ptx::shared_at<Small>(to(row, byte)) = held[i];
      }
    }
  }
}

/// Copies the parts of the stage that lies at `offset`, for step `step` of K.
template <class T, Stage kStage, int kThreads>
struct StageCopy {
  int offset;
  int step;
  int thread;

  HF_INLINE void activations(const Params& p, int first_token) const {
    constexpr int kBytes = 2 * kStage.depth;
    copy_rows<kThreads, kStage.tokens, kBytes, 2 * T::kK>(
        p.a, first_token, p.end_token, step * kBytes, thread,
        [&](int row, int byte) { return offset + kStage.activations().offset(row, byte / 16); });
  }

  HF_INLINE void codes(const Params& p, int first_row) const {
    constexpr int kBytes = kStage.depth / 2;
    copy_rows<kThreads, kStage.rows, kBytes, T::kK / 2>(
        p.packed, first_row, T::kN, step * kBytes, thread, [&](int row, int byte) {
          return offset + kStage.codes_at() + kStage.codes().offset(row, byte / 16) + byte % 16;
        });
  }

  HF_INLINE void scales(const Params& p, int first_row) const {
    constexpr int kBytes = kStage.depth / kBlock;
    copy_rows<kThreads, kStage.rows, kBytes, T::kK / kBlock>(
        p.scales, first_row, T::kN, step * kBytes, thread,
        [&](int row, int byte) { return offset + kStage.scales_at() + kStage.scale_offset(row, byte); });
  }
};

}  // namespace hotforge::gemv::gemm
