// Runs fp4_gemv cases on a GPU, against the fp64 reference.
#pragma once

#include <fmt/core.h>

#include "tests/fp4_gemv/harness/instance.h"
#include "tests/support/gpu.h"
#include "tests/support/problems.h"

namespace hotforge::testing {

using Change = std::function<void(GemvInstance&)>;
/// What is wrong with a result, or nothing.
using Answer = std::function<std::string(GemvInstance&)>;

/// Queues jobs, and runs them together when the test ends.
class GemvTest : public JobsTest {
 protected:
  void with_pins(const GemvCase& c, const std::string& pins, const Change& change = {},
                 const Answer& answer = {}) {
    jobs_.emplace_back([=](Stream stream) {
      GemvInstance instance(c);
      if (change) change(instance);
      instance.run(Config(pins), stream);
      const std::string complaint = answer ? answer(instance) : instance.check();
      if (complaint.empty()) return std::string();
      return fmt::format("{}; in {} {} x {} x {}, padding {}, with {}", complaint, to_string(c.dtype), c.m,
                         c.n, c.k, c.padding, pins);
    });
  }

  void on_each_candidate(const GemvCase& c, const Change& change = {}, const Answer& answer = {}) {
    GemvInstance instance(c);
    if (change) change(instance);
    for (const Config& config : erased_problem(instance.args)->select(current_gpu(), {}).candidates)
      with_pins(c, config.text(), change, answer);
  }

  /// Each of the places where results are finished.
  void on_each_ending(const GemvCase& c, const Change& change = {}, const Answer& answer = {}) {
    const char* const split = has_large_shared_memory() ? "family=mma splits=2" : "family=mma splits=3";
    for (const char* pins : {"family=warp", "family=mma", split}) with_pins(c, pins, change, answer);
    // The GEMM families take only aligned rows.
    if (c.padding % 16 != 0) return;
    for (const std::string& family : gemm_families()) {
      for (const int splits : {1, 3})
        with_pins(c, fmt::format("family={} splits={}", family, splits), change, answer);
    }
  }

  static std::vector<std::string> gemm_families() {
    if (current_gpu().arch == 90) return {"wgmma", "tiled"};
    return {"tiled"};
  }
};

}  // namespace hotforge::testing
