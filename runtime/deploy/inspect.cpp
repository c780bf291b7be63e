#include "hotforge/inspect.h"

#include <map>

#include "jit/toolkit.h"
#include "runtime/deploy/site.h"
#include "tuner/workspace.h"

namespace hotforge {
namespace {

using deploy::Site;
using workload::Case;

detail::Resolution resolve_in_mode(detail::Engine& engine, const Problem& problem, const Site& site) {
  if (engine.options().mode == Mode::frozen) {
    if (auto cached = engine.resolve_cached(problem, site.gpu, site.pins)) return *cached;
  }
  if (auto best = engine.try_resolve(problem, site.gpu, site.pins)) return *best;
  // No call runs it, but its source and trials are what tell why.
  return {problem.select(site.gpu, site.pins).candidates.front()};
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

void compile_together(detail::Engine& engine, const std::vector<Case>& cases, const Site& site) {
  std::vector<jit::Source> sources;
  sources.reserve(cases.size());
  for (const Case& item : cases) {
    sources.push_back(for_case(item, [&] {
      return item.problem->source(site.gpu, resolve_in_mode(engine, *item.problem, site).config);
    }));
  }
  engine.kernels().get_all(sources, site.gpu);
}

// The reference and the other helper kernels come from the site's engine, which is never frozen.
Measurement measure(const Case& item, detail::Engine& engine, Site& site) {
  const driver::Context& context = driver::Context::for_device(*site.device);
  if (engine.options().mode == Mode::tune) engine.tune(*item.problem, context, site.pins);
  try {
    engine.resolve(*item.problem, context.gpu, site.pins);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unavailable) throw;
    return {.id = item.id, .detail = error.what()};
  }
  const detail::PlanState& plan = engine.plan(item.problem, context, site.pins);
  const Work work = item.problem->work();
  Measurement result{.id = item.id,
                     .config = plan.resolution.config.text(),
                     .origin = plan.resolution.origin,
                     .flops = work.flops,
                     .bytes = work.bytes};

  const driver::ContextScope entered(context);
  const driver::OwnedStream stream;
  try {
    const auto exercise = item.problem->exercise(site.engine.exercise_setup(context, stream.get()));
    const tuner::TestWorkspace workspace(plan.workspace_bytes, stream.get());
    const Verdict verdict = workspace.check(*exercise, *plan.launcher);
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
    const auto launch = [&](int copy) { exercise->launch(*plan.launcher, copy, workspace.data()); };
    const tuner::Timing timing = tuner::time_carefully(stream.get(), {exercise->copies(), launch});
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
  const Site site(deployment);
  detail::Engine& engine = deploy::runtime_of(deployment).engine();
  const std::vector<Case>& cases = workload.data().cases;
  std::vector<Inspection> inspections;
  std::vector<jit::Source> sources;
  for (const Case& item : cases) {
    const detail::Resolution chosen =
        for_case(item, [&] { return resolve_in_mode(engine, *item.problem, site); });
    const jit::Source& source = sources.emplace_back(item.problem->source(site.gpu, chosen.config));
    Inspection& inspection = inspections.emplace_back(
        Inspection{item.id, chosen.config.text(), chosen.origin, engine.kernels().key(source, site.gpu)});
    if (emit == Emit::source) inspection.text = jit::listing(source);
    if (emit == Emit::trials) {
      const cache::TuningKey key =
          chosen.tuning ? chosen.tuning->key : engine.tuning_key(*item.problem, site.gpu, site.pins);
      inspection.trials = deploy::public_trials(engine.cache().trials(key));
    }
  }
  if (emit == Emit::source || emit == Emit::trials) return inspections;

  const std::vector<detail::Fetched> fetched = engine.kernels().get_all(sources, site.gpu);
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
  if (driver::device_count() == 0) {
    fail(ErrorKind::unavailable, "running kernels needs a GPU, and there is none here: {}",
         driver::status().fault);
  }
  Site site(deployment);
  site.offer(deploy::local_gpu(deployment.device));
  if (!site.device)
    fail(ErrorKind::unavailable, "the target, {}, is not here; drop it to run on this machine's GPU",
         site.gpu.model);
  detail::Engine& engine = deploy::runtime_of(deployment).engine();
  compile_together(engine, workload.data().cases, site);
  std::vector<Measurement> results;
  for (const Case& item : workload.data().cases) {
    results.push_back(for_case(item, [&] { return measure(item, engine, site); }));
    if (each) each(results.back());
  }
  return results;
}

}  // namespace hotforge
