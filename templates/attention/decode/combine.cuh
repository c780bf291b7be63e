// From the results of warps, and of teams, to the output. All sums run in key order, whoever finishes first.
#pragma once

#include "templates/attention/common/store.cuh"
#include "templates/attention/decode/cluster_reduction.cuh"

namespace hotforge::attention::decode {

/// Every thread of the worker calls each function.
template <class T, bool kSplits>
class Combiner {
 public:
  HF_INLINE Combiner(const Params& p, const Worker<T>& worker, const Reduction& reduction,
                     const Segment& segment)
      : p_(p), worker_(worker), segment_(segment), reduction_(worker.storage().reduction) {
    if (ptx::lane() == 0) worker.storage().reduction = reduction;
  }

  /// Merges the worker's warps, through the stage at `offset` in each one's memory. The result is the output
  /// if the work tile is not cut, and otherwise its next partial.
  HF_INLINE void merge_warps(const auto& rows, int offset, bool last, ClusterReduction<T>& cluster) {
    const int first_warp = worker_.first_warp();
#pragma unroll
    for (int f = 0; f < T::kSettings.bm / kFragmentRows; ++f) {
      const int above = f * kFragmentRows;
      const int count = least(row_count() - above, kFragmentRows);
      if (f > 0 && count <= 0) break;
      __syncwarp();
      rows.write(worker_.memory() + offset, worker_.storage().rows, f, count);
      Worker<T>::sync();
      if constexpr (T::kSettings.cluster > 1) cluster.open();
      // The ticket's round trip overlaps the merge. The last thread is the least likely to have a chunk.
      if (f == 0 && last && is_shared() && Worker<T>::thread() == 32 * kLocalWarps - 1)
        Worker<T>::storage_of(first_warp).ticket = ptx::add_acquire(counter(), 1);
      for_each_chunk(count, [&](int row, int chunk) {
        Partial parts[kLocalWarps];
#pragma unroll
        for (int i = 0; i < kLocalWarps; ++i) {
          const char* const stage = Worker<T>::memory_of(first_warp + i) + offset;
          parts[i].state = Worker<T>::storage_of(first_warp + i).rows[row];
          parts[i].values = *reinterpret_cast<const float4*>(stage + kLayout<T>.out_tile.offset(row, chunk));
        }
        const Partial all = merged(parts, late_scale_log2<T>(p_.attention));
        if constexpr (T::kSettings.cluster > 1) {
          cluster.post(row * kChunks + chunk, all);
        } else if (is_whole()) {
          store(above + row, chunk, all);
        } else {
          float* const mine = slot(reduction_.mine + parts_done_);
          __stcg(values_at(mine, above + row, chunk), all.values);
          if (chunk < kStateCopies)
            __stcg(state_at(mine, above + row) + chunk, float2{all.state.reference, all.state.sum});
        }
      });
      if constexpr (T::kSettings.cluster > 1) {
        cluster.collect(
            count * kChunks, late_scale_log2<T>(p_.attention),
            [&](u32 index, const Partial& all) { store(above + index / kChunks, index % kChunks, all); });
      }
      Worker<T>::sync();
    }
    if constexpr (T::kBatchInvariant) ++parts_done_;
  }

  /// Follows the segment's last merge_warps. The worker with the last ticket merges all the partials. It
  /// waits only for those that hold a ticket, and so are running: blocks need not be resident together.
  HF_INLINE void finish() const {
    if (is_whole()) return;
    if (is_shared()) {
      const u32 ticket = Worker<T>::storage_of(worker_.first_warp()).ticket;
      const u32 others = reduction_.teams - 1;
      if (ticket % kWritten != others) {
        if (Worker<T>::thread() == 0) ptx::add_release(counter(), kWritten);
        return;
      }
      if (ticket / kWritten != others) {
        while (Worker<T>::thread() == 0 && ptx::load_acquire(counter()) / kWritten != others) {
        }
        worker_.sync_alone();
      }
      if (Worker<T>::thread() == 0) __stcg(counter(), 0U);
    }
    const int slots = reduction_.slots;
    float* const partials = slot(0);
    for_each_chunk(row_count(), [&](int row, int chunk) {
      Partial all;
      if (slots <= kFew) {
        all = joined<kFew>(all, partials, slots, row, chunk);
      } else {
#pragma unroll 1
        for (int first = 0; first < slots; first += kMany)
          all = joined<kMany>(all, partials + first * kLayout<T>.slot_floats, slots - first, row, chunk);
      }
      store(row, chunk, all);
    });
  }

 private:
  using Output = typename T::Output;
  static constexpr int kLocalWarps = Worker<T>::kLocalWarps;
  /// A row's Partials.
  static constexpr int kChunks = T::kValueDepth / 4;
  /// A counter has tickets in its low half, and in its high half the teams whose partials are written.
  static constexpr u32 kWritten = 1 << 16;
  /// Partials whose loads are in flight together.
  static constexpr int kFew = 4;
  static constexpr int kMany = 16;

  /// Adds up to kCount of the `count` partials from `slots` on.
  template <int kCount>
  HF_INLINE Partial joined(const Partial& before, float* slots, int count, int row, int chunk) const {
    constexpr u32 kSlotBytes = 4 * kLayout<T>.slot_floats;
    const auto* const state = reinterpret_cast<const char*>(state_at(slots, row));
    const auto* const values = reinterpret_cast<const char*>(values_at(slots, row, chunk));
    const u32 last = (count - 1) * kSlotBytes;
    Partial parts[1 + kCount] = {before};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // Past the end it reads the last one again, with no weight. Branches would cost more.
      const u32 offset = least(i * kSlotBytes, last);
      const float2 pair = __ldcg(reinterpret_cast<const float2*>(state + offset));
      parts[1 + i] = {{i < count ? pair.x : -kInfinity, pair.y},
                      __ldcg(reinterpret_cast<const float4*>(values + offset))};
    }
    return merged(parts, late_scale_log2<T>(p_.attention));
  }

  HF_INLINE bool is_whole() const { return !kSplits || reduction_.slots == 1; }
  HF_INLINE bool is_shared() const { return kSplits && reduction_.teams > 1; }
  HF_INLINE u32* counter() const { return p_.counters + worker_.column * p_.teams + reduction_.counter; }
  HF_INLINE int row_count() const {
    return least(segment_.work.queries * kGroup<T> - segment_.first_row, T::kSettings.bm);
  }

  HF_INLINE void for_each_chunk(int rows, auto use) const {
#pragma unroll 1
    for (int i = Worker<T>::thread(); i < rows * kChunks; i += 32 * kLocalWarps)
      use(static_cast<u32>(i) / kChunks, static_cast<u32>(i) % kChunks);
  }

  HF_INLINE float* slot(int index) const {
    const i64 first = worker_.column * p_.teams * slots_per_team(T::kBatchInvariant) + reduction_.first_slot;
    return p_.partials + (first + index) * kLayout<T>.slot_floats;
  }
  HF_INLINE static float4* values_at(float* slot, int row, int chunk) {
    return reinterpret_cast<float4*>(slot) + row * kChunks + chunk;
  }
  HF_INLINE static float2* state_at(float* slot, int row) {
    return reinterpret_cast<float2*>(slot + T::kSettings.bm * T::kValueDepth) + row * kStateCopies;
  }

  /// The sink joins here, and so only once.
  HF_INLINE void store(int row, int chunk, const Partial& all) const {
    const AttentionParams& p = p_.attention;
    const WorkTile& work = segment_.work;
    const u32 index = segment_.first_row + row;
    const int q_row = work.q_row + index / kGroup<T>;
    const int head = work.head + index % kGroup<T>;
    const RowResult result = finish_row(all.state.reference * late_scale<T>(p), all.state.sum,
                                        sink_of<typename T::Element>(p, head));
    const float factor = kE4m3<T> ? result.factor * segment_.v_descale : result.factor;
    const float4 v{all.values.x * factor, all.values.y * factor, all.values.z * factor,
                   all.values.w * factor};
    char* const out = p.out.at(work.batch, q_row, head);
    if constexpr (kSame<Output, float>) {
      reinterpret_cast<float4*>(out)[chunk] = v;
    } else {
      reinterpret_cast<uint2*>(out)[chunk] = {pack<Output>(v.x, v.y), pack<Output>(v.z, v.w)};
    }
    if (p.lse.data != nullptr && chunk == 0)
      *reinterpret_cast<float*>(p.lse.at(work.batch, q_row, head)) = result.lse;
  }

  const Params& p_;
  const Worker<T>& worker_;
  const Segment& segment_;
  const Reduction& reduction_;
  int parts_done_ = 0;
};

}  // namespace hotforge::attention::decode
