// A workspace for checking and timing, which also tests that launchers keep their contract.
#pragma once

#include "driver/buffer.h"
#include "framework/problem.h"

namespace hotforge::tuner {

class TestWorkspace {
 public:
  /// `bytes` is the most that any of its launchers needs. It starts clean.
  TestWorkspace(std::size_t bytes, Stream stream);

  [[nodiscard]] std::byte* data() const { return buffer_.data(); }
  /// Zeroes the counters, and fills the scratch with NaNs, since no launch may count on what is there.
  void clean() const;
  /// TestInputs::check() on a clean workspace. A launcher that leaves a counter set fails too.
  [[nodiscard]] Verdict check(const TestInputs& inputs, const Launcher& launcher) const;

 private:
  driver::Buffer buffer_;
  Stream stream_;
};

}  // namespace hotforge::tuner
