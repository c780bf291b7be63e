// Whether the parameters of a user's kernel suit its declared arguments, decided as it compiles.
#pragma once

#include "templates/common/numeric.cuh"

// The toolkit's narrow types, which a kernel may include.
// NOLINTBEGIN(bugprone-reserved-identifier)
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
// NOLINTEND(bugprone-reserved-identifier)

namespace hotforge::custom {

/// Stands for a parameter past the last. It suits anything, so that a wrong count is the only error.
struct Missing {};

template <int kIndex, class... All>
struct Nth {
  using Type = Missing;
};
template <int kIndex, class First, class... Rest>
struct Nth<kIndex, First, Rest...> {
  using Type = Select<kIndex == 0, First, typename Nth<kIndex - 1, Rest...>::Type>;
};

/// Picks a kernel from among functions of its name that return values, such as CUDA's `norm`.
template <class... All>
__device__ auto kernel_pointer(void (*kernel)(All...)) -> decltype(kernel);

template <class Function>
struct Parameters;
template <class... All>
struct Parameters<void (*)(All...)> {
  enum { kCount = sizeof...(All) };
  template <int kIndex>
  using At = typename Nth<kIndex, All...>::Type;
};

template <class T, class... Any>
constexpr bool is_one_of() {
  return (kSame<T, Any> || ...);
}

/// `other` is void, a vector or a struct, through which a kernel may read anything.
enum class Format { other, integer, f16, bf16, f32, f64, e4m3 };

template <class T>
constexpr Format format_of() {
  if (is_one_of<T, Half, __half>()) return Format::f16;
  if (is_one_of<T, BFloat16, __nv_bfloat16>()) return Format::bf16;
  if (is_one_of<T, E4M3, __nv_fp8_e4m3>()) return Format::e4m3;
  if (is_one_of<T, float>()) return Format::f32;
  if (is_one_of<T, double>()) return Format::f64;
  return is_one_of<T, bool, char, signed char, u8, short, u16, int, u32, long, unsigned long, i64, u64>()
             ? Format::integer
             : Format::other;
}

template <class Parameter>
struct Pointer {
  enum { kIsPointer = false, kIsConst = false };
  using Element = void;
};
template <class T>
struct Pointer<T*> {
  enum { kIsPointer = true, kIsConst = false };
  using Element = T;
};
template <class T>
struct Pointer<const T*> : Pointer<T*> {
  enum { kIsConst = true };
};

/// Bytes may point at anything, and 16-bit integers at the bits of 16-bit floats.
template <class Parameter, class T>
constexpr bool takes_tensor() {
  using Element = typename Pointer<Parameter>::Element;
  if constexpr (!Pointer<Parameter>::kIsPointer) {
    return kSame<Parameter, Missing>;
  } else if constexpr (format_of<Element>() == Format::integer) {
    return sizeof(Element) == 1 || (sizeof(Element) == sizeof(T) && format_of<T>() != Format::f32);
  } else {
    return format_of<Element>() == Format::other || format_of<Element>() == format_of<T>();
  }
}

template <class Parameter, class T>
constexpr bool takes_scalar() {
  return kSame<Parameter, Missing> ||
         (format_of<Parameter>() == format_of<T>() && sizeof(Parameter) == sizeof(T));
}

template <class Parameter>
constexpr bool takes_descriptor() {
  return kSame<Parameter, Missing> || sizeof(Parameter) == sizeof(TensorMap);
}

}  // namespace hotforge::custom
