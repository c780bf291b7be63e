// The indexer for Blackwell.
//
// A step is one product of 128 keys with a consumer's columns, which one warp issues for all consumers. A
// consumer thread then reads its own key's dots from tensor memory, so the sum over heads needs no shuffle.
#pragma once

#include "templates/fp8_index/common/fill.cuh"
#include "templates/fp8_index/common/pipeline.cuh"
#include "templates/ptx/math.cuh"
#include "templates/ptx/tcgen05.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::indexer::tcgen05 {

namespace tcgen05 = ptx::tcgen05;

using Params = TensorCoreParams;
using DotRing = ptx::Ring<2>;

template <Layout kLayout>
class Consumer {
 public:
  HF_INLINE explicit Consumer(int index) : index_(index) {}

  HF_INLINE void run() {
    Control& c = Pipe::control();
    typename Pipe::KeyRing keys;
#pragma unroll 1
    for (QueryRing queries;; queries.advance()) {
      int steps = Pipe::await_job(queries);
      if (steps == 0) return;
      take_job(queries.stage());
#pragma unroll 1
      for (; steps > 0; steps -= kTileSteps, keys.advance()) {
        c.keys_full[keys.stage()].wait(keys.phase());
#pragma unroll 1
        for (int step = index_ / kQueryGroups; step < least(steps, int{kTileSteps}); step += kKeyGroups)
          score(keys.stage(), step * kStep + static_cast<int>(threadIdx.x % 128));
        warp_arrive(c.keys_empty[keys.stage()]);
        done_ += kLayout.bn;
      }
      warp_arrive(c.queries_empty[queries.stage()]);
    }
  }

  /// One warp, for all consumers. It releases nothing: consumers do that, and only after the products that
  /// read a buffer.
  HF_INLINE static void issue_products() {
    constexpr u32 kProduct = tcgen05::e4m3_product(kStep, kColumns);
    Control& c = Pipe::control();
    typename Pipe::KeyRing keys;
    DotRing dots[kKeyGroups];
#pragma unroll 1
    for (QueryRing queries;; queries.advance()) {
      int steps = Pipe::await_job(queries);
      if (steps == 0) return;
#pragma unroll 1
      for (; steps > 0; steps -= kTileSteps, keys.advance()) {
        c.keys_full[keys.stage()].wait(keys.phase());
#pragma unroll
        for (int step = 0; step < kTileSteps; ++step) {
          if (step >= steps) break;
          DotRing& ring = dots[step % kKeyGroups];
          const u32 a = ptx::address_at(kLayout.keys_at(keys.stage()) + step * kStep * kLayout.depth);
#pragma unroll 1
          for (int group = 0; group < kQueryGroups; ++group) {
            const int consumer = step % kKeyGroups * kQueryGroups + group;
            const u32 b = ptx::address_at(kLayout.queries_at(queries.stage(), group));
            c.dots_empty[consumer][ring.stage()].wait(ring.phase() ^ 1);
            tcgen05::fence_after_sync();
            // No lane may still be waiting for a phase that this product lets the others move past.
            __syncwarp();
            if (ptx::elect()) {
#pragma unroll
              for (int i = 0; i < kLayout.depth / 32; ++i) {
                tcgen05::multiply(c.tensor_memory + kLayout.accumulator_at(consumer, ring.stage()),
                                  tcgen05::k_major(a, kLayout.depth, i),
                                  tcgen05::k_major(b, kLayout.depth, i), kProduct, i > 0);
              }
              tcgen05::commit(c.dots_full[consumer][ring.stage()]);
            }
          }
          ring.advance();
        }
      }
    }
  }

 private:
  using Pipe = Pipeline<kLayout>;
  static constexpr int kStep = kLayout.step();
  static constexpr int kTileSteps = kLayout.bn / kStep;
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kQueryGroups = kLayout.query_groups();
  static constexpr int kKeyGroups = kLayout.key_groups();

  HF_INLINE void take_job(int buffer) {
    const int group = index_ % kQueryGroups;
    rows_ = Pipe::control().jobs[buffer].rows + group * kLayout.tokens;
    done_ = 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) weights_[i] = floats_at(kLayout.weights_at(buffer, group))[i];
  }

  /// `key` is this thread's, within the tile.
  HF_INLINE void score(int stage, int key) {
    Control& c = Pipe::control();
    const u32 first = c.tensor_memory + tcgen05::address(threadIdx.x / 32 % 4 * 32,
                                                         kLayout.accumulator_at(index_, ring_.stage()));
    const auto await_dots = [&] {
      c.dots_full[index_][ring_.stage()].wait(ring_.phase());
      __syncwarp();
    };
    await_dots();
    tcgen05::fence_after_sync();

    // Each 16 columns are weighed while the next 16 load.
    float dots[2][16];
    float sums[kLayout.tokens][2] = {};
    tcgen05::load(dots[0], first);
#pragma unroll
    for (int part = 0; part < kColumns / 16; ++part) {
      // This wait passes at once. Without its branch, ptxas starts all the loads together and spills.
      if (part > 0) await_dots();
      tcgen05::wait_loads(dots[part % 2]);
      if (part + 1 < kColumns / 16) {
        tcgen05::load(dots[(part + 1) % 2], first + 16 * (part + 1));
      } else {
        tcgen05::fence_before_sync();
        warp_arrive(c.dots_empty[index_][ring_.stage()]);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int column = 16 * part + i;
        if (kLayout.head_of(column) < kLayout.heads)
          sums[kLayout.token_of(column)][i % 2] +=
              weights_[column] * ptx::max_or_nan(dots[part % 2][i], 0.0F);
      }
      ptx::pin(sums[kLayout.token_of(16 * part)]);
    }
    ring_.advance();

    const float scale = floats_at(kLayout.scales_at(stage))[key];
#pragma unroll
    for (int i = 0; i < kLayout.tokens; ++i)
      Row(rows_[i]).store(done_ + key, (sums[i][0] + sums[i][1]) * scale);
  }

  int index_;
  DotRing ring_;
  const Row* rows_;
  /// The job's keys before this tile.
  u32 done_;
  float weights_[kColumns];
};

template <class T, Layout kLayout = Layout{T::kSettings, /*tcgen05=*/true, T::kHeads, T::kDepth, T::kPage}>
struct Kernel : LaunchBounds<kLayout.threads(), 1> {
  HF_INLINE static void run(const Params& params) {
    using Pipe = Pipeline<kLayout>;
    // The consumers and the issuing warp pass a named barrier before tensor memory is given back.
    constexpr int kUsers = 128 * kLayout.consumers + 32;
    Control& c = Pipe::control();
    if (threadIdx.x < 2 * kLayout.consumers) {
      c.dots_full[threadIdx.x / 2][threadIdx.x % 2].init(1);
      c.dots_empty[threadIdx.x / 2][threadIdx.x % 2].init(4);
    }
    Pipe::start_block(params);

    // All of tensor memory is taken, so only after the previous kernel has ended and given its own back.
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    if (warp == 2) tcgen05::allocate(c.tensor_memory, kTensorMemoryColumns);
    tcgen05::fence_before_sync();
    __syncthreads();
    tcgen05::fence_after_sync();

    if (warp >= 4) {
      if constexpr (kLayout.moves_registers()) ptx::grow_registers<kLayout.consumer_registers()>();
      Consumer<kLayout>(warp / 4 - 1).run();
      tcgen05::fence_before_sync();
      ptx::barrier_arrive(1, kUsers);
      return;
    }
    if constexpr (kLayout.moves_registers()) ptx::shrink_registers<kLayout.producer_registers()>();
    if (warp == 0) {
      Pipe::load_keys(params);
    } else if (warp == 1) {
      Pipe::load_queries(params);
    } else if (warp == 2) {
      Consumer<kLayout>::issue_products();
      __syncwarp();
      ptx::barrier_sync(1, kUsers);
      tcgen05::fence_after_sync();
      tcgen05::deallocate(c.tensor_memory, kTensorMemoryColumns);
    } else if (params.index.fill) {
      fill_unscored(params.index, blockIdx.x, gridDim.x, ptx::lane());
    }
  }
};

}  // namespace hotforge::indexer::tcgen05
