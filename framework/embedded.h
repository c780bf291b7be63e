// The device headers, as they were when the library was built.
#pragma once

#include "jit/source.h"

namespace hotforge {

/// Every .cuh file under templates/.
std::vector<jit::Header> embedded_templates();

}  // namespace hotforge
