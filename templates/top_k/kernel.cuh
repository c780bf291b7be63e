// The top-k kernel, and the GPU as its selection uses it.
#pragma once

#include "templates/ptx/shared.cuh"
#include "templates/ptx/warp.cuh"
#include "templates/top_k/selection.cuh"

namespace hotforge::topk {

template <u32 kCluster>
struct Device {
  HF_INLINE static int thread() {
    __builtin_assume(threadIdx.x < 1024);
    return static_cast<int>(threadIdx.x);
  }
  /// The same, as a value from which nothing is worked out ahead of time, to be spilled for a tile's sake.
  HF_INLINE static int fresh_thread() {
    int index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index & 1023;
  }
  HF_INLINE static int rank() {
    int index = 0;
    if constexpr (kCluster > 1) asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(index));
    return index;
  }
  HF_INLINE static void sync_block() { __syncthreads(); }
  HF_INLINE static void sync_cluster() {
    if constexpr (kCluster > 1)
      asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" : : : "memory");
  }

  template <class S>
  HF_INLINE static S& shared() {
    return *ptx::shared_at<S>(0);
  }

  /// The same shared memory in another block of the cluster.
  template <class S>
  HF_INLINE static S* in_block(S* own, int rank) {
    if constexpr (kCluster > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
    return own;
  }

  /// Says that a pointer is to global memory, which the compiler cannot tell once it has been stored.
  template <class E>
  HF_INLINE static E* global(E* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }

  HF_INLINE static u32 add(u32* counter, u32 value) { return atomicAdd(counter, value); }

  /// Adds 1 to bins[code - first], in shared memory.
  HF_INLINE static void count(u32* bins, u32 code, u32 first) {
    asm volatile("red.shared.add.u32 [%0], 1;"
                 :
                 : "r"(4 * code + (ptx::shared_address(bins) - 4 * first))
                 : "memory");
  }

  /// A read into shared memory that holds no register until this thread waits for it.
  HF_INLINE static void fetch(u32* to, const float* from) {
    ptx::copy_async_small<4>(ptx::shared_address(to), from, true);
  }
  HF_INLINE static void wait_for_fetches() { ptx::finish_copies(); }
  HF_INLINE static void prefetch(const float* scores) { ptx::prefetch_l2(scores); }

  /// Shifts a mask left by one, and fills it with a word's top bit.
  HF_INLINE static u32 append_sign(u32 mask, u32 word) { return __funnelshift_lc(word, mask, 1); }

  /// The word if the mask has this bit, or else 0. The compiler would test the bit in three instructions.
  HF_INLINE static u32 masked(u32 word, u32 mask, int bit) {
    asm("{\n.reg .pred p;\n.reg .b32 t;\nand.b32 t, %1, %2;\nsetp.ne.u32 p, t, 0;\nselp.b32 %0, %0, 0, p;\n}"
        : "+r"(word)
        : "r"(mask), "r"(1U << bit));
    return word;
  }

  // All of a warp's lanes call these together.
  HF_INLINE static u32 shuffle(u32 value, int lane) { return __shfl_sync(ptx::kAllLanes, value, lane); }
  HF_INLINE static u32 shuffle_xor(u32 value, int bits) {
    return __shfl_xor_sync(ptx::kAllLanes, value, bits);
  }
  HF_INLINE static u32 ballot(bool vote) { return __ballot_sync(ptx::kAllLanes, vote ? 1 : 0); }
  HF_INLINE static u32 prefix_sum(u32 value) { return ptx::inclusive_scan(value); }
  HF_INLINE static u32 warp_sum(u32 value) { return __reduce_add_sync(ptx::kAllLanes, value); }
  HF_INLINE static u32 warp_min(u32 value) { return __reduce_min_sync(ptx::kAllLanes, value); }
  HF_INLINE static u32 warp_max(u32 value) { return __reduce_max_sync(ptx::kAllLanes, value); }
};

/// A cluster takes a row. `run` takes any parameters with `rows`, `k`, `guess` and `row`.
template <class T>
struct Kernel : LaunchBounds<T::kSettings.threads, 1024 / T::kSettings.threads> {
  static constexpr int kGuessedScores = 4096;

  HF_INLINE static void run(const auto& p) {
    using Rows = Selection<T, Device<T::kSettings.cluster>>;
    if (T::kSettings.eager) ptx::let_next_kernel_start();
    Rows::start();
    // A prompt's last rows are its longest, and the likeliest to be in L2.
    const int index = p.rows - 1 - static_cast<int>(blockIdx.x / T::kSettings.cluster);
    const Row guess = p.guess(index);
    const bool guesses = T::kSettings.prefetch && blockIdx.x % T::kSettings.cluster == 0;
    ptx::wait_for_previous_kernel();
    if (!T::kSettings.eager) ptx::let_next_kernel_start();
    if (const int first = 32 * static_cast<int>(threadIdx.x);
        guesses && first < least(guess.size, kGuessedScores))
      asm volatile("prefetch.global.L1 [%0];" : : "l"(guess.scores + first));
    Rows::run(p.row(index), p.k);
  }
};

}  // namespace hotforge::topk
