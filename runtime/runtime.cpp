#include "hotforge/runtime.h"

#include <cstdlib>
#include <sstream>

#include "base/error.h"
#include "base/text.h"
#include "runtime/engine.h"

namespace hotforge {
namespace {

/// An empty variable counts as unset.
std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string read_path(const char* name) { return checked_path(name, variable(name)); }

Mode read_mode() {
  const std::string value = variable("HOTFORGE_MODE");
  const std::string word = lower_case(value);
  if (word.empty() || word == "compile") return Mode::compile;
  if (word == "tune") return Mode::tune;
  if (word == "frozen") return Mode::frozen;
  refuse("HOTFORGE_MODE is \"{}\"; use compile, tune or frozen", value);
}

bool read_switch(const char* name) {
  const std::string value = variable(name);
  if (!value.empty() && value != "0" && value != "1") refuse("{} is \"{}\"; use 0 or 1", name, value);
  return value == "1";
}

RuntimeOptions checked(const RuntimeOptions& options) {
  checked_path("cache", options.cache);
  checked_path("templates", options.templates);
  checked_path("record", options.record);
  for (const std::string& file : options.shipped) checked_path("shipped", file);
  return options;
}

}  // namespace

RuntimeOptions RuntimeOptions::from_environment() {
  RuntimeOptions options{.mode = read_mode(),
                         .cache = read_path("HOTFORGE_CACHE"),
                         .templates = read_path("HOTFORGE_TEMPLATES"),
                         .watchdog = read_switch("HOTFORGE_WATCHDOG"),
                         .record = read_path("HOTFORGE_RECORD")};
  if (options.cache.empty()) options.cache = cache::default_path();
  std::istringstream shipped(variable("HOTFORGE_SHIPPED"));
  for (std::string file; std::getline(shipped, file, ':');) {
    if (!file.empty()) options.shipped.push_back(checked_path("HOTFORGE_SHIPPED", file));
  }
  return options;
}

Runtime::Runtime(const RuntimeOptions& options)
    : engine_(std::make_shared<detail::Engine>(checked(options))) {}

Runtime::~Runtime() = default;

Runtime& Runtime::global() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

Counters Runtime::counters() const { return engine_->counters(); }

}  // namespace hotforge
