// The parts of the CUDA toolkit that are found at run time.
#pragma once

#include <string>
#include <string_view>

namespace hotforge::jit {

struct NvrtcInfo {
  std::string path;
  /// "13.0"
  std::string version;
};

/// Loads the NVRTC that compiles for this Gpu::cuda and Gpu::target(), or for any. Throws
/// ErrorKind::unavailable, saying where it looked and what to install.
NvrtcInfo nvrtc_info(int cuda = 0, std::string_view target = {});

/// Adds a folder to the search for NVRTC, such as the one that a parent process uses. Loads nothing.
void hint_nvrtc_folder(const std::string& folder);

/// A cubin's SASS, from nvdisasm on PATH or in CUDA_HOME. Throws ErrorKind::unavailable without one.
std::string disassemble(std::string_view cubin);

}  // namespace hotforge::jit
