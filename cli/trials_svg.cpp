#include "trials_svg.h"

#include <algorithm>

#include "output.h"

namespace hotforge::cli {
namespace {

// In pixels. The font is monospaced, so a text's width is known.
constexpr int kRow = 18;
constexpr int kMargin = 16;
constexpr double kCharacter = 7.3;
constexpr double kLongestBar = 320;
/// Bars stop at so many times the fastest time, so that one very slow candidate does not flatten the rest.
constexpr double kLongestRatio = 4;

constexpr std::string_view kStyle =
    "text{font:12px monospace;fill:#24292f}.case{font-weight:bold}rect{fill:#8c959f}"
    "rect.winner{fill:#1a7f37}text.winner{fill:#1a7f37;font-weight:bold}text.rejected{fill:#6e7781}"
    "text.wrong,text.failed,text.started{fill:#cf222e}rect.page{fill:#fff}";

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    result += c == '&'   ? "&amp;"
              : c == '<' ? "&lt;"
              : c == '>' ? "&gt;"
              : c == '"' ? "&quot;"
                         : std::string(1, c);
  }
  return result;
}

std::string verdict(const Trial& trial, double best_us) {
  if (trial.time_us <= 0)
    return fmt::format("{}: {}", trial.status, trial.detail.empty() ? "it never ended" : trial.detail);
  const double behind = 100 * (trial.time_us / best_us - 1);
  const std::string outcome = trial.status == "winner" ? "winner"
                              : behind > 0             ? fmt::format("{:.1f}% slower", behind)
                                                       : "not reliably faster";
  return fmt::format("{:.2f} us, {}{}", trial.time_us, outcome,
                     trial.detail.empty() ? "" : " (" + trial.detail + ")");
}

class Drawing {
 public:
  void add(const Inspection& item) {
    const Ranking ranking(item.trials, item.origin == Origin::heuristic ? "" : item.config);
    text(
        kMargin, "case",
        fmt::format("{}: {}  {}", item.id, counted(std::ssize(item.trials), "trial"), ranking.shared.text()));
    y_ += kRow;
    std::size_t columns = 0;
    double slowest_us = 0;
    const double fastest_us = item.trials.empty() ? 0 : ranking.trials.front().time_us;
    double best_us = fastest_us;
    for (const Trial& trial : ranking.trials) {
      columns = std::max(columns, trial.config.size());
      slowest_us = std::max(slowest_us, std::min(trial.time_us, kLongestRatio * fastest_us));
      if (trial.status == "winner" && trial.time_us > 0) best_us = trial.time_us;
    }
    const double left = 2 * kMargin + static_cast<double>(columns) * kCharacter;
    for (const Trial& trial : ranking.trials) {
      text(kMargin, trial.status, trial.config);
      const double bar = trial.time_us > 0 ? kLongestBar * std::min(1.0, trial.time_us / slowest_us) : 0;
      if (bar > 0) {
        body_ += fmt::format("<rect class=\"{}\" x=\"{:.0f}\" y=\"{}\" width=\"{:.1f}\" height=\"12\"/>\n",
                             escaped(trial.status), left, y_ - 10, bar);
      }
      text(bar > 0 ? left + bar + 6 : left, trial.status, verdict(trial, best_us));
      y_ += kRow;
    }
    y_ += kRow;
  }

  [[nodiscard]] std::string finish() const {
    return fmt::format(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0:.0f}\" height=\"{1}\" viewBox=\"0 0 {0:.0f} "
        "{1}\">\n"
        "<style>{2}</style>\n<rect class=\"page\" width=\"100%\" height=\"100%\"/>\n{3}</svg>\n",
        right_ + kMargin, y_ - kRow, kStyle, body_);
  }

 private:
  void text(double x, std::string_view style, std::string_view words) {
    const std::string shown = detail::printable(words);
    right_ = std::max(right_, x + static_cast<double>(shown.size()) * kCharacter);
    body_ += fmt::format("<text class=\"{}\" x=\"{:.0f}\" y=\"{}\">{}</text>\n", escaped(style), x, y_,
                         escaped(shown));
  }

  std::string body_;
  double right_ = 0;
  int y_ = kMargin + 12;
};

}  // namespace

std::string trials_svg(const std::vector<Inspection>& cases) {
  Drawing drawing;
  for (const Inspection& item : cases) drawing.add(item);
  return drawing.finish();
}

}  // namespace hotforge::cli
