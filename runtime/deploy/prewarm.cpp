#include "hotforge/prewarm.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <set>

#include "base/parallel.h"
#include "cache/maintenance.h"
#include "runtime/deploy/worker.h"

namespace hotforge {
namespace deploy {
namespace {

using Seconds = std::chrono::duration<double>;
using Stage = PrewarmProgress::Stage;

// Work on other threads, which leaves the caller's free to report progress and to stop it.
class Background {
 public:
  template <class Work>
  explicit Background(Work work) : result_(std::async(std::launch::async, [this, work] { work(*this); })) {}
  ~Background() { stopping_ = true; }
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;

  /// For the work: counts a step, and throws if the owner has gone.
  void step() {
    ++steps_;
    if (stopping_) throw std::runtime_error("stopped");
  }
  [[nodiscard]] int steps() const { return steps_; }

  /// Waits a tick. Passes on the work's exception.
  bool finished() {
    if (result_.valid() && result_.wait_for(kTick) == std::future_status::ready) result_.get();
    return !result_.valid();
  }

 private:
  std::atomic<int> steps_ = 0;
  std::atomic<bool> stopping_ = false;
  /// Last, as its destructor waits for the work.
  std::future<void> result_;
};

class Prewarm {
 public:
  Prewarm(const Workload& workload, const Deployment& deployment, const PrewarmOptions& options)
      : options_(options),
        caller_(runtime_of(deployment).engine()),
        environment_(deployment),
        buckets_(buckets_of(workload)) {
    if (options.tune && !environment_.device)
      environment_.offer(ask_for_local_gpu(deployment.device, options));
    if (options.budget_seconds > 0) {
      deadline_ = stage_start_ + std::chrono::duration_cast<Clock::duration>(Seconds(options.budget_seconds));
    }
  }

  // Every bucket gets a kernel before any gets a better one, so that a run cut short still leaves a cache
  // that covers the workload.
  PrewarmReport run() {
    if (file().empty()) refuse("there is no writable cache to fill; set HOTFORGE_CACHE or pass --cache");
    if (options_.retune && !environment_.device)
      fail(ErrorKind::unavailable, "retuning needs the {}, which is not here; run on one",
           environment_.gpu.model);
    const bool sharded = options_.shard.count > 1;
    const Clock::time_point start = Clock::now();
    Needs needs = plan(sharded ? Choice::defaults : Choice::best);
    const Clock::duration planning = Clock::now() - start;
    compile(own_part(std::move(needs.kernels)), deadline_);
    // The budget also pays for the last step, whose look-ups have more rows to read.
    deadline_ -= 2 * planning;
    if (options_.tune && environment_.device) tune();
    // A winner serves other buckets too, where it may be another binary, and a verdict moves them to their
    // next config. Few kernels are new, so the budget does not apply.
    if (sharded || searched_) {
      needs = plan(Choice::measured);
      compile(std::move(needs.kernels), Clock::time_point::max());
    }
    // A search that failed is in the report, and one that is left to others may yet find a right kernel.
    const bool failed = std::ranges::count(report_.searches, Search::Status::failed, &Search::status) > 0;
    if (!failed && !sharded && report_.complete) require_right_kernels(environment_, needs);

    report_.gpu = environment_.gpu.model;
    report_.buckets = static_cast<int>(buckets_.size());
    report_.compiled += static_cast<int>(environment_.engine.counters().compiles);
    return report_;
  }

 private:
  [[nodiscard]] const std::string& file() const { return environment_.engine.cache().files().writable; }

  template <class Item>
  [[nodiscard]] std::vector<Item> own_part(std::vector<Item> all) const {
    std::vector<Item> part;
    for (std::size_t i = options_.shard.index; i < all.size(); i += options_.shard.count)
      part.push_back(std::move(all[i]));
    return part;
  }

  Needs plan(Choice choice) {
    Needs needs;
    Background work(
        [&](Background& self) { needs = needs_of(environment_, buckets_, choice, [&] { self.step(); }); });
    wait_for(work, Stage::planning, buckets_.size());
    return needs;
  }

  void compile(std::vector<Need> needs, Clock::time_point deadline) {
    std::erase_if(needs, [&](const Need& need) { return !seen_.insert(need.key).second; });
    const std::size_t wanted = needs.size();
    std::erase_if(needs, [&](const Need& need) {
      return environment_.engine.kernels().find(need.source, environment_.gpu) != nullptr;
    });
    report_.cached += static_cast<int>(wanted - needs.size());
    if (needs.empty()) return;

    open_file();
    Background work([&](Background& self) {
      parallel_for(needs.size(), [&](std::size_t i) {
        Need& need = needs[i];
        if (Clock::now() >= deadline) return need.key.clear();
        workload::for_case(*need.bucket->item,
                           [&] { environment_.engine.kernels().get(need.source, environment_.gpu); });
        self.step();
      });
    });
    wait_for(work, Stage::compiling, needs.size());

    std::set<std::string> stored;
    for (const cache::BinaryEntry& entry : cache::list(file()).binaries) {
      if (cache::can_load(environment_.gpu.cuda, entry.compiler)) stored.insert(entry.key);
    }
    for (const Need& need : needs) {
      if (need.key.empty()) {
        report_.complete = false;
      } else if (!stored.contains(need.key)) {
        refuse_loss();
      }
    }
  }

  void tune() {
    std::vector<const workload::Case*> cases;
    for (const Reached& bucket : buckets_) {
      if (bucket.is_own()) cases.push_back(bucket.item);
    }
    std::vector<const workload::Case*> open;
    std::vector<std::size_t> places;
    for (const workload::Case* item : own_part(cases)) {
      const std::optional<detail::Resolution> best =
          environment_.engine.try_resolve(*item->problem, environment_.gpu, environment_.pins);
      if (best && best->origin == Origin::pinned) continue;
      if (best && best->origin == Origin::tuned && !options_.retune &&
          !environment_.engine.is_provisional(*best->tuning)) {
        const cache::Tuning& known = *best->tuning;
        report_.searches.push_back({item->id, Search::Status::known, best->config.text(), known.time_us,
                                    known.default_us, "",
                                    public_trials(environment_.engine.cache().trials(known.key))});
      } else {
        open.push_back(item);
        places.push_back(report_.searches.size());
        report_.searches.push_back({.id = item->id, .detail = "the time ran out"});
      }
    }
    if (!open.empty()) search(open, places);
    for (const Search& search : report_.searches) {
      if (search.status == Search::Status::tuned) ++report_.tuned;
      if (search.status == Search::Status::out_of_time || search.provisional) report_.complete = false;
    }
  }

  // The cores compile later cases' candidates while the GPU times earlier ones'.
  void search(const std::vector<const workload::Case*>& cases, const std::vector<std::size_t>& places) {
    open_file();
    searched_ = true;
    std::vector<jit::Source> sources;
    std::vector<int> ends;
    for (const workload::Case* item : cases) {
      add_candidates(*item->problem, sources);
      ends.push_back(static_cast<int>(sources.size()));
    }
    Background ahead([&](Background& self) { compile_ahead(sources, self); });
    Worker worker(environment_, options_);
    stage_start_ = Clock::now();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const auto tick = [&](const std::string& step) {
        report(Stage::tuning, i, cases.size(), cases[i]->id + ": " + step);
      };
      // Compiles end out of order, so the worker may still wait for the last few.
      while (ahead.steps() < ends[i] && Clock::now() < deadline_ && !ahead.finished()) {
        tick(fmt::format("compiling candidates, {}/{}", ahead.steps(), sources.size()));
      }
      if (Clock::now() >= deadline_) break;
      Search& search = report_.searches[places[i]] =
          workload::for_case(*cases[i], [&] { return worker.tune(*cases[i], deadline_, tick); });
      const cache::TuningKey key =
          environment_.engine.tuning_key(*cases[i]->problem, environment_.gpu, environment_.pins);
      const std::optional<cache::Tuning> stored = environment_.engine.cache().find_tuning(key);
      if (search.status == Search::Status::tuned && (!stored || stored->config != search.config))
        refuse_loss();
      caller_.review_plans(environment_.gpu.model);
      caller_.drop_guesses();
      report(Stage::tuning, i + 1, cases.size(), cases[i]->id, &search);
    }
    report_.compiled += worker.compiles();
  }

  void add_candidates(const Problem& problem, std::vector<jit::Source>& sources) {
    // Such a search compiles only those that it chooses to try.
    if (problem.search_policy().budget_seconds > 0) return;
    for (const Config& config : problem.select(environment_.gpu, environment_.pins).candidates) {
      jit::Source source = problem.source(environment_.gpu, config);
      if (seen_.insert(environment_.engine.kernels().key(source, environment_.gpu)).second)
        sources.push_back(std::move(source));
    }
  }

  void compile_ahead(const std::vector<jit::Source>& sources, Background& self) {
    // On Linux this holds for one thread and those it starts. It keeps the worker's launches prompt.
    setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, gettid()) + 5);
    parallel_for(sources.size(), [&](std::size_t i) {
      try {
        if (Clock::now() < deadline_) environment_.engine.kernels().get(sources[i], environment_.gpu);
      } catch (const Error& error) {
        // The search records why a candidate does not compile.
        if (error.kind() != ErrorKind::compile) throw;
      }
      self.step();
    });
  }

  // Kernel calls go on in memory when the file fails them. A pre-warm that did so would achieve nothing.
  void open_file() const { cache::merge(file(), {}); }
  [[noreturn]] void refuse_loss() const {
    fail(ErrorKind::cache,
         "cache {} did not take the results; check that it is writable and that its disk has room", file());
  }

  void wait_for(Background& work, Stage stage, std::size_t total) {
    stage_start_ = Clock::now();
    do {
      report(stage, work.steps(), total);
    } while (!work.finished());
    report(stage, work.steps(), total);
  }

  void report(Stage stage, std::size_t done, std::size_t total, std::string activity = {},
              const Search* finished = nullptr) const {
    if (!options_.progress) return;
    const Clock::time_point now = Clock::now();
    double left = -1;
    if (done > 0) {
      left =
          Seconds(now - stage_start_).count() * static_cast<double>(total - done) / static_cast<double>(done);
      left = std::max(0.0, std::min(left, Seconds(deadline_ - now).count()));
    }
    options_.progress(
        {stage, static_cast<int>(done), static_cast<int>(total), left, std::move(activity), finished});
  }

  const PrewarmOptions& options_;
  Clock::time_point stage_start_ = Clock::now();
  Clock::time_point deadline_ = Clock::time_point::max();
  detail::Engine& caller_;
  Environment environment_;
  std::vector<Reached> buckets_;
  /// The keys of the kernels that have been dealt with.
  std::set<std::string> seen_;
  bool searched_ = false;
  PrewarmReport report_;
};

}  // namespace
}  // namespace deploy

std::string_view to_string(Search::Status status) {
  constexpr std::array<std::string_view, 5> kNames{"tuned", "known", "out_of_time", "out_of_memory",
                                                   "failed"};
  return kNames.at(static_cast<std::size_t>(status));
}

PrewarmReport prewarm(const Workload& workload, const Deployment& deployment, const PrewarmOptions& options) {
  deploy::check(options);
  return deploy::Prewarm(workload, deployment, options).run();
}

}  // namespace hotforge
