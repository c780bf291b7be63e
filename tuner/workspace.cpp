#include "tuner/workspace.h"

#include <fmt/core.h>

namespace hotforge::tuner {

TestWorkspace::TestWorkspace(std::size_t bytes, Stream stream) : buffer_(bytes), stream_(stream) { clean(); }

void TestWorkspace::clean() const {
  if (buffer_.size() == 0) return;
  driver::fill(data(), 0, kCounterBytes, stream_);
  driver::fill(data() + kCounterBytes, 0xFF, buffer_.size() - kCounterBytes, stream_);
}

Verdict TestWorkspace::check(const TestInputs& inputs, const Launcher& launcher) const {
  clean();
  Verdict verdict = inputs.check(launcher, data());
  if (!verdict.ok || launcher.workspace_bytes() == 0) return verdict;

  std::string counters(kCounterBytes, '\0');
  driver::download(counters.data(), data(), counters.size(), stream_);
  if (const std::size_t set = counters.find_first_not_of('\0'); set != std::string::npos) {
    verdict.ok = false;
    verdict.detail = fmt::format("it leaves byte {} of the workspace's counters set", set);
  }
  return verdict;
}

}  // namespace hotforge::tuner
