// Writing a part into its slot, and merging parts in the order of their keys.
#pragma once

#include "templates/common/numeric.cuh"
#include "templates/common/slots.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/math.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge {

/// Row r (0 or 1) of a thread's accumulators, which is the slot's `row`, from `column` on.
template <Slots kSlots, int kCount>
HF_INLINE void store_part(float* slot, int row, int column, const float (&sums)[kCount], int r) {
  float4* const to = reinterpret_cast<float4*>(slot + kSlots.values(row / 8, column / 16)) + ptx::lane();
#pragma unroll
  for (int i = 2 * r; i < kCount; i += 8) to[i / 8 * 32] = {sums[i], sums[i + 1], sums[i + 4], sums[i + 5]};
}

template <Slots kSlots>
HF_INLINE void store_total(float* slot, int row, RowTotal total) {
  if (ptx::lane() % 4 == 0) *reinterpret_cast<RowTotal*>(slot + kSlots.total(row)) = total;
}

/// Where a merged row goes, and what it is multiplied by. A null address leaves it out.
struct Destination {
  char* row;
  float factor;
};

/// `warps` warps, of any blocks, share the first `rows` rows of one set of parts. `kAtOnce` loads are on their
/// way at a time.
template <Slots kSlots, class Output, int kAtOnce>
struct PartMerger {
  /// Part i is `stride` floats after part i - 1, except that the first is at `first`.
  const float* first;
  const float* second;
  int stride;
  int parts;
  float c;

  /// finish(row, total, once) gives a row's Destination. `once` is true for one call of each row.
  HF_INLINE void run(int rows, u32 warp, u32 warps, auto finish) {
    // The compiler must know that the loops are uniform, or it compiles each shuffle twice.
    parts = ptx::uniform(parts);
    warps = ptx::uniform(warps);
    const u32 groups = ptx::uniform(ceil_div<u32>(rows, 8));
    const u32 step = clamped<u32>(warps / groups, 1, kSlots.sixteens());
#pragma unroll 1
    for (warp = ptx::uniform(warp); warp < groups * step; warp += warps) merge(warp % groups, warp / groups, step, finish);
  }

 private:
  HF_INLINE const float* slot(int part) const { return part == 0 ? first : second + (part - 1) * stride; }

  HF_INLINE float weight(float reference, float highest) const {
    return ptx::exp2((reference - (highest == -kInfinity ? 0.0F : highest)) * c);
  }

  /// A quad's lanes share the parts.
  HF_INLINE RowTotal total_of(int row) const {
    RowTotal all{-kInfinity, 0, -kInfinity};
#pragma unroll 1
    for (int sixteen = 0; sixteen < parts; sixteen += 16) {
      const int part = sixteen + ptx::lane() % 4;
      float4 totals[4];
      float highest = all.reference;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[i] = __ldcg(reinterpret_cast<const float4*>(slot(least(part + 4 * i, parts - 1)) + kSlots.total(row)));
        highest = fmaxf(highest, totals[i].x);
        all.top = fmaxf(all.top, totals[i].z);
      }
      all.sum *= weight(all.reference, highest);
      all.reference = highest;
#pragma unroll
      for (int i = 0; i < 4; ++i) all.sum += part + 4 * i < parts ? totals[i].y * weight(totals[i].x, highest) : 0.0F;
    }
    const float highest = ptx::quad_max(all.reference);
    return {highest, ptx::quad_sum(all.sum * weight(all.reference, highest)), ptx::quad_max(all.top)};
  }

  /// Goes through every `step`th 16 columns, and each one's parts, as one list.
  HF_INLINE void merge(int group, int columns, int step, auto finish) const {
    const int row = 8 * group + ptx::lane() / 4;
    const bool once = columns == 0 && ptx::lane() % 4 == 0;
    float highest = 0;
    Destination to{};
    float4 sum{};
    int part = 0;
#pragma unroll 1
    for (bool begun = false; columns < kSlots.sixteens(); begun = true) {
      float4 values[kAtOnce];
      float references[kAtOnce];
#pragma unroll
      for (int i = 0, next = part, at = columns; i < kAtOnce; ++i) {
        // Past the end it reads the last columns again.
        const float* const from = slot(next);
        values[i] = __ldcg(reinterpret_cast<const float4*>(from + kSlots.values(group, at)) + ptx::lane());
        references[i] = __ldcg(from + kSlots.total(row));
        next = next + 1 < parts ? next + 1 : 0;
        at += next == 0 && at + step < kSlots.sixteens() ? step : 0;
      }
      if (!begun) {
        const RowTotal total = total_of(row);
        highest = total.reference;
        to = finish(row, total, once);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float own = weight(references[i], highest);
        sum = {fmaf(values[i].x, own, sum.x), fmaf(values[i].y, own, sum.y), fmaf(values[i].z, own, sum.z),
               fmaf(values[i].w, own, sum.w)};
        if (++part < parts) continue;
        store(to, 16 * columns, sum.x, sum.y);
        store(to, 16 * columns + 8, sum.z, sum.w);
        sum = {};
        part = 0;
        columns += step;
      }
    }
  }

  HF_INLINE static void store(Destination to, int column, float a, float b) {
    const bool wanted = to.row != nullptr && column < kSlots.value_depth;
    Output* const at = reinterpret_cast<Output*>(to.row) + column + ptx::lane() % 4 * 2;
    if constexpr (kSame<Output, float>) {
      ptx::store_if(wanted, at, float2{a * to.factor, b * to.factor});
    } else {
      ptx::store_if(wanted, at, pack<Output>(a * to.factor, b * to.factor));
    }
  }
};

}  // namespace hotforge
