// The problem of a call, as the runtime sees it.
#pragma once

#include "ops/attention/operation.h"
#include "ops/fp4_gemv/operation.h"
#include "ops/fp8_index/operation.h"

namespace hotforge {

inline const Operation& operation_named(std::string_view name) {
  return **std::ranges::find(operations(), name, &Operation::name);
}

inline auto erased_problem(const AttentionArgs& args) { return attention::kOperation.problem(&args); }
inline auto erased_problem(const Fp4GemvArgs& args) { return gemv::kOperation.problem(&args); }
inline auto erased_problem(const Fp8IndexArgs& args) { return indexer::kOperation.problem(&args); }

}  // namespace hotforge
