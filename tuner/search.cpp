#include "tuner/search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"
#include "tuner/explorer.h"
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
/// With a budget: the most candidates that are timed again, and the most time that is kept for that.
constexpr std::size_t kShortlist = 16;
constexpr std::chrono::seconds kLongestFinals{3};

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
      resume();
      // With a budget, what an earlier process tried may be enough for a winner.
      if (late() && !(budgeted() && any_passed()))
        return without_winner(Status::out_of_time, "the time ran out");
      // The inputs come first: without room for them, compiling would be wasted.
      if (budgeted()) report(Stage::preparing, 0, entries_.size());
      inputs_ = candidates_.test_inputs(stream_.get());
      if (budgeted()) {
        explore();
      } else if (!try_each(all_entries(), options_.deadline)) {
        return without_winner(Status::out_of_time, "the time ran out");
      }
      for (Entry& entry : entries_) {
        if (entry.passed()) heed_objection(entry);
      }
      if (budgeted()) load_shortlist();
      if (!any_passed() && provisional_) return without_winner(Status::out_of_time, "the time ran out");
      if (!any_passed()) {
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
  [[nodiscard]] bool budgeted() const { return options_.budget_seconds > 0; }
  [[nodiscard]] bool any_passed() const { return std::ranges::any_of(entries_, &Entry::passed); }

  std::vector<Entry*> all_entries() {
    std::vector<Entry*> all;
    all.reserve(entries_.size());
    for (Entry& entry : entries_) all.push_back(&entry);
    return all;
  }

  /// Takes over the verdicts of an earlier search. A rejection is not one: it is quick to repeat, and its
  /// cause may have passed. Nor is one trial that never ended, since a signal may have ended its process.
  /// A budget, though, is not spent twice on what does not compile.
  void resume() {
    std::map<std::string, Trial> recorded;
    for (const Trial& trial : candidates_.recorded()) recorded.emplace(trial.config, trial);
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      Entry& entry = entries_[i];
      entry.config = &configs_[i];
      entry.trial.config = configs_[i].text();
      const auto found = recorded.find(entry.trial.config);
      if (found == recorded.end()) continue;
      const Trial& earlier = found->second;
      if (earlier.status == Trial::Status::rejected && !(budgeted() && earlier.binary.empty())) continue;
      entry.trial = earlier;
      entry.cut_short = earlier.status == Trial::Status::started;
      entry.settled = !entry.cut_short;
      if (entry.cut_short && earlier.detail == kSecondTry) {
        settle(entry, Trial::Status::failed, "two searches crashed, hung or were killed while it ran");
      }
    }
  }

  /// Tries candidates in rounds, until none is left or the time is up.
  void explore() {
    const auto budget =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(options_.budget_seconds));
    const Clock::time_point end = std::min(options_.start + budget, options_.deadline);
    const Clock::time_point stop =
        end - std::min<Clock::duration>(kLongestFinals, (end - options_.start) / 4);
    // However small the budget, the default is tried.
    if (!entries_.front().settled) try_each({&entries_.front()}, options_.deadline);

    Explorer explorer(configs_);
    const auto tell = [&](const Entry& entry) {
      explorer.tell(&entry - entries_.data(), entry.passed() ? entry.trial.time_us : INFINITY);
    };
    for (const Entry& entry : entries_) {
      if (entry.settled) tell(entry);
    }
    // A round starts only if there is time to compile it.
    while (Clock::now() + last_build_ < stop) {
      std::vector<Entry*> round;
      for (const std::size_t i : explorer.next(std::max(8, 2 * usable_cores())))
        round.push_back(&entries_[i]);
      if (round.empty()) return;
      try_each(round, stop);
      for (Entry* entry : round) {
        if (entry->settled) tell(*entry);
      }
    }
    provisional_ = end < options_.start + budget && !std::ranges::all_of(entries_, &Entry::settled);
  }

  /// Loads the default and the fastest, which an earlier process may have tried.
  void load_shortlist() {
    while (any_passed()) {
      std::vector<Entry*> wanted = within(kBurstMargins.front());
      if (Entry* first = &entries_.front(); first->passed() && std::ranges::count(wanted, first) == 0)
        wanted.push_back(first);
      std::erase_if(wanted, [](const Entry* entry) { return entry->launcher != nullptr; });
      if (wanted.empty()) return;
      try_each(wanted, Clock::time_point::max());
    }
  }

  void build(const std::vector<Entry*>& entries) {
    std::vector<Entry*> wanted;
    std::vector<Config> configs;
    for (Entry* entry : entries) {
      if (entry->settled && !entry->passed()) continue;
      wanted.push_back(entry);
      configs.push_back(*entry->config);
    }
    report(Stage::compiling, 0, configs.size());
    const Clock::time_point start = Clock::now();
    const std::vector<Built> built = candidates_.build(configs);
    last_build_ = Clock::now() - start;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      Entry& entry = *wanted[i];
      // A verdict on another binary, such as one with the watchdog, says nothing of this one.
      if (std::exchange(entry.trial.binary, built[i].binary) != built[i].binary) entry.settled = false;
      // The default runs even if it spills: it is what a winner has to beat.
      const bool excused = &entry == &entries_.front() && !built[i].binary.empty();
      if (!built[i].flaw.empty() && !excused) settle(entry, Trial::Status::rejected, built[i].flaw);
    }
  }

  void load(const std::vector<Entry*>& entries) {
    for (Entry* entry : entries) {
      if (entry->settled && !entry->passed()) continue;
      attempt(*entry, [&] {
        entry->launcher = candidates_.load(*entry->config);
        workspace_bytes_ = std::max(workspace_bytes_, entry->launcher->workspace_bytes());
      });
    }
    workspace_.emplace(workspace_bytes_, stream_.get());
  }

  /// Compiles and checks each, and gives it a first time. False if `deadline` cut that short.
  bool try_each(const std::vector<Entry*>& entries, Clock::time_point deadline) {
    build(entries);
    load(entries);
    // The others that have a verdict count as done.
    std::size_t done =
        std::ranges::count_if(entries_, &Entry::settled) - std::ranges::count_if(entries, &Entry::settled);
    bool whole = true;
    for (Entry* entry : entries) {
      if (!entry->settled && !options_.retune) heed_objection(*entry);
      if (!entry->settled) {
        whole = Clock::now() < deadline;
        if (!whole) break;
        report(Stage::trying, done, entries_.size(), &entry->trial);
        attempt(*entry, [&] { try_one(*entry); });
        // Thousands of graphs would fill the memory, and the next round has another workspace.
        if (budgeted()) entry->replay.reset();
      }
      report(Stage::tried, ++done, entries_.size(), &entry->trial);
    }
    // The last candidate may have been a wrong one.
    workspace_->clean();
    return whole;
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
    if (provisional_) settle(*finalists[best], Trial::Status::timed, std::string(kBestSoFar));

    return {.status = Status::tuned,
            .winner = finalists[best]->trial,
            .default_us = incumbent.passed() ? incumbent.trial.time_us : 0,
            .trials = trials(),
            .provisional = provisional_};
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
    if (budgeted()) near.resize(std::min(near.size(), kShortlist));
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
  std::size_t workspace_bytes_ = 0;
  double busy_us_ = 0;
  Clock::duration last_build_{};
  bool provisional_ = false;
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
