#include "framework/case_reader.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace hotforge {
namespace {

int index_among(std::string_view key, const Json& value, const std::vector<std::string_view>& words) {
  const std::string word = value.is_string() ? lower_case(value.get_ref<const std::string&>()) : "";
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] == word) return static_cast<int>(i);
  }
  refuse("{} is {}; use one of {}", key, excerpt(value), fmt::join(words, ", "));
}

}  // namespace

std::optional<int> whole_number(const Json& value, int least, int most) {
  if (!value.is_number()) return std::nullopt;
  const double number = value.get<double>();
  if (number < least || number > most || number != std::floor(number)) return std::nullopt;
  return static_cast<int>(number);
}

std::string excerpt(const Json& value) {
  constexpr std::size_t kMost = 60;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kMost ? text : text.substr(0, kMost) + "...";
}

CaseReader::CaseReader(const Json& object) : object_(object) {
  if (!object.is_object())
    refuse("found {} where an object belongs; write {{\"key\": value}}", excerpt(object));
}

bool CaseReader::has(std::string_view key) {
  known_.emplace(key);
  const auto found = object_.find(key);
  return found != object_.end() && !found->is_null();
}

const Json& CaseReader::value(std::string_view key) {
  if (has(key)) return *object_.find(key);
  for (const auto& item : object_.items()) {
    if (item.key() != key && lower_case(item.key()) == key) {
      refuse("{} is missing; write the key \"{}\" in lower case", key, item.key());
    }
  }
  refuse("{} is missing; add it", key);
}

int CaseReader::integer(std::string_view key, int least, int most) {
  const std::optional<int> number = whole_number(value(key), least, most);
  if (!number) refuse("{} is {}; use a whole number from {} to {}", key, excerpt(value(key)), least, most);
  return *number;
}

int CaseReader::integer(std::string_view key, int least, int most, int fallback) {
  return has(key) ? integer(key, least, most) : fallback;
}

double CaseReader::real(std::string_view key, double least, double most, double fallback) {
  if (!has(key)) return fallback;
  const Json& found = value(key);
  if (!found.is_number() || found.get<double>() < least || found.get<double>() > most) {
    refuse("{} is {}; use a number from {} to {}", key, excerpt(found), least, most);
  }
  return found.get<double>();
}

bool CaseReader::flag(std::string_view key, bool fallback) {
  if (!has(key)) return fallback;
  if (!value(key).is_boolean()) refuse("{} is {}; use true or false", key, excerpt(value(key)));
  return value(key).get<bool>();
}

std::string CaseReader::text(std::string_view key, std::string_view fallback) {
  if (!has(key)) return std::string(fallback);
  if (!value(key).is_string()) refuse("{} is {}; use a string", key, excerpt(value(key)));
  return value(key).get<std::string>();
}

int CaseReader::choice(std::string_view key, const std::vector<std::string_view>& words) {
  return has(key) ? index_among(key, value(key), words) : 0;
}

DType CaseReader::dtype(std::string_view key, std::initializer_list<DType> allowed, DType fallback) {
  if (!has(key)) return fallback;
  std::vector<std::string_view> names;
  for (const DType each : allowed) names.push_back(to_string(each));
  return allowed.begin()[index_among(key, value(key), names)];
}

void CaseReader::finish() const {
  for (const auto& item : object_.items()) {
    if (!known_.contains(item.key())) {
      refuse("unknown key {}; the keys here are {}", excerpt(item.key()), fmt::join(known_, ", "));
    }
  }
}

}  // namespace hotforge
