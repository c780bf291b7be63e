#include "framework/family.h"

#include <fmt/core.h>

namespace hotforge {

std::string Architectures::obstacle(const Gpu& gpu) const {
  if (gpu.arch == least || (and_later && gpu.arch > least)) return {};
  return fmt::format("{} needs SM{}{}, and this GPU is SM{}", feature, least, and_later ? " or later" : "",
                     gpu.arch);
}

std::string shared_memory_flaw(const Gpu& gpu, int bytes, int blocks) {
  if (gpu.blocks_that_fit(bytes) >= blocks) return {};
  return fmt::format("it needs {}{} bytes of shared memory, and there are {}",
                     blocks == 1 ? "" : fmt::format("{} x ", blocks), bytes, gpu.shared_bytes);
}

std::string register_flaw(int needed, int available) {
  if (needed <= available) return {};
  return fmt::format("it needs about {} registers a thread, and there are {}", needed, available);
}

}  // namespace hotforge
