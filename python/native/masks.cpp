#include "masks.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <utility>

#include "errors.h"
#include "tensors.h"

namespace hotforge::python {
namespace {

using namespace nb::literals;

using FunctorHandle = nb::handle_t<HeldFunctor>;
using MaskHandle = nb::handle_t<HeldMask>;

// Gives the tensors of one of an object's tuples in turn: for a call, or with no call to check them.
NextTensor reader(nb::handle object, const char* attribute, Call* call) {
  return [tensors = nb::tuple(object.attr(attribute)), call,
          next = std::size_t{0}](std::string_view name) mutable {
    const nb::object tensor = tensors[next++];
    return call != nullptr ? call->hold(name, tensor) : read_tensor(name, tensor).view;
  };
}

Functor rebound(const Functor& functor, const NextTensor& input, const NextTensor& output) {
  Functor result = functor;
  for (const Functor::Field& field : functor.fields()) {
    if (field.writable) {
      result.bind_output(field.name, output(field.name));
    } else if (field.tensor) {
      result.bind(field.name, input(field.name));
    }
  }
  return result;
}

// Sets the attributes that follow from the fields.
nb::object published(nb::handle self) {
  const auto& held = nb::cast<const HeldFunctor&>(self);
  nb::list inputs;
  nb::list outputs;
  nb::list numbers;
  for (const Functor::Field& field : held.functor.fields()) {
    if (field.tensor) {
      (field.writable ? outputs : inputs).append(held.tensors.at(field.name));
    } else {
      numbers.append(field.bits);
    }
  }
  self.attr("_inputs") = nb::tuple(inputs);
  self.attr("_outputs") = nb::tuple(outputs);
  self.attr("_numbers") = nb::hash(nb::tuple(numbers)) & INT32_MAX;
  return nb::borrow(self);
}

template <Functor& (Functor::*Bind)(std::string_view, const Tensor&)>
nb::object bind_tensor(FunctorHandle self, const std::string& name, nb::handle value) {
  auto& held = nb::cast<HeldFunctor&>(self);
  (held.functor.*Bind)(name, read_tensor(name, value).view);
  held.tensors[name] = nb::borrow(value);
  return published(self);
}

nb::object bind_field(FunctorHandle self, const std::string& name, nb::handle value) {
  if (nb::hasattr(value, "__dlpack__")) return bind_tensor<&Functor::bind>(self, name, value);
  auto& held = nb::cast<HeldFunctor&>(self);
  if (PyIndex_Check(value.ptr()) != 0) {
    const auto whole = convert<std::int64_t>(name, value, "a whole number that fits 64 bits");
    if (std::in_range<std::int32_t>(whole)) {
      held.functor.bind(name, static_cast<std::int32_t>(whole));
    } else {
      held.functor.bind(name, whole);
    }
  } else {
    held.functor.bind(name, static_cast<float>(convert<double>(name, value, "a CUDA tensor or a number")));
  }
  held.tensors.erase(name);
  return published(self);
}

HeldMask constant(const Mask& mask) {
  return {[mask](const NextTensor&) { return mask; }};
}

// Makes the mask once, so that a bad one is refused here and not at a call.
nb::object checked(const HeldMask& mask, nb::handle inputs) {
  nb::object result = nb::cast(HeldMask(mask));
  result.attr("_inputs") = nb::tuple(inputs);
  mask.make(reader(result, "_inputs", nullptr));
  return result;
}

nb::object key_range(nb::handle first, nb::handle end) {
  nb::list inputs;
  for (const nb::handle bound : {first, end}) {
    if (!bound.is_none()) inputs.append(bound);
  }
  const auto make = [has_first = !first.is_none(), has_end = !end.is_none()](const NextTensor& next) {
    const Tensor from = has_first ? next("first") : Tensor();
    return Mask::key_range(from, has_end ? next("end") : Tensor());
  };
  return checked({make}, inputs);
}

nb::object from_tensor(Mask (*make)(const Tensor&), std::string_view name, nb::handle value) {
  return checked({[=](const NextTensor& next) { return make(next(name)); }}, nb::make_tuple(value));
}

nb::object custom(FunctorHandle handle) {
  const Functor& functor = nb::cast<const HeldFunctor&>(handle).functor;
  // This refuses a functor that has outputs.
  Mask::custom(functor);
  return checked({[functor](const NextTensor& next) { return Mask::custom(rebound(functor, next, {})); }},
                 handle.attr("_inputs"));
}

template <class Join>
nb::object joined(MaskHandle a, MaskHandle b) {
  const auto make = [left = nb::cast<HeldMask>(a), right = nb::cast<HeldMask>(b)](const NextTensor& next) {
    const Mask first = left.make(next);
    return Join()(first, right.make(next));
  };
  return checked({make}, a.attr("_inputs") + b.attr("_inputs"));
}

// What torch.compile reads, and a way to a copy that has the tensors of its graph.
template <class Held>
nb::class_<Held> with_tensors(nb::module_& module, const char* name, const char* doc) {
  nb::class_<Held> type(module, name, doc, nb::dynamic_attr(), nb::is_weak_referenceable());
  type.attr("_inputs") = nb::tuple();
  type.attr("_outputs") = nb::tuple();
  type.def("_with", [](const Held& self, const nb::tuple& inputs, const nb::tuple& outputs) {
    nb::object copy = nb::cast(Held(self));
    copy.attr("_inputs") = inputs;
    copy.attr("_outputs") = outputs;
    return copy;
  });
  return type;
}

}  // namespace

Mask current_mask(Call& call, nb::handle mask) {
  return nb::cast<const HeldMask&>(mask).make(reader(mask, "_inputs", &call));
}

Functor current_functor(Call& call, nb::handle functor) {
  return rebound(nb::cast<const HeldFunctor&>(functor).functor, reader(functor, "_inputs", &call),
                 reader(functor, "_outputs", &call));
}

void bind_masks(nb::module_& module) {
  with_tensors<HeldFunctor>(module, "Functor", "CUDA C++ member functions, with named pointers and scalars.")
      .def(
          "__init__",
          [](HeldFunctor* self, std::string_view name, std::string_view source) {
            new (self) HeldFunctor{Functor(name, source)};
          },
          "name"_a, "source"_a)
      .def("bind", bind_field, "name"_a, "value"_a.none(),
           "Declares a field, or gives it a new value. Returns the functor.")
      .def("bind_output", bind_tensor<&Functor::bind_output>, "name"_a, "value"_a.none(),
           "The same for a tensor that the functor writes.")
      .def_prop_ro("name", [](const HeldFunctor& self) { return self.functor.name(); })
      .def_prop_ro("source", [](const HeldFunctor& self) { return self.functor.source(); });

  with_tensors<HeldMask>(module, "Mask", "Which keys j a query at position p sees. Mask() shows them all.")
      .def(nb::init<>())
      .def_static(
          "causal", [] { return constant(Mask::causal()); }, "j <= p.")
      .def_static(
          "window", [](int left, int right) { return constant(Mask::window(left, right)); }, "left"_a,
          "right"_a, "p - left <= j <= p + right; -1 is unlimited.")
      .def_static(
          "chunked", [](int size) { return constant(Mask::chunked(size)); }, "size"_a,
          "j // size == p // size.")
      .def_static(
          "chunked_causal", [](int size) { return constant(Mask::chunked_causal(size)); }, "size"_a)
      .def_static("key_range", key_range, "first"_a = nb::none(), "end"_a = nb::none(),
                  "first[b] <= j < end[b], for padding.")
      .def_static(
          "tensor", [](nb::handle values) { return from_tensor(Mask::tensor, "values", values); }, "values"_a,
          "Adds a float tensor to the scores, or shows the keys where a boolean one is true.")
      .def_static(
          "alibi", [](nb::handle slopes) { return from_tensor(Mask::alibi, "slopes", slopes); }, "slopes"_a,
          "Adds -slopes[h] * abs(p - j).")
      .def_static("custom", custom, "functor"_a,
                  "A copy of the functor, with its fields as they are bound now.")
      .def("__and__", joined<std::bit_and<>>, nb::is_operator())
      .def("__or__", joined<std::bit_or<>>, nb::is_operator());
}

}  // namespace hotforge::python
