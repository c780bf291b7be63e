#include "templates/rig/rig.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/tensor.h"
#include "templates/rig/params.cuh"
#include "templates/source_writer.h"

namespace hotforge {
namespace {

constexpr std::size_t kGuardBytes = 4096;
constexpr std::uint8_t kPoison = 0xFF;

rig::Type type_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return rig::Type::f16;
    case DType::bf16: return rig::Type::bf16;
    case DType::f32: return rig::Type::f32;
    case DType::e4m3: return rig::Type::e4m3;
    case DType::u8: return rig::Type::byte;
    case DType::boolean: return rig::Type::bit;
    default: refuse("dtype is {}; random data is floating-point, uint8 or bool", to_string(dtype));
  }
}

std::size_t bytes_of(const Tensor& tensor) { return elements(tensor) * size_of(tensor.dtype); }

driver::Grid grid_for(std::int64_t threads) {
  const auto blocks = std::clamp<std::int64_t>(ceil_div<std::int64_t>(threads, rig::kThreads), 1, 2048);
  return {.blocks = {static_cast<unsigned>(blocks), 1, 1}, .threads = rig::kThreads};
}

}  // namespace

jit::Source Rig::source() {
  return SourceWriter("rig_compare", "hotforge::rig").finish("templates/rig/kernels.cuh");
}

Rig::Rig(const ExerciseSetup& setup) : stream_(setup.stream), setup_(setup), worst_(sizeof(u64)) {
  const driver::Module& module = setup.load(source());
  fill_ = module.kernel("rig_fill");
  compare_ = module.kernel("rig_compare");
}

Tensor Rig::allocate(DType dtype, const std::vector<std::int64_t>& shape, std::size_t guard_bytes) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.rank = static_cast<int>(shape.size());
  std::int64_t stride = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    tensor.shape.at(i) = shape[i];
    tensor.strides.at(i) = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(shape[i], 1), &stride) ||
        stride >> rig::kIndexBits != 0) {
      fail(ErrorKind::out_of_memory, "test data of shape [{}] cannot fit on a GPU", fmt::join(shape, ", "));
    }
  }
  const std::size_t bytes = bytes_of(tensor) + 2 * guard_bytes;
  expect_room(bytes);
  buffers_.emplace_back(bytes);
  bytes_ += bytes;
  tensor.data = buffers_.back().data() + guard_bytes;
  return tensor;
}

Tensor Rig::random(DType dtype, const std::vector<std::int64_t>& shape, float deviation, float mean) {
  const Tensor tensor = allocate(dtype, shape, 0);
  const rig::FillParams params{tensor.data,     type_of(dtype), elements(tensor),
                               buffers_.size(), deviation,      mean};
  fill_.launch(grid_for(params.count), stream_, &params);
  return tensor;
}

Tensor Rig::zeros(DType dtype, const std::vector<std::int64_t>& shape) {
  const Tensor tensor = allocate(dtype, shape, 0);
  driver::fill(tensor.data, 0, bytes_of(tensor), stream_);
  return tensor;
}

Tensor Rig::integers(const std::vector<int>& values, const std::vector<std::int64_t>& shape) {
  const Tensor tensor = allocate(DType::i32, shape, 0);
  driver::upload(tensor.data, values.data(), bytes_of(tensor), stream_);
  return tensor;
}

Tensor Rig::floats(const std::vector<float>& values, const std::vector<std::int64_t>& shape) {
  const Tensor tensor = allocate(DType::f32, shape, 0);
  driver::upload(tensor.data, values.data(), bytes_of(tensor), stream_);
  return tensor;
}

std::vector<float> Rig::download(const Tensor& tensor) const {
  std::vector<std::byte> bytes(bytes_of(tensor));
  driver::download(bytes.data(), tensor.data, bytes.size(), stream_);
  std::vector<float> values(elements(tensor));
  for (i64 i = 0; i < elements(tensor); ++i) values[i] = rig::read(bytes.data(), type_of(tensor.dtype), i);
  return values;
}

Tensor Rig::clone(const Tensor& tensor) {
  const Tensor copy = allocate(tensor.dtype, {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}, 0);
  driver::copy(copy.data, tensor.data, bytes_of(tensor), stream_);
  return copy;
}

Functor Rig::stand_in(const Functor& functor, std::int64_t spare) {
  Functor result = functor;
  for (const Functor::Field& field : functor.fields()) {
    if (!field.tensor) continue;
    const Tensor memory = zeros(field.dtype, {elements(field.tensor) + spare});
    field.writable ? result.bind_output(field.name, memory) : result.bind(field.name, memory);
  }
  return result;
}

Tensor Rig::output(DType dtype, const std::vector<std::int64_t>& shape) {
  const Tensor tensor = allocate(dtype, shape, kGuardBytes);
  poison(tensor);
  return tensor;
}

void Rig::poison(const Tensor& output) const {
  driver::fill(static_cast<std::byte*>(output.data) - kGuardBytes, kPoison,
               bytes_of(output) + 2 * kGuardBytes, stream_);
}

Verdict Rig::compare(std::string_view name, const Tensor& actual, const Tensor& expected,
                     Tolerance tolerance) const {
  const std::int64_t columns = actual.shape[actual.rank - 1];
  const rig::CompareParams params{actual.data,
                                  type_of(actual.dtype),
                                  static_cast<const float*>(expected.data),
                                  elements(actual) / std::max<std::int64_t>(columns, 1),
                                  columns,
                                  tolerance.relative,
                                  tolerance.of_row,
                                  tolerance.absolute,
                                  reinterpret_cast<u64*>(worst_.data())};
  driver::fill(worst_.data(), 0, worst_.size(), stream_);
  compare_.launch(grid_for(32 * params.rows), stream_, &params);
  u64 worst = 0;
  driver::download(&worst, worst_.data(), sizeof(worst), stream_);

  const auto error = bit_cast<float>(static_cast<u32>(worst >> rig::kIndexBits << (rig::kIndexBits - 32)));
  if (error > 1) {
    const auto index = static_cast<std::int64_t>(worst & ((u64{1} << rig::kIndexBits) - 1));
    std::vector<std::int64_t> place;
    place.reserve(actual.rank);
    for (int i = 0; i < actual.rank; ++i) place.push_back(index / actual.strides[i] % actual.shape[i]);
    const auto element = [&](const Tensor& tensor) {
      return download(
          {static_cast<const std::byte*>(tensor.data) + index * size_of(tensor.dtype), tensor.dtype, {1}})[0];
    };
    return {false, error,
            fmt::format("{}[{}] is {:.6g}, not {:.6g}", name, fmt::join(place, ", "), element(actual),
                        element(expected))};
  }

  const auto* const data = static_cast<const std::byte*>(actual.data);
  for (const std::byte* guard : {data - kGuardBytes, data + bytes_of(actual)}) {
    std::vector<std::uint8_t> bytes(kGuardBytes);
    driver::download(bytes.data(), guard, kGuardBytes, stream_);
    if (bytes != std::vector(kGuardBytes, kPoison)) {
      return {false, kInfinity,
              fmt::format("memory just {} {} was written", guard < data ? "before" : "after", name)};
    }
  }
  return {true, error, {}};
}

float unit_roundoff(DType dtype) {
  return dtype == DType::bf16 ? 0x1p-8F : dtype == DType::f16 ? 0x1p-11F : 0x1p-24F;
}

Verdict worse(Verdict a, Verdict b) {
  return !a.ok || (b.ok && a.error >= b.error) ? std::move(a) : std::move(b);
}

}  // namespace hotforge
