// The tuner's reference: the definition in fp64, sharing no decoding with the kernels that it checks.
// It needs Element, Epilogue, kN and kK.
#pragma once

#include "templates/ptx/warp.cuh"

namespace hotforge::gemv {

/// A warp takes one element.
HF_INLINE void compute(const Params& p, int m, int n) {
  double sum = 0;
  for (int block = ptx::lane(); block < kK / kBlock; block += 32) {
    double dot = 0;
    for (int k = block * kBlock; k < (block + 1) * kBlock; ++k) {
      const int code = p.packed.row(n)[k / 2] >> k % 2 * 4 & 15;
      const float size = 0.5F * static_cast<float>(0xC8643210 >> code % 8 * 4 & 15);
      dot += static_cast<double>(code < 8 ? size : -size) * static_cast<float>(p.a.row<Element>(m)[k]);
    }
    sum += dot * fabsf(p.scales.row<E4M3>(n)[block]);
  }
  for (int other = 16; other > 0; other /= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, other);
  if (ptx::lane() == 0) Epilogue::finish(p, m, n, static_cast<float>(sum * Epilogue::scale(p, n)));
}

extern "C" __global__ void fp4_gemv_reference(const __grid_constant__ Params p) {
  compute(p, p.first_token + static_cast<int>(blockIdx.z), static_cast<int>(blockIdx.x));
}

/// The same in the opposite order.
extern "C" __global__ void fp4_gemv_reversed(const __grid_constant__ Params p) {
  compute(p, p.end_token - 1 - static_cast<int>(blockIdx.z), kN - 1 - static_cast<int>(blockIdx.x));
}

/// Rounds contiguous activations to whole numbers and scales to halves, so that fp32 sums are exact in any
/// order.
extern "C" __global__ void fp4_gemv_coarsen(const __grid_constant__ Params p) {
  const i64 step = static_cast<i64>(gridDim.x) * blockDim.x;
  const i64 first = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  for (i64 i = first; i < static_cast<i64>(p.end_token) * kK; i += step)
    p.a.row<Element>(0)[i] = Element(rintf(p.a.row<Element>(0)[i]));
  for (i64 i = first; i < static_cast<i64>(kN) * (kK / kBlock); i += step)
    p.scales.row<E4M3>(0)[i] = E4M3(rintf(2 * p.scales.row<E4M3>(0)[i]) / 2);
}

}  // namespace hotforge::gemv
