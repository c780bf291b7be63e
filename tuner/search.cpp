#include "tuner/search.h"

#include <algorithm>
#include <array>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "tuner/workspace.h"

namespace hotforge::tuner {
namespace {

using Clock = std::chrono::steady_clock;
using Stage = Progress::Stage;
using Status = SearchResult::Status;

/// How far behind the best a candidate may be, to enter the second and the third burst. The first margin
/// allows for a single sample having met the power limit.
constexpr std::array kBurstMargins{1.2, 1.08};
constexpr double kFinalMargin = 1.04;
/// Finalists besides the default.
constexpr std::size_t kMaxChallengers = 3;
/// Careful timings repeat to about this share.
constexpr double kLeastNoise = 0.01;
/// After this much work the GPU rests twice as long, which keeps it under its power limit.
constexpr double kBurstUs = 10'000;

struct Entry {
  const Config* config = nullptr;
  Trial trial;
  /// Whether `trial` holds a verdict.
  bool settled = false;
  /// Whether an earlier search ended while it ran.
  bool cut_short = false;
  std::unique_ptr<Launcher> launcher;
  std::optional<Replay> replay;

  [[nodiscard]] bool passed() const { return settled && trial.status == Trial::Status::timed; }
};

class Search {
 public:
  Search(std::span<const Config> configs, Candidates& candidates, const SearchOptions& options)
      : configs_(configs), candidates_(candidates), options_(options), entries_(configs.size()) {}

  SearchResult run() {
    try {
      if (late()) return without_winner(Status::out_of_time, "the time ran out");
      resume();
      // The inputs come first: without room for them, compiling would be wasted.
      inputs_ = candidates_.test_inputs(stream_.get());
      build();
      load();
      if (!try_each()) return without_winner(Status::out_of_time, "the time ran out");
      for (Entry& entry : entries_) {
        if (entry.passed()) heed_objection(entry);
      }
      if (std::none_of(entries_.begin(), entries_.end(), std::mem_fn(&Entry::passed))) {
        const Trial& first = entries_.front().trial;
        return without_winner(Status::no_winner, fmt::format("no candidate passed; the default, {}: {}",
                                                             first.config, first.detail));
      }
      screen();
      return finals();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::out_of_memory) throw;
      return without_winner(Status::out_of_memory, error.what());
    }
  }

 private:
  /// Takes over the verdicts of an earlier search. A rejection is not one: it is quick to repeat, and its
  /// cause may have passed. Nor is one trial that never ended, since a signal may have ended its process.
  void resume() {
    const std::vector<Trial> recorded = candidates_.recorded();
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      Entry& entry = entries_[i];
      entry.config = &configs_[i];
      entry.trial.config = configs_[i].text();
      const auto earlier = std::find_if(recorded.begin(), recorded.end(), [&](const Trial& trial) {
        return trial.config == entry.trial.config;
      });
      if (earlier == recorded.end() || earlier->status == Trial::Status::rejected) continue;
      entry.trial = *earlier;
      entry.cut_short = earlier->status == Trial::Status::started;
      entry.settled = !entry.cut_short;
      if (entry.cut_short && earlier->detail == kSecondTry) {
        settle(entry, Trial::Status::failed, "two searches crashed, hung or were killed while it ran");
      }
    }
  }

  void build() {
    std::vector<Entry*> wanted;
    std::vector<Config> configs;
    for (Entry& entry : entries_) {
      if (entry.settled && !entry.passed()) continue;
      wanted.push_back(&entry);
      configs.push_back(*entry.config);
    }
    report(Stage::compiling, 0, configs.size());
    const std::vector<Built> built = candidates_.build(configs);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      Entry& entry = *wanted[i];
      // A verdict on another binary, such as one with the watchdog, says nothing of this one.
      if (std::exchange(entry.trial.binary, built[i].binary) != built[i].binary) entry.settled = false;
      // The default runs even if it spills: it is what a winner has to beat.
      const bool excused = &entry == &entries_.front() && !built[i].binary.empty();
      if (!built[i].flaw.empty() && !excused) settle(entry, Trial::Status::rejected, built[i].flaw);
    }
  }

  void load() {
    std::size_t workspace_bytes = 0;
    for (Entry& entry : entries_) {
      if (entry.settled && !entry.passed()) continue;
      attempt(entry, [&] {
        entry.launcher = candidates_.load(*entry.config);
        workspace_bytes = std::max(workspace_bytes, entry.launcher->workspace_bytes());
      });
    }
    workspace_.emplace(workspace_bytes, stream_.get());
  }

  /// Checks each candidate and gives it a first time. False if the deadline cut that short.
  bool try_each() {
    std::size_t done = 0;
    for (Entry& entry : entries_) {
      if (!entry.settled && !options_.retune) heed_objection(entry);
      if (!entry.settled) {
        if (late()) return false;
        report(Stage::trying, done, entries_.size(), &entry.trial);
        attempt(entry, [&] { try_one(entry); });
      }
      report(Stage::tried, ++done, entries_.size(), &entry.trial);
    }
    // The last candidate may have been a wrong one.
    workspace_->clean();
    return true;
  }

  /// Configs may share a binary, with each other and with other buckets.
  void heed_objection(Entry& entry) {
    if (std::string why = candidates_.objection(entry.trial.binary); !why.empty())
      settle(entry, Trial::Status::rejected, std::move(why));
  }

  void try_one(Entry& entry) {
    entry.trial.status = Trial::Status::started;
    entry.trial.detail = entry.cut_short ? kSecondTry : "";
    candidates_.record(entry.trial);
    log::write(log::Level::debug, "trying " + entry.trial.config);
    const Verdict verdict = workspace_->check(*inputs_, *entry.launcher);
    if (!verdict.ok) return settle(entry, Trial::Status::wrong, verdict.detail);
    entry.trial.time_us = replay_of(entry).best_us();
    settle(entry, Trial::Status::timed, "");
  }

  /// Noise only ever slows a sample, so a candidate's best one stands for it.
  void screen() {
    for (const double margin : kBurstMargins) {
      const std::vector<Entry*> contenders = within(margin);
      if (contenders.size() == 1) return;
      report(Stage::screening, 0, contenders.size());
      // Slowest first, so that those who may have been unlucky get the freshest GPU.
      std::for_each(contenders.rbegin(), contenders.rend(), [&](Entry* entry) {
        Replay& replay = replay_of(*entry);
        entry->trial.time_us = std::min(entry->trial.time_us, replay.sample());
        rest_after(replay);
      });
    }
  }

  SearchResult finals() {
    Entry& incumbent = entries_.front();
    std::vector<Entry*> finalists = within(kFinalMargin);
    std::erase(finalists, &incumbent);
    finalists.resize(std::min(finalists.size(), kMaxChallengers));
    if (incumbent.passed()) finalists.insert(finalists.begin(), &incumbent);
    report(Stage::finals, 0, finalists.size());

    std::vector<Replay*> replays;
    replays.reserve(finalists.size());
    for (Entry* entry : finalists) replays.push_back(&replay_of(*entry));
    TimerOptions timer = options_.timer;
    if (finalists.size() == 1) timer.samples = 1;
    const std::vector<Timing> timings = time_carefully(replays, timer);

    std::size_t best = 0;
    for (std::size_t i = 0; i < finalists.size(); ++i) {
      finalists[i]->trial.time_us = timings[i].median_us;
      settle(*finalists[i], Trial::Status::timed, "finalist");
      if (timings[i].median_us < timings[best].median_us) best = i;
    }
    const double noise =
        std::max(kLeastNoise * timings[0].median_us, timings[0].deviation_us + timings[best].deviation_us);
    if (incumbent.passed() && timings[0].median_us - timings[best].median_us <= noise) best = 0;

    return {.status = Status::tuned,
            .winner = finalists[best]->trial,
            .default_us = incumbent.passed() ? incumbent.trial.time_us : 0,
            .trials = trials()};
  }

  /// The candidates that passed and are within `margin` times the best one's time, fastest first.
  std::vector<Entry*> within(double margin) {
    std::vector<Entry*> near;
    for (Entry& entry : entries_) {
      if (entry.passed()) near.push_back(&entry);
    }
    std::stable_sort(near.begin(), near.end(),
                     [](const Entry* a, const Entry* b) { return a->trial.time_us < b->trial.time_us; });
    const double limit = margin * near.front()->trial.time_us;
    std::erase_if(near, [&](const Entry* entry) { return entry->trial.time_us > limit; });
    return near;
  }

  Replay& replay_of(Entry& entry) {
    if (!entry.replay) {
      const auto launch = [&](int copy) { inputs_->launch(*entry.launcher, copy, workspace_->data()); };
      entry.replay.emplace(stream_.get(), Subject{inputs_->copies(), launch}, options_.timer.replay_us);
      rest_after(*entry.replay);
    }
    return *entry.replay;
  }

  void rest_after(const Replay& replay) {
    busy_us_ += replay.busy_us();
    if (busy_us_ < kBurstUs) return;
    const std::chrono::microseconds rest(static_cast<std::int64_t>(2 * std::exchange(busy_us_, 0)));
    std::this_thread::sleep_for(std::min(rest, options_.timer.pause));
  }

  /// An error in `step` is the candidate's loss, unless the GPU cannot go on.
  template <class Step>
  void attempt(Entry& entry, const Step& step) {
    try {
      step();
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::out_of_memory || error.kind() == ErrorKind::unavailable) {
        settle(entry, Trial::Status::rejected, error.what());
        throw;
      }
      settle(entry, Trial::Status::failed, error.what());
      if (!context_works()) {
        fail(ErrorKind::cuda,
             "the candidate {} faulted, which ruins this process's CUDA context: {}; "
             "start again, and the search goes on without it",
             entry.trial.config, error.what());
      }
    }
  }

  [[nodiscard]] bool context_works() const {
    try {
      driver::synchronize(stream_.get());
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void settle(Entry& entry, Trial::Status status, std::string detail) {
    entry.settled = true;
    entry.trial.status = status;
    entry.trial.detail = std::move(detail);
    candidates_.record(entry.trial);
  }

  [[nodiscard]] bool late() const { return Clock::now() >= options_.deadline; }

  void report(Stage stage, std::size_t done, std::size_t total, const Trial* trial = nullptr) const {
    if (options_.progress) options_.progress({stage, static_cast<int>(done), static_cast<int>(total), trial});
  }

  [[nodiscard]] std::vector<Trial> trials() const {
    std::vector<Trial> settled;
    for (const Entry& entry : entries_) {
      if (entry.settled) settled.push_back(entry.trial);
    }
    return settled;
  }

  [[nodiscard]] SearchResult without_winner(Status status, std::string detail) const {
    return {.status = status, .detail = std::move(detail), .trials = trials()};
  }

  std::span<const Config> configs_;
  Candidates& candidates_;
  const SearchOptions& options_;
  /// Another thread's capture must not forbid this one's allocations and waits, nor be spoilt by them.
  driver::RelaxedCapture relaxed_;
  driver::OwnedStream stream_;
  std::unique_ptr<TestInputs> inputs_;
  std::optional<TestWorkspace> workspace_;
  std::vector<Entry> entries_;
  double busy_us_ = 0;
};

}  // namespace

SearchResult search(std::span<const Config> configs, Candidates& candidates, const SearchOptions& options) {
  try {
    return Search(configs, candidates, options).run();
  } catch (const Error& error) {
    // There may be no room even for a stream.
    if (error.kind() != ErrorKind::out_of_memory) throw;
    return {.status = Status::out_of_memory, .detail = error.what()};
  }
}

}  // namespace hotforge::tuner
