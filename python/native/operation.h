// The Python entry points of an operation.
//
// An operation is described by a struct with:
//   using Args                                   the public argument struct;
//   static constexpr std::array kRequired        the names of its positional tensors;
//   static nb::object read(Call&, Args&)         fills the struct and returns what the call will return.
#pragma once

#include <nanobind/nanobind.h>

#include "call.h"
#include "hotforge/plan.h"

namespace hotforge::python {

/// An operation specialises this if its last positional tensors may be absent.
template <class Op>
inline constexpr std::size_t kOptional = 0;

/// The GIL is released for every call, as any of them may compile, tune or wait for another process.
template <class Op>
void bind_call(nb::module_& module, const char* name,
               void (*run)(const typename Op::Args&, Stream, const CallOptions&), const char* doc) {
  module.def(
      name,
      [name, run](const nb::args& positional, const nb::kwargs& keywords) {
        Call call(name, Op::kRequired, positional, keywords, kOptional<Op>);
        typename Op::Args args;
        nb::object result = Op::read(call, args);
        const CallOptions options = call.options();
        call.finish();
        {
          const nb::gil_scoped_release unlocked;
          run(args, call.stream(), options);
        }
        call.launched(call.runtime().get());
        return result;
      },
      doc);
}

template <class Args>
struct HeldPlan : PlanFor<Args> {
  std::shared_ptr<OwnedRuntime> runtime;
};

template <class Op>
void bind_plan(nb::module_& module, const char* name, const char* class_name) {
  using OpPlan = HeldPlan<typename Op::Args>;
  nb::class_<OpPlan, Plan>(module, class_name)
      .def(
          "run",
          [](const OpPlan& self, const nb::args& positional, const nb::kwargs& keywords) {
            Call call("run", Op::kRequired, positional, keywords, kOptional<Op>);
            typename Op::Args args;
            nb::object result = Op::read(call, args);
            const Workspace workspace = call.workspace();
            call.finish();
            {
              const nb::gil_scoped_release unlocked;
              self.run(args, call.stream(), workspace);
            }
            call.launched(self.runtime.get());
            return result;
          },
          "Launches with no look-up. Takes the operation's arguments, but for config and runtime.");
  module.def(
      name,
      [name](const nb::args& positional, const nb::kwargs& keywords) {
        Call call(name, Op::kRequired, positional, keywords, kOptional<Op>);
        typename Op::Args args;
        Op::read(call, args);
        const CallOptions options = call.options();
        call.finish();
        const nb::gil_scoped_release unlocked;
        return OpPlan{prepare(args, options), call.runtime()};
      },
      "Chooses, compiles and loads the kernel for the operation's arguments, and launches nothing.");
}

/// One for each operation.
void bind_attention(nb::module_& module);
void bind_fp4_gemv(nb::module_& module);
void bind_fp8_index(nb::module_& module);

}  // namespace hotforge::python
