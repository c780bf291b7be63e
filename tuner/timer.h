// Timing calls on the GPU, by graph replay.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "driver/stream.h"

namespace hotforge::tuner {

/// A call to time. `launch` is asynchronous and capturable, and takes which set of inputs to use.
struct Subject {
  int copies = 1;
  std::function<void(int copy)> launch;
};

struct TimerOptions {
  int samples = 5;
  /// The longest pause before a sample. After some tens of milliseconds of tensor work a GPU meets its power
  /// limit and slows.
  std::chrono::microseconds pause{100'000};
  /// The least that a replay takes, so that the cost of starting a graph does not count.
  double replay_us = 2000;
};

/// Microseconds for one call.
struct Timing {
  double median_us = 0;
  double min_us = 0;
  double max_us = 0;
  /// The median distance of a sample from the median.
  double deviation_us = 0;
};

/// A graph of calls that rotate over a subject's inputs, in whole turns, for at least `replay_us`.
class Replay {
 public:
  /// Runs the subject, to learn how many turns that takes.
  Replay(Stream stream, const Subject& subject, double replay_us);

  /// A warm replay and a timed one. Returns microseconds for one call.
  double sample();
  /// The best figure so far; the constructor takes the first.
  [[nodiscard]] double best_us() const { return best_us_; }
  /// How long one sample keeps the GPU busy.
  [[nodiscard]] double busy_us() const { return 2 * calls_ * best_us_; }

 private:
  void capture(const Subject& subject, int turns);

  Stream stream_;
  driver::Event start_;
  driver::Event stop_;
  std::optional<driver::Graph> graph_;
  int calls_ = 0;
  double best_us_ = 0;
};

/// The careful method: each sample follows a pause, and the replays take turns, so that drift hits all alike.
std::vector<Timing> time_carefully(std::span<Replay* const> replays, const TimerOptions& options = {});

/// The same for one subject, whose calls go to `stream`. That cannot be the default stream.
Timing time_carefully(Stream stream, const Subject& subject, const TimerOptions& options = {});

}  // namespace hotforge::tuner
