// `hotforge prewarm`, and its progress.
#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "output.h"

namespace hotforge::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Stage = PrewarmProgress::Stage;
using Status = Search::Status;

/// Between lines of progress in a log file.
constexpr std::chrono::seconds kLogInterval{5};
/// In the table that follows a search.
constexpr std::size_t kMostTrials = 64;

std::atomic<int> stop_signal = 0;

struct Interrupted : std::exception {};

// The first signal stops the work in good order. A second one ends the process as usual.
void catch_signals() {
  struct sigaction action {};
  action.sa_handler = [](int number) { stop_signal = number; };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  for (const int number : {SIGINT, SIGTERM}) sigaction(number, &action, nullptr);
  // Under nohup, it stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
}

std::string how_to_resume(const Request& request) {
  return request.prewarm.retune ? "--retune with --case does the rest" : "the same command resumes";
}

std::string outcome(const Search& search) {
  if (search.config.empty()) return fmt::format("{}: not tuned: {}", search.id, search.detail);
  const std::string gain = search.default_us > 0
                               ? gain_text(search.default_us, search.time_us) + " over the default"
                               : "and the default did not pass";
  return fmt::format("{}: {:.2f} us, {}", search.id, search.time_us, gain);
}

// On a terminal, one line that is rewritten; elsewhere, a new line now and then.
class Display {
 public:
  explicit Display(const Shard& shard)
      : prefix_(shard.count > 1 ? fmt::format("[shard {}/{}] ", shard.index, shard.count) : "") {}
  ~Display() { clear(); }
  Display(const Display&) = delete;
  Display& operator=(const Display&) = delete;

  void show(const PrewarmProgress& progress) {
    if (is_quiet()) return;
    if (const Search* search = progress.finished) {
      clear();
      print_to(stderr, "{}tuned {}/{}, {}\n{}", prefix_, progress.done, progress.total, outcome(*search),
               trials_table(search->trials, search->config, kMostTrials));
      return;
    }
    const bool ends_work = progress.stage == Stage::compiling && progress.done == progress.total;
    if (rewrites_) {
      winsize window{};
      ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
      // The cursor returns to the start, so that a warning overwrites the line.
      fmt::print(stderr, "\033[K{}\r",
                 detail::printable(line(progress)).substr(0, window.ws_col > 0 ? window.ws_col - 1 : 79));
    } else if (Clock::now() - logged_ >= kLogInterval || (ends_work && line(progress) != last_)) {
      last_ = line(progress);
      logged_ = Clock::now();
      print_to(stderr, "{}\n", last_);
    }
  }

 private:
  [[nodiscard]] std::string line(const PrewarmProgress& progress) const {
    constexpr std::array kWords{"planning {}/{} buckets", "compiling {}/{} kernels", "tuning {}/{} cases"};
    std::string text =
        prefix_ + fmt::format(fmt::runtime(kWords.at(static_cast<std::size_t>(progress.stage))),
                              progress.done, progress.total);
    if (const auto left = static_cast<int>(progress.seconds_left); left > 0)
      text += fmt::format(", {}:{:02} left", left / 60, left % 60);
    return progress.activity.empty() ? text : text + ", " + progress.activity;
  }

  void clear() const {
    if (rewrites_ && !is_quiet()) std::fputs("\033[K", stderr);
  }

  std::string prefix_;
  bool rewrites_ = prefix_.empty() && isatty(STDERR_FILENO) != 0;
  Clock::time_point logged_ = Clock::now();
  std::string last_;
};

Json report_json(const PrewarmReport& report, const Request& request, double seconds) {
  Json searches = Json::array();
  for (const Search& search : report.searches) {
    searches.push_back({{"id", search.id},
                        {"status", to_string(search.status)},
                        {"config", search.config},
                        {"time_us", search.time_us},
                        {"default_us", search.default_us},
                        {"detail", search.detail},
                        {"provisional", search.provisional},
                        {"trials", trials_json(search.trials)}});
  }
  const Shard& shard = request.prewarm.shard;
  return {{"compiled", report.compiled},
          {"cached", report.cached},
          {"tuned", report.tuned},
          {"buckets", report.buckets},
          {"complete", report.complete},
          {"gpu", report.gpu},
          {"cache", request.runtime.cache},
          {"shard", {{"index", shard.index}, {"count", shard.count}}},
          {"seconds", seconds},
          {"searches", searches}};
}

void print_report(const PrewarmReport& report, const Request& request, double seconds) {
  std::vector<Row> rows{{"case", "status", "us", "gain", "config"}};
  for (const Search& search : report.searches) {
    rows.push_back({search.id, std::string(to_string(search.status)),
                    search.config.empty() ? "-" : fmt::format("{:.2f}", search.time_us),
                    gain_text(search.default_us, search.time_us), search.config});
  }
  const Shard& shard = request.prewarm.shard;
  print_out("{}{}, {}{}: {} compiled, {} already cached, {} tuned, in {:.1f} s\ncache: {}\n",
            rows.size() > 1 ? table(rows) : "", report.gpu, counted(report.buckets, "bucket"),
            shard.count > 1 ? fmt::format(", shard {}/{}", shard.index, shard.count) : "",
            counted(report.compiled, "kernel"), report.cached, counted(report.tuned, "case"), seconds,
            request.runtime.cache);
}

}  // namespace

int run_prewarm(const Request& request) {
  const Workload workload = request.workload();
  const Clock::time_point start = Clock::now();
  PrewarmReport report;
  try {
    Display display(request.prewarm.shard);
    PrewarmOptions options = request.prewarm;
    options.program = "/proc/self/exe";
    options.progress = [&](const PrewarmProgress& progress) {
      if (stop_signal != 0) throw Interrupted();
      display.show(progress);
    };
    catch_signals();
    report = prewarm(workload, request.deployment, options);
  } catch (const Interrupted&) {
    // After a hang-up, standard error may be gone.
    if (stop_signal != SIGHUP) warn("interrupted; finished work is kept, and " + how_to_resume(request));
    // Ending by the signal tells a shell to stop its script too.
    std::raise(stop_signal);
    return kFailure;
  }

  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  request.json ? print_json(report_json(report, request, seconds)) : print_report(report, request, seconds);
  if (!report.complete) warn("the budget ran out before the work did; " + how_to_resume(request));
  int status = 0;
  for (const Search& search : report.searches) {
    if (search.status == Status::failed || search.status == Status::out_of_memory)
      warn("case " + outcome(search));
    if (search.status == Status::failed) status = kFailure;
    // That points to a fault in a kernel or in the GPU, so it must not pass unseen in a long log.
    const auto is_bad = [](const Trial& trial) {
      return trial.status == "wrong" || trial.status == "failed";
    };
    const auto bad = std::count_if(search.trials.begin(), search.trials.end(), is_bad);
    if (search.status == Status::tuned && bad > 0) {
      warn(fmt::format("case {}: {} failed or gave a wrong answer; see `hotforge inspect --emit trials`",
                       search.id, counted(bad, "candidate")));
    }
  }
  if (const Shard& shard = request.prewarm.shard; shard.count > 1) {
    print_to(request.json ? stderr : stdout,
             "this was shard {}/{}: the kernels and cases of {} are left to other processes; --shard 0/1 "
             "does them all\n",
             shard.index, shard.count, counted(shard.count - 1, "more shard"));
  }
  return status;
}

}  // namespace hotforge::cli
