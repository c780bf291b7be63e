#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace hotforge {
namespace {

// A compile takes some hundreds of megabytes, and a container may see far more cores than it has memory for.
constexpr int kMostThreads = 32;

}  // namespace

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::min(CPU_COUNT(&cores), kMostThreads)
                                                         : kMostThreads;
}

void parallel_for(std::size_t count, const std::function<void(std::size_t)>& job, int threads) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const auto work = [&] {
    try {
      for (std::size_t i = next++; i < count && !failed; i = next++) job(i);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  const std::size_t workers = std::min<std::size_t>(count, threads > 0 ? threads : usable_cores());
  {
    std::vector<std::jthread> others;
    while (others.size() + 1 < workers) others.emplace_back(work);
    work();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace hotforge
