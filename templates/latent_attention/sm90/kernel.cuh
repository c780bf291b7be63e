// Latent attention for Hopper. One tile of the cache is both K and V.
//
// 64 rows of output take two warpgroups' registers, so each has half of the columns. The first also computes
// the scores and the softmax, and hands the weights to the second, whose product then runs under the next
// softmax. A third warpgroup loads. Two tiles fill shared memory, so each half of one is freed and refilled on
// its own: the left half, with the rotary part, and the right.
#pragma once

#include "templates/latent_attention/common/combine.cuh"
#include "templates/latent_attention/common/loader.cuh"
#include "templates/latent_attention/sm90/layout.cuh"
#include "templates/ptx/tma.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::latent::wgmma {

struct Channel {
  ptx::Barrier full;
  ptx::Barrier empty;
};

struct Control {
  Channel q;
  Channel weights;
  Channel left[kMaxStages];
  Channel right[kMaxStages];
  /// A bit for each key of a stage that is not skipped.
  u64 present[kMaxStages];
};
static_assert(sizeof(Control) <= 256);

template <class T>
constexpr Slots kSlots{kTiling.rows, T::kValueDepth};

template <class T>
using Combiner = Combine<T, kSlots<T>>;

template <class T, Settings kSettings = T::kSettings>
struct Kernel : LaunchBounds<kBlockThreads, 1> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    if (warp == 0) start_block();
    __syncthreads();
    ptx::wait_for_previous_kernel();
    const Way way(p);
    if (warp < 4) {
      ptx::shrink_registers<kNarrow<T> ? 112 : 80>();
      produce(p, way, warp);
    } else if (warp < 8) {
      ptx::grow_registers<kNarrow<T> ? 216 : 232>();
      score(p, way);
    } else {
      ptx::grow_registers<kNarrow<T> ? 176 : 192>();
      follow(p, way);
    }
  }

 private:
  using Way = Walk<T, kTiling>;
  using Ring = ptx::Ring<kSettings.stages>;
  using Load = Loader<T, kTiling.keys, 4>;
  using Weights = u32[kTiling.keys / 4];
  static constexpr Layout kLayout{T::kDepth, kSettings.stages};
  static constexpr int kHalf = T::kValueDepth / 2;

  HF_INLINE static Control& control() { return *ptx::shared_at<Control>(kLayout.control()); }
  HF_INLINE static int stage_at(Ring ring) { return kLayout.stage(static_cast<int>(ring.stage())); }
  HF_INLINE static int own_row() { return static_cast<int>(threadIdx.x / 32 % 4 * 16) + ptx::lane() / 4; }
  /// Threads hand over their registers as they are: four of these hold weights, and the fifth factors.
  HF_INLINE static uint4& handed(int i) { return ptx::shared_at<uint4>(kLayout.weights())[128 * i + threadIdx.x % 128]; }

  HF_INLINE static void start_block() {
    const auto init = [](Channel& channel, int arrivals) {
      channel.full.init(arrivals);
      channel.empty.init(4);
    };
    if (ptx::lane() == 0) {
      init(control().q, 128);
      init(control().weights, 4);
    }
    if (ptx::lane() < kSettings.stages) {
      init(control().left[ptx::lane()], kNarrow<T> ? 4 : 132);
      init(control().right[ptx::lane()], kNarrow<T> ? 4 : 132);
    }
  }

  HF_INLINE static void produce(const Params& p, Way way, int warp) {
    const Load loader(warp);
    Segment segment;
    if (!way.next(p, segment)) return;
    int tile = segment.part.first_tile;
    typename Load::Found found = loader.look_up(p, segment, tile);
    Ring ring;
    u32 begun = 0;
#pragma unroll 1
    for (bool more = true; more; ring.advance()) {
      if (tile == segment.part.first_tile) load_q(p, segment.rows, warp, begun++);
      const Place place = Load::place(p, found);
      if (++tile == segment.part.end_tile) {
        more = way.next(p, segment);
        tile = segment.part.first_tile;
      }
      if (more) found = loader.look_up(p, segment, tile);

      Channel& left = control().left[ring.stage()];
      loader.template copy<0, kHalf, true>(p, place, stage_at(ring), [&] { left.empty.wait(ring.phase() ^ 1); });
      const u32 present = Load::present(p, place);
      if (ptx::lane() == 0) reinterpret_cast<u16*>(&control().present[ring.stage()])[warp] = present;
      publish(left);
      if (kSettings.prefetch && more) Load::prefetch(p, Load::place(p, found));
      Channel& right = control().right[ring.stage()];
      loader.template copy<kHalf, 2 * kHalf, false>(p, place, stage_at(ring), [&] { right.empty.wait(ring.phase() ^ 1); });
      publish(right);
    }
    ptx::finish_copies();
  }

  HF_INLINE static void load_q(const Params& p, const QueryRows& rows, int warp, u32 begun) {
    control().q.empty.wait(begun % 2 ^ 1);
#pragma unroll 1
    for (int row = 4 * warp + ptx::lane() / 8; row < kTiling.rows; row += 16) {
      copy_row<T, kTile, 0, T::kValueDepth, true>(ptx::address_at(kTile.offset(row, ptx::lane() % 8)),
                                                  rows.in<T::kHeads>(p.q.latent, row),
                                                  rows.in<T::kHeads>(p.q.rotary, row), row < rows.count);
    }
    control().q.full.arrive_after_copies();
  }

  HF_INLINE static void publish(Channel& half) {
    if constexpr (kNarrow<T>) {
      ptx::fence_async_proxy();
    } else {
      half.full.arrive_after_copies();
    }
    __syncwarp();
    half.full.arrive_as_warp();
  }

  HF_INLINE static void await(Channel& half, Ring ring) {
    half.full.wait(ring.phase());
    if constexpr (!kNarrow<T>) ptx::fence_async_proxy();
  }

  /// The first consumer.
  HF_INLINE static void score(const Params& p, Way way) {
    // Left uninitialised, accumulators make NVRTC 12.8 and older serialise wgmma.
    float scores[kTiling.keys / 2]{};
    float output[kHalf / 2]{};
    Ring ring;
    u32 begun = 0;
    u32 handovers = 0;
#pragma unroll 1
    for (Segment segment; way.next(p, segment);) {
      Softmax<T, kTiling.keys> softmax(p, segment, own_row());
      float ends[2]{};
      control().q.full.wait(begun++ % 2);
      ptx::fence_async_proxy();
#pragma unroll 1
      for (int tile = segment.part.first_tile; tile < segment.part.end_tile; ++tile, ring.advance()) {
        const bool first = tile == segment.part.first_tile;
        const bool last = tile + 1 == segment.part.end_tile;
        await(control().left[ring.stage()], ring);
        issue_scores<true>(scores, ring);
        await(control().right[ring.stage()], ring);
        issue_scores<false>(scores, ring);
        ptx::wgmma_commit();
        if constexpr (kSettings.lag) control().weights.full.arrive_as_warp(!first);
        const u64 present = control().present[ring.stage()];
        ptx::wgmma_wait<0>();
        ptx::pin(scores);
        control().q.empty.arrive_as_warp(last);

        Weights weights;
        float factors[2];
        softmax.add(p, scores, tile, present, weights, factors);
        if (!first) rescale(output, factors);
        issue_values(output, weights, ring, 0, first);
        if (last) {
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const RowEnd end = softmax.end(p, segment, own_row(), r);
            store_row_end<T, kSlots<T>>(p, segment, own_row() + 8 * r, end);
            ends[r] = end.factor;
          }
        }
        control().weights.empty.wait(handovers++ % 2 ^ 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) handed(i) = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]};
        handed(4) = bit_cast<uint4>(float4{factors[0], factors[1], ends[0], ends[1]});
        __syncwarp();
        control().weights.full.arrive_as_warp(last || !kSettings.lag);
        await_values(output, control().left[ring.stage()]);
      }
      store_values<T, kSlots<T>>(p, segment, own_row(), 0, output, ends);
    }
  }

  /// The second consumer.
  HF_INLINE static void follow(const Params& p, Way way) {
    float output[kHalf / 2]{};
    Ring ring;
    u32 handovers = 0;
    if (threadIdx.x % 128 == 0) clear_continuation<T>(p);
#pragma unroll 1
    for (Segment segment; way.next(p, segment);) {
      if (threadIdx.x % 128 == 0) note_continuation(p, segment);
      float4 factors{};
#pragma unroll 1
      for (int tile = segment.part.first_tile; tile < segment.part.end_tile; ++tile, ring.advance()) {
        const bool first = tile == segment.part.first_tile;
        control().weights.full.wait(handovers++ % 2);
        if constexpr (!kNarrow<T>) ptx::fence_async_proxy();
        Weights weights;
#pragma unroll
        for (int i = 0; i < 4; ++i) reinterpret_cast<uint4*>(weights)[i] = handed(i);
        factors = bit_cast<float4>(handed(4));
        __syncwarp();
        control().weights.empty.arrive_as_warp();
        if (!first) rescale(output, {factors.x, factors.y});
        issue_values(output, weights, ring, kHalf, first);
        await_values(output, control().right[ring.stage()]);
      }
      store_values<T, kSlots<T>>(p, segment, own_row(), kHalf, output, {factors.z, factors.w});
    }
  }

  template <bool kLeft>
  HF_INLINE static void issue_scores(float (&scores)[kTiling.keys / 2], Ring ring) {
    constexpr int kSteps = kHalf / 16;
    // Otherwise Q's descriptors are all computed ahead, and overflow the uniform registers.
    u32 q_start[1]{ptx::address_at(0)};
    ptx::pin(q_start);
    const auto operand = [](u32 start) {
      return [=](int step) { return kTile.k_major(start, kLeft && step < kSteps ? step : kSteps + step); };
    };
    ptx::wgmma_fence();
    ptx::WgmmaRun<typename T::Element, kTiling.keys, kSteps + (kLeft ? kRotaryDepth<T> / 16 : 0)>::from_shared(
        scores, operand(q_start[0]), operand(ptx::address_at(stage_at(ring))), !kLeft);
  }

  HF_INLINE static void issue_values(float (&output)[kHalf / 2], Weights& weights, Ring ring, int column, bool first) {
    ptx::pin(output);
    ptx::pin(weights);
    ptx::wgmma_fence();
    const u32 start = ptx::address_at(stage_at(ring) + kTile.bytes(2 * column));
    ptx::WgmmaRun<typename T::Element, kHalf, kTiling.keys / 16>::template from_registers<true>(
        output, weights, [=](int step) { return kTile.mn_major(start, step); }, !first);
    ptx::wgmma_commit();
  }

  HF_INLINE static void await_values(float (&output)[kHalf / 2], Channel& half) {
    ptx::wgmma_wait<0>();
    ptx::pin(output);
    half.empty.arrive_as_warp();
  }
};

}  // namespace hotforge::latent::wgmma
