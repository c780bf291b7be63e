#include "masks.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <bit>
#include <utility>

#include "errors.h"
#include "module.h"

namespace hotforge::python {
namespace {

// Reads a hotforge._masks.Parts. With no call, the result serves only to check it.
class Reader {
 public:
  explicit Reader(nb::handle parts, Call* call = nullptr)
      : parts_(nb::borrow<nb::tuple>(parts)), call_(call) {}

  Mask mask() {
    const std::string_view kind = word();
    if (kind == "&" || kind == "|") {
      const Mask left = mask();
      return kind == "&" ? left & mask() : left | mask();
    }
    if (kind == "window") {
      const int left = number<int>("left");
      return Mask::window(left, number<int>("right"));
    }
    if (kind == "key_range") {
      const Tensor first = word() == "first" ? tensor("first") : Tensor();
      return Mask::key_range(first, word() == "end" ? tensor("end") : Tensor());
    }
    if (kind == "all") return {};
    if (kind == "causal") return Mask::causal();
    if (kind == "chunked") return Mask::chunked(number<int>("size"));
    if (kind == "tensor") return Mask::tensor(tensor("values"));
    if (kind == "spans") return Mask::spans(tensor("bounds"));
    if (kind == "alibi") return Mask::alibi(tensor("slopes"));
    if (kind == "custom") return Mask::custom(functor());
    refuse("the mask has a part \"" + std::string(kind) + "\"; trace its graph again with this release");
  }

  Functor functor() {
    const std::string_view title = word("name");
    Functor result(title, word("source"));
    for (std::string_view type = word(); type != ";"; type = word()) {
      const std::string_view name = word("a field's name");
      if (type == "input") result.bind(name, tensor(name));
      if (type == "output") result.bind_output(name, tensor(name, kOutputs));
      if (type == "int") result.bind(name, number<std::int32_t>(name));
      if (type == "long") result.bind(name, number<std::int64_t>(name));
      if (type == "float") result.bind(name, std::bit_cast<float>(number<std::int32_t>(name)));
    }
    return result;
  }

 private:
  enum Part { kWords, kNumbers, kInputs, kOutputs };

  nb::object next(Part part) { return parts_[int{part}][taken_[part]++]; }
  std::string_view word(std::string_view name = "a word") {
    return convert<std::string_view>(name, next(kWords), "text");
  }
  template <class T>
  T number(std::string_view name) {
    return convert<T>(name, next(kNumbers), "a whole number");
  }
  Tensor tensor(std::string_view name, Part part = kInputs) {
    return call_ != nullptr ? call_->hold(name, next(part)) : read_tensor(name, next(part)).view;
  }

  nb::tuple parts_;
  Call* call_;
  std::array<std::size_t, 4> taken_{};
};

// `type` keeps the class for later calls. A static's own guard could deadlock, as an import may release the
// GIL.
bool is_instance(nb::handle value, nb::handle& type, const char* name) {
  if (!type) type = nb::object(nb::module_::import_("hotforge._masks").attr(name)).release();
  return nb::isinstance(value, type);
}

// A float travels as its bits, since torch.compile keeps only integers out of a graph's code.
std::pair<const char*, std::int64_t> number_field(nb::handle field, nb::handle value) {
  const std::string name = nb::str(field).c_str();
  if (PyIndex_Check(value.ptr()) == 0) {
    const auto real = static_cast<float>(convert<double>(name, value, "a CUDA tensor or a number"));
    return {"float", std::bit_cast<std::int32_t>(real)};
  }
  const auto whole = convert<std::int64_t>(name, value, "a whole number that fits 64 bits");
  return {std::in_range<std::int32_t>(whole) ? "int" : "long", whole};
}

}  // namespace

Mask read_mask(std::string_view name, nb::handle value, Call& call) {
  static nb::handle type;
  if (is_instance(value, type, "Mask")) return Reader(value.attr("_parts"), &call).mask();
  if (!nb::hasattr(value, "__dlpack__")) refuse_type(name, value, "a hotforge.Mask or a CUDA tensor");
  return Mask::tensor(call.hold(name, value));
}

Functor read_functor(std::string_view name, nb::handle value, Call& call) {
  static nb::handle type;
  if (!is_instance(value, type, "Functor")) refuse_type(name, value, "a hotforge.Functor");
  return Reader(value.attr("_parts"), &call).functor();
}

void bind_masks(nb::module_& module) {
  module.def("check_mask", [](const nb::tuple& parts) { Reader(parts).mask(); });
  module.def(
      "check_functor", [](const nb::tuple& parts) { return std::string(Reader(parts).functor().source()); },
      "Returns its source as it is compiled.");
  module.def("number_field", number_field, nb::arg().none(), nb::arg().none());
}

}  // namespace hotforge::python
