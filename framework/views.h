// Checks of arguments that several operations have, and their forms in kernel parameters.
#pragma once

#include <algorithm>

#include "base/error.h"
#include "base/tensor.h"
#include "templates/common/strided.cuh"

namespace hotforge {

/// from_end(tensor, 1) is the last dimension's size.
inline std::int64_t from_end(const Tensor& tensor, int index) { return tensor.shape[tensor.rank - index]; }

inline void expect_at_most(std::string_view name, const Tensor& tensor, std::string_view what,
                           std::int64_t value, std::int64_t limit) {
  if (value > limit)
    refuse("{} is {}, with {} {}; the limit is {}, so split the call", name, describe(tensor), value, what,
           limit);
}

/// For optional offsets, lengths or slots.
inline void expect_indices(std::string_view name, const Tensor& tensor, std::int64_t count,
                           std::string_view meaning) {
  if (!tensor) return;
  expect(name, tensor, kIndices, {count}, meaning);
  expect_rows(name, tensor);
}

/// Checks offsets that decide the batch size, and returns it.
inline std::int64_t batch_of_offsets(std::string_view name, const Tensor& offsets) {
  expect_indices(name, offsets, std::max<std::int64_t>(offsets.shape[0], 1), "[B + 1]");
  return offsets.shape[0] - 1;
}

inline const u32* indices(const Tensor& tensor) {
  return tensor ? static_cast<const u32*>(tensor.data) : nullptr;
}

/// For optional scales of a cache: [B, Hkv], either of which may be 1, or [1].
inline void expect_descale(std::string_view name, const Tensor& descale, const Tensor& cache,
                           std::int64_t batch) {
  if (!descale) return;
  if (cache.dtype != DType::e4m3)
    refuse("{} is given, but k and v are stored as {}, not e4m3; drop it", name, to_string(cache.dtype));
  if (descale.rank == 1 && descale.shape[0] == 1) return expect(name, descale, {DType::f32}, {1}, "[1]");
  expect(name, descale, {DType::f32},
         {descale.shape[0] == 1 ? 1 : batch, descale.shape[1] == 1 ? 1 : from_end(cache, 2)}, "[B, Hkv]");
}

inline Descale descale_of(const Tensor& tensor) {
  if (!tensor) return {};
  const auto stride = [&](int i) { return i >= tensor.rank || tensor.shape[i] == 1 ? 0 : tensor.strides[i]; };
  return {static_cast<const float*>(tensor.data), stride(0), stride(1)};
}

/// The keys that a sequence has room for in a cache, or that all have in a ragged one, up to `limit`.
inline std::int64_t key_room(const Tensor& cache, const Tensor& page_table, std::int64_t limit) {
  if (cache.shape[0] == 0) return 0;
  return std::min(std::min(page_table ? page_table.shape[1] : 1, limit) * from_end(cache, 3), limit);
}

/// For an optional [outer, row, head, depth] or [row, head, depth].
inline Strided strided(const Tensor& tensor) {
  if (!tensor) return {};
  const i64 size = size_of(tensor.dtype);
  const std::int64_t* const strides = tensor.strides.data() + tensor.rank - 3;
  return {static_cast<char*>(tensor.data), tensor.rank == 4 ? tensor.strides[0] * size : 0, strides[0] * size,
          strides[1] * size};
}

/// For an optional LSE, which is [outer, head, row] or [head, row].
inline Strided strided_lse(const Tensor& lse) {
  if (!lse) return {};
  const std::int64_t* const strides = lse.strides.data() + lse.rank - 2;
  return {static_cast<char*>(lse.data), lse.rank == 3 ? lse.strides[0] * 4 : 0, strides[1] * 4,
          strides[0] * 4};
}

}  // namespace hotforge
