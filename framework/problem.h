// What an operation gives the runtime and the tuner. They know no operation by name.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "base/bucket.h"
#include "base/gpu.h"
#include "driver/kernel.h"
#include "hotforge/plan.h"
#include "jit/source.h"

namespace hotforge {

class Operation;
struct Limits;

/// A workspace starts with this many bytes of counters, which every launch finds zero and leaves zero.
/// The rest is scratch with no meaning between launches. That is what lets plans share one workspace.
inline constexpr std::size_t kCounterBytes = std::size_t{64} << 10;

/// A loaded kernel with its config. Immutable.
class Launcher {
 public:
  virtual ~Launcher() = default;
  /// 0, or at least kCounterBytes. It holds for every call that the launcher accepts.
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  /// Checks the arguments, refusing those that the kernel was not built for, and launches in the current
  /// context. No allocation, lock, formatting or synchronisation. `workspace` has workspace_bytes().
  virtual void launch(const void* args, Stream stream, std::byte* workspace) const = 0;
};

struct Verdict {
  bool ok = false;
  /// The worst element's error, as a share of what it is allowed.
  double error = 0;
  /// What is wrong and where; empty when ok.
  std::string detail;
};

/// Seeded random inputs for one problem, with guarded outputs and the reference answer.
class TestInputs {
 public:
  virtual ~TestInputs() = default;
  /// How many sets of inputs there are to rotate over.
  [[nodiscard]] virtual int copies() const = 0;
  /// One asynchronous, capturable call on one of the sets.
  virtual void launch(const Launcher& launcher, int copy, std::byte* workspace) const = 0;
  /// Poisons the outputs, runs the launcher, and compares every element and guard byte. Synchronises.
  [[nodiscard]] virtual Verdict check(const Launcher& launcher, std::byte* workspace) const = 0;
};

struct TestSetup {
  Gpu gpu;
  /// All work on the inputs goes here.
  Stream stream = nullptr;
  /// Inputs are copied until they pass this size (2 to 64 copies), to defeat the L2 cache. 0 gives one set.
  std::size_t rotate_bytes = 0;
  /// Compiles or finds a helper kernel. The module outlives the inputs.
  std::function<const driver::Module&(const jit::Source&)> load;
  /// The most device memory that the inputs may take.
  std::size_t max_bytes = SIZE_MAX;

  /// How many sets of inputs defeat the L2 cache, if a launch touches so many bytes.
  [[nodiscard]] int copies_for(double bytes) const;
  /// Throws ErrorKind::out_of_memory past `max_bytes`.
  void expect_room(std::size_t bytes) const;
};

/// The least that a call must do.
struct Work {
  double flops = 0;
  double bytes = 0;
};

struct Selection {
  /// Full configs that agree with the pins, best guess first. Never empty.
  std::vector<Config> candidates;
  /// The families ahead of the first candidate's that do not apply.
  std::vector<Rejection> rejections;
  /// Given once if the first candidate runs: the caller got a slow kernel without asking for it.
  std::string warning;
  /// Whether the candidates after the first may not even compile, and so run only once a search has chosen
  /// them.
  bool rest_unproven = false;
};

struct SearchPolicy {
  /// With a budget, a search tries the most promising candidates for so long. With 0, it tries them all.
  double budget_seconds = 0;
  /// Whether a candidate that spills or serialises wgmma loses without being timed.
  bool rejects_spills = true;
};

/// What the host knows about a call, without pointers. Immutable.
class Problem {
 public:
  virtual ~Problem() = default;

  [[nodiscard]] virtual const Operation& operation() const = 0;
  /// The canonical text of all that is compiled in.
  [[nodiscard]] virtual std::string variant() const = 0;
  [[nodiscard]] virtual Bucket bucket() const = 0;
  [[nodiscard]] virtual Work work() const = 0;
  /// Adds the workload keys, but for `id` and `op`, from which the operation's reader makes an equal problem.
  virtual void write_case(nlohmann::ordered_json& object) const = 0;

  /// What its case's `limits` may hold. By default the operation's.
  [[nodiscard]] virtual Limits limits() const;
  [[nodiscard]] virtual SearchPolicy search_policy() const { return {}; }

  /// The names of the families that may be pinned, whether or not they take it.
  [[nodiscard]] virtual std::vector<std::string_view> families() const { return {}; }
  /// Refuses pins that no kernel can honour, and says why. With a full config as the pins, this is the
  /// test of whether a cached config still applies.
  [[nodiscard]] virtual Selection select(const Gpu& gpu, const Config& pins) const = 0;
  /// These two take a config from select().
  [[nodiscard]] virtual jit::Source source(const Gpu& gpu, const Config& config) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Launcher> launcher(const Gpu& gpu, const Config& config,
                                                           const driver::Module& module) const = 0;

  /// Allocates in the current context.
  [[nodiscard]] virtual std::unique_ptr<TestInputs> test_inputs(const TestSetup& setup) const = 0;
};

}  // namespace hotforge
