// One call into NVRTC, which is loaded on first use.
#pragma once

#include <string>
#include <vector>

#include "jit/compiler.h"

namespace hotforge::jit {

/// All that NVRTC is given, and so all that a key hashes.
struct Invocation {
  std::string file_name;
  const char* text = nullptr;
  std::vector<const char*> header_names;
  std::vector<const char*> header_texts;
  /// The first is --gpu-architecture.
  std::vector<std::string> flags;
};

/// `cuda` is Options::cuda. Fills all but the report. If NVRTC rejects the program, the cubin is empty and
/// the log says why.
Compiled run_nvrtc(const Invocation& invocation, int cuda);

/// Takes a compile's log and NVRTC's version, for a kernel that is about to serve calls.
void warn_if_serialised(std::string_view compile_log, std::string_view version);

}  // namespace hotforge::jit
