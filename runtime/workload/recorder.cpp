#include "runtime/workload/recorder.h"

#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/hash.h"
#include "base/log.h"
#include "cache/key_lock.h"
#include "cache/location.h"

namespace hotforge::workload {
namespace {

constexpr std::chrono::seconds kLongestWait{5};

bool write_at(const std::string& file, std::size_t offset, std::string_view text) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  stream.seekp(static_cast<std::streamoff>(offset));
  return bool(stream << text << std::flush);
}

}  // namespace

Recorder::Recorder(const std::string& file) : file_(file.empty() ? file : cache::absolute_path(file)) {}

void Recorder::see(const Problem& problem) {
  if (file_.empty()) return;
  const std::lock_guard lock(mutex_);
  const std::string name = identity(problem);
  if (covered_.contains(name)) return;
  const std::string id = fmt::format("{}/{:016x}", problem.operation().name, hash64(name));
  const Json object = write_case(problem, id);
  try {
    read_case(object, 0);
  } catch (const Error& error) {
    // One case that no reader takes, such as an empty call's, would spoil the whole file.
    if (problem.work().bytes > 0)
      log::warn_once(fmt::format("HOTFORGE_RECORD leaves out {}: {}", name, error.what()));
    return;
  }
  add(object, id);
}

void Recorder::see(const Case& item) {
  if (file_.empty()) return;
  const std::lock_guard lock(mutex_);
  for_each_bucket(item, [&](const auto& problem) { covered_.insert(identity(*problem)); });
  const Json object = write_case(item);
  add(object, case_text(object));
}

void Recorder::add(const Json& object, const std::string& mark) {
  if (stopped_) return;
  try {
    append(object, mark);
  } catch (const Error& error) {
    stopped_ = true;
    log::warn_once(fmt::format("HOTFORGE_RECORD: {}: {}. Calls are no longer recorded", file_, error.what()));
  }
}

// Writes only the file's end, so that a long recording does not slow each new call more than the last.
void Recorder::append(const Json& object, const std::string& mark) {
  const cache::KeyLock lock(file_, "record", kLongestWait);
  if (lock.timed_out()) refuse("another process keeps it locked");
  if (std::error_code ignored; !std::filesystem::is_regular_file(file_, ignored))
    refuse("cannot be made; name a file in a writable folder");
  const std::string old = read_text(file_);
  if (!old.empty() && !checked_) cases_of(parse_json(old));
  checked_ = true;
  if (old.find(mark) != std::string::npos) return;

  // In a workload, the last bracket closes the list of cases, and the brace before it the last case.
  if (!old.empty() && old[old.find_last_not_of(" \t\r\n", old.rfind(']') - 1)] != '}')
    refuse("has uncovered after cases; move it before them");
  const std::size_t end = old.empty() ? 0 : old.rfind('}', old.rfind(']')) + 1;
  const std::string tail =
      old.empty() ? file_text(Json::array({object})) : ",\n  " + case_text(object) + old.substr(end);
  if (end + tail.size() > kMaxFileBytes) refuse("has reached the limit of {} MiB", kMaxFileBytes >> 20);
  if (write_at(file_, end, tail)) return;

  const std::string cause = std::strerror(errno);
  write_at(file_, end, old.substr(end));
  std::error_code ignored;
  std::filesystem::resize_file(file_, old.size(), ignored);
  refuse("cannot be written: {}", cause);
}

}  // namespace hotforge::workload
