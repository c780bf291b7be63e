// A warp's sums: how the parts of a shared tile are added up, and how they leave.
#pragma once

#include "templates/fp4_gemv/common/decode.cuh"
#include "templates/fp4_gemv/gemm/layout.cuh"
#include "templates/ptx/cluster.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::gemv::gemm {

/// d[strip][4j + 2r + e] is row 2g + r of the strip, and token 8j + 2t + e. A worker has `kWarps` of these.
template <class T, int kStrips, int kTokens, int kWarps>
struct Sums {
  float d[kStrips][kTokens / 2];

  /// Ends a segment of the tile whose first row and token, for this warp, are given.
  HF_INLINE void finish(const GemmParams& p, const Segment& segment, int warp, int row, int token) {
    const int tokens = least(p.schedule.width, p.gemv.end_token - token);
    if (row >= T::kN || (segment.parts > 1 && !gather(p, segment, warp, tokens))) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      store(p.gemv, d[strip], row + strip * kStripRows + ptx::lane() / 4 * 2, token, tokens);
  }

 private:
  static constexpr int kGroups = kTokens / 8;

  /// Calls visit(sums, place) for each four sums that hold a token.
  template <class Visit>
  HF_INLINE void for_each_four(float4* slot, int tokens, Visit visit) {
#pragma unroll
    for (int i = 0; i < kStrips * kGroups; ++i)
      visit(&d[i / kGroups][i % kGroups * 4], slot + 32 * i, i % kGroups * 8 < tokens);
  }

  /// The warp whose part ends last adds up all, in their order, and returns true. No warp waits for another.
  HF_INLINE bool gather(const GemmParams& p, const Segment& segment, int warp, int tokens) {
    const auto slot = [&](int part) {
      const int index = ((segment.first_slot + part) * kWarps + warp) * kStrips * kGroups * 32;
      return reinterpret_cast<float4*>(p.gemv.partials) + index + ptx::lane();
    };
    u32* const counter = p.counters + segment.tile * kWarps + warp;
    const auto others = static_cast<u32>(segment.parts - 1);
    // The first part is often the last to end, and then its sums need not leave the registers.
    const bool first = segment.part == 0;
    if (!first || ptx::any(ptx::load_acquire(counter) != others)) {
      for_each_four(slot(segment.part), tokens, [](const float* sums, float4* place, bool wanted) {
        if (wanted) __stcg(place, {sums[0], sums[1], sums[2], sums[3]});
      });
      __syncwarp();
      const bool last = ptx::lane() == 0 && ptx::add_acquire_release(counter, 1) == others;
      if (!ptx::any(last)) return false;
      __syncwarp();
    }
    if (ptx::lane() == 0) *counter = 0;
    if (!first)
      for_each_four(slot(0), tokens,
                    [](float* sums, float4*, bool) { sums[0] = sums[1] = sums[2] = sums[3] = 0; });
    constexpr int kAtOnce = most(1, 8 / (kStrips * kGroups));
#pragma unroll 1
    for (int part = first ? 1 : 0; part < segment.parts; part += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        for_each_four(slot(part + i), part + i < segment.parts ? tokens : 0,
                      [](float* sums, const float4* place, bool wanted) {
                        const float4 more = wanted ? __ldcg(place) : float4{};
                        sums[0] += more.x;
                        sums[1] += more.y;
                        sums[2] += more.z;
                        sums[3] += more.w;
                      });
      }
    }
    return true;
  }

  /// All of the epilogue's loads come before its stores, which they would otherwise wait for one by one.
  HF_INLINE static void store(const Params& p, float (&sums)[kTokens / 2], int n, int first_token,
                              int tokens) {
    using Epilogue = typename T::Epilogue;
    if (n >= T::kN) return;
    const bool both = T::kN % 2 == 0 || n + 1 < T::kN;
    const int own = ptx::lane() % 4 * 2;
    const float scales[2] = {Epilogue::scale(p, n), Epilogue::scale(p, both ? n + 1 : n)};
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = own + i / 4 * 8 + i % 2;
      const int row = i / 2 % 2;
      sums[i] = sums[i] * kDecodeFactor * scales[row];
      // A branch for each element would keep their loads apart too.
      if constexpr (Epilogue::kPure) {
        sums[i] = Epilogue::apply(p, first_token + least(token, tokens - 1), both ? n + row : n, sums[i]);
      } else if (token < tokens && (row == 0 || both)) {
        sums[i] = Epilogue::apply(p, first_token + token, n + row, sums[i]);
      }
    }
    if constexpr (!Epilogue::kStored) {
      using Output = typename Epilogue::Output;
      const auto for_each_token = [&](auto visit) {
        u8* to = p.out.row(first_token + own) + n * sizeof(Output);
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) {
          const float* const pair = &sums[i / 2 * 4 + i % 2];
          visit(i / 2 * 8 + i % 2 < tokens - own, to, pair[0], pair[2]);
          to += i % 2 == 0 ? p.out.stride : 7 * p.out.stride;
        }
      };
      if (both && (reinterpret_cast<u64>(p.out.data) | p.out.stride) % (2 * sizeof(Output)) == 0) {
        for_each_token([](bool wanted, u8* to, float a, float b) {
          if constexpr (kSame<Output, float>) {
            ptx::store_if(wanted, to, float2{a, b});
          } else {
            ptx::store_if(wanted, to, pack<Output>(a, b));
          }
        });
      } else {
        for_each_token([&](bool wanted, u8* to, float a, float b) {
          ptx::store_if(wanted, to, Output(a));
          ptx::store_if(wanted && both, to + sizeof(Output), Output(b));
        });
      }
    }
  }
};

}  // namespace hotforge::gemv::gemm
