#include "driver/buffer.h"

#include <utility>

#include "base/error.h"
#include "driver/api.h"

namespace hotforge::driver {
namespace {

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

void check_allocation(CUresult result, const char* call, std::size_t bytes) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail(ErrorKind::out_of_memory,
         "GPU {} has {} MiB free, too little for {} MiB more; free some of its memory",
         Context::current().device, free_memory() >> 20, ((bytes - 1) >> 20) + 1);
  }
  check(result, call);
}

Buffer::Buffer(std::size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  const CallScope scope;
  context_ = &scope.context;
  CUdeviceptr pointer = 0;
  check_allocation(cu().MemAlloc(&pointer, bytes), "cuMemAlloc", bytes);
  data_ = reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

Buffer::~Buffer() {
  if (data_ != nullptr) release_in(*context_, [&] { cu().MemFree(address(data_)); });
}

Buffer::Buffer(Buffer&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      size_(std::exchange(other.size_, 0)),
      context_(other.context_) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  Buffer taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(size_, taken.size_);
  std::swap(context_, taken.context_);
  return *this;
}

void upload(void* device, const void* host, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const CallScope scope;
  HOTFORGE_CU(MemcpyHtoDAsync, address(device), host, bytes, stream);
  HOTFORGE_CU(StreamSynchronize, stream);
}

void download(void* host, const void* device, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const CallScope scope;
  HOTFORGE_CU(MemcpyDtoHAsync, host, address(device), bytes, stream);
  HOTFORGE_CU(StreamSynchronize, stream);
}

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const CallScope scope;
  HOTFORGE_CU(MemcpyDtoDAsync, address(to), address(from), bytes, stream);
}

void fill(void* device, std::uint8_t value, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const CallScope scope;
  HOTFORGE_CU(MemsetD8Async, address(device), value, bytes, stream);
}

std::size_t free_memory() {
  const CallScope scope;
  std::size_t free = 0;
  std::size_t total = 0;
  HOTFORGE_CU(MemGetInfo, &free, &total);
  return free;
}

}  // namespace hotforge::driver
