#include "runtime/engine.h"

#include <algorithm>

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

void PlanState::refuse_launch() const {
  fail(ErrorKind::unavailable,
       "the plan's kernel, {} with the config \"{}\", has been found to give wrong answers on the {}; "
       "prepare the "
       "plan again",
       binary->name, resolution.config.text(), context->gpu.model);
}

Engine::Engine(const RuntimeOptions& options)
    : options_(options),
      cache_({.writable = options.cache, .shipped = options.shipped, .repair = options.mode != Mode::frozen}),
      kernels_(options_, cache_),
      recorder_(options.record) {}

void Engine::record(const cache::Verdict& verdict) {
  cache_.store_verdict(verdict);
  review_plans(verdict.model);
}

void Engine::review_plans(const std::string& model) {
  std::ignore = cache_.wrong_on(model);
  bar_plans(model);
}

void Engine::bar_plans(const std::string& model) {
  // Taken first, so that a later caller applies later verdicts.
  const std::lock_guard lock(plans_mutex_);
  const std::vector<cache::Verdict> wrong = cache_.last_wrong_on(model);
  for (const std::unique_ptr<PlanState>& plan : plans_) {
    if (plan->context->gpu.model == model)
      plan->barred = std::ranges::count(wrong, plan->binary->key, &cache::Verdict::binary) > 0;
  }
}

Counters Engine::counters() const { return {kernels_.compiles(), kernels_.hits(), tunings_}; }

const PlanState& Engine::plan(std::shared_ptr<const Problem> problem, const driver::Context& context,
                              const Config& pins) {
  const Gpu& gpu = context.gpu;
  auto made = std::make_unique<PlanState>();
  PlanState& state = *made;
  state.context = &context;
  state.scratch = &scratch_;
  choose(*problem, gpu, pins, state);
  const Config& config = state.resolution.config;

  const driver::ContextScope entered(context);
  state.launcher = problem->launcher(gpu, config, kernels_.load(*state.binary, context));
  state.workspace_bytes = state.launcher->workspace_bytes();

  jit::warn_if_serialised(state.binary->log, state.binary->compiler);
  if (!state.resolution.warning.empty()) log::warn_once(state.resolution.warning);
  if (log::enabled(log::Level::info)) {
    log::write(log::Level::info,
               fmt::format("{} {}, sizes {}: {} ({})", problem->operation().name, problem->variant(),
                           problem->bucket().text(), config.text(), to_string(state.resolution.origin)));
  }
  state.problem = std::move(problem);
  {
    const std::lock_guard lock(plans_mutex_);
    plans_.push_back(std::move(made));
  }
  // The look-up may have read new verdicts, and another thread's search may have added one since.
  bar_plans(gpu.model);
  return state;
}

bool Engine::wants_tuning(const Problem& problem, const Gpu& gpu, const Config& pins) {
  if (options_.mode != Mode::tune || problem.work().bytes <= 0 ||
      problem.select(gpu, pins).candidates.size() == 1)
    return false;
  const std::optional<Resolution> best = try_resolve(problem, gpu, pins);
  return !best || best->origin > Origin::tuned;
}

const PlanState& Engine::plan_call(const CallKey& key, const void* args, const Config& call_pins,
                                   std::optional<Stream> stream) {
  const driver::Context& context = *key.context;
  const auto capturing = [&] {
    const driver::ContextScope entered(context);
    return stream && driver::capture_id(*stream);
  };
  PlanTable::Found found = table_.find(key, call_pins);
  if (found.plan != nullptr && !found.plan->barred && (!found.awaits_tuning || capturing()))
    return *found.plan;

  const Config pins = with_family(call_pins, key.family);
  const std::shared_ptr<const Problem> problem = key.operation->problem(args);
  recorder_.see(*problem);

  const bool untuned = wants_tuning(*problem, context.gpu, pins);
  found.awaits_tuning = untuned && capturing();
  if (untuned && !found.awaits_tuning) {
    // The caller's other threads, and other processes, may need the rest meanwhile.
    const tuner::SearchResult result = tune(*problem, context, pins, {.memory_share = 0.5});
    if (!result.has_winner() && try_resolve(*problem, context.gpu, pins)) {
      log::warn_once(fmt::format("{} {} runs untuned: {}", problem->operation().name, problem->variant(),
                                 result.detail));
    }
  }
  do {
    found.plan = &plan(problem, context, pins);
  } while (found.plan->barred);
  table_.store(key, call_pins, found);
  return *found.plan;
}

TestSetup Engine::test_setup(const driver::Context& context, Stream stream, std::size_t rotate_bytes) {
  const auto load = [this, &context](const jit::Source& source) -> const driver::Module& {
    return kernels_.load(*kernels_.get(source, context.gpu), context);
  };
  return {context.gpu, stream, rotate_bytes, load};
}

}  // namespace hotforge::detail
