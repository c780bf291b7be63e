// The fixture and helpers of tests that need a GPU.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "base/gpu.h"
#include "hotforge/tensor.h"

namespace hotforge::testing {

/// Skips where there is no GPU.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override;
};

/// The GPU that the tests run on.
const Gpu& current_gpu();
/// Whether a block may have as much shared memory as on an A100. On an L40S it has 99 KB.
inline bool has_large_shared_memory() { return current_gpu().shared_bytes >= 160 << 10; }

/// Returns what went wrong, or nothing. The stream is the job's own.
using Job = std::function<std::string(Stream)>;

/// Runs jobs on all cores, as compiling and the fp64 reference take far longer than the kernels do.
/// Each complaint or exception fails the test; so does an empty list.
void run_jobs(const std::vector<Job>& jobs);

/// Runs the jobs that a test has queued when its body ends. A test that queued none fails, unless it says
/// that it checks by itself.
class JobsTest : public GpuTest {
 protected:
  void TearDown() override;

  std::vector<Job> jobs_;
  bool checks_by_itself_ = false;
  bool one_at_a_time_ = false;
};

}  // namespace hotforge::testing
