// The choice among an operation's families.
#pragma once

#include "framework/family.h"

namespace hotforge {

/// Gathers a Selection from families offered fastest first.
class Selector {
 public:
  Selector(const Gpu& gpu, Config pins) : gpu_(gpu), pins_(std::move(pins)) {}

  template <class P>
  void offer(const Family<P>& family, const P& problem) {
    if (!wants(family.name, family.role, family.architectures)) return;
    if (std::string reason = family.obstacle_of(problem, gpu_); !reason.empty())
      return reject(family.name, std::move(reason));
    add(family.name, family.role,
        family.candidates ? family.candidates(problem, gpu_, pins_)
                          : std::vector{defaults_of(family.settings)},
        [&](const Config& config) { return family.flaw_of(problem, gpu_, config); });
  }

  /// Refuses, with every family's reason, if there is no candidate.
  Selection finish(std::string_view variant);

 private:
  bool wants(std::string_view family, Role role, const Architectures& architectures);
  void reject(std::string_view family, std::string reason);
  void add(std::string_view family, Role role, std::vector<Config> configs,
           const std::function<std::string(const Config&)>& flaw);

  const Gpu& gpu_;
  Config pins_;
  std::vector<std::string_view> families_;
  Selection selection_;
  std::vector<Config> unproven_;
};

}  // namespace hotforge
