// The settings of a kernel family. A table of them checks a config, reads it into the family's Settings
// struct, and writes that struct into the kernel's source.
#pragma once

#include <span>
#include <string>

#include "framework/scalar.h"
#include "hotforge/config.h"

namespace hotforge {

/// For Setting::on_device: the kernel does not depend on it, so its values share one binary.
inline constexpr std::string_view kHostOnly;

/// List them in the order of their members. An enum's type is named as its setting, with a capital.
struct Setting {
  /// Caches hold configs as text, so names and words may never change.
  std::string_view name;
  Scalar member;
  Values values;
  std::string_view fallback;
  /// The member's name.
  std::string_view on_device = name;
};

Config defaults_of(std::span<const Setting> settings);

/// Empty if each value is allowed, or else a sentence about the first that is not.
std::string check_values(std::span<const Setting> settings, const Config& config);

// The rest take a config that check_values() accepts.

void read_settings(std::span<const Setting> settings, const Config& config, void* object);

template <class Settings>
Settings read_settings(std::span<const Setting> settings, const Config& config) {
  for (const Setting& setting : settings) setting.member.expect_in<Settings>(setting.name);
  Settings result{};
  read_settings(settings, config, &result);
  return result;
}

/// "{.bm = 128, .scheduler = Scheduler::queued}"
std::string initializer_of(std::span<const Setting> settings, const Config& config);

/// A pinned number, brought between 1 and `most` so that it is safe to compute with.
int pinned_or(const Config& pins, std::string_view name, int most, int fallback);

/// `config` with those of `changes` that it has names for.
Config overlaid(Config config, const Config& changes);

}  // namespace hotforge
