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
  std::vector<std::string> flags;
};

/// Fills all but the report. If NVRTC rejects the program, the cubin is empty and the log says why.
Compiled run_nvrtc(const Invocation& invocation, int cuda);

}  // namespace hotforge::jit
