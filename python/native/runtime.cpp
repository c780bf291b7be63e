#include "runtime.h"

#include <fmt/core.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "errors.h"
#include "module.h"

namespace hotforge::python {
namespace {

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

std::shared_ptr<OwnedRuntime> read_runtime(nb::handle value) {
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
  module.def("counters", [] { return Runtime::global().counters(); });

  const auto any = nb::arg().none();
  nb::class_<RuntimeHandle>(module, "Runtime")
      .def("__init__", make_runtime, any, any, any, any)
      .def("counters", [](const RuntimeHandle& self) { return self.runtime->get()->counters(); });
}

}  // namespace hotforge::python
