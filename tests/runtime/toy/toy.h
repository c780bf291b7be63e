// An operation whose kernels compile in milliseconds and are easy to tell apart, for the fake driver.
//
// Its configs are "family=toy tile=N wide=W", and the entry point is "toy_N". Sizes below kLargeToy have the
// tiles 1 to 4 as candidates, in that order, and the rest 3 and 4. Every tile from 1 to 9 is valid for any
// size, but 9 does not compile. `wide` is 0 unless pinned.
#pragma once

#include "framework/problem.h"
#include "hotforge/runtime.h"

namespace hotforge::testing {

inline constexpr int kLargeToy = 1 << 20;

struct ToyArgs {
  /// Chooses the bucket. A call with size 0 has nothing to do.
  int size = 1;
  /// Compiled in.
  int variant = 0;
  Tensor a;
  Tensor b;
};

struct ToyParams {
  /// It has kCounterBytes, and a byte for each unit of the bucket's size.
  std::byte* workspace;
  int size;
};

void toy(const ToyArgs& args, Stream stream, const CallOptions& options);
PlanFor<ToyArgs> prepare(const ToyArgs& args, const CallOptions& options);
std::shared_ptr<const Problem> toy_problem(const ToyArgs& args);

}  // namespace hotforge::testing
