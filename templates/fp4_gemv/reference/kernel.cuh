// The tuner's reference: the definition in fp64, sharing no decoding with the kernels that it checks.
#pragma once

#include "templates/fp4_gemv/common/epilogue.cuh"
#include "templates/ptx/warp.cuh"

namespace hotforge::gemv::reference {

/// A warp takes one element. The tuner also runs them in the opposite order.
template <class T, bool kReversed = false>
struct Kernel : LaunchBounds<32> {
  HF_INLINE static void run(const Params& p) {
    const int m = kReversed ? p.end_token - 1 - blockIdx.z : p.first_token + blockIdx.z;
    const int n = kReversed ? T::kN - 1 - blockIdx.x : blockIdx.x;
    double sum = 0;
    for (int byte = ptx::lane(); byte < T::kK / 2; byte += 32) {
      const float scale = fabsf(p.scales.row<E4M3>(n)[2 * byte / kBlock]);
      for (int half = 0; half < 2; ++half) {
        const int code = p.packed.row(n)[byte] >> 4 * half & 15;
        const float size = 0.5F * static_cast<float>(0xC8643210 >> code % 8 * 4 & 15);
        // A term has at most 17 significant bits, so fp32 holds it exactly.
        sum += (code < 8 ? size : -size) * scale * p.a.row<typename T::Element>(m)[2 * byte + half];
      }
    }
    for (int other = 16; other > 0; other /= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, other);
    if (ptx::lane() == 0) T::Epilogue::finish(p, m, n, static_cast<float>(sum * T::Epilogue::scale(p, n)));
  }
};

template <class T>
using Reversed = Kernel<T, true>;

/// Rounds contiguous activations to whole numbers and scales to halves: fp32 sums are then exact.
template <class T>
struct Coarsen : LaunchBounds<256> {
  HF_INLINE static void run(const Params& p) {
    using Element = typename T::Element;
    const i64 step = static_cast<i64>(gridDim.x) * blockDim.x;
    const i64 first = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
    for (i64 i = first; i < static_cast<i64>(p.end_token) * T::kK; i += step)
      p.a.row<Element>(0)[i] = Element(rintf(p.a.row<Element>(0)[i]));
    for (i64 i = first; i < static_cast<i64>(T::kN) * (T::kK / kBlock); i += step)
      p.scales.row<E4M3>(0)[i] = E4M3(rintf(2 * p.scales.row<E4M3>(0)[i]) / 2);
  }
};

}  // namespace hotforge::gemv::reference
