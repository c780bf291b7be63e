#include "progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>

#include "output.h"

namespace hotforge::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Stage = PrewarmProgress::Stage;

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

// On a terminal, one line that is rewritten; elsewhere, a new line now and then.
class Display {
 public:
  Display(const Shard& shard, std::string_view on_gpu)
      : on_gpu_(on_gpu),
        prefix_(shard.count > 1 ? fmt::format("[shard {}/{}] ", shard.index, shard.count) : "") {}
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
    const std::array<std::string_view, 3> words{"planning {}/{} buckets", "compiling {}/{} kernels", on_gpu_};
    std::string text = prefix_ + fmt::format(fmt::runtime(words.at(static_cast<std::size_t>(progress.stage))),
                                             progress.done, progress.total);
    if (const auto left = static_cast<int>(progress.seconds_left); left > 0)
      text += fmt::format(", {}:{:02} left", left / 60, left % 60);
    return progress.activity.empty() ? text : text + ", " + progress.activity;
  }

  void clear() const {
    if (rewrites_ && !is_quiet()) std::fputs("\033[K", stderr);
  }

  std::string_view on_gpu_;
  std::string prefix_;
  bool rewrites_ = prefix_.empty() && isatty(STDERR_FILENO) != 0;
  Clock::time_point logged_ = Clock::now();
  std::string last_;
};

}  // namespace

std::string outcome(const Search& search) {
  if (search.config.empty()) return fmt::format("{}: not tuned: {}", search.id, search.detail);
  const std::string gain = search.default_us > 0
                               ? gain_text(search.default_us, search.time_us) + " over the default"
                               : "and the default did not pass";
  return fmt::format("{}: {:.2f} us, {}", search.id, search.time_us, gain);
}

bool run_with_progress(PrewarmOptions options, std::string_view on_gpu, std::string_view if_stopped,
                       const std::function<void(const PrewarmOptions&)>& work) {
  try {
    Display display(options.shard, on_gpu);
    options.program = "/proc/self/exe";
    options.progress = [&](const PrewarmProgress& progress) {
      if (stop_signal != 0) throw Interrupted();
      display.show(progress);
    };
    catch_signals();
    work(options);
    return true;
  } catch (const Interrupted&) {
    // After a hang-up, standard error may be gone.
    if (stop_signal != SIGHUP) warn(if_stopped);
    // Ending by the signal tells a shell to stop its script too.
    std::raise(stop_signal);
    return false;
  }
}

}  // namespace hotforge::cli
