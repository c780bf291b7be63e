// Latent attention on mma.sync. Four warps share 16 rows. Each holds a quarter of their depth in registers,
// so they add up their scores through shared memory. Then each has the whole softmax, and a quarter of the
// output.
#pragma once

#include "templates/latent_attention/common/combine.cuh"
#include "templates/latent_attention/common/loader.cuh"
#include "templates/latent_attention/sm80/layout.cuh"
#include "templates/ptx/mma.cuh"

namespace hotforge::latent::mma {

template <class T>
constexpr Slots kSlots{T::kSettings.bm, T::kValueDepth};

template <class T>
using Combiner = Combine<T, kSlots<T>>;

template <class T, Settings kSettings = T::kSettings>
struct Kernel : LaunchBounds<32 * kSettings.warps(), 1> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    if (threadIdx.x == 0) clear_cuts<T>(p);
    Walk<T, kSettings.tiling()> walk(p);
#pragma unroll 1
    for (Segment segment; walk.next(p, segment);) {
      if (threadIdx.x == 0) note_cut(p, segment);
      attend(p, segment);
    }
  }

 private:
  using Element = typename T::Element;
  using Load = Loader<T, kKeys, kSettings.warps()>;
  static constexpr int kSteps = ceil_div(T::kDepth / 16, 4);
  static constexpr int kColumns = T::kValueDepth / 4;
  static constexpr int kAhead = kSettings.stages - 1;

  HF_INLINE static int warp() { return static_cast<int>(threadIdx.x / 32); }
  HF_INLINE static int own_row() { return warp() / 4 * 16 + ptx::lane() / 4; }
  /// The warp's steps of 16 along the depth are every fourth, so that only its last can be rotary or absent.
  HF_INLINE static int step_of(int i) { return 4 * i + warp() % 4; }
  HF_INLINE static bool has_step(int i) { return 64 * (i + 1) <= T::kDepth || 16 * step_of(i) < T::kDepth; }
  HF_INLINE static int stage_at(int tile) { return kSettings.stage_at(T::kDepth, tile % kSettings.stages); }
  HF_INLINE static int scales_at(int tile) { return kSettings.scales_at(T::kDepth, tile % kSettings.stages); }
  HF_INLINE static u8* present_bits(int tile) {
    return ptx::shared_at<u8>(kSettings.present_at(T::kDepth) + 8 * (tile % kSettings.stages));
  }

  HF_INLINE static void attend(const Params& p, const Segment& segment) {
    const Load loader(warp());
    const Part& part = segment.part;
    typename Load::Found found = loader.look_up(p, segment, part.first_tile);
    u32 q[kSteps][4]{};
    load_q(p, segment.rows, q);
    Softmax<T, kKeys> softmax(p, segment, own_row());
    float output[kColumns / 2]{};
#pragma unroll 1
    for (int tile = part.first_tile - kAhead; tile < part.end_tile; ++tile) {
      ptx::wait_copies<kAhead - 1>();
      if (kNarrow<T> && tile >= part.first_tile)
        loader.template widen<0, T::kValueDepth>(stage_at(tile), scales_at(tile));
      __syncthreads();
      if (const int later = tile + kAhead; later < part.end_tile) {
        const Place place = Load::place(p, found);
        found = loader.look_up(p, segment, later + 1);
        loader.template copy<0, T::kValueDepth>(p, place, stage_at(later), scales_at(later));
        const u32 present = Load::present(p, place);
        if (ptx::lane() == 0) present_bits(later)[warp()] = present;
      }
      ptx::commit_copies();
      if (tile < part.first_tile) continue;

      float scores[kKeys / 2]{};
      add_scores(q, ptx::address_at(stage_at(tile)), scores);
      u32 present = 0;
#pragma unroll
      for (int i = 0; i < kSettings.warps(); ++i) present |= u32{present_bits(tile)[i]} << i * Load::kOwnKeys;
      u32 weights[kKeys / 4];
      float factors[2];
      softmax.add(scores, tile, present, weights, factors);
      rescale(output, factors);
      add_values(weights, ptx::address_at(stage_at(tile)), output);
    }

    constexpr Slots kOwnSlots = kSlots<T>;
    store_rows<T, kOwnSlots>(p, segment, own_row(), warp() % 4 * kColumns, output, softmax.total(0),
                             softmax.total(1));
  }

  HF_INLINE static void load_q(const Params& p, const QueryRows& rows, u32 (&q)[kSteps][4]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = own_row() + 8 * r;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (row >= rows.count || !has_step(i)) continue;
        const bool rotary = 64 * i >= T::kValueDepth;
        const u32* const from =
            reinterpret_cast<const u32*>(rows.in<T::kHeads>(rotary ? p.q.rotary : p.q.latent, row)) +
            8 * step_of(rotary ? 0 : i) + ptx::lane() % 4;
        q[i][r] = from[0];
        q[i][r + 2] = from[4];
      }
    }
  }

  HF_INLINE static void add_scores(const u32 (&q)[kSteps][4], u32 tile, float (&scores)[kKeys / 2]) {
    const u32 own =
        tile + kTile.offset(ptx::lane() / 16 * 8 + ptx::lane() % 8, 2 * step_of(0) + ptx::lane() / 8 % 2);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
#pragma unroll
      for (int key = 0; key < kKeys && has_step(i); key += 16) {
        u32 b[4];
        ptx::load_matrices(b, own + kTile.offset(key, 8 * i));
        ptx::mma<Element>(scores + key / 2, q[i], b[0], b[1]);
        ptx::mma<Element>(scores + key / 2 + 4, q[i], b[2], b[3]);
      }
    }
    const auto shared = [](int of_warp, int i) -> float4& {
      return ptx::shared_at<float4>(
          kSettings.scores_at(T::kDepth))[(of_warp * kKeys / 8 + i) * 32 + ptx::lane()];
    };
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) shared(warp(), i) = reinterpret_cast<float4*>(scores)[i];
    ptx::barrier_sync(1 + warp() / 4, 128);
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      float4 sum = shared(warp() / 4 * 4, i);
#pragma unroll
      for (int other = 1; other < 4; ++other) {
        const float4 more = shared(warp() / 4 * 4 + other, i);
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      reinterpret_cast<float4*>(scores)[i] = sum;
    }
  }

  HF_INLINE static void add_values(const u32 (&weights)[kKeys / 4], u32 tile, float (&output)[kColumns / 2]) {
    tile += warp() % 4 * kTile.bytes(2 * kColumns);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        u32 b[4];
        ptx::load_matrices_transposed(
            b, tile + kTile.offset(ptx::lane() % 16, column % 64 / 8 + ptx::lane() / 16) +
                   kTile.offset(key, column / 64 * 8));
        ptx::mma<Element>(output + column / 2, weights + key / 4, b[0], b[1]);
        ptx::mma<Element>(output + column / 2 + 4, weights + key / 4, b[2], b[3]);
      }
    }
  }
};

}  // namespace hotforge::latent::mma
