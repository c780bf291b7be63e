// Launching one of a user's __global__ functions.
#pragma once

#include "framework/problem.h"
#include "ops/custom/call.h"

namespace hotforge::custom {

/// `module` is that of source_of() for the same binding and role. The launcher's arguments are a Call.
std::unique_ptr<Launcher> launcher_of(const Binding& binding, Role role, const Gpu& gpu,
                                      const driver::Module& module);

}  // namespace hotforge::custom
