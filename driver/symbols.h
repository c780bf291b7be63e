// What a cubin defines, read on the host. Asking the device would wait for it, which a first call must not.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace hotforge::driver {

struct Symbols {
  /// As Module::kernel() takes them: mangled, unless they are extern "C".
  std::vector<std::string> entry_points;
  /// The first bytes of each __device__ variable that has an initialiser other than zeros.
  std::map<std::string, std::string, std::less<>> variables;
};

/// Leaves out whatever does not lie within the cubin.
Symbols read_symbols(std::string_view cubin);

}  // namespace hotforge::driver
