// Calls and plans of every registered operation. The generated hotforge/_operations.py gives them signatures.
#include <fmt/core.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "module.h"
#include "runtime/call.h"

namespace hotforge::python {
namespace {

using namespace nb::literals;

// Each of these releases the GIL, as any may compile, tune or wait for another process.
struct BoundFunction {
  [[nodiscard]] nb::object call(const nb::tuple& values) const {
    const Arguments read(parameters, values);
    unlocked([&] { function.run(read.args.get(), read.call.stream(), read.options); });
    read.call.launched(read.runtime.get());
    return read.result;
  }

  void check(const nb::tuple& values) const {
    const Arguments read(parameters, values);
    unlocked([&] { detail::find_plan(operation, read.args.get(), read.call.stream(), read.options); });
    operation.check_overlap(read.args.get());
  }

  const Operation& operation;
  const Function& function;
  Parameters parameters;
};

class BoundPlan : public Plan {
 public:
  BoundPlan(const BoundFunction& function, const nb::tuple& values)
      : BoundPlan(function, Arguments(function.parameters, values)) {}

  [[nodiscard]] nb::object run(const nb::tuple& values) const {
    const Arguments read(parameters_, values);
    unlocked([&] { launch(read.args.get(), read.call.stream(), read.options.workspace); });
    read.call.launched(runtime_.get());
    return read.result;
  }

 private:
  BoundPlan(const BoundFunction& function, const Arguments& read)
      : Plan(unlocked([&] { return detail::prepare(function.operation, read.args.get(), read.options); })),
        parameters_(function.parameters),
        runtime_(read.runtime) {}

  const Parameters& parameters_;
  std::shared_ptr<OwnedRuntime> runtime_;
};

std::map<std::string_view, BoundFunction> functions() {
  std::map<std::string_view, BoundFunction> all;
  for (const Operation* operation : operations()) {
    for (const Function& function : operation->interface.functions)
      all.emplace(function.name, BoundFunction{*operation, function, Parameters(operation->interface)});
  }
  return all;
}

nb::dict rejections(const Plan& plan) {
  nb::dict reasons;
  for (const Rejection& rejection : plan.rejections()) reasons[rejection.family.c_str()] = rejection.reason;
  return reasons;
}

}  // namespace

void bind_operations(nb::module_& module) {
  using F = BoundFunction;
  nb::class_<F>(module, "Function", "Takes a tuple with a value for each of its parameters.")
      .def("call", &F::call, nb::sig("def call(self, values: tuple, /) -> typing.Any"))
      .def("check", &F::check, "Raises what `call` would, and launches nothing.")
      .def_prop_ro(
          "parameters", [](const F& self) { return self.parameters.described; },
          nb::sig("def parameters(self) -> list[dict[str, typing.Any]]"))
      .def_prop_ro("doc", [](const F& self) { return self.function.doc; })
      .def_prop_ro("positional", [](const F& self) { return self.operation.interface.positional; })
      .def_prop_ro("prepare", [](const F& self) { return self.operation.interface.prepare; })
      .def_prop_ro("plan", [](const F& self) { return self.operation.interface.plan; });
  module.def("functions", functions);

  using P = Plan;
  nb::class_<P>(module, "Plan", "A kernel chosen, compiled and loaded ahead of its launches.")
      .def_prop_ro("config", [](const P& self) { return self.config().text(); })
      .def_prop_ro("family", &P::family)
      .def_prop_ro(
          "origin", [](const P& self) { return to_string(self.origin()); },
          nb::sig("def origin(self) -> typing.Literal['pinned', 'tuned', 'stale', 'nearby', 'default']"))
      .def_prop_ro("rejections", rejections, nb::sig("def rejections(self) -> dict[str, str]"),
                   "Why each faster family does not apply.")
      .def_prop_ro("workspace_bytes", &P::workspace_bytes)
      .def("source", &P::source, nb::call_guard<nb::gil_scoped_release>())
      .def("ptx", &P::ptx, nb::call_guard<nb::gil_scoped_release>())
      .def("__repr__", [](const P& self) {
        return fmt::format("<hotforge plan {} ({})>", self.config().text(), to_string(self.origin()));
      });
  nb::class_<BoundPlan, Plan>(module, "FunctionPlan")
      .def(nb::init<const F&, const nb::tuple&>(), nb::keep_alive<1, 2>())
      .def("_run", &BoundPlan::run, nb::sig("def _run(self, values: tuple, /) -> typing.Any"));
}

}  // namespace hotforge::python
