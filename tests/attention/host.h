// What the host tests share: device code's view of a case, and tensors with no contents.
#pragma once

#include <gmock/gmock.h>

#include "tests/attention/harness/instance.h"
#include "tests/support/host.h"

namespace hotforge::testing {

/// What a kernel would be given, over host memory.
inline attention::AttentionParams params_of(const AttentionArgs& args) {
  attention::AttentionParams params{};
  attention::fill_params(attention::kOperation.check(args), params);
  return params;
}

}  // namespace hotforge::testing
