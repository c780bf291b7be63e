// A kernel family: one way to compute an operation.
#pragma once

#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "framework/problem.h"
#include "framework/setting.h"
#include "framework/source_writer.h"

namespace hotforge {

/// The GPUs that a family runs on, as 90 for SM90.
struct Architectures {
  /// Empty if the GPU is one of them.
  [[nodiscard]] std::string obstacle(const Gpu& gpu) const;

  /// What other GPUs lack: "wgmma".
  std::string_view feature;
  int least = 0;
  bool and_later = true;
};

enum class Role {
  fallback,  ///< Offered only if no earlier family applies.
  rival,     ///< Its candidates join the search after those of earlier families.
  unproven,  ///< Never the default: it runs once tuning has checked its answers on the GPU, or if it is
             ///< pinned.
};

/// A loaded kernel. `run` gets only calls that are checked, not empty, and of a variant that it serves. It
/// must not allocate, lock or synchronise.
template <class Call>
struct Launch {
  std::function<void(const Call&, Stream, std::byte* workspace)> run;
  /// 0, or at least kCounterBytes.
  std::size_t workspace_bytes = 0;
};

/// `P` is the operation's problem. The functions are pure, and all but `load` are optional.
template <class P>
struct Family {
  std::string_view name;
  KernelName kernel;
  std::span<const Setting> settings;
  Architectures architectures;
  Role role = Role::fallback;
  /// Why it cannot take the problem; empty if it can.
  std::string (*obstacle)(const P&) = nullptr;
  /// Configs with every setting, best guess first; without it, the defaults. The pins are a hint for choosing
  /// the other values: the caller lays them over each result, and drops those that then have a flaw.
  std::vector<Config> (*candidates)(const P&, const Gpu&, const Config& pins) = nullptr;
  /// Why allowed values cannot run together; empty if they can. Every config that passes must be right for
  /// the whole variant.
  std::string (*flaw)(const P&, const Gpu&, const Config&) = nullptr;
  /// Adds what the kernel needs besides the variant's traits and the settings.
  void (*source)(const P&, const Gpu&, const Config&, SourceWriter&) = nullptr;
  Launch<typename P::Call> (*load)(const P&, const Gpu&, const Config&, const driver::Module&) = nullptr;

  [[nodiscard]] std::string obstacle_of(const P& problem, const Gpu& gpu) const {
    std::string reason = architectures.obstacle(gpu);
    return reason.empty() && obstacle ? obstacle(problem) : reason;
  }
  /// For a config with any values.
  [[nodiscard]] std::string flaw_of(const P& problem, const Gpu& gpu, const Config& config) const {
    std::string reason = check_values(settings, config);
    return reason.empty() && flaw ? flaw(problem, gpu, config) : reason;
  }
  [[nodiscard]] bool fits(const P& problem, const Gpu& gpu, const Config& config) const {
    return flaw_of(problem, gpu, config).empty();
  }
};

/// For Family::flaw: empty if an SM has room for so many blocks with so much shared memory each.
std::string shared_memory_flaw(const Gpu& gpu, int bytes, int blocks = 1);
/// The same for an estimate of a thread's registers.
std::string register_flaw(int needed, int available);
/// The most that a thread can have.
inline constexpr int kThreadRegisters = 255;

}  // namespace hotforge
