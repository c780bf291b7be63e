// Merges a cluster's partials through distributed shared memory (SM90 and later). That saves a trip to global
// memory, which is most of a short call's time.
#pragma once

#include "templates/attention/decode/rows.cuh"
#include "templates/ptx/cluster.cuh"
#include "templates/ptx/mbarrier.cuh"

namespace hotforge::attention::decode {

/// Each block posts its partials, numbered from 0, and collects those whose number, modulo the cluster's
/// size, is its rank. All threads of the cluster call each function but post().
template <class T>
class ClusterReduction {
 public:
  HF_INLINE ClusterReduction() {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x == 0) barrier().init(1);
      ptx::fence_barrier_init();
      ptx::cluster_arrive();
    }
  }

  /// Waits until every block has started, and has collected what was posted before.
  HF_INLINE static void open() { ptx::cluster_wait(); }

  HF_INLINE static void post(u32 index, const Partial& partial) {
    const u32 owner = index % kBlocks;
    const u32 place = place_of(index / kBlocks, rank());
    const u32 full = ptx::in_block(barrier().address(), owner);
    ptx::send(ptx::in_block(ptx::shared_address(values() + place), owner), partial.values, full);
    ptx::send(ptx::in_block(ptx::shared_address(states() + place), owner),
              float2{partial.state.reference, partial.state.sum}, full);
  }

  HF_INLINE void collect(u32 count, float scale_log2, auto use) {
    const u32 mine = (count + kBlocks - 1 - rank()) / kBlocks;
    if (threadIdx.x == 0) barrier().arrive_expecting(mine * kBlocks * kPartialBytes);
    barrier().wait(phase_);
    phase_ ^= 1;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < mine; i += 32 * T::kSettings.warps) {
      Partial parts[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        parts[block] = {states()[place_of(i, block)], values()[place_of(i, block)]};
      use(i * kBlocks + rank(), merged(parts, scale_log2));
    }
    __syncwarp();
    ptx::cluster_arrive();
  }

 private:
  static constexpr int kBlocks = T::kSettings.cluster;

  HF_INLINE static u32 rank() { return blockIdx.x % kBlocks; }
  HF_INLINE static u32 place_of(u32 turn, u32 sender) {
    return sender * (kLayout<T>.cluster_partials / kBlocks) + turn;
  }
  HF_INLINE static float4* values() { return ptx::shared_at<float4>(kLayout<T>.cluster_offset); }
  HF_INLINE static RowState* states() {
    return reinterpret_cast<RowState*>(values() + kLayout<T>.cluster_partials);
  }
  HF_INLINE static ptx::Barrier& barrier() {
    return *reinterpret_cast<ptx::Barrier*>(states() + kLayout<T>.cluster_partials);
  }

  u32 phase_ = 0;
};

}  // namespace hotforge::attention::decode
