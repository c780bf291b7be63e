// What a Runtime does, for any operation: problem -> config -> binary -> plan.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cache/cache.h"
#include "driver/context.h"
#include "framework/operation.h"
#include "hotforge/runtime.h"
#include "runtime/kernel_store.h"
#include "runtime/plan_table.h"
#include "runtime/scratch.h"
#include "runtime/workload/recorder.h"
#include "tuner/search.h"

namespace hotforge::detail {

/// The config that the look-up chose.
struct Resolution {
  Config config;
  Origin origin = Origin::heuristic;
  std::vector<Rejection> rejections;
  /// For the user, if this config runs.
  std::string warning;
  /// The stored row that the config came from, if any. It may be another bucket's.
  std::optional<cache::Tuning> tuning;
};

/// A loaded kernel, owned by its engine. Only `barred` ever changes.
class PlanState {
 public:
  std::shared_ptr<const Problem> problem;
  Resolution resolution;
  const driver::Context* context = nullptr;
  BinaryPtr binary;
  std::unique_ptr<const Launcher> launcher;
  std::size_t workspace_bytes = 0;
  ScratchPool* scratch = nullptr;
  /// Set once its binary is known to give wrong answers on this GPU model.
  std::atomic<bool> barred = false;

  /// Throws the error of launching a barred plan.
  [[noreturn]] void refuse_launch() const;
};

/// Thread-safe. What takes a Gpu needs no driver, so the GPU may be absent.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(const RuntimeOptions& options);

  [[nodiscard]] const RuntimeOptions& options() const { return options_; }
  [[nodiscard]] Counters counters() const;
  cache::Cache& cache() { return cache_; }
  /// Gets or compiles the binary of Problem::source(gpu, config).
  KernelStore& kernels() { return kernels_; }
  workload::Recorder& recorder() { return recorder_; }

  /// Where a search under these pins keeps its trials and its winner.
  cache::TuningKey tuning_key(const Problem& problem, const Gpu& gpu, const Config& pins = {});
  /// The best known config: tuned, stale, nearby, or the default, but none whose binary was found wrong on
  /// this GPU model. Compiles nothing, whatever the mode. With a `snapshot` of cache(), it reads from that.
  std::optional<Resolution> try_resolve(const Problem& problem, const Gpu& gpu, const Config& pins = {},
                                        cache::Snapshot* snapshot = nullptr);
  /// The same, but throws ErrorKind::unavailable if no config is left.
  Resolution resolve(const Problem& problem, const Gpu& gpu, const Config& pins = {},
                     cache::Snapshot* snapshot = nullptr);
  /// The best config whose binary is in a cache, which is what frozen mode runs.
  std::optional<Resolution> resolve_cached(const Problem& problem, const Gpu& gpu, const Config& pins = {});

  /// Searches and stores the winner, unless a cache holds one and this is no retune. Searches on one GPU take
  /// turns, and so do processes that search for one key. A retune resumes only Cache::own_trials().
  tuner::SearchResult tune(const Problem& problem, const driver::Context& context, const Config& pins = {},
                           const tuner::SearchOptions& options = {});

  /// Whether a deadline cut short the search that chose it, so that tune() would resume that.
  bool is_provisional(const cache::Tuning& tuning);
  /// Makes calls look their configs up again, after another process has tuned them.
  void drop_guesses() { table_.drop_guesses(); }

  /// Stores a verdict, and bars or frees the plans of its binary.
  void record(const cache::Verdict& verdict);
  /// Does the same for the verdicts that others have stored.
  void review_plans(const std::string& model);

  /// Resolves as the mode says, compiles and loads. Never tunes. Each call makes a new plan.
  const PlanState& plan(std::shared_ptr<const Problem> problem, const driver::Context& context,
                        const Config& pins = {});
  /// The plan of a call, made on first use and, in tune mode, tuned first unless `stream` is capturing.
  const PlanState& plan_call(const CallKey& key, const void* args, const Config& pins,
                             std::optional<Stream> stream);

  /// For Problem::test_inputs(), which must run with `context` current.
  TestSetup test_setup(const driver::Context& context, Stream stream,
                       std::size_t rotate_bytes = tuner::kRotateBytes);

 private:
  /// Offers valid configs to `accept`, best first, and returns the first that it takes.
  std::optional<Resolution> look_up(const Problem& problem, const Gpu& gpu, const Config& pins,
                                    cache::Snapshot* snapshot,
                                    const std::function<bool(const Config&)>& accept);
  /// Sets a plan's resolution and binary, as the mode says.
  void choose(const Problem& problem, const Gpu& gpu, const Config& pins, PlanState& plan);
  void bar_plans(const std::string& model);
  bool wants_tuning(const Problem& problem, const Gpu& gpu, const Config& pins);

  RuntimeOptions options_;
  cache::Cache cache_;
  KernelStore kernels_;
  ScratchPool scratch_;
  std::mutex plans_mutex_;
  std::vector<std::unique_ptr<PlanState>> plans_;
  PlanTable table_;
  workload::Recorder recorder_;
  std::atomic<std::uint64_t> tunings_ = 0;
};

}  // namespace hotforge::detail
