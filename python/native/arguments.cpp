#include "arguments.h"

#include <fmt/core.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "errors.h"
#include "masks.h"
#include "runtime.h"

namespace hotforge::python {
namespace {

using namespace nb::literals;

// Python's name for each of Argument::Type.
constexpr std::array kTypes{"tensor", "mask",  "functor", "flag",  "int",
                            "int",    "float", "int",     "float", "pair"};
static_assert(kTypes.size() == std::variant_size_v<Argument::Type>);

void visit_member(const Argument& argument, void* args, const auto& visit) {
  std::visit([&]<class T>(T* /*type*/) { visit(argument.member.of<T>(args)); }, argument.type);
}

template <class T, class... Any>
constexpr bool kIsOneOf = (std::is_same_v<T, Any> || ...);

bool is_omissible(const Usage& usage) { return usage.result && usage.result->omissible; }

nb::object make_dict(auto... keywords) { return nb::dict().type()(std::move(keywords)...); }

nb::object describe_result(const std::optional<Result>& result) {
  if (!result) return nb::none();
  nb::list shapes;
  for (const std::vector<Dim>& dims : result->shapes) {
    nb::list shape;
    for (const Dim& d : dims) shape.append(nb::make_tuple(d.argument, d.axis, d.times, d.times_axis));
    shapes.append(shape);
  }
  return make_dict("shapes"_a = shapes, "dtype"_a = dtype_name(result->dtype),
                   "fill_flag"_a = result->fill_flag, "dtype_keyword"_a = result->dtype_keyword,
                   "request_keyword"_a = result->request_keyword, "indices_if"_a = result->indices_if);
}

nb::object describe(std::string_view name, const char* type, nb::handle initial = nb::none(),
                    const Usage& usage = {}) {
  return make_dict("name"_a = name, "type"_a = type, "default"_a = initial, "required"_a = usage.required,
                   "written"_a = usage.written, "as_number"_a = usage.as_number,
                   "result"_a = describe_result(usage.result), "omissible"_a = is_omissible(usage));
}

}  // namespace

Parameters::Parameters(const Interface& interface) : interface(interface), arguments(interface.arguments) {
  const std::vector<Argument>& shorthands = interface.shorthands.arguments;
  arguments.insert(arguments.end(), shorthands.begin(), shorthands.end());
  const std::shared_ptr<void> initial = interface.shorthands.make();
  for (const Argument& each : arguments) {
    if (each.usage.result) results.push_back(defaults.size());
    visit_member(each, initial.get(), [&]<class T>(const T& member) {
      nb::object value = nb::none();
      if constexpr (!kIsOneOf<T, Tensor, Mask, Functor>) value = nb::cast(member);
      if (each.is<Argument::Pair>()) value = nb::tuple(value);
      described.append(describe(each.name, kTypes.at(each.type.index()), value, each.usage));
      defaults.push_back(each.usage.required ? nb::object() : value);
    });
  }
  for (const std::size_t index : results) {
    const Result& rule = *arguments[index].usage.result;
    if (!rule.dtype_keyword.empty()) described.append(describe(rule.dtype_keyword, "dtype"));
    if (!rule.request_keyword.empty()) described.append(describe(rule.request_keyword, "request", Py_False));
  }
  options = described.size();
  described.append(describe("stream", "stream"));
  described.append(describe("workspace", "tensor", nb::none(), {.written = true}));
  described.append(describe("config", "config"));
  described.append(describe("runtime", "runtime"));
}

const Argument& Parameters::operator[](std::string_view name) const {
  return arguments.at(std::ranges::find(arguments, name, &Argument::name) - arguments.begin());
}

Arguments::Arguments(const Parameters& parameters, const nb::tuple& values)
    : call(parameters.arguments[0].name, values[0], values[parameters.options]),
      args(parameters.interface.shorthands.make()),
      parameters_(parameters) {
  std::vector<std::pair<std::string_view, float>> factors;
  for (std::size_t i = 0; i < parameters.defaults.size(); ++i) {
    const nb::handle value = values[i];
    if (value.is(parameters.defaults[i])) continue;
    const Argument& argument = parameters.arguments[i];
    const Usage& usage = argument.usage;
    if (value.is_none() ? !usage.required : value.is(Py_False) && is_omissible(usage)) continue;
    if (usage.as_number.empty() || nb::hasattr(value, "__dlpack__")) {
      read(argument, value);
    } else {
      factors.emplace_back(usage.as_number, convert<double>(argument.name, value, "a tensor or a number"));
    }
  }
  for (const auto& [name, factor] : factors) parameters[name].member.of<float>(args.get()) *= factor;
  if (const auto& fold = parameters.interface.shorthands.fold) fold(args.get());
  read_results(values);
  read_options(values[parameters.options + 1], values[parameters.options + 2],
               values[parameters.options + 3]);
}

void Arguments::read(const Argument& argument, nb::handle value) {
  const std::string_view name = argument.name;
  visit_member(argument, args.get(), [&]<class T>(T& member) {
    if constexpr (kIsOneOf<T, Tensor>) {
      member = call.hold(name, value);
    } else if constexpr (kIsOneOf<T, Mask>) {
      member = read_mask(name, value, call);
    } else if constexpr (kIsOneOf<T, Functor>) {
      member = read_functor(name, value, call);
    } else if constexpr (kIsOneOf<T, bool>) {
      member = static_cast<bool>(nb::bool_(value));
    } else if constexpr (kIsOneOf<T, float, std::optional<float>>) {
      member = static_cast<float>(convert<double>(name, value, "a number"));
    } else if constexpr (kIsOneOf<T, Argument::Pair>) {
      member =
          convert<T>(name, value, argument.usage.hint.empty() ? "two whole numbers" : argument.usage.hint);
    } else {
      member = convert<T>(name, value, "a whole number");
    }
  });
}

void Arguments::read_results(const nb::tuple& values) {
  std::size_t keyword = parameters_.arguments.size();
  int count = 0;
  for (const std::size_t index : parameters_.results) {
    const Argument& argument = parameters_.arguments[index];
    const Result& rule = *argument.usage.result;
    const nb::handle given = values[index];
    const nb::handle dtype = rule.dtype_keyword.empty() ? nb::handle(Py_None) : values[keyword++];
    if (!given.is_none() && !dtype.is_none()) {
      refuse(fmt::format("{0} and {1} are both given; drop {1}", argument.name, rule.dtype_keyword));
    }
    const bool wanted = rule.request_keyword.empty() || nb::bool_(nb::handle(values[keyword++]));
    if (!wanted || given.is(Py_False)) continue;
    const nb::object tensor = given.is_none() ? allocate(argument, dtype) : nb::borrow(given);
    if (++count == 2) result = nb::make_tuple(result);
    result = count == 1 ? tensor : result + nb::make_tuple(tensor);
  }
}

nb::object Arguments::allocate(const Argument& argument, nb::handle dtype) {
  const Result& rule = *argument.usage.result;
  Tensor like;
  for (const std::vector<Dim>& dims : rule.shapes) {
    if (!like) like = shaped(dims);
  }
  // Without a shape, some input is wrong, and the library will say which.
  const std::span shape = std::span(like.shape).first(std::max(like.rank, 1));
  std::optional<DType> usual = rule.dtype;
  if (!usual && parameters_.arguments.front().member.of<Tensor>(args.get()).dtype == DType::e4m3)
    usual = DType::bf16;
  if (!rule.indices_if.empty() && parameters_[rule.indices_if].member.of<int>(args.get()) > 0)
    usual = DType::i32;
  const nb::object name = dtype.is_none() ? dtype_name(usual) : float_name(rule.dtype_keyword, dtype);
  nb::object tensor = call.allocate(argument.name, shape, name);
  read(argument, tensor);
  if (!rule.fill_flag.empty()) parameters_[rule.fill_flag].member.of<bool>(args.get()) = true;
  return tensor;
}

Tensor Arguments::shaped(const std::vector<Dim>& dims) const {
  bool applies = true;
  const auto size_of = [&](std::string_view name, int axis) {
    std::optional<std::int64_t> size;
    visit_member(parameters_[name], args.get(), [&]<class T>(const T& member) {
      if constexpr (kIsOneOf<T, Tensor>) {
        applies &= static_cast<bool>(member);
        if (axis >= -member.rank && axis < member.rank)
          size = member.shape[axis < 0 ? axis + member.rank : axis];
      } else if constexpr (kIsOneOf<T, int, std::int64_t, std::optional<int>>) {
        applies &= member > 0;
        size = member;
      }
    });
    return size;
  };
  Tensor like;
  for (const Dim& dim : dims) {
    const auto size = size_of(dim.argument, dim.axis);
    const auto factor = dim.times.empty() ? 1 : size_of(dim.times, dim.times_axis);
    if (size && factor) like.shape.at(like.rank++) = *size * *factor;
  }
  return applies ? like : Tensor();
}

void Arguments::read_options(nb::handle workspace, nb::handle config, nb::handle owner) {
  if (!config.is_none()) options.pins = read_config(config);
  if (!owner.is_none()) {
    runtime = read_runtime(owner);
    options.runtime = runtime->for_kernels();
  }
  if (workspace.is_none()) return;
  const Tensor memory = call.hold("workspace", workspace);
  if (memory.rank != 1 || memory.strides[0] != 1) {
    refuse(fmt::format("workspace has {} dimensions and a first stride of {}; pass a contiguous 1-D tensor",
                       memory.rank, memory.strides[0]));
  }
  options.workspace = {memory.data, static_cast<std::size_t>(memory.shape[0]) * size_of(memory.dtype)};
}

}  // namespace hotforge::python
