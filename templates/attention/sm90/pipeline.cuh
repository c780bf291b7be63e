// The shared memory and barriers through which the FA3 kernel's warps hand work to each other.
#pragma once

#include "templates/attention/common/scores.cuh"
#include "templates/attention/common/traits.cuh"
#include "templates/attention/sm90/layout.cuh"
#include "templates/ptx/tma.cuh"

namespace hotforge::attention::fa3 {

/// This family's traits also have kBox, the keys in one TMA copy.
template <class T>
constexpr Layout kLayout = layout_of(T::kSettings,
                                     {T::kDepth, T::kValueDepth, sizeof(typename T::QElement),
                                      sizeof(typename T::KvElement)},
                                     T::kPage != 0, T::kBox);

/// The barriers of the K ring or the V ring.
struct Stages {
  /// Of tiles that have still to be widened.
  ptx::Barrier landed[kMaxStages];
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
};

/// The barriers of one consumer's part of a Q buffer.
struct QPart {
  ptx::Barrier full[kMaxQkStages];
  /// The consumer is done with Q and, unless it stores directly, has put its output there.
  ptx::Barrier done;
};

/// Row `place` of a consumer's 64. Rows that whole tokens leave over count as past the work tile's end.
template <class T>
HF_INLINE Row row_at(int consumer, int place) {
  const int token = place / T::kSettings.pack;
  return {token < kLayout<T>.tokens ? consumer * kLayout<T>.tokens + token : kLayout<T>.tiling.tokens,
          place % T::kSettings.pack};
}

/// A descale rides on the softmax's scale, unless that has been applied already or would not stay positive.
template <class T>
HF_INLINE bool descales_late(const Work& work) {
  return kE4m3<T> && !kScalesEarly<T> && work.score_descale > 0x1p-24F && work.score_descale < 0x1p24F;
}

template <class T>
HF_INLINE float scale_of(const AttentionParams& p, const Work& work) {
  return descales_late<T>(work) ? p.scale * work.score_descale : late_scale<T>(p);
}

struct Control {
  Work work_tiles[kWorkSlots];
  ptx::Barrier work_full[kWorkSlots];
  /// The K warp is nearly done with a work tile, so a scheduler in a warp of its own may find the next.
  ptx::Barrier work_wanted;
  Stages k;
  Stages v;
  QPart q[kMaxQBuffers][kMaxConsumers];
};
static_assert(sizeof(Control) <= kControlBytes);

template <class T>
struct Pipeline {
  using KvRing = ptx::Ring<T::kSettings.stages>;
  using QRing = ptx::Ring<T::kSettings.q_buffers>;
  using Walk = TileWalk<typename T::Mask, kLayout<T>.tiling>;
  static constexpr int kConsumers = kLayout<T>.consumers;

  HF_INLINE static Control& control() { return *ptx::shared_at<Control>(kLayout<T>.control); }

  HF_INLINE static u32 q_address(u32 buffer, int consumer) {
    return ptx::address_at((buffer * kConsumers + consumer) * kLayout<T>.q_bytes);
  }
  HF_INLINE static u32 k_address(u32 i) { return ptx::address_at(kLayout<T>.k) + i * kLayout<T>.k_bytes; }
  HF_INLINE static u32 v_address(u32 i) { return ptx::address_at(kLayout<T>.v) + i * kLayout<T>.v_bytes; }

  /// The block's work tile number `count`, which must have been waited for.
  HF_INLINE static Work& work_at(u32 count) { return control().work_tiles[count % kWorkSlots]; }

  HF_INLINE static void publish(const Params& params, u32 count, const WorkTile& work) {
    const AttentionParams& p = params.attention;
    if (ptx::lane() == 0) {
      Work& slot = work_at(count);
      static_cast<WorkTile&>(slot) = work;
      if (kE4m3<T> && work.key_tiles != 0) {
        slot.score_descale = score_descale<T>(p, work.batch, work.head / kGroup<T>);
        slot.value_descale = p.v_descale.at(work.batch, work.head / kGroup<T>);
      }
      control().work_full[count % kWorkSlots].arrive();
      if (T::kSettings.split && work.parts > 1) {
        params.cut_work[work.first_slot + work.part] = slot;
        params.schedule.counters[kFirstSlotCounter + work.first_slot + work.part] = 1;
      }
    }
    __syncwarp();
  }

  /// False if the work has ended instead.
  HF_INLINE static bool await_work(u32 count) {
    control().work_full[count % kWorkSlots].wait(count / kWorkSlots & 1);
    return ptx::uniform(work_at(count).key_tiles) != 0;
  }

  /// Every thread of the block calls this, and then __syncthreads().
  HF_INLINE static void set_up(int loader_arrivals) {
    Control& c = control();
    const int thread = static_cast<int>(threadIdx.x);
    if (thread < kWorkSlots) c.work_full[thread].init(1);
    if (thread == 0) c.work_wanted.init(1);
    if (thread < T::kSettings.stages) {
      c.k.full[thread].init(kLayout<T>.widens_k ? 4 : loader_arrivals);
      c.v.full[thread].init(kLayout<T>.widens_v ? 4 : loader_arrivals);
      if constexpr (kLayout<T>.widens_k) c.k.landed[thread].init(loader_arrivals);
      if constexpr (kLayout<T>.widens_v) c.v.landed[thread].init(loader_arrivals);
      c.k.empty[thread].init(4 * kConsumers);
      c.v.empty[thread].init(4 * kConsumers);
    }
    if (thread < T::kSettings.q_buffers * kConsumers) {
      QPart& part = c.q[thread / kConsumers][thread % kConsumers];
      for (int stage = 0; stage < T::kSettings.num_qk_stages; ++stage) part.full[stage].init(1);
      part.done.init(4);
    }
    ptx::fence_barrier_init();

    // No copy fills the rows that whole tokens leave over. Garbage there would be harmless to the other rows,
    // but would keep their warp on the softmax's slow path.
    constexpr int kUsed = kLayout<T>.tokens * T::kSettings.pack * T::kSettings.swizzle;
    constexpr int kPanelBytes = kLayout<T>.q_tile.panel_bytes();
    if constexpr (kUsed < kPanelBytes) {
      for (int offset = 16 * thread; offset < kLayout<T>.k; offset += 16 * kLayout<T>.threads()) {
        if (offset % kPanelBytes >= kUsed) *ptx::shared_at<uint4>(offset) = {};
      }
      ptx::fence_async_proxy();
    }
  }
};

}  // namespace hotforge::attention::fa3
