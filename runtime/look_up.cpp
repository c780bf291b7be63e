// The engine's choice of a config.
#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "runtime/engine.h"

namespace hotforge::detail {
namespace {

using Match = cache::Hint::Match;

bool agrees(const Config& config, const Config& pins) {
  return std::all_of(pins.entries().begin(), pins.entries().end(),
                     [&](const Config::Entry& pin) { return config.find(pin.first) == pin.second; });
}

/// What a look-up is for, and the configs that a search would try for it.
struct Wanted {
  const Problem& problem;
  const Gpu& gpu;
  const Config& pins;
  Selection selection;
};

void pass_over(const cache::Hint& hint, const Error& error) {
  log::write(log::Level::debug,
             fmt::format("passing over the stored {}: {}", hint.tuning.config, error.what()));
}

std::optional<Config> stored_config(const cache::Hint& hint) {
  try {
    return Config(hint.tuning.config);
  } catch (const Error& error) {
    pass_over(hint, error);
    return std::nullopt;
  }
}

/// The stored config as this problem would run it; nothing if it no longer applies or breaks a pin.
std::optional<Resolution> from_hint(const cache::Hint& hint, Config config, const Wanted& wanted) {
  // Selecting is the slow part of a look-up, and a candidate has been through it.
  if (const std::vector<Config>& known = wanted.selection.candidates;
      std::find(known.begin(), known.end(), config) == known.end()) {
    try {
      config = std::move(wanted.problem.select(wanted.gpu, config).candidates.front());
    } catch (const Error& error) {
      pass_over(hint, error);
      return std::nullopt;
    }
  }
  if (!agrees(config, wanted.pins)) return std::nullopt;
  const Origin origin = hint.match == Match::exact   ? Origin::tuned
                        : hint.match == Match::stale ? Origin::stale
                                                     : Origin::nearby;
  return Resolution{.config = std::move(config), .origin = origin, .tuning = hint.tuning};
}

/// Another bucket's winner may be valid here and yet far slower than the default, as a prefill kernel is at
/// decoding. It is trusted only if it is of the default's family, and one that a search here would try.
/// A config that lacks some values suits if they could be filled in so.
bool suits(const Config& config, const Selection& selection) {
  const std::vector<Config>& candidates = selection.candidates;
  return std::any_of(candidates.begin(), candidates.end(), [&](const Config& candidate) {
    return candidate.find("family") == candidates.front().find("family") && agrees(candidate, config);
  });
}

/// A family that is passed over and yet has candidates is unproven: it runs only where a search has checked
/// it.
bool unproven(const Config& config, const Selection& selection) {
  return std::any_of(selection.rejections.begin(), selection.rejections.end(),
                     [&](const Rejection& each) { return config.find("family") == each.family; });
}

}  // namespace

cache::TuningKey Engine::tuning_key(const Problem& problem, const Gpu& gpu, const Config& pins) {
  // The best of some candidates must not pass for the best of all.
  std::string variant = problem.variant();
  if (gpu.cluster_blocks < kMaxClusterBlocks) variant += fmt::format(" clusters({})", gpu.cluster_blocks);
  if (!pins.empty()) variant += " pinned(" + pins.text() + ")";
  return {std::string(problem.operation().name), variant, problem.bucket().text(), gpu,
          kernels_.compiler().digest()};
}

std::optional<Resolution> Engine::look_up(const Problem& problem, const Gpu& gpu, const Config& pins,
                                          cache::Snapshot* snapshot,
                                          const std::function<bool(const Config&)>& takes) {
  const Wanted wanted{problem, gpu, pins, problem.select(gpu, pins)};
  const Selection& selection = wanted.selection;
  const Config& first = selection.candidates.front();
  const auto binary_of = [&](const Config& config) { return kernels_.key(problem.source(gpu, config), gpu); };
  const std::vector<cache::Verdict> wrong =
      snapshot != nullptr ? snapshot->wrong_on(gpu.model) : cache_.wrong_on(gpu.model);
  const auto barred = [&](const Config& config) {
    return !wrong.empty() && std::ranges::count(wrong, binary_of(config), &cache::Verdict::binary) > 0;
  };
  const auto accept = [&](const Config& config) { return !barred(config) && takes(config); };
  const auto finish = [&](Resolution resolution) {
    resolution.rejections = selection.rejections;
    std::erase_if(resolution.rejections,
                  [&](const Rejection& each) { return resolution.config.find("family") == each.family; });
    if (resolution.config.find("family") == first.find("family")) resolution.warning = selection.warning;
    return resolution;
  };
  if (!pins.empty() && selection.candidates.size() == 1) {
    return accept(first) ? std::optional(finish({first, Origin::pinned})) : std::nullopt;
  }

  const cache::TuningKey key = tuning_key(problem, gpu);
  // A binary's key covers its source and the headers that it reaches, and no others.
  const auto is_current = [&](const cache::Tuning& tuning) {
    const cache::Hint hint{Match::stale, tuning};
    const std::optional<Config> config = stored_config(hint);
    const std::optional<Resolution> stored = config ? from_hint(hint, *config, wanted) : std::nullopt;
    return stored && binary_of(stored->config) == tuning.binary;
  };
  const auto usable = [&](const cache::Hint& hint, const Config& config) {
    std::optional<Resolution> stored = from_hint(hint, config, wanted);
    return stored && (hint.match == Match::exact || !unproven(stored->config, selection)) ? stored
                                                                                          : std::nullopt;
  };
  // The usual case reads one row, however many buckets the cache holds.
  if (snapshot == nullptr) {
    for (const cache::Hint& hint : cache_.same_bucket(key).hints(key, is_current)) {
      // A search under these pins comes before a stale one under none.
      if (hint.match != Match::exact && !pins.empty()) break;
      const std::optional<Config> config = stored_config(hint);
      std::optional<Resolution> stored = config ? usable(hint, *config) : std::nullopt;
      if (stored && accept(stored->config)) return finish(std::move(*stored));
    }
  }

  const auto hints_for = [&](const cache::TuningKey& each) {
    return snapshot != nullptr ? snapshot->related(each).hints(each, is_current)
                               : cache_.related(each).hints(each, is_current);
  };
  std::vector<cache::Hint> hints = hints_for(key);
  if (!pins.empty()) {
    const std::vector<cache::Hint> pinned = hints_for(tuning_key(problem, gpu, pins));
    hints.insert(hints.end(), pinned.begin(), pinned.end());
    std::stable_sort(hints.begin(), hints.end(),
                     [](const auto& a, const auto& b) { return a.match < b.match; });
  }

  std::vector<std::pair<const cache::Hint*, Config>> last_resorts;
  for (const cache::Hint& hint : hints) {
    std::optional<Config> config = stored_config(hint);
    if (!config) continue;
    const bool borrowed = hint.match == Match::nearby;
    std::optional<Resolution> stored =
        !borrowed || suits(*config, selection) ? usable(hint, *config) : std::nullopt;
    if (borrowed && !(stored && suits(stored->config, selection))) {
      last_resorts.emplace_back(&hint, std::move(*config));
    } else if (stored && accept(stored->config)) {
      return finish(std::move(*stored));
    }
  }
  for (const Config& candidate : selection.candidates) {
    if (selection.rest_unproven && &candidate != &first) break;
    if (unproven(candidate, selection) || !accept(candidate)) continue;
    Resolution guess = finish({candidate, Origin::heuristic});
    if (barred(first)) {
      guess.warning = fmt::format("{} {} runs {}, as its default kernel gave a wrong answer on the {}",
                                  problem.operation().name, problem.variant(), candidate.text(), gpu.model);
    }
    return guess;
  }
  for (const auto& [hint, config] : last_resorts) {
    std::optional<Resolution> stored = usable(*hint, config);
    if (stored && accept(stored->config)) return finish(std::move(*stored));
  }
  return std::nullopt;
}

std::optional<Resolution> Engine::try_resolve(const Problem& problem, const Gpu& gpu, const Config& pins,
                                              cache::Snapshot* snapshot) {
  return look_up(problem, gpu, pins, snapshot, [](const Config&) { return true; });
}

Resolution Engine::resolve(const Problem& problem, const Gpu& gpu, const Config& pins,
                           cache::Snapshot* snapshot) {
  if (std::optional<Resolution> best = try_resolve(problem, gpu, pins, snapshot)) return *std::move(best);
  const Selection selection = problem.select(gpu, pins);
  const std::string first = kernels_.key(problem.source(gpu, selection.candidates.front()), gpu);
  std::string example;
  for (const cache::Verdict& verdict : cache_.wrong_on(gpu.model)) {
    if (verdict.binary != first) continue;
    example = fmt::format(", such as \"{}\"{}{}: {}", verdict.config,
                          verdict.bucket.empty() ? "" : " at sizes ", verdict.bucket, verdict.detail);
  }
  fail(ErrorKind::unavailable,
       "every kernel for {} {}, sizes {}{}, gave a wrong answer on the {}{}; {} or, if the GPU was at fault, "
       "check "
       "them again at those sizes with `hotforge prewarm --retune`",
       problem.operation().name, problem.variant(), problem.bucket().text(),
       pins.empty() ? "" : ", pins " + pins.text(), gpu.model, example,
       !pins.empty()             ? "change the pins"
       : selection.rest_unproven ? "mend the kernel"
                                 : "pin another family");
}

std::optional<Resolution> Engine::resolve_cached(const Problem& problem, const Gpu& gpu, const Config& pins) {
  return look_up(problem, gpu, pins, nullptr, [&](const Config& config) {
    return kernels_.find(problem.source(gpu, config), gpu) != nullptr;
  });
}

void Engine::choose(const Problem& problem, const Gpu& gpu, const Config& pins, PlanState& plan) {
  plan.resolution = resolve(problem, gpu, pins);
  const jit::Source source = problem.source(gpu, plan.resolution.config);
  const auto settle_for_cached = [&] {
    std::optional<Resolution> cached = resolve_cached(problem, gpu, pins);
    if (!cached) return false;
    plan.resolution = std::move(*cached);
    plan.binary = kernels_.get(problem.source(gpu, plan.resolution.config), gpu);
    return true;
  };

  if (options_.mode == Mode::frozen) {
    plan.binary = kernels_.find(source, gpu);
    if (plan.binary || settle_for_cached()) return;
    kernels_.refuse_miss(
        source, gpu,
        fmt::format("{} {}, sizes {}, config {}", problem.operation().name, problem.variant(),
                    problem.bucket().text(), plan.resolution.config.text()));
  }
  try {
    plan.binary = kernels_.get(source, gpu);
  } catch (const Error& error) {
    // A host with a shipped cache and no NVRTC is as good as frozen.
    if (error.kind() != ErrorKind::unavailable || !settle_for_cached()) throw;
  }
}

}  // namespace hotforge::detail
