#include "driver/tensor_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <optional>

#include "base/error.h"
#include "driver/api.h"

namespace hotforge::driver {
namespace {

static_assert(sizeof(cuuint64_t) == sizeof(std::uint64_t) && sizeof(CUtensorMap) == 128);

/// The driver numbers each of these settings 0 for none, then 1, 2, 3 for `smallest` and its doublings.
int doublings(int bytes, int smallest) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(bytes / smallest)));
}

static_assert(CU_TENSOR_MAP_SWIZZLE_32B == 1 && CU_TENSOR_MAP_SWIZZLE_128B == 3);
static_assert(CU_TENSOR_MAP_L2_PROMOTION_L2_64B == 1 && CU_TENSOR_MAP_L2_PROMOTION_L2_256B == 3);
static_assert(CU_TENSOR_MAP_DATA_TYPE_UINT16 == 1 && CU_TENSOR_MAP_DATA_TYPE_UINT32 == 2);

/// Drivers before CUDA 13.2 may set bit 85 for a strided tensor under 128 KiB, with which Blackwell's TMA
/// sometimes faults on memory past it. Hopper ignores the bit.
void mend(const TensorMapSpec& spec, CUtensorMap& map) {
  static const bool faulty = status().cuda < 13020;
  constexpr double kSmall = 128 << 10;
  // Dimensions times strides can pass 64 bits.
  double bytes = static_cast<double>(spec.dims[0]) * spec.element_bytes;
  for (int i = 1; i < spec.rank; ++i)
    bytes += static_cast<double>(spec.dims[i] - 1) * static_cast<double>(spec.byte_strides[i - 1]);
  if (faulty && bytes < kSmall) map.opaque[1] &= ~(cuuint64_t{1} << (85 - 64));
}

void ask_driver(const TensorMapSpec& spec, void* map) {
  static constexpr std::array<cuuint32_t, 5> kSteps{1, 1, 1, 1, 1};
  const CUresult result = cu().TensorMapEncodeTiled(
      static_cast<CUtensorMap*>(map), static_cast<CUtensorMapDataType>(doublings(spec.element_bytes, 2)),
      spec.rank, const_cast<void*>(spec.base), spec.dims.data(), spec.byte_strides.data(), spec.box.data(),
      kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      static_cast<CUtensorMapSwizzle>(doublings(spec.swizzle, 32)),
      static_cast<CUtensorMapL2promotion>(doublings(spec.l2_promotion, 64)),
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) [[likely]] {
    return mend(spec, *static_cast<CUtensorMap*>(map));
  }
  const auto first = [](const auto& values, int count) {
    return fmt::join(values.begin(), values.begin() + std::clamp(count, 0, static_cast<int>(values.size())),
                     ", ");
  };
  fail(result == CUDA_ERROR_INVALID_VALUE ? ErrorKind::invalid_argument : ErrorKind::cuda,
       "the driver refused a tensor map at {} with {}-byte elements, dims [{}], byte strides [{}], box [{}] "
       "and "
       "swizzle {}: {}; TMA needs an SM90 or later GPU, an address and strides that are multiples of 16 "
       "bytes, no "
       "empty dim, and a box of at most 256 a side whose rows fit the swizzle",
       spec.base, spec.element_bytes, first(spec.dims, spec.rank), first(spec.byte_strides, spec.rank - 1),
       first(spec.box, spec.rank), spec.swizzle, explain(result));
}

struct Recent {
  /// A thread that finds this set does without the slot, and so never waits.
  std::atomic<bool> taken;
  std::optional<TensorMapSpec> spec;
  std::array<std::byte, sizeof(CUtensorMap)> map;
};

constexpr int kSlotBits = 9;
constinit std::array<Recent, 1 << kSlotBits> recents{};

}  // namespace

// A server gives the same tensors at every step, a few for each layer, and encoding their maps again would be
// a third of a call's work before its launch.
void encode(const TensorMapSpec& spec, void* map) {
  const std::uint64_t mixed = (reinterpret_cast<std::uintptr_t>(spec.base) + spec.rank) * 0x9E3779B97F4A7C15;
  Recent& recent = recents[mixed >> (64 - kSlotBits)];
  if (recent.taken.exchange(true, std::memory_order_acquire)) return ask_driver(spec, map);
  const auto release = [](Recent* slot) { slot->taken.store(false, std::memory_order_release); };
  const std::unique_ptr<Recent, decltype(release)> held(&recent);
  if (recent.spec == spec) {
    std::memcpy(map, recent.map.data(), recent.map.size());
  } else {
    ask_driver(spec, map);
    recent.spec = spec;
    std::memcpy(recent.map.data(), map, recent.map.size());
  }
}

}  // namespace hotforge::driver
