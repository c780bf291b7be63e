// The facts about a GPU that choose and shape kernels.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace hotforge {

inline constexpr int kMaxClusterBlocks = 16;

struct Gpu {
  /// As the driver names it: "NVIDIA H100 80GB HBM3".
  std::string model;
  /// Compute capability, as 10 * major + minor.
  int arch = 0;
  int sms = 0;
  /// The most shared memory that one block may opt in to.
  int shared_bytes = 0;
  /// The newest CUDA that its driver supports, as 1000 * major + 10 * minor; 0 for a named target.
  int cuda = 0;
  /// The most blocks in a cluster, on SM90 and later. A green context may have less, and fewer `sms`.
  int cluster_blocks = kMaxClusterBlocks;
  /// Under HOTFORGE_EMULATE, a newer GPU stands in for this one, and its driver compiles this one's PTX.
  bool emulated = false;

  /// NVRTC's name for the architecture, with its specific features where kernels use them: "sm_90a".
  [[nodiscard]] std::string target() const;
  /// Each block also takes 1 KB of its SM's shared memory for the system.
  [[nodiscard]] int blocks_that_fit(int block_shared_bytes) const {
    return (shared_bytes + 1024) / (block_shared_bytes + 1024);
  }
};

struct NamedGpu {
  std::string_view name;
  Gpu gpu;
};

/// The GPUs that can be compiled for without being present.
std::span<const NamedGpu> known_gpus();

/// Looks up a name such as "h100", in any letter case.
const Gpu& known_gpu(std::string_view name);

/// The known GPU of that name, as `real` emulates it. Refuses one whose PTX `real` cannot run.
Gpu emulate(std::string_view name, const Gpu& real);

}  // namespace hotforge
