#include "framework/setting.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace hotforge {

Config defaults_of(std::span<const Setting> settings) {
  Config config;
  for (const Setting& setting : settings) config.set(setting.name, setting.fallback);
  return config;
}

std::string check_values(std::span<const Setting> settings, const Config& config) {
  for (const Setting& setting : settings) {
    const auto& [least, most, step, text] = setting.values;
    if (const std::vector<std::string_view> words = setting.values.list(); !words.empty()) {
      const std::string_view word = config.word(setting.name);
      if (std::ranges::count(words, word) == 0)
        return fmt::format("{} is {}; use {}", setting.name, word, fmt::join(words, " or "));
    } else if (const int value = config.number(setting.name);
               value < least || value > most || (value - least) % step != 0) {
      return fmt::format("{} is {}; use {} to {}{}", setting.name, value, least, most,
                         step == 1 ? "" : fmt::format(" in steps of {}", step));
    }
  }
  return {};
}

void read_settings(std::span<const Setting> settings, const Config& config, void* object) {
  for (const Setting& setting : settings) {
    if (setting.member.type() == Scalar::Type::word) {
      const std::vector<std::string_view> words = setting.values.list();
      setting.member.set(object, std::ranges::find(words, config.word(setting.name)) - words.begin());
    } else {
      setting.member.set(object, config.number(setting.name));
    }
  }
}

std::string initializer_of(std::span<const Setting> settings, const Config& config) {
  std::vector<std::string> members;
  for (const Setting& setting : settings) {
    const std::string_view name = setting.on_device;
    if (name.empty()) continue;
    // A number is written anew, as C++ would read a leading zero as octal.
    members.push_back(setting.member.type() == Scalar::Type::word
                          ? fmt::format(".{} = {:c}{}::{}", name, std::toupper(name[0]), name.substr(1),
                                        config.word(setting.name))
                          : fmt::format(".{} = {}", name, config.number(setting.name)));
  }
  return members.empty() ? "" : fmt::format("{{{}}}", fmt::join(members, ", "));
}

int pinned_or(const Config& pins, std::string_view name, int most, int fallback) {
  return pins.find(name) ? std::clamp(pins.number(name), 1, most) : fallback;
}

Config overlaid(Config config, const Config& changes) {
  for (const auto& [name, value] : changes.entries()) {
    if (config.find(name)) config.set(name, value);
  }
  return config;
}

}  // namespace hotforge
