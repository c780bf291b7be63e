#include "runtime.h"

#include <fmt/core.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "errors.h"
#include "hotforge/plan.h"

namespace hotforge::python {
namespace {

using namespace nb::literals;

// Python's Runtime, which shares the runtime behind it with its plans.
struct RuntimeHandle {
  std::shared_ptr<OwnedRuntime> runtime;
};

Mode read_mode(nb::handle value) {
  const auto name = convert<std::string_view>("mode", value, "compile, tune or frozen");
  if (name == "compile") return Mode::compile;
  if (name == "tune") return Mode::tune;
  if (name == "frozen") return Mode::frozen;
  refuse(fmt::format("mode is \"{}\"; use compile, tune or frozen", name));
}

void make_runtime(RuntimeHandle* self, nb::handle mode, nb::handle cache, nb::handle shipped,
                  nb::handle templates) {
  RuntimeOptions options = RuntimeOptions::from_environment();
  if (!mode.is_none()) options.mode = read_mode(mode);
  if (!cache.is_none()) options.cache = read_path("cache", cache);
  if (!templates.is_none()) options.templates = read_path("templates", templates);
  if (!shipped.is_none()) options.shipped = read_paths("shipped", shipped);
  new (self) RuntimeHandle{OwnedRuntime::make(options)};
}

nb::dict rejections(const Plan& plan) {
  nb::dict reasons;
  for (const Rejection& rejection : plan.rejections()) reasons[rejection.family.c_str()] = rejection.reason;
  return reasons;
}

}  // namespace

std::string read_path(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value) && !nb::hasattr(value, "__fspath__"))
    refuse_type(name, value, "a path");
  const nb::bytes path(nb::module_::import_("os").attr("fsencode")(value));
  std::string result(path.c_str(), path.size());
  if (result.find('\0') != std::string::npos) {
    refuse(fmt::format("{} is {}; a path holds no null character", name, nb::repr(value).c_str()));
  }
  return result;
}

std::vector<std::string> read_paths(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::list>(value) && !nb::isinstance<nb::tuple>(value)) {
    refuse_type(name, value, "a list of paths");
  }
  std::vector<std::string> paths;
  for (const nb::handle path : value) paths.push_back(read_path(fmt::format("one of {}", name), path));
  return paths;
}

Config read_config(nb::handle value) {
  if (!nb::isinstance<nb::dict>(value)) {
    return Config(convert<std::string_view>("config", value, "text such as \"family=fa2 bn=64\", or a dict"));
  }
  Config config;
  for (const auto [name, setting] : nb::borrow<nb::dict>(value)) {
    config.set(convert<std::string_view>("a config name", name, "text"),
               nb::cast<std::string_view>(nb::str(setting)));
  }
  return config;
}

Runtime* read_runtime(nb::handle value) { return read_owned_runtime(value)->get(); }

std::shared_ptr<OwnedRuntime> read_owned_runtime(nb::handle value) {
  return convert<RuntimeHandle>("runtime", value, "a hotforge.Runtime").runtime;
}

void bind_runtime(nb::module_& module) {
  nb::class_<Counters>(module, "Counters", "What a runtime has done so far.")
      .def_ro("compiles", &Counters::compiles, "Kernels that NVRTC compiled.")
      .def_ro("hits", &Counters::hits, "Kernels that a cache file supplied.")
      .def_ro("tunings", &Counters::tunings, "Searches run.")
      .def("__repr__", [](const Counters& self) {
        return fmt::format("Counters(compiles={}, hits={}, tunings={})", self.compiles, self.hits,
                           self.tunings);
      });
  module.def(
      "counters", [] { return Runtime::global().counters(); }, "The default runtime's counters.");

  nb::class_<RuntimeHandle>(module, "Runtime",
                            "A mode and caches of its own. What is not given comes from the environment.",
                            nb::is_weak_referenceable())
      .def("__init__", make_runtime, nb::kw_only(), "mode"_a = nb::none(), "cache"_a = nb::none(),
           "shipped"_a = nb::none(), "templates"_a = nb::none())
      .def("counters", [](const RuntimeHandle& self) { return self.runtime->get()->counters(); });

  nb::class_<Plan>(module, "Plan", "A kernel chosen, compiled and loaded ahead of its launches.")
      .def_prop_ro("config", [](const Plan& self) { return self.config().text(); })
      .def_prop_ro("family", &Plan::family)
      .def_prop_ro("origin", [](const Plan& self) { return to_string(self.origin()); })
      .def_prop_ro("rejections", rejections, "Why each faster family does not apply.")
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def("source", &Plan::source, nb::call_guard<nb::gil_scoped_release>())
      .def("ptx", &Plan::ptx, nb::call_guard<nb::gil_scoped_release>())
      .def("__repr__", [](const Plan& self) {
        return fmt::format("<hotforge plan {} ({})>", self.config().text(), to_string(self.origin()));
      });
}

}  // namespace hotforge::python
