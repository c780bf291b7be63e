#include "tests/support/gpu.h"

#include <atomic>
#include <thread>

#include "driver/context.h"
#include "driver/stream.h"

namespace hotforge::testing {

void GpuTest::SetUp() {
  if (driver::device_count() == 0) GTEST_SKIP() << "there is no GPU";
  // Buffers and streams belong to the current context.
  static const driver::ContextScope scope(driver::Context::current());
}

const Gpu& current_gpu() { return driver::Context::current().gpu; }

void run_jobs(const std::vector<Job>& jobs) {
  ASSERT_FALSE(jobs.empty());
  // One fault fails every later call, and their messages would bury it.
  constexpr int kMostFailures = 12;
  std::atomic<std::size_t> next = 0;
  std::atomic<int> failures = 0;
  const auto work = [&] {
    const driver::ContextScope scope(driver::Context::current());
    const driver::OwnedStream stream;
    for (std::size_t i = next++; i < jobs.size() && failures < kMostFailures; i = next++) {
      std::string complaint;
      try {
        complaint = jobs[i](stream.get());
      } catch (const std::exception& error) {
        complaint = error.what();
      }
      if (complaint.empty()) continue;
      ++failures;
      ADD_FAILURE() << "job " << i << ": " << complaint;
    }
  };
  driver::synchronize();
  std::vector<std::jthread> threads;
  while (threads.size() < std::min<std::size_t>(std::thread::hardware_concurrency(), jobs.size()))
    threads.emplace_back(work);
}

void JobsTest::TearDown() {
  if (jobs_.empty() && (checks_by_itself_ || IsSkipped())) return;
  if (jobs_.empty() || !one_at_a_time_) return run_jobs(jobs_);
  for (const Job& job : jobs_) run_jobs({job});
}

}  // namespace hotforge::testing
