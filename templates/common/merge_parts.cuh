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
  float4* const to =
      reinterpret_cast<float4*>(slot + kSlots.values(row / 8, column / 16)) + ptx::fresh_lane();
#pragma unroll
  for (int i = 2 * r; i < kCount; i += 8) to[i / 8 * 32] = {sums[i], sums[i + 1], sums[i + 4], sums[i + 5]};
}

template <Slots kSlots>
HF_INLINE void store_total(float* slot, int row, RowTotal total) {
  if (ptx::fresh_lane() % 4 == 0) *reinterpret_cast<RowTotal*>(slot + kSlots.total(row)) = total;
}

/// Where a merged row goes, and what it is multiplied by. A null address leaves it out.
struct Destination {
  char* row;
  float factor;
};

/// `warps` warps, of any blocks, share the first `rows` rows of one set of up to kMaxMergedParts parts.
///
/// Latency is the limit, so a lane always has 16 loads on their way: of few parts for many columns, or of
/// many parts for one. Past 16 parts, a warp's quads take different parts of fewer rows.
template <Slots kSlots, class Output>
struct PartMerger {
  /// In slots, part i is `stride` after part i - 1, except that part 0 is at `first`.
  const float* partials;
  int first;
  int second;
  int stride;
  int parts;
  float c;

  /// finish(row, total, once) gives a row's Destination. `once` is true for one call of each row.
  HF_INLINE void run(u32 rows, u32 warp, u32 warps, auto finish) {
    // The compiler must know that the loops are uniform, or it compiles each shuffle twice.
    parts = ptx::uniform(parts);
    warps = ptx::uniform(warps);
    const int bits = 32 - __clz(most(parts - 1, 1));
    const Shape shape{least(bits, 4), most(bits - 4, 0)};
    const u32 runs = ptx::uniform((rows - 1) >> (3 - shape.quad_bits)) + 1;
    const u32 step = clamped<u32>(warps / runs, 1, ((kSlots.sixteens() - 1) >> (4 - shape.part_bits)) + 1);
#pragma unroll 1
    for (warp = ptx::uniform(warp); warp < runs * step; warp += warps)
      merge(shape, warp % runs, warp / runs, step, finish);
  }

 private:
  /// As powers of two: the parts that a lane loads, and the quads that share a row.
  struct Shape {
    int part_bits;
    int quad_bits;

    HF_INLINE int quad() const { return ptx::lane() / 4 & ((1 << quad_bits) - 1); }
    HF_INLINE int part(int load) const { return 16 * quad() + (load & ((1 << part_bits) - 1)); }
    HF_INLINE int sixteens() const { return 16 >> part_bits; }

    HF_INLINE float over_quads(float value, auto join) const {
#pragma unroll
      for (int bit = 0; bit < 3; ++bit) {
        const float other = __shfl_xor_sync(ptx::kAllLanes, value, 4 << bit);
        value = bit < quad_bits ? join(value, other) : value;
      }
      return value;
    }
    HF_INLINE float sum(float value) const {
      return over_quads(value, [](float a, float b) { return a + b; });
    }
    HF_INLINE float max(float value) const {
      return over_quads(value, [](float a, float b) { return fmaxf(a, b); });
    }
  };

  HF_INLINE float4 load(int part, int offset) const {
    const u32 slot = part == 0 ? first : second + (part - 1) * stride;
    return __ldcg(reinterpret_cast<const float4*>(partials + (slot * kSlots.floats() + offset)));
  }

  /// Lane t of a quad gets the weights of loads t, t + 4, t + 8 and t + 12.
  HF_INLINE RowTotal total_of(Shape shape, int row, float (&weights)[4]) const {
    float4 totals[4];
    RowTotal all{-kInfinity, 0, -kInfinity};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int part = shape.part(4 * i + ptx::lane() % 4);
      totals[i] = {-kInfinity, 0, -kInfinity, 0};
      if (part < parts) totals[i] = load(part, kSlots.total(row));
      all = {fmaxf(all.reference, totals[i].x), 0, fmaxf(all.top, totals[i].z)};
    }
    all.reference = shape.max(ptx::quad_max(all.reference));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = ptx::exp2((totals[i].x - (all.reference == -kInfinity ? 0.0F : all.reference)) * c);
      all.sum += (4 * i + ptx::lane() % 4) >> shape.part_bits == 0 ? totals[i].y * weights[i] : 0.0F;
    }
    return {all.reference, shape.sum(ptx::quad_sum(all.sum)), shape.max(ptx::quad_max(all.top))};
  }

  /// For a run of rows, and every `step`th run of columns from `turn` on.
  HF_INLINE void merge(Shape shape, int run, int turn, int step, auto finish) const {
    const int row = (8 * run + ptx::lane() / 4) >> shape.quad_bits;
    const int own = kSlots.values(row / 8, 0) + row % 8 * 16 + ptx::lane() % 4 * 4;
    float weights[4];
    Destination to{};
#pragma unroll 1
    for (int sixteen = turn * shape.sixteens(); sixteen < kSlots.sixteens();
         sixteen += step * shape.sixteens()) {
      // Otherwise each load's address is kept in registers between turns.
      shape.part_bits = ptx::uniform(shape.part_bits);
      float4 values[16]{};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int at = sixteen + (i >> shape.part_bits);
        if (shape.part(i) < parts && at < kSlots.sixteens())
          values[i] = load(shape.part(i), own + kSlots.values(0, at));
      }
      if (sixteen == turn * shape.sixteens()) {
        to = finish(row, total_of(shape, row, weights),
                    turn == 0 && shape.quad() == 0 && ptx::lane() % 4 == 0);
        if (shape.quad() != 0) to.row = nullptr;
      }
      float sums[8][4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float weight = __shfl_sync(ptx::kAllLanes, weights[i / 4], i % 4, 4);
        const float four[4]{values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[i / 2][j] = i % 2 == 0 ? four[j] * weight : fmaf(four[j], weight, sums[i / 2][j]);
      }
#pragma unroll
      for (int bits = 2; bits <= 4; ++bits) {
        if (bits > shape.part_bits) break;
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (i < 64 >> bits) sums[i / 4][i % 4] = sums[i / 4 * 2][i % 4] + sums[i / 4 * 2 + 1][i % 4];
        }
      }
      if (shape.quad_bits > 0) {
        for (float& sum : sums[0]) sum = shape.sum(sum);
      }
#pragma unroll
      for (int i = 0; i < least(8, kSlots.sixteens()); ++i) {
        if (i >= shape.sixteens()) break;
        store(to, 16 * (sixteen + i), sums[i][0], sums[i][1]);
        store(to, 16 * (sixteen + i) + 8, sums[i][2], sums[i][3]);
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
