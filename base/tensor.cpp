#include "base/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace hotforge {
namespace {

// Indexed by DType: the canonical name, then aliases.
constexpr std::array<std::array<std::string_view, 4>, 9> kNames{{
    {"fp16", "f16", "float16", "half"},
    {"bf16", "bfloat16"},
    {"fp32", "f32", "float32", "float"},
    {"e4m3", "fp8", "fp8_e4m3", "float8_e4m3fn"},
    {"uint8", "u8"},
    {"int32", "i32", "int"},
    {"uint32", "u32"},
    {"int64", "i64"},
    {"bool", "boolean"},
}};

}  // namespace

std::string_view to_string(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index][0] : "an unknown dtype";
}

DType parse_dtype(std::string_view what, std::string_view name) {
  const std::string wanted = lower_case(name);
  for (std::size_t i = 0; i < kNames.size() && !wanted.empty(); ++i) {
    if (std::count(kNames[i].begin(), kNames[i].end(), wanted) != 0) return static_cast<DType>(i);
  }
  refuse("{} is \"{}\"; use a dtype such as bf16, fp16, fp32 or e4m3", what, name);
}

Tensor::Tensor(const void* data, DType dtype, std::initializer_list<std::int64_t> shape)
    : data(const_cast<void*>(data)), dtype(dtype), rank(static_cast<int>(shape.size())) {
  if (rank < 1 || rank > kMaxRank) refuse("shape has {} dimensions; pass 1 to {}", rank, kMaxRank);
  std::copy(shape.begin(), shape.end(), this->shape.begin());
  std::int64_t stride = 1;
  for (int i = rank - 1; i >= 0; --i) {
    strides[i] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(this->shape[i], 1), &stride)) {
      refuse("shape [{}] has more than 2^63 elements; check its sizes", fmt::join(shape, ", "));
    }
  }
}

Tensor::Tensor(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
               std::initializer_list<std::int64_t> strides)
    : Tensor(data, dtype, shape) {
  if (strides.size() != shape.size()) {
    refuse("strides has {} entries for {} dimensions; pass one for each", strides.size(), shape.size());
  }
  std::copy(strides.begin(), strides.end(), this->strides.begin());
}

std::string describe(const Tensor& tensor) {
  if (!tensor) return "absent";
  const auto* const end = tensor.shape.begin() + std::min(tensor.rank, Tensor::kMaxRank);
  return fmt::format("{} [{}]", to_string(tensor.dtype), fmt::join(tensor.shape.begin(), end, ", "));
}

void refuse_form(std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                 std::initializer_list<std::int64_t> shape, std::string_view meaning) {
  std::string types;
  for (const DType dtype : dtypes)
    types += fmt::format("{}{}", types.empty() ? "" : " or ", to_string(dtype));
  std::string sizes;
  for (const std::int64_t size : shape) {
    sizes += (sizes.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  refuse("{} is {}; pass {} {} = [{}]", name, describe(tensor), types, meaning, sizes);
}

void expect_memory(std::string_view name, const Tensor& tensor) {
  if (tensor.data == nullptr &&
      std::count(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, 0) == 0) {
    refuse("{} is {} with a null pointer; pass device memory", name, describe(tensor));
  }
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) != 0) {
    refuse("{} starts at {}; align it to its {}-byte elements", name, tensor.data, size_of(tensor.dtype));
  }
}

void expect_rows(std::string_view name, const Tensor& tensor) {
  const int last = tensor.rank - 1;
  if (tensor.strides[last] != 1 && tensor.shape[last] > 1 && elements(tensor) > 0) {
    refuse("{} has a last stride of {}; make its last dimension contiguous", name, tensor.strides[last]);
  }
}

bool rows_aligned(const Tensor& tensor, int bytes) {
  auto bits = reinterpret_cast<std::intptr_t>(tensor.data);
  const int size = size_of(tensor.dtype);
  for (int i = 0; i + 1 < tensor.rank; ++i) {
    if (tensor.shape[i] > 1) bits |= tensor.strides[i] * size;
  }
  return bits >= 0 && (bits & (bytes - 1)) == 0;
}

}  // namespace hotforge
