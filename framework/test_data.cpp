#include "framework/test_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/tensor.h"
#include "templates/test_data/params.cuh"

namespace hotforge {
namespace {

constexpr std::size_t kGuardBytes = 4096;
constexpr std::uint8_t kPoison = 0xFF;

test_data::Type type_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return test_data::Type::f16;
    case DType::bf16: return test_data::Type::bf16;
    case DType::f32: return test_data::Type::f32;
    case DType::e4m3: return test_data::Type::e4m3;
    case DType::i32: return test_data::Type::i32;
    case DType::u8: return test_data::Type::byte;
    case DType::boolean: return test_data::Type::bit;
    default: refuse("dtype is {}; test data is floating-point, int32, uint8 or bool", to_string(dtype));
  }
}

std::size_t bytes_of(const Tensor& tensor) { return elements(tensor) * size_of(tensor.dtype); }

}  // namespace

driver::Grid TestData::grid_for(std::int64_t threads) {
  const auto blocks = std::clamp<std::int64_t>(ceil_div<std::int64_t>(threads, test_data::kThreads), 1, 2048);
  return {.blocks = {static_cast<unsigned>(blocks), 1, 1}, .threads = test_data::kThreads};
}

jit::Source TestData::source() {
  return {"test_data_compare", "#include \"templates/test_data/kernels.cuh\"\n"};
}

TestData::TestData(TestSetup setup) : setup_(std::move(setup)), worst_(sizeof(u64)) {}

driver::Kernel TestData::kernel(const char* name) const {
  if (module_ == nullptr) module_ = &setup_.load(source());
  return module_->kernel(name);
}

int TestSetup::copies_for(double bytes) const {
  if (rotate_bytes == 0) return 1;
  return static_cast<int>(
      std::clamp(static_cast<double>(rotate_bytes) / std::max(bytes, 1.0) + 1, 2.0, 64.0));
}

void TestData::expect(std::string_view name, const Tensor& actual, const Tensor& expected,
                      Tolerance tolerance) {
  before_check([=, this] { poison(actual); });
  expect([=, this] { return compare(name, actual, expected, tolerance); });
}

void TestData::launch(const Launcher& launcher, int copy, std::byte* workspace) const {
  for (const auto& before : before_launch_) before(copy);
  launcher.launch(sets_[copy].get(), setup_.stream, workspace);
}

Verdict TestData::check(const Launcher& launcher, std::byte* workspace) const {
  for (const auto& before : before_) before();
  launch(launcher, 0, workspace);
  Verdict worst{.ok = true};
  for (const auto& after : after_) {
    Verdict verdict = after();
    if (!verdict.ok) return verdict;
    worst.error = std::max(worst.error, verdict.error);
  }
  return worst;
}

void TestSetup::expect_room(std::size_t bytes) const {
  if (bytes > max_bytes) {
    fail(ErrorKind::out_of_memory,
         "a search needs over {} MiB, and may take {} MiB of the GPU's free memory; free some, or tune with "
         "`hotforge prewarm`",
         bytes >> 20, max_bytes >> 20);
  }
}

Tensor TestData::allocate(DType dtype, const Shape& shape, std::size_t guard_bytes) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.rank = static_cast<int>(shape.size());
  std::int64_t stride = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    tensor.shape.at(i) = shape[i];
    tensor.strides.at(i) = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(shape[i], 1), &stride) ||
        stride >> test_data::kIndexBits != 0) {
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

Tensor TestData::random(DType dtype, const Shape& shape, float deviation, float mean) {
  const Tensor tensor = allocate(dtype, shape, 0);
  const test_data::FillParams params{tensor.data,     type_of(dtype), elements(tensor),
                                     buffers_.size(), deviation,      mean};
  kernel("test_data_fill").launch(grid_for(params.count), setup_.stream, &params);
  return tensor;
}

Tensor TestData::zeros(DType dtype, const Shape& shape) {
  const Tensor tensor = allocate(dtype, shape, 0);
  driver::fill(tensor.data, 0, bytes_of(tensor), setup_.stream);
  return tensor;
}

Tensor TestData::integers(const std::vector<int>& values, const Shape& shape) {
  const Tensor tensor = allocate(DType::i32, shape, 0);
  driver::upload(tensor.data, values.data(), bytes_of(tensor), setup_.stream);
  return tensor;
}

Tensor TestData::floats(const std::vector<float>& values, const Shape& shape) {
  const Tensor tensor = allocate(DType::f32, shape, 0);
  driver::upload(tensor.data, values.data(), bytes_of(tensor), setup_.stream);
  return tensor;
}

std::vector<float> TestData::download(const Tensor& tensor) const {
  std::vector<std::byte> bytes(bytes_of(tensor));
  driver::download(bytes.data(), tensor.data, bytes.size(), setup_.stream);
  std::vector<float> values(elements(tensor));
  for (i64 i = 0; i < elements(tensor); ++i)
    values[i] = test_data::read(bytes.data(), type_of(tensor.dtype), i);
  return values;
}

Tensor TestData::page_table(const std::vector<int>& pages, std::int64_t width) {
  const std::int64_t total = std::accumulate(pages.begin(), pages.end(), std::int64_t{0});
  expect_room(pages.size() * width * sizeof(int));
  const std::vector<int> order = shuffled(total);
  std::vector<int> table(pages.size() * width);
  auto next = order.begin();
  for (std::int64_t b = 0; b < std::ssize(pages); next += pages[b++])
    std::copy_n(next, pages[b], table.begin() + b * width);
  return integers(table, {std::ssize(pages), width});
}

Tensor TestData::clone(const Tensor& tensor) {
  const Tensor copy = allocate(tensor.dtype, shape_of(tensor), 0);
  driver::copy(copy.data, tensor.data, bytes_of(tensor), setup_.stream);
  return copy;
}

Functor TestData::stand_in(const Functor& functor, std::int64_t spare) {
  Functor result = functor;
  for (const Functor::Field& field : functor.fields()) {
    if (!field.tensor) continue;
    const Tensor memory = zeros(field.dtype, {elements(field.tensor) + spare});
    field.writable ? result.bind_output(field.name, memory) : result.bind(field.name, memory);
  }
  return result;
}

Tensor TestData::output(DType dtype, const Shape& shape) {
  const Tensor tensor = allocate(dtype, shape, kGuardBytes);
  poison(tensor);
  return tensor;
}

void TestData::poison(const Tensor& output) const {
  driver::fill(static_cast<std::byte*>(output.data) - kGuardBytes, kPoison,
               bytes_of(output) + 2 * kGuardBytes, setup_.stream);
}

Verdict TestData::compare(std::string_view name, const Tensor& actual, const Tensor& expected,
                          Tolerance tolerance) const {
  const std::int64_t columns = actual.shape[actual.rank - 1];
  const test_data::CompareParams params{actual.data,
                                        type_of(actual.dtype),
                                        static_cast<const float*>(expected.data),
                                        elements(actual) / std::max<std::int64_t>(columns, 1),
                                        columns,
                                        tolerance.relative,
                                        tolerance.of_row,
                                        tolerance.absolute,
                                        reinterpret_cast<u64*>(worst_.data())};
  driver::fill(worst_.data(), 0, worst_.size(), setup_.stream);
  kernel("test_data_compare").launch(grid_for(32 * params.rows), setup_.stream, &params);
  u64 worst = 0;
  driver::download(&worst, worst_.data(), sizeof(worst), setup_.stream);

  const float error = test_data::share_in(worst);
  if (error > 1) {
    const std::int64_t index = test_data::index_in(worst);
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
  const Verdict guards = check_guards(name, actual);
  return guards.ok ? Verdict{true, error, {}} : guards;
}

Verdict TestData::check_guards(std::string_view name, const Tensor& actual) const {
  const auto* const data = static_cast<const std::byte*>(actual.data);
  for (const std::byte* guard : {data - kGuardBytes, data + bytes_of(actual)}) {
    std::vector<std::uint8_t> bytes(kGuardBytes);
    driver::download(bytes.data(), guard, kGuardBytes, setup_.stream);
    if (bytes != std::vector(kGuardBytes, kPoison)) {
      return {false, kInfinity,
              fmt::format("memory just {} {} was written", guard < data ? "before" : "after", name)};
    }
  }
  return {.ok = true};
}

float unit_roundoff(DType dtype) {
  if (dtype == DType::e4m3) return 0x1p-4F;
  return dtype == DType::bf16 ? 0x1p-8F : dtype == DType::f16 ? 0x1p-11F : 0x1p-24F;
}

Shape shape_of(const Tensor& tensor) { return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}; }

std::vector<int> offsets_of(const std::vector<int>& lengths) {
  std::vector<int> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

std::vector<int> shuffled(std::size_t count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  std::shuffle(values.begin(), values.end(), std::mt19937(count));
  return values;
}

}  // namespace hotforge
