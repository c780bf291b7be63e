// The search for a problem's fastest correct config.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cache/records.h"
#include "framework/problem.h"
#include "tuner/timer.h"

namespace hotforge::tuner {

using cache::Trial;

/// Enough inputs to rotate past any L2 cache.
inline constexpr std::size_t kRotateBytes = std::size_t{256} << 20;

/// The `detail` of a started trial whose first try never ended.
inline constexpr std::string_view kSecondTry = "second try";
/// That of a winner whose search the deadline cut short.
inline constexpr std::string_view kBestSoFar = "best so far";

struct Built {
  /// The binary's key; empty if it did not compile.
  std::string binary;
  /// Why it must not run: a compile error, a spill or serialised wgmma. Empty if it may.
  std::string flaw;
};

/// All that a search knows of kernels, compilers and caches.
class Candidates {
 public:
  virtual ~Candidates() = default;
  /// Compiles in parallel. The results are in the order of the configs.
  virtual std::vector<Built> build(std::span<const Config> configs) = 0;
  virtual std::unique_ptr<Launcher> load(const Config& config) = 0;
  virtual std::unique_ptr<TestInputs> test_inputs(Stream stream) = 0;
  /// What record() was given, in this process or an earlier one: the last trial of each config.
  virtual std::vector<Trial> recorded() = 0;
  virtual void record(const Trial& trial) = 0;
  /// Empty, unless a trial in this search or any other has found the binary wrong; then, in words, which.
  virtual std::string objection(const std::string& binary) = 0;
};

struct Progress {
  enum class Stage {
    preparing,  ///< A search with a budget is about to make its inputs and the reference answer.
    compiling,  ///< `total` candidates are about to compile.
    trying,     ///< `trial`'s config is about to run for the first time.
    tried,      ///< `trial` holds its verdict and a first time.
    screening,  ///< `total` candidates go into another burst.
    finals,     ///< `total` candidates are about to be timed carefully.
  };

  Stage stage = Stage::compiling;
  int done = 0;
  int total = 0;
  /// Null but for `trying` and `tried`.
  const Trial* trial = nullptr;
};

struct SearchOptions {
  /// It may throw to stop the search, which can then be resumed.
  std::function<void(const Progress&)> progress;
  /// No candidate starts after this. Once all have been tried, the search finishes.
  std::chrono::steady_clock::time_point deadline = std::chrono::steady_clock::time_point::max();
  /// For the finalists. A pause of zero also leaves out the rests between bursts.
  TimerOptions timer{.samples = 3};
  /// Checks candidates in spite of an objection. One that still has it afterwards cannot win.
  bool retune = false;
  /// The most of the GPU's free memory that the inputs may take.
  double memory_share = 1;
  /// If positive, candidates compile and run in rounds, the most promising first. The search then ends with
  /// the best so far about this long after `start`, or at the deadline.
  double budget_seconds = 0;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
};

struct SearchResult {
  enum class Status {
    tuned,
    known,          ///< A cache already held the winner, so nothing ran.
    out_of_time,    ///< The deadline passed. A later search resumes from the recorded trials.
    out_of_memory,  ///< The GPU has no room for the inputs.
    no_winner,      ///< No candidate ran and gave the right answer.
  };

  Status status = Status::no_winner;
  /// Set if `tuned` or `known`.
  Trial winner;
  /// The first candidate's time; 0 if it did not pass.
  double default_us = 0;
  /// Why there is no winner, in words.
  std::string detail;
  /// In the order of the candidates, without those that the search did not reach.
  std::vector<Trial> trials;
  /// The deadline came before the budget's end. A later search resumes, and may find a better winner.
  bool provisional = false;

  [[nodiscard]] bool has_winner() const { return status == Status::tuned || status == Status::known; }
};

/// Searches in the current context, on a stream of its own. The first config is the default, which stays
/// unless another beats it by more than the noise. If a candidate faults and so ruins the context, this
/// records it and throws ErrorKind::cuda; a search in a new process goes on without it.
SearchResult search(std::span<const Config> configs, Candidates& candidates,
                    const SearchOptions& options = {});

}  // namespace hotforge::tuner
