// One lane's share of the warp family's work.
#pragma once

#include "templates/fp4_gemv/common/decode.cuh"
#include "templates/fp4_gemv/common/params.cuh"

namespace hotforge::gemv::warp {

struct Settings {
  int warps;
};

/// Adds to each token's sum every 32nd scale block of row n, from the lane's own on.
template <class T, int kDepth, bool kRowsAligned, int kCount>
HF_INLINE void lane_sums(const Params& p, int first_token, int n, int lane, float (&sums)[kCount]) {
  constexpr int kBlocks = kDepth / kBlock;
  constexpr int kInFlight = kCount <= 2 ? 8 : 4;
  for (int first = lane; first < kBlocks; first += 32 * kInFlight) {
    BlockCodes codes[kInFlight];
    u32 scales[kInFlight];
    for (int i = 0; i < kInFlight && first + 32 * i < kBlocks; ++i) {
      const i64 block = first + 32 * i;
      codes[i] = read_as<BlockCodes, (kRowsAligned ? 8 : 1)>(p.packed.row(n) + 8 * block);
      scales[i] = p.scales.row(n)[block];
    }
    for (int i = 0; i < kInFlight && first + 32 * i < kBlocks; ++i) {
      const u32 scale = broadcast(decode_scales<T>(scales[i]), 0);
      for (int word = 0; word < 2; ++word) {
        u32 weights[4];
        decode_word<T>(codes[i].words[word], scale, weights);
        for (int token = 0; token < kCount; ++token) {
          // Tokens past the end repeat the last one, and are never stored.
          const u8* const row = p.a.row(least(first_token + token, p.end_token - 1));
          const auto x =
              read_as<Octet, (kRowsAligned ? 16 : 2)>(row + i64{16} * (2 * (first + 32 * i) + word));
          for (int k = 0; k < 8; ++k)
            sums[token] += half_of<T>(weights[k % 4], k / 4) * half_of<T>(x.pairs[k / 2], k % 2);
        }
      }
    }
  }
}

}  // namespace hotforge::gemv::warp
