// The texts of a user's kernel: its source, and all that it includes.
#pragma once

#include "hotforge/kernel.h"
#include "jit/source.h"

namespace hotforge::custom {

inline constexpr std::size_t kMaxSourceBytes = std::size_t{4} << 20;
inline constexpr std::size_t kMaxHeaders = 256;

/// Leaves the spec with its source, exactly the headers that this reaches, each under the name by which it is
/// included, and no path. Doing it again changes nothing. An #include in a dead #if counts too.
void gather_includes(Kernel::Spec& spec);

/// For such a spec: the source and then its headers, with the user's own file names and line numbers. An
/// #include that was not found is an #error, so that NVRTC reads nothing that a key does not cover.
std::vector<jit::Header> headers_of(const Kernel::Spec& spec);

}  // namespace hotforge::custom
