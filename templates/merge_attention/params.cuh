// Joins two attention results over disjoint keys.
#pragma once

#include "templates/common/numeric.cuh"
#include "templates/common/strided.cuh"

namespace hotforge::merge {

constexpr int kThreads = 256;

struct Params {
  Strided a;
  Strided a_lse;
  Strided b;
  Strided b_lse;
  Strided out;
  Strided out_lse;
  int batch;
  int rows;
  int heads;
  int depth;
};

struct Weights {
  float a;
  float b;
  float lse;

  /// A side with no weight saw no keys, and its values may be anything.
  HF_INLINE float mix(float a_value, float b_value) const {
    return (a == 0 ? 0.0F : a * a_value) + (b == 0 ? 0.0F : b * b_value);
  }
};

HF_INLINE Weights merge_weights(float a_lse, float b_lse) {
  const float top = most(a_lse, b_lse);
  if (a_lse == -kInfinity && b_lse == -kInfinity) return {0.0F, 0.0F, top};
  const float a = expf(a_lse - top);
  const float b = expf(b_lse - top);
  return {a / (a + b), b / (a + b), top + logf(a + b)};
}

}  // namespace hotforge::merge
