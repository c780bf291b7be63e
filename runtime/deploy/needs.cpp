#include "runtime/deploy/needs.h"

#include <map>
#include <set>

#include "base/hash.h"
#include "base/parallel.h"
#include "cache/database.h"

namespace hotforge::deploy {
namespace {

std::optional<detail::Resolution> choose(Environment& environment, const Reached& bucket, Choice choice,
                                         cache::Snapshot& stored) {
  const Problem& problem = *bucket.problem;
  return workload::for_case(*bucket.item, [&] {
    if (choice != Choice::defaults)
      return environment.engine.try_resolve(problem, environment.gpu, environment.pins, &stored);
    return std::optional(
        detail::Resolution{problem.select(environment.gpu, environment.pins).candidates.front()});
  });
}

}  // namespace

std::vector<Reached> buckets_of(const Workload& workload) {
  std::vector<Reached> buckets;
  std::set<std::string> seen;
  const auto add = [&](const workload::Case& item, const std::shared_ptr<const Problem>& problem) {
    if (seen.insert(workload::identity(*problem)).second) buckets.push_back({&item, problem});
  };
  for (const workload::Case& item : workload.data().cases) add(item, item.problem);
  for (const workload::Case& item : workload.data().cases) {
    workload::for_each_bucket(item, [&](const auto& problem) { add(item, problem); });
  }
  return buckets;
}

Needs needs_of(Environment& environment, const std::vector<Reached>& buckets, Choice choice,
               const std::function<void()>& step) {
  cache::Snapshot stored(environment.engine.cache());
  std::mutex mutex;
  // By the hash of the source, which is much quicker to take than the key, as that covers the templates too.
  std::map<std::string, Need> kernels;
  std::set<std::string> configs;
  std::map<std::string, cache::TuningKey> tunings;
  Needs needs;
  const bool all = choice != Choice::measured || !stored.wrong_on(environment.gpu.model).empty();
  parallel_for(buckets.size(), [&](std::size_t i) {
    if (step) step();
    std::optional<detail::Resolution> chosen;
    try {
      chosen = choose(environment, buckets[i], choice, stored);
    } catch (const Error& error) {
      // No call of this bucket can run, as when a pin suits only some sizes.
      if (buckets[i].is_own() || error.kind() != ErrorKind::invalid_argument) throw;
      return;
    }
    if (!chosen) {
      const std::lock_guard lock(mutex);
      if (needs.unserved == nullptr || &buckets[i] < needs.unserved) needs.unserved = &buckets[i];
      return;
    }
    if (!all && !chosen->tuning) return;
    Need need{&buckets[i], chosen->config, buckets[i].problem->source(environment.gpu, chosen->config)};
    const std::string text = hash128(jit::listing(need.source));
    const std::lock_guard lock(mutex);
    if (chosen->tuning) tunings.try_emplace(chosen->tuning->key.text(), chosen->tuning->key);
    if (configs.insert(text + need.config.text()).second) needs.configs.push_back(need.bucket);
    if (Need& first = kernels[text]; first.bucket == nullptr || need.bucket < first.bucket)
      first = std::move(need);
  });

  for (auto& [text, need] : kernels) {
    need.key = environment.engine.kernels().key(need.source, environment.gpu);
    needs.kernels.push_back(std::move(need));
  }
  std::sort(needs.kernels.begin(), needs.kernels.end(),
            [](const Need& a, const Need& b) { return a.bucket < b.bucket; });
  for (auto& [text, key] : tunings) needs.tunings.push_back(std::move(key));
  return needs;
}

void require_right_kernels(Environment& environment, const Needs& needs) {
  if (const Reached* bucket = needs.unserved)
    workload::for_case(*bucket->item, [&] {
      environment.engine.resolve(*bucket->problem, environment.gpu, environment.pins);
    });
}

std::vector<Miss> misses_of(Environment& environment, const Needs& needs) {
  std::vector<Miss> misses;
  for (const Need& need : needs.kernels) {
    if (environment.engine.kernels().find(need.source, environment.gpu)) continue;
    misses.push_back(
        {need.bucket->item->id, need.bucket->problem->bucket().text(), need.config.text(), need.key});
  }
  return misses;
}

std::vector<Trial> public_trials(const std::vector<cache::Trial>& trials) {
  std::vector<Trial> result;
  result.reserve(trials.size());
  for (const cache::Trial& trial : trials) {
    result.push_back({trial.config, std::string(to_string(trial.status)), trial.time_us, trial.detail});
  }
  return result;
}

}  // namespace hotforge::deploy

hotforge::Coverage hotforge::coverage(const Workload& workload, const Deployment& deployment) {
  deploy::Environment environment(deployment, Mode::frozen);
  // A call does without a shipped file that it cannot open, and then this machine's own cache would pass for
  // it.
  for (const std::string& file : environment.engine.cache().files().shipped) {
    const auto guard = cache::lock_databases();
    const cache::Database opened(file, cache::Database::Access::shipped);
  }
  const std::vector<deploy::Reached> buckets = deploy::buckets_of(workload);
  const deploy::Needs needs = needs_of(environment, buckets, deploy::Choice::best);
  require_right_kernels(environment, needs);
  return {static_cast<int>(buckets.size()), static_cast<int>(needs.kernels.size()),
          misses_of(environment, needs), workload.uncovered()};
}
