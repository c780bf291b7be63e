#include "tests/support/arena.h"

#include <algorithm>
#include <stdexcept>

#include "templates/common/numeric.cuh"

namespace hotforge::testing {
namespace {

template <class Use>
auto with_element(const Tensor& tensor, std::int64_t index, Use use) {
  switch (tensor.dtype) {
    case DType::f16: return use(static_cast<Half*>(tensor.data)[index]);
    case DType::bf16: return use(static_cast<BFloat16*>(tensor.data)[index]);
    case DType::f32: return use(static_cast<float*>(tensor.data)[index]);
    case DType::e4m3: return use(static_cast<E4M3*>(tensor.data)[index]);
    case DType::i32:
    case DType::u32: return use(static_cast<int*>(tensor.data)[index]);
    case DType::i64: return use(static_cast<i64*>(tensor.data)[index]);
    default: return use(static_cast<u8*>(tensor.data)[index]);
  }
}

}  // namespace

double read(const Tensor& tensor, std::int64_t index) {
  return with_element(tensor, index, [](const auto& element) { return static_cast<double>(element); });
}

void write(const Tensor& tensor, std::int64_t index, double value) {
  with_element(tensor, index, [&]<class T>(T& element) { element = static_cast<T>(value); });
}

double rounded(DType dtype, double value) {
  float storage = 0;
  Tensor element;
  element.data = &storage;
  element.dtype = dtype;
  write(element, 0, value);
  return read(element, 0);
}

Tensor Arena::allocate(DType dtype, const std::vector<std::int64_t>& shape) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.rank = static_cast<int>(shape.size());
  std::int64_t count = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    tensor.shape.at(i) = shape[i];
    tensor.strides.at(i) = count;
    count *= shape[i];
  }
  const std::size_t bytes = count * size_of(dtype);
  blocks_.push_back({std::vector<Chunk>(bytes / sizeof(Chunk) + 1), bytes});
  tensor.data = blocks_.back().chunks.data();
  return tensor;
}

Tensor Arena::integers(const std::vector<int>& values) {
  const Tensor tensor = allocate(DType::i32, {static_cast<std::int64_t>(values.size())});
  std::copy(values.begin(), values.end(), static_cast<int*>(tensor.data));
  return tensor;
}

Mirror::Mirror(Arena& arena, Stream stream) : arena_(arena), stream_(stream) {
  for (const Arena::Block& block : arena.blocks_) {
    buffers_.emplace_back(block.bytes);
    driver::upload(buffers_.back().data(), block.chunks.data(), block.bytes, stream);
  }
}

std::size_t Mirror::block_of(const Tensor& host) const {
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    const auto& chunks = arena_.blocks_[i].chunks;
    if (host.data >= chunks.data() && host.data < chunks.data() + chunks.size()) return i;
  }
  throw std::logic_error("the tensor is not in the arena");
}

Tensor Mirror::operator()(const Tensor& host) const {
  if (!host) return host;
  const std::size_t i = block_of(host);
  const auto* const start = reinterpret_cast<const std::byte*>(arena_.blocks_[i].chunks.data());
  Tensor device = host;
  device.data = buffers_[i].size() == 0
                    ? nullptr
                    : buffers_[i].data() + (static_cast<const std::byte*>(host.data) - start);
  return device;
}

Functor Mirror::operator()(const Functor& host) const {
  Functor device = host;
  for (const Functor::Field& field : host.fields()) {
    if (!field.tensor) continue;
    field.writable ? device.bind_output(field.name, (*this)(field.tensor))
                   : device.bind(field.name, (*this)(field.tensor));
  }
  return device;
}

void Mirror::upload(const Tensor& host) const {
  if (!host) return;
  const std::size_t i = block_of(host);
  driver::upload(buffers_[i].data(), arena_.blocks_[i].chunks.data(), buffers_[i].size(), stream_);
}

void Mirror::download(const Tensor& host) const {
  if (!host) return;
  const std::size_t i = block_of(host);
  driver::download(arena_.blocks_[i].chunks.data(), buffers_[i].data(), buffers_[i].size(), stream_);
}

}  // namespace hotforge::testing
