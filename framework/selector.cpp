#include "framework/selector.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"

namespace hotforge {

bool Selector::wants(std::string_view family, Role role, const Architectures& architectures) {
  families_.push_back(family);
  if (const auto pinned = pins_.find("family")) return pinned == family;
  // An unproven kernel for another GPU explains nothing.
  if (role == Role::unproven) return architectures.obstacle(gpu_).empty();
  return role == Role::rival || selection_.candidates.empty();
}

void Selector::reject(std::string_view family, std::string reason) {
  if (selection_.candidates.empty())
    selection_.rejections.push_back({std::string(family), std::move(reason)});
}

void Selector::add(std::string_view family, Role role, std::vector<Config> configs,
                   const std::function<std::string(const Config&)>& flaw) {
  const bool last = role == Role::unproven && !pins_.find("family");
  std::vector<Config>& kept = last ? unproven_ : selection_.candidates;
  std::string first_reason;
  for (Config& config : configs) {
    config.set("family", family);
    for (const auto& [name, value] : pins_.entries()) {
      if (!config.find(name))
        return reject(family,
                      fmt::format("it has no setting named {}; its default is \"{}\"", name, config.text()));
    }
    config = overlaid(config, pins_);
    if (std::ranges::count(kept, config) != 0) continue;
    std::string reason = flaw(config);
    if (reason.empty()) kept.push_back(std::move(config));
    if (first_reason.empty()) first_reason = std::move(reason);
  }
  if (last && !kept.empty())
    first_reason =
        fmt::format("{} runs only once tuning has checked it on this GPU, or if it is pinned", family);
  reject(family, first_reason);
}

Selection Selector::finish(std::string_view variant) {
  if (!selection_.candidates.empty()) {
    selection_.candidates.insert(selection_.candidates.end(), unproven_.begin(), unproven_.end());
    return std::move(selection_);
  }
  if (!unproven_.empty()) {
    refuse("the config \"{0}\" fits only the unproven {1} kernel; add family={1} to run it", pins_.text(),
           unproven_.front().word("family"));
  }
  if (selection_.rejections.empty())
    refuse("config value family is \"{}\"; use one of {}", pins_.word("family"), fmt::join(families_, ", "));
  std::string reasons;
  for (const auto& [family, reason] : selection_.rejections)
    reasons += fmt::format("\n  {}: {}", family, reason);
  if (pins_.empty()) refuse("no kernel takes {}:{}", variant, reasons);
  refuse("no kernel takes {} with the config \"{}\"; change or drop those pins:{}", variant, pins_.text(),
         reasons);
}

}  // namespace hotforge
