// Checks and descriptions of tensor arguments. The checks allocate nothing unless they fail.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "hotforge/tensor.h"

namespace hotforge {

/// In an expected shape: any size.
inline constexpr std::int64_t kAnySize = -1;

inline constexpr std::initializer_list<DType> kFloats{DType::bf16, DType::f16, DType::f32};
/// The types of offsets, lengths and tables.
inline constexpr std::initializer_list<DType> kIndices{DType::i32, DType::u32};

/// Reads a name from to_string(DType) or a common alias ("float16", "half", "BF16"). `what` names it in
/// errors.
DType parse_dtype(std::string_view what, std::string_view name);

/// "bf16 [4, 4096, 32, 128]", or "absent".
std::string describe(const Tensor& tensor);

inline std::int64_t elements(const Tensor& tensor) {
  std::int64_t count = tensor ? 1 : 0;
  for (int i = 0; i < tensor.rank; ++i) count *= tensor.shape[i];
  return count;
}

/// The parts of expect() that are seldom needed.
[[noreturn]] void refuse_form(std::string_view name, const Tensor& tensor,
                              std::initializer_list<DType> dtypes, std::initializer_list<std::int64_t> shape,
                              std::string_view meaning);
void expect_memory(std::string_view name, const Tensor& tensor);

/// Requires a present tensor with one of `dtypes` and the given shape, whose data is aligned to its elements.
/// `meaning` spells the shape for the message: "[B, Sq, H, D]". Inlined, the loops fold to a few comparisons.
[[gnu::always_inline]] inline void expect(std::string_view name, const Tensor& tensor,
                                          std::initializer_list<DType> dtypes,
                                          std::initializer_list<std::int64_t> shape,
                                          std::string_view meaning) {
  bool fits = false;
#pragma GCC unroll 4
  for (const DType dtype : dtypes) fits |= tensor.dtype == dtype;
  fits &= tensor.rank == static_cast<int>(shape.size());
  const std::int64_t* size = tensor.shape.data();
#pragma GCC unroll 5
  for (const std::int64_t wanted : shape) {
    fits = fits && *size >= 0 && (wanted == kAnySize || wanted == *size);
    ++size;
  }
  if (!fits) refuse_form(name, tensor, dtypes, shape, meaning);
  if (tensor.data == nullptr || reinterpret_cast<std::uintptr_t>(tensor.data) % 8 != 0)
    expect_memory(name, tensor);
}

/// Requires a last stride of 1.
void expect_rows(std::string_view name, const Tensor& tensor);

/// Whether the address and every stride but the last are non-negative multiples of `bytes`, a power of two.
/// Strides of dimensions of size 1 do not count.
bool rows_aligned(const Tensor& tensor, int bytes);

}  // namespace hotforge
