// Tables, amounts and JSON, as the commands print them.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "hotforge/prewarm.h"

namespace hotforge::cli {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

/// All text leaves through these, which escape what a terminal would obey.
template <class... T>
void print_to(std::FILE* stream, fmt::format_string<T...> format, T&&... values) {
  fmt::print(stream, "{}", detail::printable(fmt::format(format, std::forward<T>(values)...)));
}
template <class... T>
void print_out(fmt::format_string<T...> format, T&&... values) {
  print_to(stdout, format, std::forward<T>(values)...);
}

void print_json(const Json& object);
/// To standard error, unless HOTFORGE_LOG is off.
void warn(std::string_view message);
bool is_quiet();

/// Columns as wide as their widest cell. The first row is the heading.
std::string table(std::vector<Row> rows, std::string_view indent = "");

/// "1 kernel", "2 kernels"
std::string counted(std::int64_t count, std::string_view noun);
/// "1.2 MB"
std::string size_text(std::int64_t bytes);
/// "1.08x", or "-" without both times.
std::string gain_text(double default_us, double time_us);

Json trials_json(const std::vector<Trial>& trials);

/// A search's trials, fastest first, with the settings that they all share taken out of their configs.
struct Ranking {
  Ranking(std::vector<Trial> trials, std::string_view winner);

  /// The winner's status is "winner", and each detail is one line.
  std::vector<Trial> trials;
  Config shared;
};

/// Past `most` rows, it shows only those that were wrong or failed.
std::string trials_table(std::vector<Trial> trials, std::string_view winner, std::size_t most = SIZE_MAX);

}  // namespace hotforge::cli
