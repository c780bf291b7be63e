// The epilogue: ends the softmax, and writes results straight from an accumulator.
#pragma once

#include "templates/attention/common/scores.cuh"
#include "templates/attention/common/softmax.cuh"

namespace hotforge::attention {

/// What turns a row's accumulated values into its output.
struct RowResult {
  float factor;
  float lse;
};

/// For a row whose weights are exp(score - shift) and add up to `sum`. `sink` is -infinity if there is none.
HF_INLINE RowResult finish_row(float shift, float sum, float sink) {
  const float top = fmaxf(shift, sink);
  const float weight = ptx::exp2(shift == top ? 0.0F : (shift - top) * kLog2E);
  const float total = fmaf(sum, weight, ptx::exp2(sink == -kInfinity ? sink : (sink - top) * kLog2E));
  const float factor = weight * ptx::reciprocal(total);
  const float lse = fmaf(ptx::log2(total), kLn2, top);
  return {sum == 0 ? 0.0F : factor, sum == 0 ? sink : lse};
}

/// Ends both rows' softmax, writes their LSE if that is wanted, and gives the factors for their values.
/// Every lane of the warp calls this.
template <class T>
HF_INLINE void finish_rows(const AttentionParams& p, const WorkTile& work, const SoftmaxState& softmax,
                           const Row (&rows)[2], float scale, float (&factor)[2]) {
  const float sum[2]{softmax.sum(0), softmax.sum(1)};
#pragma unroll
  for (int r = 0; r < 2; ++r) factor[r] = sum[r] == 0 ? 0.0F : ptx::reciprocal(sum[r]);
  if (p.sinks == nullptr && p.lse.data == nullptr) return;

  // Half of a quad's lanes take each row.
  const bool second = ptx::lane() % 2 != 0;
  const Row row{second ? rows[1].token : rows[0].token, second ? rows[1].head : rows[0].head};
  const int head = work.head + row.head;
  const RowResult result = finish_row((second ? softmax.reference(1) : softmax.reference(0)) * scale,
                                      second ? sum[1] : sum[0], sink_of<typename T::Element>(p, head));
  if (p.lse.data != nullptr && row.token < work.queries && ptx::lane() % 4 < 2)
    *reinterpret_cast<float*>(p.lse.at(work.batch, work.q_row + row.token, head)) = result.lse;
#pragma unroll
  for (int r = 0; r < 2; ++r) factor[r] = __shfl_sync(ptx::kAllLanes, result.factor, r, 2);
}

/// Every lane of the warp calls this, and writes 8 bytes at a time, so that a quad fills a 32-byte sector.
template <class T, int kCount>
HF_INLINE void store_row(const AttentionParams& p, const WorkTile& work, const float (&values)[kCount], int r,
                         Row row, float factor) {
  using Output = typename T::Output;
  auto* const out =
      reinterpret_cast<Output*>(p.out.at(work.batch, work.q_row + row.token, work.head + row.head)) +
      (T::kSlices > 1 ? work.slice * T::kValueDepth : 0);
  const bool wanted = row.token < work.queries;
  const int place = ptx::lane() % 4;
  const auto value = [&](int slot) { return values[register_of(r, slot)] * factor; };
  if constexpr (kSame<Output, float>) {
#pragma unroll
    for (int slot = 0; column_of(slot) < T::kValueDepth; slot += 2) {
      const float2 pair{value(slot), value(slot + 1)};
      if (wanted) *reinterpret_cast<float2*>(out + column_of(slot) + 2 * place) = pair;
    }
  } else {
    // Of each 16 columns, even lanes collect the first 8 and odd lanes the rest.
    const bool odd = place % 2 != 0;
#pragma unroll
    for (int slot = 0; column_of(slot) < T::kValueDepth; slot += 4) {
      const u32 low = pack<Output>(value(slot), value(slot + 1));
      const u32 high = pack<Output>(value(slot + 2), value(slot + 3));
      const u32 received = __shfl_xor_sync(ptx::kAllLanes, odd ? low : high, 1);
      const int column = column_of(slot) + (odd ? 8 : 0) + 4 * (place / 2);
      const uint2 four{odd ? received : low, odd ? high : received};
      if (wanted && (T::kValueDepth % 16 == 0 || column < T::kValueDepth))
        *reinterpret_cast<uint2*>(out + column) = four;
    }
  }
}

}  // namespace hotforge::attention
