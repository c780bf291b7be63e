#include "output.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace hotforge::cli {

void print_json(const Json& object) {
  print_out("{}\n", object.dump(2, ' ', false, Json::error_handler_t::replace));
}

bool is_quiet() {
  const char* level = std::getenv("HOTFORGE_LOG");
  return level != nullptr && strcasecmp(level, "off") == 0;
}

void warn(std::string_view message) {
  if (!is_quiet()) print_to(stderr, "hotforge: warning: {}\n", message);
}

std::string table(std::vector<Row> rows, std::string_view indent) {
  std::vector<std::size_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      row[i] = detail::printable(row[i]);
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line(indent);
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}", row[i], widths[i] + 2);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string size_text(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size < 1e6 ? fmt::format("{:.0f} kB", size / 1e3) : fmt::format("{:.1f} MB", size / 1e6);
}

std::string gain_text(double default_us, double time_us) {
  return default_us > 0 && time_us > 0 ? fmt::format("{:.2f}x", default_us / time_us) : "-";
}

Json trials_json(const std::vector<Trial>& trials) {
  Json list = Json::array();
  for (const Trial& trial : trials) {
    list.push_back({{"config", trial.config},
                    {"status", trial.status},
                    {"time_us", trial.time_us},
                    {"detail", trial.detail}});
  }
  return list;
}

Ranking::Ranking(std::vector<Trial> all, std::string_view winner) : trials(std::move(all)) {
  if (trials.empty()) return;
  const auto rank = [](const Trial& trial) { return trial.status == "timed" ? trial.time_us : INFINITY; };
  std::ranges::stable_sort(trials, {}, rank);

  std::vector<Config> configs;
  configs.reserve(trials.size());
  for (const Trial& trial : trials) configs.emplace_back(trial.config);
  for (const Config::Entry& entry : configs.front().entries()) {
    const auto agrees = [&](const Config& config) { return config.find(entry.first) == entry.second; };
    if (std::all_of(configs.begin(), configs.end(), agrees)) shared.set(entry.first, entry.second);
  }

  for (std::size_t i = 0; i < trials.size(); ++i) {
    Trial& trial = trials[i];
    Config own;
    for (const auto& [name, value] : configs[i].entries()) {
      if (!shared.find(name)) own.set(name, value);
    }
    if (trial.status != "timed") trial.time_us = 0;
    if (trial.config == winner) trial.status = "winner";
    trial.config = own.empty() ? "-" : own.text();
    // Of a compiler's log, the first error says the most.
    const std::size_t error = trial.detail.find(": error");
    const std::size_t start = error == std::string::npos ? 0 : trial.detail.rfind('\n', error) + 1;
    trial.detail = trial.detail.substr(start, trial.detail.find('\n', start) - start);
  }
}

std::string trials_table(std::vector<Trial> trials, std::string_view winner, std::size_t most) {
  if (trials.empty()) return "  no trials\n";
  const Ranking ranking(std::move(trials), winner);
  std::vector<Row> rows{{"status", "us", "config", "note"}};
  for (const Trial& trial : ranking.trials) {
    if (rows.size() > most && (trial.status == "timed" || trial.status == "rejected")) continue;
    rows.push_back({trial.status, trial.time_us > 0 ? fmt::format("{:.2f}", trial.time_us) : "-",
                    trial.config, trial.detail});
  }
  const std::size_t hidden = ranking.trials.size() + 1 - rows.size();
  return (ranking.shared.empty() ? "" : "  all: " + ranking.shared.text() + "\n") + table(rows, "  ") +
         (hidden == 0 ? ""
                      : fmt::format("  and {} more, which `hotforge inspect --emit trials` shows\n", hidden));
}

}  // namespace hotforge::cli
