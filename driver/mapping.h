// Device memory that can be given back at any moment.
#pragma once

#include <cstddef>

#include "driver/buffer.h"

namespace hotforge::driver {

/// Freeing a Buffer waits until the GPU is idle, and holds up every other thread's launches meanwhile.
/// Freeing this does neither, so no queued work may use it then. It takes whole pages of the device, of 2 MiB
/// or so.
class Mapping {
 public:
  /// On the current context's device. Safe during stream capture. Throws ErrorKind::out_of_memory.
  explicit Mapping(std::size_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  /// Stands in on devices that cannot map memory, as some virtual GPUs cannot.
  Buffer plain_;
};

}  // namespace hotforge::driver
