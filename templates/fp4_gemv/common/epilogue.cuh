// What happens to a finished sum. Built-in steps and users' functors have one form, and chain.
#pragma once

#include "templates/common/numeric.cuh"
#include "templates/fp4_gemv/common/params.cuh"

namespace hotforge::gemv {

template <class T>
struct Bias {
  HF_INLINE static float apply(const Params& p, int /*m*/, int n, float value) {
    return value + *p.bias.row<T>(n);
  }
};

struct Silu {
  HF_INLINE static float apply(const Params& /*p*/, int /*m*/, int /*n*/, float value) {
    return value / (1 + expf(-value));
  }
};

template <class T>
struct Residual {
  HF_INLINE static float apply(const Params& p, int m, int n, float value) {
    return value + p.residual.row<T>(m)[n];
  }
};

/// A user's functor. Members are found by name, so a wrong signature is an error instead of being passed
/// over.
template <class F>
struct Custom {
  static constexpr bool kApplies = requires { &F::apply; };
  static constexpr bool kStores = requires { &F::store; };
  static_assert(kApplies || kStores,
                "an epilogue defines float apply(int m, int n, float value), void store(int m, int n, "
                "float value), or both");

  HF_INLINE static float apply(const Params& p, int m, int n, float value) {
    if constexpr (kApplies) value = F::from(p.functor).apply(m, n, value);
    if constexpr (kStores) F::from(p.functor).store(m, n, value);
    return value;
  }
};

template <class Step>
constexpr bool kReplacesStore = false;
template <class F>
constexpr bool kReplacesStore<Custom<F>> = Custom<F>::kStores;

template <class Step>
constexpr bool kCustom = false;
template <class F>
constexpr bool kCustom<Custom<F>> = true;

/// `Out` is void for a call without `out`.
template <class Out, class... Steps>
struct Chain {
  using Output = Out;
  /// Whether apply() only reads, and so may be called for an element again.
  static constexpr bool kPure = !(kCustom<Steps> || ...);
  static constexpr bool kStored = (kReplacesStore<Steps> || ...);
  static_assert(kStored || !kSame<Output, void>, "out is absent, so the epilogue must define store");

  /// The factor of row n's sums. It is apart from finish() so that its load can start early.
  HF_INLINE static float scale(const Params& p, int n) {
    return p.global_scale.data == nullptr ? p.multiplier : p.multiplier * *p.global_scale.row<float>(n);
  }

  HF_INLINE static float apply(const Params& p, [[maybe_unused]] int m, [[maybe_unused]] int n, float value) {
    ((value = Steps::apply(p, m, n, value)), ...);
    return value;
  }

  HF_INLINE static void finish(const Params& p, int m, int n, float value) {
    value = apply(p, m, n, value);
    if constexpr (!kStored) p.out.row<Output>(m)[n] = Output(value);
  }
};

}  // namespace hotforge::gemv
