// The program that specialises a user's kernel. The compiler evaluates the launch's terms, and leaves their
// values in the binary, so that running it needs no compiler.
#pragma once

#include "ops/custom/call.h"

namespace hotforge::custom {

/// The __device__ array of the terms' values. A 1 comes first, as a cubin does not hold an array of zeros.
inline constexpr std::string_view kTermsSymbol = "hotforge_launch";

struct LaunchTerm {
  /// "block[0]"
  std::string label;
  std::string text;
  int least = 1;
  int most = INT32_MAX;
};

/// For each of three axes: the block, the cluster, and the grid's `per` and `times`. Then the shared bytes.
/// Then each descriptor's: a box and a swizzle, or the members of QTmaOptions.
std::vector<LaunchTerm> terms_of(const Definition& definition, Role role);

/// Whether the function gets a descriptor for the parameter, in place of its address.
inline bool takes_descriptor(Role role, const Parameter& p) {
  return role == Role::kernel && p.has_descriptor();
}

jit::Source source_of(const Binding& binding, const Config& config, Role role);

}  // namespace hotforge::custom
