#include "runtime/workload/model/types.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace hotforge::workload {
namespace {

const Json& table(const char* group) {
  static const Json tables = Json::parse(model_types_text());
  return tables.at(group);
}

const Json* entry(const char* group, const std::string& name) {
  const auto found = table(group).find(name);
  return found == table(group).end() ? nullptr : &*found;
}

// What a class's name and its type's have in common.
std::string stem(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase(letters, '_');
  for (const std::string_view head : {"forcausallm", "forconditionalgeneration", "forsequenceclassification",
                                      "lmheadmodel", "model", "text"}) {
    if (letters.ends_with(head)) letters.resize(letters.size() - head.size());
  }
  return letters;
}

}  // namespace

const Json* find_type(Part part, const std::string& name) {
  const Json* multimodal = entry("multimodal", name);
  if (part == Part::multimodal) return multimodal;
  const char* group = part == Part::text ? "text" : "vision";
  if (multimodal != nullptr) return entry(group, multimodal->at(group));
  return entry(group, table("aliases").value(name, name));
}

bool is_checked_class(std::string_view name) {
  for (const char* group : {"text", "multimodal", "aliases"}) {
    for (const auto& type : table(group).items()) {
      if (stem(type.key()) == stem(name)) return true;
    }
  }
  return false;
}

bool is_listed_key(const char* list, std::string_view key) {
  return matches_any(table("keys").at(list), key);
}

bool matches(std::string_view pattern, std::string_view text) {
  return fnmatch(std::string(pattern).c_str(), std::string(text).c_str(), 0) == 0;
}

bool matches_any(const Json& patterns, std::string_view text) {
  return std::any_of(patterns.begin(), patterns.end(), [&](const Json& pattern) {
    return matches(pattern.get_ref<const std::string&>(), text);
  });
}

}  // namespace hotforge::workload
