// What every fp4_gemv kernel is given. A token is a row of `a`; a row, unqualified, is a row of weights.
#pragma once

#include "templates/common/portable.cuh"

namespace hotforge::gemv {

/// The weights that share a scale.
constexpr int kBlock = 16;
constexpr int kMaxTokens = 16;
constexpr int kFunctorWords = 16;

struct Matrix {
  u8* data;
  /// In bytes.
  i64 stride;

  template <class T = u8>
  HF_INLINE T* row(int index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

struct Params {
  Matrix a;
  Matrix packed;
  Matrix scales;
  Matrix out;
  /// One value a row; null if absent, and stride 0 if single.
  Matrix global_scale;
  Matrix bias;
  Matrix residual;
  float multiplier;
  /// The launch's tokens are [first_token, end_token); blockIdx.z picks a tile of them.
  int first_token;
  int end_token;
  bool constant_weights;
  /// The mma family's: the rows from one of a block's tiles to its next.
  int row_step;
  /// The sums of each part, where K is split.
  float* partials;
  u64 functor[kFunctorWords];
};

/// The widest power of two, up to 16, that contiguous rows of so many bytes are aligned to.
HF_INLINE constexpr int natural_alignment(int row_bytes) { return (row_bytes | 16) & -(row_bytes | 16); }

}  // namespace hotforge::gemv
