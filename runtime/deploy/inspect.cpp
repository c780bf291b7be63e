#include "hotforge/inspect.h"

#include <map>

#include "jit/toolkit.h"
#include "runtime/deploy/needs.h"
#include "tuner/workspace.h"

namespace hotforge {
namespace {

using deploy::Environment;
using workload::Case;

detail::Resolution resolve_in_mode(detail::Engine& engine, const Problem& problem,
                                   const Environment& environment) {
  if (engine.options().mode == Mode::frozen) {
    if (auto cached = engine.resolve_cached(problem, environment.gpu, environment.pins)) return *cached;
  }
  if (auto best = engine.try_resolve(problem, environment.gpu, environment.pins)) return *best;
  // No call runs it, but its source and trials are what tell why.
  return {problem.select(environment.gpu, environment.pins).candidates.front()};
}

std::vector<KernelResources> resources_of(const cache::Binary& binary) {
  std::vector<KernelResources> result;
  for (const jit::Resources& kernel : jit::read_report(binary.log).kernels) {
    result.push_back({kernel.name, kernel.registers, kernel.spill_store_bytes, kernel.stack_bytes,
                      kernel.static_shared_bytes, kernel.serialised});
  }
  return result;
}

void describe(const detail::Fetched& fetched, Emit emit, Inspection& inspection) {
  if (fetched.error) std::rethrow_exception(fetched.error);
  const cache::Binary& binary = *fetched.binary;
  if (emit == Emit::ptx && binary.ptx.empty()) {
    fail(ErrorKind::not_cached,
         "its kernel came from a cache exported without PTX; leave that file out to compile it afresh");
  }
  if (emit == Emit::ptx) inspection.text = binary.ptx;
  if (emit == Emit::sass) inspection.text = jit::disassemble(binary.cubin);
  if (emit == Emit::resources) inspection.resources = resources_of(binary);
}

void compile_together(detail::Engine& engine, const std::vector<Case>& cases,
                      const Environment& environment) {
  std::vector<jit::Source> sources;
  sources.reserve(cases.size());
  for (const Case& item : cases) {
    sources.push_back(for_case(item, [&] {
      return item.problem->source(environment.gpu,
                                  resolve_in_mode(engine, *item.problem, environment).config);
    }));
  }
  engine.kernels().get_all(sources, environment.gpu);
}

// The reference and the other helper kernels come from the environment's engine, which is never frozen.
Measurement measure(const Case& item, detail::Engine& engine, Environment& environment) {
  const driver::Context& context = driver::Context::for_device(*environment.device);
  if (engine.options().mode == Mode::tune) engine.tune(*item.problem, context, environment.pins);
  try {
    engine.resolve(*item.problem, context.gpu, environment.pins);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    return {.id = item.id, .detail = error.what()};
  }
  const detail::PlanState& plan = engine.plan(item.problem, context, environment.pins);
  const Work work = item.problem->work();
  Measurement result{.id = item.id,
                     .config = plan.resolution.config.text(),
                     .origin = plan.resolution.origin,
                     .flops = work.flops,
                     .bytes = work.bytes};

  const driver::ContextScope entered(context);
  const driver::OwnedStream stream;
  try {
    const auto inputs = item.problem->test_inputs(environment.engine.test_setup(context, stream.get()));
    const tuner::TestWorkspace workspace(plan.workspace_bytes, stream.get());
    const Verdict verdict = workspace.check(*inputs, *plan.launcher);
    result.error = verdict.error;
    result.detail = verdict.detail;
    if (!verdict.ok && engine.options().mode != Mode::frozen) {
      engine.record({.model = context.gpu.model,
                     .binary = plan.binary->key,
                     .bucket = item.problem->bucket().text(),
                     .config = result.config,
                     .detail = verdict.detail});
    }
    if (!verdict.ok) return result;
    const auto launch = [&](int copy) { inputs->launch(*plan.launcher, copy, workspace.data()); };
    const tuner::Timing timing = tuner::time_carefully(stream.get(), {inputs->copies(), launch});
    result.ok = true;
    result.time_us = timing.median_us;
    result.min_us = timing.min_us;
    result.max_us = timing.max_us;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory) throw;
    result.detail = error.what();
  }
  return result;
}

}  // namespace

SystemInfo system_info() {
  const driver::Status status = driver::status();
  SystemInfo info{.driver = status.version};
  if (!status.fault.empty()) info.missing.push_back(status.fault);
  for (int device = 0; device < driver::device_count(); ++device) {
    const Gpu gpu = driver::describe_device(device);
    info.gpus.push_back({gpu.model, gpu.target(), gpu.sms});
  }
  try {
    const jit::NvrtcInfo nvrtc =
        jit::nvrtc_info(status.cuda, info.gpus.empty() ? "" : info.gpus.front().architecture);
    info.nvrtc = nvrtc.version;
    info.nvrtc_path = nvrtc.path;
  } catch (const Error& error) {
    info.missing.emplace_back(error.what());
  }
  return info;
}

std::vector<Inspection> inspect(const Workload& workload, Emit emit, const Deployment& deployment) {
  const Environment environment(deployment);
  detail::Engine& engine = deploy::runtime_of(deployment).engine();
  const std::vector<Case>& cases = workload.data().cases;
  std::vector<Inspection> inspections;
  std::vector<jit::Source> sources;
  for (const Case& item : cases) {
    const detail::Resolution chosen =
        for_case(item, [&] { return resolve_in_mode(engine, *item.problem, environment); });
    const jit::Source& source = sources.emplace_back(item.problem->source(environment.gpu, chosen.config));
    Inspection& inspection = inspections.emplace_back(Inspection{
        item.id, chosen.config.text(), chosen.origin, engine.kernels().key(source, environment.gpu)});
    if (emit == Emit::source) inspection.text = jit::listing(source);
    if (emit == Emit::trials) {
      const cache::TuningKey key = chosen.tuning
                                       ? chosen.tuning->key
                                       : engine.tuning_key(*item.problem, environment.gpu, environment.pins);
      inspection.trials = deploy::public_trials(engine.cache().trials(key));
    }
  }
  if (emit == Emit::source || emit == Emit::trials) return inspections;

  const std::vector<detail::Fetched> fetched = engine.kernels().get_all(sources, environment.gpu);
  std::map<std::string, const Inspection*> firsts;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    Inspection& inspection = inspections[i];
    if (const auto [first, fresh] = firsts.emplace(inspection.key, &inspection); fresh) {
      for_case(cases[i], [&] { describe(fetched[i], emit, inspection); });
    } else {
      inspection.text = first->second->text;
      inspection.resources = first->second->resources;
    }
  }
  return inspections;
}

std::vector<Measurement> bench(const Workload& workload, const Deployment& deployment,
                               const std::function<void(const Measurement&)>& each) {
  const std::unique_ptr<Environment> here = Environment::here(deployment);
  Environment& environment = *here;
  detail::Engine& engine = deploy::runtime_of(deployment).engine();
  compile_together(engine, workload.data().cases, environment);
  std::vector<Measurement> results;
  for (const Case& item : workload.data().cases) {
    results.push_back(for_case(item, [&] { return measure(item, engine, environment); }));
    if (each) each(results.back());
  }
  return results;
}

}  // namespace hotforge
