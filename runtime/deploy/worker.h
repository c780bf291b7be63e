// Tuning in a child process, which a faulting or hanging candidate may ruin.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "runtime/deploy/needs.h"

namespace hotforge::deploy {

using Clock = std::chrono::steady_clock;

/// How often a waiting caller hears of progress.
inline constexpr std::chrono::milliseconds kTick{100};

/// local_gpu(), run in a child process, as a process that has started the driver cannot hand it to a fork.
/// Fills what Environment::offer() reads.
std::optional<LocalGpu> ask_for_local_gpu(int device, const PrewarmOptions& options);

class Child;

/// Starts its process on first use, and another whenever one is lost.
class Worker {
 public:
  Worker(Environment& environment, const PrewarmOptions& options);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Searches under the environment's pins of the moment. `tick` is given the search's step, in words. If it
  /// throws, the search stops and can be resumed.
  Search tune(const workload::Case& item, Clock::time_point deadline,
              const std::function<void(const std::string&)>& tick);

  /// Kernels that the processes compiled.
  [[nodiscard]] int compiles() const { return compiles_; }

 private:
  struct Attempt;
  void follow(Attempt& attempt, Clock::time_point deadline,
              const std::function<void(const std::string&)>& tick);
  void stop(const Attempt& attempt, cache::Trial::Status verdict, const std::string& why);

  Environment& environment_;
  const PrewarmOptions& options_;
  std::unique_ptr<Child> child_;
  int compiles_ = 0;
};

}  // namespace hotforge::deploy
