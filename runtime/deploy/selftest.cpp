#include "hotforge/selftest.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/temporary_folder.h"
#include "jit/toolkit.h"
#include "runtime/deploy/worker.h"

namespace hotforge {
namespace {

using Stage = PrewarmProgress::Stage;
using workload::Case;

using Planned = std::pair<const Case*, Config>;

std::vector<Planned> plan_checks(const std::vector<Case>& cases, const Gpu& gpu, const Config& pins) {
  std::vector<Planned> plan;
  std::set<std::pair<const Operation*, std::string>> checked;
  const auto add = [&](const Case& item, const Config& config) {
    plan.emplace_back(&item, config);
    checked.emplace(&item.problem->operation(), config.word("family"));
  };
  for (const Case& item : cases) {
    std::set<std::string> families;
    for (const Config& config : for_case(item, [&] { return item.problem->select(gpu, pins).candidates; })) {
      if (families.emplace(config.word("family")).second) add(item, config);
    }
  }
  for (const Case& item : cases) {
    for (const std::string_view family : item.problem->families()) {
      if (!pins.empty() || checked.contains({&item.problem->operation(), std::string(family)})) continue;
      try {
        add(item, item.problem->select(gpu, Config(fmt::format("family={}", family))).candidates.front());
      } catch (const Error& error) {
        // The family does not take this case, or this GPU.
        if (error.kind() != ErrorKind::invalid_argument) throw;
      }
    }
  }
  std::ranges::stable_sort(plan, {}, &Planned::first);
  return plan;
}

Check check_of(const Search& search, const Config& config) {
  Check check{
      .id = search.id, .config = config.text(), .ok = !search.config.empty(), .time_us = search.time_us};
  if (!check.ok) check.detail = search.trials.empty() ? search.detail : search.trials.front().detail;
  return check;
}

}  // namespace

Workload sample_workload() {
  Json cases = Json::array();
  for (const Operation* operation : operations()) {
    const Json samples = Json::parse(operation->samples());
    for (const auto& [id, keys] : samples.items()) {
      cases.push_back({{"id", fmt::format("{}/{}", operation->name, id)}, {"op", operation->name}});
      cases.back().update(keys);
    }
  }
  return Workload::parse(workload::file_text(cases));
}

SelftestReport selftest(const Workload& workload, const Deployment& deployment,
                        const PrewarmOptions& options) {
  deploy::check(options);
  const TemporaryFolder folder;
  const RuntimeOptions& given = deploy::runtime_of(deployment).engine().options();
  Runtime runtime({.cache = folder / "kernels.db", .templates = given.templates, .watchdog = given.watchdog});
  const auto here =
      deploy::Environment::here({&runtime, deployment.target, deployment.device, deployment.pins});
  deploy::Environment& environment = *here;
  const Gpu& gpu = environment.gpu;
  SelftestReport result{.gpu = {gpu.model, gpu.target(), gpu.sms},
                        .driver = driver::status().version,
                        .nvrtc = jit::nvrtc_info(gpu.cuda, gpu.target()).version};
  const std::vector<Planned> plan = plan_checks(workload.data().cases, gpu, deployment.pins);
  const auto report = [&](Stage stage, std::size_t done, std::string activity) {
    if (options.progress)
      options.progress(
          {stage, static_cast<int>(done), static_cast<int>(plan.size()), -1, std::move(activity)});
  };

  std::vector<jit::Source> sources;
  sources.reserve(plan.size());
  for (const auto& [item, config] : plan) sources.push_back(item->problem->source(gpu, config));
  std::size_t compiled = 0;
  // One that does not compile fails its check.
  environment.engine.kernels().get_all(sources, gpu,
                                       [&](auto&&...) { report(Stage::compiling, ++compiled, ""); });

  deploy::Worker worker(environment, options);
  for (const Planned& each : plan) {
    // With every setting pinned, a search has one candidate.
    environment.pins = each.second;
    const auto tick = [&](const std::string&) {
      report(Stage::tuning, result.checks.size(), each.first->id);
    };
    result.checks.push_back(
        check_of(worker.tune(*each.first, deploy::Clock::time_point::max(), tick), each.second));
  }
  return result;
}

}  // namespace hotforge
