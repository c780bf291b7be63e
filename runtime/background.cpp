#include "runtime/background.h"

#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

namespace hotforge::detail {
namespace {

using Clock = std::chrono::steady_clock;

class Background {
 public:
  /// Never destroyed: the driver may call back while it shuts down.
  static Background& get() {
    static auto* const background = new Background;
    return *background;
  }

  void add(Clock::time_point due, std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.emplace(due, std::move(job));
    changed_.notify_all();
    if (running_ || exiting_) return;
    try {
      std::thread([this] { run(); }).detach();
      running_ = true;
    } catch (const std::system_error&) {
      // The next job tries again.
    }
  }

 private:
  // This is registered after the driver has started, so it runs before the driver's own handler.
  Background() {
    std::atexit([] { get().stop(); });
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (!jobs_.empty() && !exiting_) {
      if (const Clock::time_point due = jobs_.begin()->first; due > Clock::now()) {
        changed_.wait_until(lock, due);
        continue;
      }
      auto job = jobs_.extract(jobs_.begin());
      lock.unlock();
      job.mapped()();
      job = {};
      lock.lock();
    }
    running_ = false;
    changed_.notify_all();
  }

  void stop() {
    // The child of a fork has no thread to wait for.
    if (getpid() != process_) return;
    std::unique_lock lock(mutex_);
    exiting_ = true;
    changed_.notify_all();
    // wait() would need GCC 12's libstdc++ at run time, which RHEL 9 and Amazon Linux 2023 lack.
    changed_.wait_until(lock, Clock::time_point::max(), [&] { return !running_; });
  }

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Clock::time_point, std::function<void()>> jobs_;
  bool running_ = false;
  bool exiting_ = false;
};

}  // namespace

void run_later(std::chrono::milliseconds delay, std::function<void()> job) noexcept {
  Background::get().add(Clock::now() + delay, std::move(job));
}

}  // namespace hotforge::detail
