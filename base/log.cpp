#include "base/log.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "base/text.h"
#include "hotforge/error.h"

namespace hotforge::log {
namespace {

void print(const std::string& message) {
  std::fputs(("hotforge: " + detail::printable(message) + "\n").c_str(), stderr);
}

Level read_level() {
  const char* value = std::getenv("HOTFORGE_LOG");
  const std::string name = lower_case(value != nullptr ? value : "");
  if (name == "off") return Level::off;
  if (name == "info") return Level::info;
  if (name == "debug") return Level::debug;
  if (!name.empty() && name != "warn") {
    print("warning: HOTFORGE_LOG is \"" + name + "\"; use off, warn, info or debug");
  }
  return Level::warn;
}

}  // namespace

bool enabled(Level level) {
  static const Level chosen = read_level();
  return level <= chosen;
}

void write(Level level, std::string_view message) {
  if (enabled(level)) print((level == Level::warn ? "warning: " : "") + std::string(message));
}

void warn_once(std::string_view message) {
  static std::mutex mutex;
  // Never destroyed, as other threads may still warn while the process exits.
  static auto* const given = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (given->emplace(message).second) write(Level::warn, message);
}

}  // namespace hotforge::log
