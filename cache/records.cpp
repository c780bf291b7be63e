#include "cache/records.h"

#include <fmt/core.h>

#include <sstream>
#include <tuple>

namespace hotforge::cache {

int cuda_version(const std::string& compiler) {
  short major = 0;
  char dot = 0;
  short minor = 0;
  std::istringstream(compiler) >> major >> dot >> minor;
  return 1000 * major + 10 * minor;
}

bool can_load(int cuda, const std::string& compiler) {
  return cuda == 0 || cuda_version(compiler) / 1000 <= cuda / 1000;
}

std::string TuningKey::text() const {
  return fmt::format("{} [{}] [{}] on {} (sm_{}, {} SMs), templates {}", op, variant, bucket, gpu.model,
                     gpu.arch, gpu.sms, digest);
}

std::string_view to_string(Trial::Status status) {
  switch (status) {
    case Trial::Status::started: return "started";
    case Trial::Status::timed: return "timed";
    case Trial::Status::rejected: return "rejected";
    case Trial::Status::wrong: return "wrong";
    case Trial::Status::failed: break;
  }
  return "failed";
}

bool Verdict::same_check(const Verdict& other) const {
  return std::tie(model, binary, bucket, config) ==
         std::tie(other.model, other.binary, other.bucket, other.config);
}

bool Verdict::overrules(const Verdict& other) const {
  return same_check(other) && std::tie(time, wrong) > std::tie(other.time, other.wrong);
}

}  // namespace hotforge::cache
