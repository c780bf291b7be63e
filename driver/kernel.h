// Loading and launching kernels.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "driver/symbols.h"
#include "hotforge/tensor.h"

struct CUfunc_st;
struct CUmod_st;

namespace hotforge::driver {

class Context;

struct Grid {
  std::array<unsigned, 3> blocks{1, 1, 1};
  unsigned threads = 1;
  /// Blocks in a cluster, along x.
  unsigned cluster = 1;
  /// Lets the kernel start before the previous one on the stream ends, where the GPU can (SM90 and later).
  /// The kernel must then call ptx::wait_for_previous_kernel() before it touches global memory.
  bool programmatic = false;
  /// For blocks and clusters of more dimensions. `threads` and `cluster` are then their sizes along x.
  std::array<unsigned, 2> threads_yz{1, 1};
  std::array<unsigned, 2> cluster_yz{1, 1};
};

/// An entry point. Valid as long as its Module.
class Kernel {
 public:
  Kernel() = default;
  Kernel(CUfunc_st* handle, int shared_bytes, bool can_overlap)
      : handle_(handle), shared_bytes_(shared_bytes), can_overlap_(can_overlap) {}

  /// For one that takes a single parameter struct.
  void launch(const Grid& grid, Stream stream, const void* params) const {
    launch_with(grid, stream, &params);
  }
  /// `parameters` has the address of each one's value.
  void launch_with(const Grid& grid, Stream stream, const void* const* parameters) const;
  /// How many blocks of `threads` one SM holds at once.
  [[nodiscard]] int blocks_per_sm(int threads) const;

 private:
  CUfunc_st* handle_ = nullptr;
  int shared_bytes_ = 0;
  bool can_overlap_ = false;
};

/// A cubin loaded into the current context. Loading is safe during stream capture.
class Module {
 public:
  /// `compiler`, the version of NVRTC that made the cubin, is named if the driver refuses it. Only an
  /// emulated GPU needs `ptx`.
  explicit Module(std::string_view cubin, std::string_view compiler = {}, const std::string& ptx = {});
  ~Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  /// Finds an entry point and lets it use `shared_bytes` of dynamic shared memory.
  [[nodiscard]] Kernel kernel(const char* name, int shared_bytes = 0) const;
  [[nodiscard]] const Symbols& symbols() const { return symbols_; }

 private:
  Symbols symbols_;
  CUmod_st* handle_ = nullptr;
  const Context* context_ = nullptr;
};

}  // namespace hotforge::driver
