// The second kernel, which merges the parts of items that were cut, in the order of their keys.
//
// An item of n parts was continued by n - 1 blocks. Their counterparts here share its columns, so each reads
// about as much as one block wrote.
#pragma once

#include "templates/latent_attention/common/store.cuh"

namespace hotforge::latent {

template <class T, Slots kSlots>
struct Combine : LaunchBounds<32 * kCombiningWarps, 1> {
  HF_INLINE static void run(const Params& p) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    const Continuation c = p.continuations[blockIdx.x];
    if (c.parts == 0) return;
    // Offsets that are out of order can name any number.
    const int parts = least(c.parts, p.teams - (static_cast<int>(blockIdx.x) / p.team_size - c.part));
    const int groups = ceil_div(c.rows.count, 8);
    const int warp = (c.part - 1) * kCombiningWarps + static_cast<int>(threadIdx.x / 32);
    const int step = (parts - 1) * kCombiningWarps / groups;
    if (warp / groups >= step) return;
    const int group = warp % groups;
    const int row = 8 * group + ptx::lane() / 4;
    if (row >= c.rows.count) return;
    const int first_block = static_cast<int>(blockIdx.x) - c.part * p.team_size;

    // The warp goes through its columns, and each one's parts, as one list, to keep many loads on their way.
    Cursor reading{warp / groups, parts, step};
    Cursor merging = reading;
    Sum sum;
#pragma unroll 1
    while (!merging.done()) {
      float4 values[kAtOnce];
      float2 statistics[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, reading.advance()) {
        const float* const slot = p.partials + kSlots.start(first_block + reading.part * p.team_size, reading.part);
        if (reading.done()) continue;
        values[i] = __ldcg(reinterpret_cast<const float4*>(slot + kSlots.values(group, reading.columns)) + ptx::lane());
        statistics[i] = __ldcg(reinterpret_cast<const float2*>(slot + kSlots.statistics(row)));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && !merging.done(); ++i, merging.advance()) {
        sum.add(values[i], statistics[i]);
        if (merging.part + 1 < parts) continue;
        sum.store(c.rows.in<T::kHeads>(p.out, row), merging.columns);
        sum.close();
      }
    }
    if (warp < groups && ptx::lane() % 4 == 0) store_statistics<T>(p, c.rows, row, sum.lse, sum.top);
  }

 private:
  static constexpr int kAtOnce = 12;

  struct Cursor {
    /// In sixteens.
    int columns;
    int parts;
    int step;
    int part = 0;

    HF_INLINE bool done() const { return columns >= T::kValueDepth / 16; }
    HF_INLINE void advance() {
      if (++part < parts) return;
      part = 0;
      columns += step;
    }
  };

  struct Sum {
    float4 values{};
    float base = -kLargestFloat;
    float weight = 0;
    float top = -kInfinity;
    float lse = 0;

    HF_INLINE void add(float4 part, float2 statistics) {
      const float moved = fmaxf(base, statistics.x);
      const float kept = ptx::exp2(base - moved);
      const float own = ptx::exp2(statistics.x - moved);
      values = {values.x * kept + part.x * own, values.y * kept + part.y * own, values.z * kept + part.z * own,
                values.w * kept + part.w * own};
      weight = weight * kept + own;
      base = moved;
      top = fmaxf(top, statistics.y);
    }

    HF_INLINE void store(char* row, int columns) const {
      using Output = typename T::Output;
      const float factor = weight == 0 ? 0.0F : ptx::reciprocal(weight);
      Output* const to = reinterpret_cast<Output*>(row) + 16 * columns + ptx::lane() % 4 * 2;
      const auto put = [&](Output* at, float a, float b) {
        if constexpr (kSame<Output, float>) {
          *reinterpret_cast<float2*>(at) = {a * factor, b * factor};
        } else {
          *reinterpret_cast<u32*>(at) = pack<Output>(a * factor, b * factor);
        }
      };
      put(to, values.x, values.y);
      put(to + 8, values.z, values.w);
    }

    HF_INLINE void close() { *this = {.top = top, .lse = base + ptx::log2(weight)}; }
  };
};

}  // namespace hotforge::latent
