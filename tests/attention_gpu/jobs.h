// Running a case on each kernel family, or on each candidate config.
#pragma once

#include <string>
#include <vector>

#include "tests/attention/harness/instance.h"
#include "tests/support/gpu.h"

namespace hotforge::testing {

/// A further check of a finished case: what is wrong, or nothing.
using Answer = std::function<std::string(const Instance&)>;

/// A way to run a case, which ends with the results on the host.
using Runner = std::function<void(Instance&, const Config&, Stream)>;

/// The configs of every family that should take the case on this GPU: all candidates, or each family's first.
/// Throws if one of them refuses it.
std::vector<Config> configs_for(const Instance& instance, bool all_candidates);

/// Runs the case with the config, and checks it against fp64 and the answer.
std::string run_and_check(Instance& instance, const Config& config, Stream stream, const Answer& answer = {},
                          const Runner& run = &Instance::run);

class AttentionGpuTest : public JobsTest {
 protected:
  /// These queue work that runs, in parallel, when the test's body ends.
  void on_each_family(const Case& c, const Answer& answer = {}) { queue(c, false, answer); }
  void on_each_candidate(const Case& c, const Answer& answer = {}) { queue(c, true, answer); }
  /// Or only on the family `only`.
  void on_each_family_by(const Runner& run, const Case& c, const Answer& answer = {},
                         std::string_view only = {});
  void with_pins(const Case& c, const std::string& pins, const Answer& answer = {});

 private:
  void queue(const Case& c, bool all_candidates, const Answer& answer);
};

}  // namespace hotforge::testing
