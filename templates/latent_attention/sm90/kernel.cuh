// Latent attention for Hopper. One tile of the cache is both K and V.
//
// 64 rows of output take two warpgroups' registers, so each has half of the columns. The first also computes
// the scores and the softmax, and hands the weights to the second, whose product then runs under the next
// softmax. A third warpgroup loads. Two tiles fill shared memory, so each half of one is freed and refilled
// on its own: the left half, with the rotary part, and the right.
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
  /// They go with Q, by turns. One with no rows ends the work.
  Segment segments[2];
  /// These go with the weights, for each quad's two rows; the totals only with a segment's last.
  float2 factors[32];
  RowTotal totals[32][2];
};
static_assert(sizeof(Control) <= kControlBytes);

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
    if (warp < 4) {
      ptx::shrink_registers<72>();
      ptx::wait_for_previous_kernel();
      produce(p, warp);
    } else {
      ptx::grow_registers<216>();
      ptx::wait_for_previous_kernel();
      consume(p, warp < 8);
    }
  }

 private:
  using Ring = ptx::Ring<kSettings.stages>;
  using Load = Loader<T, kTiling.keys, 4>;
  using Weights = u32[kTiling.keys / 4];
  static constexpr Layout kLayout{T::kDepth, kSettings.stages};
  static constexpr int kHalf = T::kValueDepth / 2;

  HF_INLINE static Control& control() { return *ptx::shared_at<Control>(kLayout.control()); }
  HF_INLINE static int stage_at(Ring ring) { return kLayout.stage(static_cast<int>(ring.stage())); }
  HF_INLINE static int own_row() { return static_cast<int>(threadIdx.x / 32 % 4 * 16) + ptx::lane() / 4; }
  HF_INLINE static int own_quad() { return static_cast<int>(threadIdx.x % 128 / 4); }
  /// Threads hand over their registers of weights as they are.
  HF_INLINE static uint4& handed(int i) {
    return ptx::shared_at<uint4>(kLayout.weights())[128 * i + threadIdx.x % 128];
  }

  HF_INLINE static void start_block() {
    const auto init = [](Channel& channel, int writers, int readers) {
      channel.full.init(writers);
      channel.empty.init(readers);
    };
    if (ptx::lane() == 0) {
      init(control().q, 132, 8);
      init(control().weights, 4, 4);
    }
    if (ptx::lane() < kSettings.stages) {
      init(control().left[ptx::lane()], kNarrow<T> ? 4 : 132, 4);
      init(control().right[ptx::lane()], kNarrow<T> ? 4 : 132, 4);
    }
  }

  HF_INLINE static void produce(const Params& p, int warp) {
    if (threadIdx.x == 0) clear_cuts<T>(p);
    Walk<T, kTiling> walk(p);
    const Load loader(warp);
    Ring ring;
#pragma unroll 1
    for (u32 begun = 0;; ++begun) {
      Segment segment;
      if (!walk.next(p, segment)) segment = {};
      const Part& part = segment.part;
      typename Load::Found found = loader.look_up(p, segment, part.first_tile);
      begin_segment(p, segment, warp, begun);
      if (segment.rows.count == 0) break;
      // An 8-bit half is widened a turn after it was copied, just before the same half of the next tile is.
      Ring landing;
#pragma unroll 1
      for (int tile = part.first_tile; tile < part.end_tile + (kNarrow<T> ? 1 : 0); ++tile) {
        const Place place = Load::place(p, found);
        found = loader.look_up(p, segment, tile + 1);
        const bool widens = kNarrow<T> && tile > part.first_tile;
        const bool copies = tile < part.end_tile;
        if (widens) widen_half<0>(loader, landing);
        if (copies) copy_half<0>(p, loader, warp, place, ring);
        if (kNarrow<T>) ptx::commit_copies();
        if (widens) widen_half<kHalf>(loader, landing);
        if (copies) copy_half<kHalf>(p, loader, warp, place, ring);
        if (kNarrow<T>) ptx::commit_copies();
        landing = ring;
        if (copies) ring.advance();
      }
    }
    ptx::finish_copies();
  }

  HF_INLINE static void begin_segment(const Params& p, const Segment& segment, int warp, u32 begun) {
    control().q.empty.wait(begun % 2 ^ 1);
    const QueryRows& rows = segment.rows;
    if (threadIdx.x == 0) {
      control().segments[begun % 2] = segment;
      note_cut(p, segment);
    }
    // Rows that no segment has had are zeroed, so that they cost the least power.
    const int end = begun == 0 && rows.count != 0 ? kTiling.rows : rows.count;
#pragma unroll 1
    for (int four = 4 * warp; four < end; four += 16) {
      const int row = four + ptx::lane() / 8;
      copy_row<T, kTile, 0, T::kValueDepth, true>(ptx::address_at(kTile.offset(row, ptx::lane() % 8)),
                                                  rows.in<T::kHeads>(p.q.latent, row),
                                                  rows.in<T::kHeads>(p.q.rotary, row), row < rows.count);
    }
    publish_copies(control().q);
  }

  HF_INLINE static Channel& half_from(int column, Ring ring) {
    return (column == 0 ? control().left : control().right)[ring.stage()];
  }

  template <int kFirst>
  HF_INLINE static void copy_half(const Params& p, const Load& loader, int warp, Place place, Ring ring) {
    Channel& half = half_from(kFirst, ring);
    const u32 present = Load::present(p, place);
    half.empty.wait(ring.phase() ^ 1);
    if (kFirst == 0 && ptx::lane() == 0)
      reinterpret_cast<u16*>(&control().present[ring.stage()])[warp] = present;
    if (kSettings.tma && p.has_maps && present == (1U << kBoxKeys) - 1) {
      half.full.arrive_after_copies();
      copy_boxes<kFirst>(p, {ptx::uniform(place.page), ptx::uniform(place.key)},
                         stage_at(ring) + warp * kBoxKeys * kTile.width, half.full);
    } else {
      loader.template copy<kFirst, kFirst + kHalf>(p, place, stage_at(ring), kLayout.scales());
      if (!kNarrow<T>) publish_copies(half);
    }
  }

  template <int kFirst>
  HF_INLINE static void copy_boxes(const Params& p, Place place, int offset, ptx::Barrier& full) {
    constexpr bool kRotary = kFirst == 0 && kRotaryDepth < T >> 0;
    const u64 policy = ptx::l2_policy(kSettings.streaming);
    const auto copy = [&](const TensorMap& map, int column, int to) {
      ptx::tma_load_rows(ptx::address_at(offset + kTile.bytes(2 * to)), map, full, place.key, place.page,
                         policy, column);
    };
    __syncwarp();
    if (!ptx::elect()) return;
    full.arrive_expecting((kHalf / 64 + (kRotary ? 1 : 0)) * kBoxKeys * kTile.width);
#pragma unroll
    for (int column = kFirst; column < kFirst + kHalf; column += 64) copy(p.maps[0], column, column);
    if constexpr (kRotary) copy(p.maps[1], 0, T::kValueDepth);
  }

  template <int kFirst>
  HF_INLINE static void widen_half(const Load& loader, Ring ring) {
    ptx::wait_copies<1>();
    loader.template widen<kFirst, kFirst + kHalf>(stage_at(ring), kLayout.scales());
    ptx::fence_async_proxy();
    __syncwarp();
    half_from(kFirst, ring).full.arrive_as_warp();
  }

  HF_INLINE static void publish_copies(Channel& channel) {
    __syncwarp();
    channel.full.arrive_after_copies();
    channel.full.arrive_as_warp();
  }

  HF_INLINE static void await(Channel& half, Ring ring) {
    half.full.wait(ring.phase());
    if constexpr (!kNarrow<T>) ptx::fence_async_proxy();
  }

  /// `scoring` is true in the first consumer.
  HF_INLINE static void consume(const Params& p, bool scoring) {
    // Left uninitialised, accumulators make NVRTC 12.8 and older serialise wgmma.
    float scores[kTiling.keys / 2]{};
    float output[kHalf / 2]{};
    Ring ring;
    u32 turn = 0;
#pragma unroll 1
    for (u32 begun = 0;; ++begun) {
      control().q.full.wait(begun % 2);
      ptx::fence_async_proxy();
      const Segment& segment = control().segments[begun % 2];
      if (ptx::uniform(segment.rows.count) == 0) return;
      const int first_tile = ptx::uniform(segment.part.first_tile);
      const int end_tile = ptx::uniform(segment.part.end_tile);
      control().q.empty.arrive_as_warp(!scoring);
      Softmax<T, kTiling.keys> softmax(p, segment, own_row());
#pragma unroll 1
      for (int tile = first_tile; tile < end_tile; ++tile, ++turn, ring.advance()) {
        const bool first = tile == first_tile;
        const bool last = tile + 1 == end_tile;
        Weights weights;
        float factors[2];
        if (scoring) {
          const u64 present = find_scores(scores, ring, first);
          control().q.empty.arrive_as_warp(last);
          softmax.add(scores, tile, present, weights, factors);
          give(weights, factors, softmax, turn, last);
        } else {
          take(weights, factors, softmax, turn, last);
        }
        if (!first) rescale(output, factors);
        add_values(output, weights, ring, scoring ? 0 : kHalf, first);
        half_from(scoring ? 0 : kHalf, ring).empty.arrive_as_warp();
      }
      constexpr Slots kOwnSlots = kSlots<T>;
      store_rows<T, kOwnSlots>(p, segment, own_row(), scoring ? 0 : kHalf, output, softmax.total(0),
                               softmax.total(1));
    }
  }

  /// Returns the tile's bits of keys that are not skipped.
  HF_INLINE static u64 find_scores(float (&scores)[kTiling.keys / 2], Ring ring, bool first) {
    await(control().left[ring.stage()], ring);
    issue_scores<true>(scores, ring);
    await(control().right[ring.stage()], ring);
    issue_scores<false>(scores, ring);
    ptx::wgmma_commit();
    if constexpr (kSettings.lag) control().weights.full.arrive_as_warp(!first);
    const u64 present = control().present[ring.stage()];
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
    return present;
  }

  HF_INLINE static void give(const Weights& weights, const float (&factors)[2], const auto& softmax, u32 turn,
                             bool last) {
    control().weights.empty.wait(turn % 2 ^ 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) handed(i) = reinterpret_cast<const uint4*>(weights)[i];
    control().factors[own_quad()] = {factors[0], factors[1]};
    if (last) {
      for (int r = 0; r < 2; ++r) control().totals[own_quad()][r] = softmax.total(r);
    }
    __syncwarp();
    control().weights.full.arrive_as_warp(last || !kSettings.lag);
  }

  HF_INLINE static void take(Weights& weights, float (&factors)[2], auto& softmax, u32 turn, bool last) {
    control().weights.full.wait(turn % 2);
    if constexpr (!kNarrow<T>) ptx::fence_async_proxy();
#pragma unroll
    for (int i = 0; i < 4; ++i) reinterpret_cast<uint4*>(weights)[i] = handed(i);
    reinterpret_cast<float2&>(factors) = control().factors[own_quad()];
    if (last) {
      for (int r = 0; r < 2; ++r) softmax.adopt(r, control().totals[own_quad()][r]);
    }
    __syncwarp();
    control().weights.empty.arrive_as_warp();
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
    ptx::WgmmaRun<typename T::Element, kTiling.keys,
                  kSteps + (kLeft ? kRotaryDepth<T> / 16 : 0)>::from_shared(scores, operand(q_start[0]),
                                                                            operand(ptx::address_at(
                                                                                stage_at(ring))),
                                                                            !kLeft);
  }

  HF_INLINE static void add_values(float (&output)[kHalf / 2], Weights& weights, Ring ring, int column,
                                   bool first) {
    ptx::pin(output);
    ptx::pin(weights);
    ptx::wgmma_fence();
    const u32 start = ptx::address_at(stage_at(ring) + kTile.bytes(2 * column));
    ptx::WgmmaRun<typename T::Element, kHalf, kTiling.keys / 16>::template from_registers<true>(
        output, weights, [=](int step) { return kTile.mn_major(start, step); }, !first);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(output);
  }
};

}  // namespace hotforge::latent::wgmma
