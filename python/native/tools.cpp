// What hotforge/_tools.py calls: workloads, pre-warming, inspection, cache files and q_tma.
#include <fmt/core.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "errors.h"
#include "module.h"
#include "reports.h"
#include "runtime.h"
#include "tensors.h"

namespace hotforge::python {
namespace {

// Null if the keyword is absent or None.
nb::object find(const nb::dict& keywords, const char* name) {
  nb::object value = keywords.get(name, nb::none());
  return value.is_none() ? nb::object() : value;
}

template <class T>
void read(const nb::dict& keywords, const char* name, T& field, std::string_view wanted = "a whole number") {
  if (const nb::object value = find(keywords, name)) field = convert<T>(name, value, wanted);
}

ModelOptions read_model(const nb::dict& keywords) {
  ModelOptions m;
  for (const auto& [name, field] :
       std::initializer_list<std::pair<const char*, int*>>{{"tp", &m.tp},
                                                           {"max_context", &m.max_context},
                                                           {"draft", &m.draft},
                                                           {"heads", &m.heads},
                                                           {"kv_heads", &m.kv_heads},
                                                           {"depth", &m.depth},
                                                           {"hidden", &m.hidden},
                                                           {"intermediate", &m.intermediate},
                                                           {"window", &m.window}}) {
    read(keywords, name, *field);
  }
  for (const auto& [name, field] :
       {std::pair{"page", &m.page}, {"max_batch", &m.max_batch}, {"max_tokens", &m.max_tokens}}) {
    if (const nb::object value = find(keywords, name)) *field = convert<int>(name, value, "a whole number");
  }
  read(keywords, "engine", m.engine, "\"vllm\" or \"sglang\"");
  read(keywords, "layout", m.layout, "a name such as \"paged\"");
  read(keywords, "dtype", m.dtype, "a name such as \"bf16\"");
  read(keywords, "kv_dtype", m.kv_dtype, "a name such as \"e4m3\"");
  return m;
}

Deployment read_deployment(const nb::dict& keywords) {
  Deployment deployment;
  read(keywords, "target", deployment.target, "a GPU's name, such as \"h100\"");
  read(keywords, "device", deployment.device, "a CUDA device's ordinal");
  if (const nb::object config = find(keywords, "config")) deployment.pins = read_config(config);
  if (const nb::object runtime = find(keywords, "runtime")) deployment.runtime = read_runtime(runtime)->get();
  return deployment;
}

std::string read_cache(const nb::dict& keywords) {
  const nb::object file = find(keywords, "file");
  return file ? read_path("file", file) : RuntimeOptions::from_environment().cache;
}

// Calls a function of the library without the GIL, and converts its result.
nb::any run(auto function, const auto&... arguments) {
  return nb::borrow<nb::any>(report(unlocked([&] { return function(arguments...); })));
}

// Lets Ctrl-C end a long call between its steps.
void check_signals(const auto& /*step*/) {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::any run_prewarm(const Workload& workload, const nb::dict& keywords) {
  PrewarmOptions options;
  read(keywords, "tune", options.tune, "True or False");
  read(keywords, "retune", options.retune, "True or False");
  read(keywords, "budget", options.budget_seconds, "a number of seconds");
  read(keywords, "candidate_seconds", options.candidate_seconds, "a number of seconds");
  std::pair shard(options.shard.index, options.shard.count);
  read(keywords, "shard", shard, "(index, count)");
  options.shard = {shard.first, shard.second};
  const nb::object listener = find(keywords, "progress");
  if (listener && PyCallable_Check(listener.ptr()) == 0) refuse_type("progress", listener, "a function");
  options.progress = [&](const PrewarmProgress& progress) {
    const nb::gil_scoped_acquire locked;
    check_signals(progress);
    if (listener) listener(report(progress));
  };
  return run(prewarm, workload, read_deployment(keywords), options);
}

nb::any run_inspect(const Workload& workload, const nb::dict& keywords) {
  constexpr std::array<std::string_view, 5> kNames{"source", "ptx", "sass", "resources", "trials"};
  const auto emit = convert<std::string>("emit", keywords["emit"], "text such as \"ptx\"");
  const auto* const found = std::find(kNames.begin(), kNames.end(), emit);
  if (found == kNames.end())
    refuse(fmt::format("emit is \"{}\"; use source, ptx, sass, resources or trials", emit));
  return run(inspect, workload, static_cast<Emit>(found - kNames.begin()), read_deployment(keywords));
}

nb::any run_export(const std::optional<Workload>& workload, const nb::dict& keywords) {
  ExportOptions options{.workload = workload};
  read(keywords, "ptx", options.ptx, "True or False");
  read(keywords, "force", options.force, "True or False");
  return run(export_cache, read_path("out", keywords["out"]), options, read_deployment(keywords));
}

nb::any run_prune(const nb::dict& keywords) {
  PruneOptions options;
  read(keywords, "stale", options.stale, "True or False");
  read(keywords, "max_bytes", options.max_bytes);
  return run(prune_cache, read_cache(keywords), options);
}

nb::any describe_q(bool encode, const nb::dict& keywords) {
  const HeldTensor q = read_tensor("q", keywords["q"]);
  QTmaOptions options{.decoding = static_cast<bool>(nb::bool_(keywords["decoding"])),
                      .fuse_gqa = static_cast<bool>(nb::bool_(keywords["fuse_gqa"]))};
  read(keywords, "bm", options.bm);
  read(keywords, "group", options.group);
  read(keywords, "swizzle", options.swizzle);
  read(keywords, "num_qk_stages", options.num_qk_stages);
  if (!encode) return nb::borrow<nb::any>(report(q_tma_layout(q.view, options), nb::none()));
  const QTma encoded = q_tma(q.view, options);
  return nb::borrow<nb::any>(report(encoded.layout, nb::bytes(encoded.map.data(), sizeof(encoded.map))));
}

}  // namespace

void bind_tools(nb::module_& module) {
  using Keywords = const nb::dict&;
  nb::class_<Workload>(module, "Workload")
      .def_static(
          "read",
          [](const nb::str& name, nb::handle path, Keywords model) {
            return Workload::read(read_path(name.c_str(), path), read_model(model));
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def_static(
          "parse",
          [](nb::handle text, Keywords model) {
            return Workload::parse(convert<std::string_view>("text", text, "JSON text or a dict"),
                                   read_model(model));
          },
          nb::arg().none(), nb::arg())
      .def("only",
           [](const Workload& self, nb::handle prefixes) {
             return self.only(convert<std::vector<std::string>>("prefixes", prefixes, "text"));
           })
      .def("size", &Workload::size)
      .def("uncovered", &Workload::uncovered)
      .def("text", &Workload::text);
  module.def("prewarm", run_prewarm);
  module.def("inspect", run_inspect);
  module.def("preload", [](const Workload& w, Keywords k) { return run(preload, w, read_deployment(k)); });
  module.def("coverage", [](const Workload& w, Keywords k) { return run(coverage, w, read_deployment(k)); });
  module.def("bench", [](const Workload& w, Keywords k) {
    return run(bench, w, read_deployment(k), check_signals<Measurement>);
  });
  module.def("export_cache", run_export, nb::arg().none(), nb::arg());
  module.def("list_cache", [](Keywords k) { return run(list_cache, read_cache(k)); });
  module.def("verify_cache", [](Keywords k) { return run(verify_cache, read_cache(k)); });
  module.def("prune_cache", run_prune);
  module.def("merge_caches", [](Keywords k) {
    return run(merge_caches, read_path("into", k["into"]), read_paths("sources", k["sources"]));
  });
  module.def("system_info", [] { return run(system_info); });
  module.def("q_tma", describe_q);
}

}  // namespace hotforge::python
