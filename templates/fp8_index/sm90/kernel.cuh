// The indexer for Hopper.
//
// A step is one product of 64 keys with a consumer's columns. While one consumer's product runs, the others
// weigh theirs, which takes nearly as long.
#pragma once

#include "templates/fp8_index/common/fill.cuh"
#include "templates/fp8_index/common/pipeline.cuh"
#include "templates/ptx/math.cuh"
#include "templates/ptx/wgmma.cuh"

namespace hotforge::indexer::wgmma {

using Params = TensorCoreParams;

template <Layout kLayout>
class Consumer {
 public:
  HF_INLINE explicit Consumer(int index) : index_(index) {}

  HF_INLINE void run() {
    Control& c = Pipe::control();
    typename Pipe::KeyRing keys;
#pragma unroll 1
    for (QueryRing queries;; queries.advance()) {
      int steps = Pipe::await_job(queries) - key_group();
      if (steps == -key_group()) return;
      take_job(queries.stage());
      const u32 columns = ptx::uniform(chunk_at(kLayout.queries_at(queries.stage(), query_group())));
#pragma unroll 1
      for (; steps > -key_group(); steps -= kTileSteps, keys.advance()) {
        const u32 rows =
            ptx::uniform(chunk_at(kLayout.keys_at(keys.stage()) + key_group() * kStep * kLayout.depth));
        const float* const scales = floats_at(kLayout.scales_at(keys.stage())) + own_key();
        c.keys_full[keys.stage()].wait(keys.phase());
#pragma unroll
        for (int step = 0; step < kTileSteps; step += kKeyGroups) {
          if (step < steps) {
            multiply(rows + step * kStep * kLayout.depth / 16, columns);
            weigh(step * kStep, scales);
          }
        }
        warp_arrive(c.keys_empty[keys.stage()]);
        row_.key += kLayout.bn;
      }
      warp_arrive(c.queries_empty[queries.stage()]);
    }
  }

 private:
  using Pipe = Pipeline<kLayout>;
  static constexpr int kStep = kLayout.step();
  static constexpr int kTileSteps = kLayout.bn / kStep;
  static constexpr int kColumns = kLayout.columns();
  static constexpr int kKeyGroups = kLayout.key_groups();
  /// The lanes of a quad that hold parts of the same token's sums.
  static constexpr int kSharers = 4 / kLayout.tokens;
  static constexpr int kChains = kLayout.chains();

  /// Operands are placed in 16-byte chunks, as descriptors count them, so that moving one costs a single add.
  HF_INLINE static u32 chunk_at(int offset) {
    return static_cast<u32>(kLayout.tile().k_major(ptx::address_at(0), 0)) + static_cast<u32>(offset) / 16;
  }
  HF_INLINE static u64 descriptor(u32 chunk) { return kLayout.tile().k_major(0, 0) | chunk; }

  HF_INLINE int query_group() const { return kKeyGroups == 1 ? index_ : index_ % Pipe::kQueryGroups; }
  HF_INLINE int key_group() const { return kKeyGroups == 1 ? 0 : index_ / Pipe::kQueryGroups; }

  /// The key, within a tile, whose score this lane stores first. An accumulator holds two rows, 8 apart;
  /// lanes that share a token take one each.
  HF_INLINE int own_key() const {
    const int upper = kSharers > 1 ? ptx::lane() % 2 : 0;
    return key_group() * kStep + static_cast<int>(threadIdx.x / 32 % 4) * 16 + ptx::lane() / 4 + 8 * upper;
  }

  HF_INLINE void take_job(int buffer) {
    const int part = ptx::lane() % 4;
    row_ = Pipe::control().jobs[buffer].rows[query_group() * kLayout.tokens + part / kSharers];
    row_.key += own_key();
    if (part % kSharers >= 2) row_.visible = 0;
    const float* const weights = floats_at(kLayout.weights_at(buffer, query_group())) + 2 * part;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) weights_[i] = weights[i / 2 * 8 + i % 2];
  }

  HF_INLINE void multiply(u32 keys, u32 queries) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kLayout.depth / 32; ++i) {
      const auto a = [&](int /*step*/) { return descriptor(keys + 2 * i); };
      const auto b = [&](int /*step*/) { return descriptor(queries + 2 * i); };
      ptx::WgmmaRun<E4M3, kColumns, 1>::from_shared(dots_[i % kChains], a, b, i >= kChains);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& chain : dots_) ptx::pin(chain);
  }

  /// `key` is the step's first, within the tile.
  HF_INLINE void weigh(int key, const float* scales) {
    // Both rows use a weight in turn, so that it comes from the operand cache.
    float sums[2] = {};
#pragma unroll
    for (int column = 0; column < kColumns / 4; ++column) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int i = column / 2 * 4 + row * 2 + column % 2;
        float dot = dots_[0][i];
#pragma unroll
        for (int chain = 1; chain < kChains; ++chain) dot += dots_[chain][i];
        sums[row] += weights_[column] * ptx::max_or_nan(dot, 0.0F);
      }
    }

    if constexpr (kSharers == 1) {
      row_.store(key, sums[0] * scales[key]);
      row_.store(key + 8, sums[1] * scales[key + 8]);
    } else {
      const bool upper = ptx::lane() % 2 != 0;
      float sum = (upper ? sums[1] : sums[0]) + __shfl_xor_sync(ptx::kAllLanes, upper ? sums[0] : sums[1], 1);
      if constexpr (kSharers == 4) sum += __shfl_xor_sync(ptx::kAllLanes, sum, 2);
      row_.store(key, sum * scales[key]);
    }
  }

  int index_;
  Row row_;
  float weights_[kColumns / 4];
  float dots_[kChains][kColumns / 2];
};

template <class T, Layout kLayout = Layout{T::kSettings, /*tcgen05=*/false, T::kHeads, T::kDepth, T::kPage}>
struct Kernel : LaunchBounds<kLayout.threads(), kLayout.leaves_room() ? 2 : 1> {
  HF_INLINE static void run(const Params& params) {
    using Pipe = Pipeline<kLayout>;
    Pipe::start_block(params);
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    if (warp >= 4) {
      if constexpr (kLayout.moves_registers()) ptx::grow_registers<kLayout.consumer_registers()>();
      Consumer<kLayout>(warp / 4 - 1).run();
      return;
    }
    if constexpr (kLayout.moves_registers()) ptx::shrink_registers<kLayout.producer_registers()>();
    if (warp == 0) {
      Pipe::load_keys(params);
    } else if (warp == 1) {
      Pipe::load_queries(params);
    } else if (params.index.fill) {
      fill_unscored(params.index, (warp - 2) * gridDim.x + blockIdx.x, 2 * gridDim.x, ptx::lane());
    }
  }
};

}  // namespace hotforge::indexer::wgmma
