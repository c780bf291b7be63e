// Loading a workload's kernels into a live runtime.
#include <algorithm>

#include "runtime/deploy/needs.h"

hotforge::PreloadReport hotforge::preload(const Workload& workload, const Deployment& deployment) {
  if (!deployment.target.empty()) {
    refuse("target is \"{}\", but kernels load only on a GPU that is here; drop it, or use prewarm",
           deployment.target);
  }
  deploy::Environment environment(deployment, Mode::frozen);
  detail::Engine& engine = deploy::runtime_of(deployment).engine();
  for (const workload::Case& item : workload.data().cases) engine.recorder().see(item);

  const std::vector<deploy::Reached> buckets = deploy::buckets_of(workload);
  const deploy::Needs needs = needs_of(environment, buckets, deploy::Choice::best);
  require_right_kernels(environment, needs);
  std::vector<jit::Source> sources;
  sources.reserve(needs.kernels.size());
  for (const deploy::Need& need : needs.kernels) sources.push_back(need.source);

  PreloadReport report{.kernels = static_cast<int>(sources.size())};
  const std::vector<detail::Fetched> fetched = engine.kernels().get_all(sources, environment.gpu);
  for (std::size_t i = 0; i < fetched.size(); ++i) {
    if (const std::exception_ptr error = fetched[i].error)
      workload::for_case(*needs.kernels[i].bucket->item, [&] { std::rethrow_exception(error); });
    report.compiled += fetched[i].compiled ? 1 : 0;
  }
  const driver::Context& context = driver::Context::for_device(environment.device.value_or(0));
  for (const deploy::Reached* bucket : needs.configs) {
    const detail::PlanState& plan = engine.plan(bucket->problem, context, deployment.pins);
    report.workspace_bytes = std::max(report.workspace_bytes, plan.workspace_bytes);
  }
  return report;
}
