#include "tuner/timer.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "base/error.h"

namespace hotforge::tuner {
namespace {

/// Bounds the graph of a subject that launches next to nothing.
constexpr int kMaxCalls = 4096;
/// A pause is so many times as long as the sample that follows it.
constexpr double kRestFactor = 5;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Timing summarise(std::vector<double> samples) {
  const auto [least, most] = std::minmax_element(samples.begin(), samples.end());
  Timing timing{.median_us = median(samples), .min_us = *least, .max_us = *most};
  for (double& sample : samples) sample = std::abs(sample - timing.median_us);
  timing.deviation_us = median(samples);
  return timing;
}

}  // namespace

Replay::Replay(Stream stream, const Subject& subject, double replay_us) : stream_(stream) {
  const int max_turns = std::max(1, kMaxCalls / subject.copies);
  // A short graph's time is partly that of starting it, so the first estimate of the turns can fall short.
  for (int turns = 1;;) {
    capture(subject, turns);
    const double turn_us = sample() * subject.copies;
    if (turns * turn_us >= replay_us || turns == max_turns) return;
    turns =
        static_cast<int>(std::min<double>(max_turns, std::ceil(1.05 * replay_us / std::max(turn_us, 0.001))));
  }
}

void Replay::capture(const Subject& subject, int turns) {
  calls_ = turns * subject.copies;
  best_us_ = INFINITY;
  graph_.emplace(stream_, [&] {
    for (int call = 0; call < calls_; ++call) subject.launch(call % subject.copies);
  });
}

double Replay::sample() {
  // The timed replay is queued while the warm one runs, so the host's delays fall outside the events.
  graph_->launch(stream_);
  start_.record(stream_);
  graph_->launch(stream_);
  stop_.record(stream_);
  const double call_us = stop_.microseconds_since(start_) / calls_;
  best_us_ = std::min(best_us_, call_us);
  return call_us;
}

std::vector<Timing> time_carefully(std::span<Replay* const> replays, const TimerOptions& options) {
  if (options.samples < 1) refuse("samples is {}; use 1 or more", options.samples);
  std::vector<std::vector<double>> samples(replays.size());
  for (int round = 0; round < options.samples; ++round) {
    for (std::size_t i = 0; i < replays.size(); ++i) {
      const std::chrono::microseconds rest(static_cast<std::int64_t>(kRestFactor * replays[i]->busy_us()));
      std::this_thread::sleep_for(std::min(rest, options.pause));
      samples[i].push_back(replays[i]->sample());
    }
  }
  std::vector<Timing> timings(replays.size());
  std::transform(samples.begin(), samples.end(), timings.begin(), summarise);
  return timings;
}

Timing time_carefully(Stream stream, const Subject& subject, const TimerOptions& options) {
  Replay replay(stream, subject, options.replay_us);
  Replay* const only = &replay;
  return time_carefully({&only, 1}, options).front();
}

}  // namespace hotforge::tuner
