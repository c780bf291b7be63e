// Calls and plans of users' own kernels. hotforge/_kernel.py declares them.
#include <fmt/format.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "call.h"
#include "errors.h"
#include "module.h"
#include "ops/custom/call.h"
#include "ops/custom/spec_json.h"
#include "runtime.h"

namespace hotforge::python {
namespace {

using custom::Definition;
using custom::Kind;
using custom::Parameter;

/// Scratch that must start with certain values is the caller's to keep, as an inout is.
Kind kind_for_callers(const Parameter& p) { return p.kind == Kind::scratch && p.fill ? Kind::inout : p.kind; }

/// One call's arguments, with the outputs that it left out allocated.
class Values {
 public:
  /// A plan's config and runtime are fixed.
  Values(const Definition& definition, const nb::tuple& positional, const nb::dict& keywords, bool for_plan)
      : values(definition.passed.size()), d_(definition) {
    if (positional.size() > values.size()) refuse_arguments(fmt::format("{} values", positional.size()));
    std::copy(positional.begin(), positional.end(), objects_.begin());
    nb::handle stream = Py_None;
    for (const auto [key, value] : keywords) {
      const auto name = nb::cast<std::string_view>(key);
      if (name == "stream") {
        stream = value;
      } else if (name == "config" && !for_plan) {
        if (!value.is_none()) options.pins = read_config(value);
      } else if (name == "runtime" && !for_plan) {
        if (!value.is_none()) options.runtime = (runtime = read_runtime(value))->for_kernels();
      } else {
        take_keyword(name, value);
      }
    }
    read_given(stream);
    allocate_absent();
  }

  std::optional<Call> call;
  std::vector<Kernel::Value> values;
  CallOptions options;
  std::shared_ptr<OwnedRuntime> runtime;
  nb::object result = nb::none();

 private:
  [[nodiscard]] const Parameter& parameter(std::size_t position) const {
    return d_.parameters[d_.passed[position]];
  }
  [[nodiscard]] bool is_given(std::size_t position) const {
    return objects_[position].is_valid() && !objects_[position].is_none();
  }

  [[noreturn]] void refuse_arguments(std::string_view given) const {
    const std::string message = fmt::format("{} is given {}; pass {}, once each", d_.spec.name,
                                            detail::printable(given), d_.passed_names);
    throw nb::type_error(message.c_str());
  }

  void take_keyword(std::string_view name, nb::handle value) {
    std::size_t i = 0;
    while (i < values.size() && parameter(i).name != name) ++i;
    if (i == values.size()) refuse_arguments(fmt::format("the keyword {}", name));
    if (objects_[i].is_valid()) refuse_arguments(fmt::format("{} twice", name));
    objects_[i] = value;
  }

  void read_given(nb::handle stream) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Parameter& p = parameter(i);
      if (!is_given(i)) continue;
      if (!custom::is_tensor(p.kind)) {
        values[i] = p.fixed_dtype == DType::f32
                        ? Kernel::Value(convert<double>(p.name, objects_[i], "a number"))
                        : Kernel::Value(convert<std::int64_t>(p.name, objects_[i], "a whole number"));
        continue;
      }
      const bool first = !call;
      if (first) call.emplace(p.name, objects_[i], stream);
      const Tensor tensor = call->hold(p.name, objects_[i]);
      if (first) first_dtype_ = tensor.dtype;
      values[i] = tensor;
    }
    if (!call) refuse_arguments("no tensor");
  }

  void allocate_absent() {
    int results = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Parameter& p = parameter(i);
      const Kind kind = kind_for_callers(p);
      if (kind != Kind::output && kind != Kind::scratch) continue;
      nb::object tensor = nb::borrow(objects_[i]);
      if (!is_given(i)) {
        const Tensor form = form_of_absent(d_, values, p);
        tensor = call->allocate(p.name, std::span(form.shape).first(form.rank),
                                form.dtype == first_dtype_ ? nb::none() : dtype_name(form.dtype));
        values[i] = call->hold(p.name, tensor);
      }
      if (kind == Kind::scratch) {
        scratch_.push_back(std::move(tensor));
        continue;
      }
      if (++results == 2) result = nb::make_tuple(result);
      result = results == 1 ? tensor : result + nb::make_tuple(tensor);
    }
  }

  const Definition& d_;
  std::array<nb::handle, custom::kMaxArguments> objects_;
  DType first_dtype_{};
  std::vector<nb::object> scratch_;
};

nb::object call(const Kernel& kernel, const nb::tuple& positional, const nb::dict& keywords) {
  const Values read(kernel.definition(), positional, keywords, false);
  unlocked([&] { kernel(read.values, read.call->stream(), read.options); });
  read.call->launched(read.runtime.get());
  return read.result;
}

class BoundKernelPlan : public KernelPlan {
 public:
  BoundKernelPlan(const Kernel& kernel, const nb::tuple& positional, const nb::dict& keywords)
      : BoundKernelPlan(kernel, Values(kernel.definition(), positional, keywords, false)) {}

  [[nodiscard]] nb::object call(const nb::tuple& positional, const nb::dict& keywords) const {
    const Values read(definition_, positional, keywords, true);
    unlocked([&] { run(read.values, read.call->stream()); });
    read.call->launched(runtime_.get());
    return read.result;
  }

 private:
  BoundKernelPlan(const Kernel& kernel, const Values& read)
      : KernelPlan(unlocked([&] { return kernel.prepare(read.values, read.options); })),
        definition_(kernel.definition()),
        runtime_(read.runtime) {}

  /// The plan's own kernel keeps it.
  const Definition& definition_;
  std::shared_ptr<OwnedRuntime> runtime_;
};

void make_kernel(Kernel* self, std::string_view text, nb::handle file, nb::handle include_dirs) {
  Kernel::Spec spec = custom::parse_spec(text);
  if (!file.is_none()) spec.file = read_path("file", file);
  spec.include_dirs = read_paths("include_dirs", include_dirs);
  new (self) Kernel(std::move(spec));
}

/// As torch_ops.KernelParameter.
nb::tuple describe(const Kernel& kernel) {
  constexpr std::array kKinds{"input", "output", "inout", "scratch", "scalar"};
  const Definition& d = kernel.definition();
  nb::list all;
  for (const int index : d.passed) {
    const Parameter& p = d.parameters[index];
    nb::list shape;
    for (const Parameter::Dimension& each : p.dimensions)
      shape.append(each.number == custom::kNone ? nb::cast(each.size)
                                                : nb::cast(d.numbers[each.number].name));
    nb::object initial = nb::none();
    if (const auto& value = p.default_value)
      initial =
          value->index() == 1 ? nb::cast(std::get<std::int64_t>(*value)) : nb::cast(std::get<double>(*value));
    all.append(nb::make_tuple(p.name, kKinds.at(static_cast<std::size_t>(kind_for_callers(p))),
                              p.type == custom::kNone ? dtype_name(p.fixed_dtype) : nb::cast(p.dtype),
                              nb::tuple(shape), initial));
  }
  return nb::tuple(all);
}

}  // namespace

void bind_kernels(nb::module_& module) {
  nb::class_<Kernel>(module, "Kernel")
      .def("__init__", make_kernel, nb::arg(), nb::arg().none(), nb::arg().none())
      .def("call", call, nb::sig("def call(self, values: tuple, keywords: dict, /) -> typing.Any"))
      .def("text", custom::spec_text)
      .def("parameters", describe);
  nb::class_<BoundKernelPlan, Plan>(module, "KernelPlan")
      .def(nb::init<const Kernel&, const nb::tuple&, const nb::dict&>())
      .def("_run", &BoundKernelPlan::call,
           nb::sig("def _run(self, values: tuple, keywords: dict, /) -> typing.Any"));
}

}  // namespace hotforge::python
