// Loading and launching kernels.
#pragma once

#include <array>
#include <string_view>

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
};

/// An entry point that takes one parameter struct. Valid as long as its Module.
class Kernel {
 public:
  Kernel() = default;
  Kernel(CUfunc_st* handle, int shared_bytes, bool can_overlap)
      : handle_(handle), shared_bytes_(shared_bytes), can_overlap_(can_overlap) {}

  void launch(const Grid& grid, Stream stream, const void* params) const;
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
  /// `compiler`, the version of NVRTC that made the cubin, is named if the driver refuses it.
  explicit Module(std::string_view cubin, std::string_view compiler = {});
  ~Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  /// Finds an entry point and lets it use `shared_bytes` of dynamic shared memory.
  [[nodiscard]] Kernel kernel(const char* name, int shared_bytes = 0) const;

 private:
  CUmod_st* handle_ = nullptr;
  const Context* context_ = nullptr;
};

}  // namespace hotforge::driver
