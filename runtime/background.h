// Clean-up that no caller is there to do.
#pragma once

#include <chrono>
#include <functional>

namespace hotforge::detail {

/// Runs `job`, and destroys it, on a thread that exists only while there are jobs. This never waits for a job
/// and never calls CUDA, so the driver's callbacks may use it. Jobs are dropped once the process starts to
/// exit.
void run_later(std::chrono::milliseconds delay, std::function<void()> job) noexcept;

}  // namespace hotforge::detail
