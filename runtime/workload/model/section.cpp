#include "runtime/workload/model/section.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace hotforge::workload {
namespace {

const Json& value_at(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

const Json& no_keys() {
  static const Json empty = Json::object();
  return empty;
}

bool lists(const Json* entry, std::string_view list, std::string_view name) {
  return entry != nullptr && matches_any(value_at(*entry, list), name);
}

}  // namespace

Section::Section(const Json& object, std::string type, const Json* entry)
    : object_(&object), type_(std::move(type)), entry_(entry), levels_{&object} {
  if (entry != nullptr) levels_.push_back(&object_at(*entry, "defaults"));
}

Section Section::with(const Json& overrides) const {
  Section result = *this;
  result.levels_.insert(result.levels_.begin(), &overrides);
  return result;
}

bool Section::has_quirk(std::string_view quirk) const { return lists(entry_, "quirks", quirk); }

bool Section::takes(std::string_view key) const { return checked() && levels_.back()->contains(key); }

bool Section::ignores(std::string_view key) const { return lists(entry_, "ignores", key); }

const Json& Section::level_of(std::string_view key) const {
  const auto found = std::ranges::find_if(levels_, [&](const Json* level) { return level->contains(key); });
  return found == levels_.end() || ignores(key) ? no_keys() : **found;
}

bool Section::mentions(std::string_view key) const { return level_of(key).contains(key); }

const Json& Section::value(std::string_view key) const { return value_at(level_of(key), key); }

int Section::size(Keys names, int most) const {
  // Any spelling in the file comes before the default of another.
  for (const Json* level : levels_) {
    for (const std::string_view key : names) {
      if (&level_of(key) == level && !value(key).is_null()) return CaseReader(*level).integer(key, 0, most);
    }
  }
  return 0;
}

double Section::real(std::string_view key) const { return CaseReader(level_of(key)).real(key, 0, 1e9, 0); }

bool Section::flag(std::string_view key, bool fallback) const {
  return CaseReader(level_of(key)).flag(key, fallback);
}

const Json& Section::list(std::string_view key) const {
  const Json& found = value(key);
  if (!found.is_null() && !found.is_array()) refuse("{} is {}; use a list", key, excerpt(found));
  return found;
}

std::vector<int> Section::sizes(std::string_view key) const {
  std::vector<int> numbers;
  for (const Json& item : list(key)) {
    const std::optional<int> number = whole_number(item, 0, kMaxModelSize);
    if (!number) refuse("{} holds {}; use whole numbers from 0 to {}", key, excerpt(item), kMaxModelSize);
    numbers.push_back(*number);
  }
  return numbers;
}

std::vector<std::string> Section::words(std::string_view key) const {
  std::vector<std::string> strings;
  for (const Json& item : list(key)) {
    if (!item.is_string()) refuse("{} holds {}; use a list of strings", key, excerpt(item));
    strings.push_back(item);
  }
  return strings;
}

int Section::required(Keys names, std::string_view flag) const {
  const int found = size(names);
  if (found == 0) refuse("the file gives no {}; pass {} with the model's value", *names.begin(), flag);
  return found;
}

const Json& object_at(const Json& object, std::string_view key) {
  const Json& found = value_at(object, key);
  return found.is_object() ? found : no_keys();
}

std::string word_at(const Json& object, std::string_view key) {
  const Json& found = value_at(object, key);
  return found.is_string() ? lower_case(found.get<std::string>()) : "";
}

}  // namespace hotforge::workload
