// Which of the NVRTCs installed compiles for a driver and a GPU.
#pragma once

#include <string_view>

#include "jit/nvrtc_library.h"

namespace hotforge::jit {

/// Takes what nvrtc_info() does, and throws as it does. The library is never unloaded.
const NvrtcLibrary& choose_nvrtc(int cuda, std::string_view target);

}  // namespace hotforge::jit
