// Warp-level matrix products (SM80 and later). With g = lane / 4 and t = lane % 4, a lane holds:
//
//   A (16 x 16)  a[0]: row g, k = 2t and 2t + 1;  a[1]: row g + 8;  a[2], a[3]: the same at k + 8
//   B (16 x 8)   b0: column g, k = 2t and 2t + 1;  b1: the same at k + 8
//   D (16 x 8)   d[0], d[1]: row g, columns 2t and 2t + 1;  d[2], d[3]: row g + 8
//
// load_matrices in ptx/shared.cuh fills A and B.
#pragma once

#include "templates/common/numeric.cuh"

namespace hotforge::ptx {

/// D += A B, for Half or BFloat16 operands. Not volatile, so that the compiler may schedule it freely.
template <class T>
HF_INLINE void mma(float* d, const u32* a, u32 b0, u32 b1) {
  if constexpr (kSame<T, Half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    static_assert(kSame<T, BFloat16>);
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace hotforge::ptx
