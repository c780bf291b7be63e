// One copy of NVRTC, loaded.
#pragma once

#include <nvrtc.h>

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "jit/toolkit.h"

namespace hotforge::jit {

class NvrtcLibrary {
 public:
  /// Null if the file does not load. Throws ErrorKind::unavailable if it is some other library.
  static std::unique_ptr<NvrtcLibrary> open(const std::filesystem::path& file);

  /// The whole version, as "12.6.20", which only a compile tells.
  [[nodiscard]] std::string release() const;

  /// Throws ErrorKind::unavailable on a failure.
  void check(nvrtcResult result, std::string_view log_text = {}) const;

  struct Output {
    decltype(&nvrtcGetPTXSize) size = nullptr;
    decltype(&nvrtcGetPTX) copy = nullptr;
  };
  std::string read(nvrtcProgram program, const Output& output) const;
  std::string read_text(nvrtcProgram program, const Output& output) const;

  NvrtcInfo info;
  /// Major and minor.
  std::pair<int, int> version;
  /// As Gpu::arch.
  std::vector<int> architectures;
  decltype(&nvrtcCreateProgram) create = nullptr;
  decltype(&nvrtcDestroyProgram) destroy = nullptr;
  decltype(&nvrtcCompileProgram) compile = nullptr;
  Output cubin, ptx, log;

 private:
  explicit NvrtcLibrary(void* handle);

  using Handle = std::unique_ptr<void, int (*)(void*)>;
  Handle builtins_;
  Handle handle_;
  decltype(&nvrtcGetErrorString) error_string_ = nullptr;
};

}  // namespace hotforge::jit
