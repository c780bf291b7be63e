#include "hotforge/config.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/text.h"

namespace hotforge {
namespace {

constexpr std::size_t kMaxText = 4096;

std::optional<int> parse_number(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

}  // namespace

Config::Config(std::string_view text) {
  if (text.size() > kMaxText) refuse("config has {} characters; the limit is {}", text.size(), kMaxText);
  constexpr std::string_view kSeparators = " ,\t\r\n";
  for (std::size_t begin = text.find_first_not_of(kSeparators); begin != std::string_view::npos;) {
    const std::size_t end = text.find_first_of(kSeparators, begin);
    const std::string_view pair = text.substr(begin, end - begin);
    const std::size_t equals = pair.find('=');
    if (equals == std::string_view::npos) refuse("config has \"{}\"; write NAME=VALUE, such as bn=64", pair);
    const std::string name = lower_case(pair.substr(0, equals));
    if (find(name)) refuse("config gives {} twice in \"{}\"; keep one", name, text);
    set(name, pair.substr(equals + 1));
    begin = text.find_first_not_of(kSeparators, end);
  }
}

Config& Config::set(std::string_view name, std::string_view value) {
  if (!is_identifier(name)) {
    refuse("config name is \"{}\"; use a name such as family or bn", name);
  }
  const std::optional<int> number = parse_number(value);
  if (!number && !is_identifier(value)) {
    refuse("config value {} is \"{}\"; use a whole number or one word", name, value);
  }
  Entry entry(lower_case(name), number ? std::to_string(*number) : lower_case(value));
  const auto before = [](const Entry& a, const Entry& b) {
    return b.first != "family" && (a.first == "family" || a.first < b.first);
  };
  const auto place = std::lower_bound(entries_.begin(), entries_.end(), entry, before);
  if (place != entries_.end() && place->first == entry.first) {
    *place = std::move(entry);
  } else {
    entries_.insert(place, std::move(entry));
  }
  return *this;
}

Config& Config::set(std::string_view name, int value) { return set(name, std::to_string(value)); }

std::optional<std::string_view> Config::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.first == name) return entry.second;
  }
  return std::nullopt;
}

std::string_view Config::word(std::string_view name) const {
  const std::optional<std::string_view> value = find(name);
  if (!value) refuse("config \"{}\" has no value named {}", text(), name);
  return *value;
}

int Config::number(std::string_view name) const {
  const std::optional<int> value = parse_number(word(name));
  if (!value) refuse("config value {} is \"{}\"; use a whole number", name, word(name));
  return *value;
}

std::string Config::text() const {
  std::string result;
  for (const auto& [name, value] : entries_) {
    result += fmt::format("{}{}={}", result.empty() ? "" : " ", name, value);
  }
  return result;
}

}  // namespace hotforge
