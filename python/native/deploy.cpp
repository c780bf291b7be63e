// Workloads, pre-warming, inspection and cache files.
#include <fmt/core.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "errors.h"
#include "reports.h"
#include "runtime.h"

namespace hotforge::python {
namespace {

using namespace nb::literals;

// A function's **keywords, each of which must be asked for. None counts as absent.
class Keywords {
 public:
  Keywords(const char* function, const nb::kwargs& given) : function_(function) { left_.update(given); }

  nb::object take(const char* name) {
    nb::object value = left_.attr("pop")(name, nb::none());
    return value.is_none() ? nb::object() : value;
  }

  template <class T>
  void read(const char* name, T& field, std::string_view wanted) {
    if (const nb::object value = take(name)) field = convert<T>(name, value, wanted);
  }

  void finish() const {
    if (left_.empty()) return;
    const nb::str name((*left_.begin()).first);
    throw nb::type_error(
        fmt::format("{}() got an unexpected keyword argument '{}'", function_, name.c_str()).c_str());
  }

 private:
  const char* function_;
  nb::dict left_;
};

ModelOptions read_model(const char* function, const nb::kwargs& given) {
  using M = ModelOptions;
  constexpr std::array<std::pair<const char*, int M::*>, 12> kNumbers{{{"tp", &M::tp},
                                                                       {"page", &M::page},
                                                                       {"max_batch", &M::max_batch},
                                                                       {"max_tokens", &M::max_tokens},
                                                                       {"max_context", &M::max_context},
                                                                       {"draft", &M::draft},
                                                                       {"heads", &M::heads},
                                                                       {"kv_heads", &M::kv_heads},
                                                                       {"depth", &M::depth},
                                                                       {"hidden", &M::hidden},
                                                                       {"intermediate", &M::intermediate},
                                                                       {"window", &M::window}}};
  Keywords keywords(function, given);
  ModelOptions model;
  for (const auto& [name, field] : kNumbers) keywords.read(name, model.*field, "a whole number");
  keywords.read("layout", model.layout, "a name such as \"paged\"");
  keywords.read("dtype", model.dtype, "a name such as \"bf16\"");
  keywords.read("kv_dtype", model.kv_dtype, "a name such as \"e4m3\"");
  keywords.finish();
  return model;
}

// Takes the last of a function's keywords.
Deployment read_deployment(Keywords& keywords) {
  Deployment deployment;
  keywords.read("target", deployment.target, "a GPU's name, such as \"h100\"");
  keywords.read("device", deployment.device, "a CUDA device's ordinal");
  if (const nb::object config = keywords.take("config")) deployment.pins = read_config(config);
  if (const nb::object runtime = keywords.take("runtime")) deployment.runtime = read_runtime(runtime);
  keywords.finish();
  return deployment;
}

Deployment read_deployment(const char* function, const nb::kwargs& given) {
  Keywords keywords(function, given);
  return read_deployment(keywords);
}

Workload parse_workload(nb::handle text, const ModelOptions& model) {
  const nb::object json =
      nb::isinstance<nb::dict>(text) ? nb::module_::import_("json").attr("dumps")(text) : nb::borrow(text);
  return Workload::parse(convert<std::string_view>("text", json, "JSON text or a dict"), model);
}

Workload read_workload(nb::handle value) {
  if (nb::isinstance<Workload>(value)) return nb::cast<Workload>(value);
  if (nb::isinstance<nb::dict>(value)) return parse_workload(value, {});
  return Workload::read(read_path("workload", value));
}

std::string cache_or_default(std::string_view name, nb::handle file) {
  return file.is_none() ? RuntimeOptions::from_environment().cache : read_path(name, file);
}

// Calls a function of the library without the GIL, and converts its result.
template <class Function, class... Arguments>
nb::object unlocked(Function function, const Arguments&... arguments) {
  return report([&] {
    const nb::gil_scoped_release released;
    return function(arguments...);
  }());
}

// Lets Ctrl-C end a long call between its steps. Needs the GIL.
void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::object run_prewarm(nb::handle workload, const nb::kwargs& given) {
  Keywords keywords("prewarm", given);
  PrewarmOptions options;
  keywords.read("tune", options.tune, "True or False");
  keywords.read("retune", options.retune, "True or False");
  keywords.read("budget", options.budget_seconds, "a number of seconds");
  keywords.read("candidate_seconds", options.candidate_seconds, "a number of seconds");
  if (const nb::object shard = keywords.take("shard")) {
    const auto [index, count] = convert<std::pair<int, int>>("shard", shard, "(index, count)");
    options.shard = {index, count};
  }
  const nb::object listener = keywords.take("progress");
  if (listener && PyCallable_Check(listener.ptr()) == 0) refuse_type("progress", listener, "a function");
  options.progress = [&](const PrewarmProgress& progress) {
    const nb::gil_scoped_acquire locked;
    check_signals();
    if (listener) listener(report(progress));
  };
  const Deployment deployment = read_deployment(keywords);
  return unlocked(prewarm, read_workload(workload), deployment, options);
}

nb::object run_inspect(nb::handle workload, std::string_view emit, const nb::kwargs& keywords) {
  constexpr std::array<std::string_view, 5> kNames{"source", "ptx", "sass", "resources", "trials"};
  const auto* const found = std::find(kNames.begin(), kNames.end(), emit);
  if (found == kNames.end()) {
    refuse(fmt::format("emit is \"{}\"; use source, ptx, sass, resources or trials", emit));
  }
  return unlocked(inspect, read_workload(workload), static_cast<Emit>(found - kNames.begin()),
                  read_deployment("inspect", keywords));
}

nb::object run_bench(nb::handle workload, const nb::kwargs& keywords) {
  const auto between_cases = [](const Measurement&) {
    const nb::gil_scoped_acquire locked;
    check_signals();
  };
  return unlocked(bench, read_workload(workload), read_deployment("bench", keywords), between_cases);
}

nb::object run_export(nb::handle out, const nb::kwargs& given) {
  Keywords keywords("export_cache", given);
  ExportOptions options;
  if (const nb::object workload = keywords.take("workload")) options.workload = read_workload(workload);
  keywords.read("ptx", options.ptx, "True or False");
  keywords.read("force", options.force, "True or False");
  return unlocked(export_cache, read_path("out", out), options, read_deployment(keywords));
}

void bind_workload(nb::module_& module) {
  nb::class_<Workload>(module, "Workload", "A checked list of calls to prepare for.")
      .def_static(
          "read",
          [](nb::handle path, const nb::kwargs& model) {
            return Workload::read(read_path("path", path), read_model("read", model));
          },
          "path"_a, "model"_a, "Reads a workload file, a config.json or a model's folder.")
      .def_static(
          "parse",
          [](nb::handle text, const nb::kwargs& model) {
            return parse_workload(text, read_model("parse", model));
          },
          "text"_a, "model"_a, "The same, from either kind of file's text, or from that as a dict.")
      .def(
          "only",
          [](const Workload& self, const nb::args& prefixes) {
            return self.only(convert<std::vector<std::string>>("prefixes", prefixes, "text"));
          },
          "The cases whose id starts with one of the prefixes.")
      .def("__len__", &Workload::size)
      .def_prop_ro("uncovered", &Workload::uncovered, "The parts of a model that the cases leave out.")
      .def("text", &Workload::text, "As a workload file.");
}

void bind_cache_files(nb::module_& module) {
  module.def(
      "list_cache", [](nb::handle file) { return unlocked(list_cache, cache_or_default("file", file)); },
      "file"_a = nb::none(), "A cache file's tunings and kernels.");
  module.def(
      "verify_cache", [](nb::handle file) { return unlocked(verify_cache, cache_or_default("file", file)); },
      "file"_a = nb::none(), "Checks a cache file's structure and every checksum.");
  module.def(
      "prune_cache",
      [](nb::handle file, bool stale, std::optional<std::int64_t> max_bytes) {
        return unlocked(prune_cache, cache_or_default("file", file), PruneOptions{stale, max_bytes});
      },
      "file"_a = nb::none(), nb::kw_only(), "stale"_a = true, "max_bytes"_a = nb::none(),
      "Drops what no call uses and what is damaged, and more to reach max_bytes. Returns what was removed.");
  module.def(
      "merge_caches",
      [](nb::handle into, nb::handle sources) {
        return unlocked(merge_caches, read_path("into", into), read_paths("sources", sources));
      },
      "into"_a, "sources"_a, "Adds what `into` lacks from the sources. Returns what was added.");
  module.def("export_cache", run_export, "out"_a, "options"_a,
             "Writes a runtime's caches as one compact file.\n\n"
             "Keywords: workload, ptx, force; target, device, config, runtime.");
}

}  // namespace

void bind_deploy(nb::module_& module) {
  bind_workload(module);
  bind_cache_files(module);
  module.def(
      "prewarm", run_prewarm, "workload"_a, "options"_a,
      "Compiles a workload's kernels into the cache, and tunes them if the GPU is present.\n\n"
      "Keywords: tune, retune, budget, shard, candidate_seconds, progress; target, device, config, runtime.");
  module.def(
      "coverage",
      [](nb::handle workload, const nb::kwargs& keywords) {
        return unlocked(coverage, read_workload(workload), read_deployment("coverage", keywords));
      },
      "workload"_a, "options"_a,
      "What a workload's calls would have to compile.\n\nKeywords: target, device, config, runtime.");
  module.def("inspect", run_inspect, "workload"_a, "emit"_a = "source", "options"_a,
             "Each case's source, ptx, sass, resources or trials.\n\n"
             "Keywords: target, device, config, runtime.");
  module.def("bench", run_bench, "workload"_a, "options"_a,
             "Checks and times each case on random inputs.\n\nKeywords: device, config, runtime.");
  module.def(
      "system_info", [] { return unlocked(system_info); },
      "The driver, NVRTC, the GPUs, and what is missing.");
}

}  // namespace hotforge::python
