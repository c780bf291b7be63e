#include "runtime/engine.h"

#include "base/error.h"
#include "base/log.h"
#include "driver/stream.h"
#include "jit/nvrtc.h"

namespace hotforge::detail {
namespace {

Config with_family(Config pins, std::string_view family) {
  if (family.empty()) return pins;
  if (const auto pinned = pins.find("family"); pinned && *pinned != family) {
    refuse("pins has family={}, but this call always runs family={}; drop that pin", *pinned, family);
  }
  pins.set("family", family);
  return pins;
}

}  // namespace

Engine::Engine(const RuntimeOptions& options)
    : options_(options), cache_({options.cache, options.shipped}), kernels_(options_, cache_) {}

Counters Engine::counters() const { return {kernels_.compiles(), kernels_.hits(), tunings_}; }

const PlanState& Engine::plan(std::shared_ptr<const Problem> problem, const driver::Context& context,
                              const Config& pins) {
  const Gpu& gpu = context.gpu;
  PlanState state{.context = &context, .scratch = &scratch_};
  choose(*problem, gpu, pins, state);
  const Config& config = state.resolution.config;

  const driver::ContextScope entered(context);
  state.launcher = problem->launcher(gpu, config, kernels_.load(*state.binary, context));
  state.workspace_bytes = state.launcher->workspace_bytes();

  jit::warn_if_serialised(state.binary->log, state.binary->compiler);
  if (!state.resolution.warning.empty()) log::warn_once(state.resolution.warning);
  if (log::enabled(log::Level::info)) {
    log::write(log::Level::info,
               fmt::format("{} {}, sizes {}: {} ({})", problem->op(), problem->variant(),
                           problem->bucket().text(), config.text(), to_string(state.resolution.origin)));
  }
  state.problem = std::move(problem);
  const std::lock_guard lock(plans_mutex_);
  return plans_.emplace_back(std::move(state));
}

bool Engine::wants_tuning(const Problem& problem, const Gpu& gpu, const Config& pins) {
  return options_.mode == Mode::tune && problem.work().bytes > 0 &&
         problem.select(gpu, pins).candidates.size() > 1 &&
         resolve(problem, gpu, pins).origin > Origin::tuned;
}

const PlanState& Engine::plan_call(const CallKey& key, const void* args, const Config& call_pins,
                                   std::optional<Stream> stream) {
  const driver::Context& context = *key.context;
  const auto capturing = [&] {
    const driver::ContextScope entered(context);
    return stream && driver::capture_id(*stream);
  };
  PlanTable::Found found = table_.find(key, call_pins);
  if (found.plan != nullptr && (!found.awaits_tuning || capturing())) return *found.plan;

  const Config pins = with_family(call_pins, key.family);
  const std::shared_ptr<const Problem> problem = key.problem(args);
  if (observer_) observer_(*problem);

  const bool untuned = wants_tuning(*problem, context.gpu, pins);
  found.awaits_tuning = untuned && capturing();
  if (untuned && !found.awaits_tuning) {
    if (const tuner::SearchResult result = tune(*problem, context, pins); !result.has_winner()) {
      log::warn_once(fmt::format("{} {} runs untuned: {}", problem->op(), problem->variant(), result.detail));
    }
  }
  found.plan = &plan(problem, context, pins);
  table_.store(key, call_pins, found);
  return *found.plan;
}

ExerciseSetup Engine::exercise_setup(const driver::Context& context, Stream stream,
                                     std::size_t rotate_bytes) {
  const auto load = [this, &context](const jit::Source& source) -> const driver::Module& {
    return kernels_.load(*kernels_.get(source, context.gpu), context);
  };
  return {context.gpu, stream, rotate_bytes, load};
}

}  // namespace hotforge::detail
