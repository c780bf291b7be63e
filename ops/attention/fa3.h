// What the FA3 family's two files share.
#pragma once

#include "ops/attention/operation.h"
#include "templates/attention/sm90/layout.cuh"

namespace hotforge::attention::fa3 {

constexpr const char* kCombineEntry = "attention_fa3_combine";

/// The swizzle repeats after so many keys, so TMA copies take multiples of it and other pages are gathered.
constexpr int kLeastBox = 8;

/// For a config whose values are allowed.
Settings settings_of(const Config& config);
Layout layout_of(const AttentionProblem& problem, const Settings& settings);
/// About how many registers a consumer has left for early exponentials; negative if its tiles do not fit.
int spare_registers(const AttentionProblem& problem, const Settings& settings);

std::vector<Config> candidates(const AttentionProblem& problem, const Gpu& gpu, const Config& pins);
Launch<Call> load(const AttentionProblem& problem, const Gpu& gpu, const Config& config,
                  const driver::Module& module);

}  // namespace hotforge::attention::fa3
