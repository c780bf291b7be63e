// Masks for tests, each with a plain statement of its meaning that shares no code with the kernels.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "hotforge/mask.h"
#include "templates/attention/common/mask.cuh"
#include "tests/support/arena.h"

namespace hotforge::testing {

using attention::Position;

struct MaskOracle {
  /// Its tensors are on the host.
  Mask mask;
  std::function<bool(const Position&)> visible = [](const Position&) { return true; };
  std::function<double(const Position&, double)> score = [](const Position&, double value) { return value; };
  /// Keys before this one, for a sequence whose first query is at the position, may hold garbage.
  std::function<int(int batch, int position)> first_key = [](int, int) { return 0; };
};

struct MaskSetting {
  Arena& arena;
  std::mt19937& random;
  int batch;
  int heads;
  int max_queries;
  int max_keys;
};

struct TestMask {
  std::string name = "none";
  std::function<MaskOracle(const MaskSetting&)> make = [](const MaskSetting&) { return MaskOracle(); };
};

TestMask causal();
TestMask window(int left, int right);
TestMask chunked(int size);
/// Chunks that are counted from a random key of each sequence.
TestMask shifted_chunks(int size);
/// Random padding on both sides.
TestMask padded();
/// Three random spans a sequence, which may be empty or overlap.
TestMask spans();
/// Random values of a float dtype, some of them -infinity, or random booleans.
TestMask materialized(DType dtype, bool each_head);
TestMask alibi(bool each_sequence);
/// A functor that changes scores and hides keys, by head too, with no classifier.
TestMask stripes();
/// The example functors. They need at least as many keys as queries, and the tree at most 64 queries.
TestMask packed_documents();
TestMask prefix_lm();
TestMask speculative_tree();

TestMask operator&(const TestMask& a, const TestMask& b);
TestMask operator|(const TestMask& a, const TestMask& b);

}  // namespace hotforge::testing
