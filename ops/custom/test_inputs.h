// The data on which the configs of a user's kernel are checked and timed.
#pragma once

#include "framework/problem.h"
#include "ops/custom/call.h"

namespace hotforge::custom {

/// The reference and the setup kernel are compiled with `defaults`, which without a reference gives the
/// answer.
std::unique_ptr<TestInputs> test_inputs_of(const Binding& binding, const Config& defaults,
                                           const TestSetup& setup);

/// Of all a call's tensors.
double bytes_of(const Binding& binding);

/// The values of a fill that is a permutation or offsets, for a range that has room for them.
std::vector<std::int64_t> ordered_values(Kernel::Fill::Kind kind, std::int64_t low, std::int64_t high,
                                         std::int64_t count, std::uint64_t seed);

}  // namespace hotforge::custom
