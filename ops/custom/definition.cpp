#include "ops/custom/definition.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/hash.h"
#include "base/tensor.h"
#include "base/text.h"
#include "ops/custom/call.h"
#include "ops/custom/includes.h"
#include "ops/custom/source.h"
#include "ops/custom/spec_json.h"
#include "runtime/workload/json_file.h"

namespace hotforge::custom {
namespace {

using workload::within;
using Fill = Kernel::Fill;

constexpr std::size_t kMaxExpression = 256;
constexpr int kMaxAlign = 256;
constexpr double kMaxBudget = 1e6;

void expect_name(std::string_view what, std::string_view name) {
  if (!is_identifier(name)) {
    refuse("{} is {}; use a C++ identifier of up to {} characters", what, excerpt(name), kMaxIdentifier);
  }
}

void expect_at_most(std::string_view what, std::size_t count, std::size_t most) {
  if (count > most) refuse("there are {} {}; the limit is {}", count, what, most);
}

/// It goes into generated source, where it must stay one expression.
void expect_expression(std::string_view what, std::string_view text) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_ ()<>+-*/%?:!=&|^~,.[]").find(c) != std::string_view::npos;
  };
  int open = 0;
  const auto closes_too_many = [&](char c) { return (open += c == '(' ? 1 : c == ')' ? -1 : 0) < 0; };
  if (text.empty() || text.size() > kMaxExpression || !std::ranges::all_of(text, allowed) ||
      text.find("//") != std::string_view::npos || text.find("/*") != std::string_view::npos ||
      std::ranges::any_of(text, closes_too_many) || open != 0) {
    refuse(
        "{} is {}; use a number, or a C++ expression of up to {} characters with no comment, quote or brace",
        what, excerpt(text), kMaxExpression);
  }
}

bool is_type_variable(std::string_view dtype) {
  if (dtype.empty() || std::isupper(static_cast<unsigned char>(dtype[0])) == 0) return false;
  for (int i = 0; i <= static_cast<int>(DType::boolean); ++i) {
    if (lower_case(dtype) == to_string(static_cast<DType>(i))) return false;
  }
  return true;
}

void narrow(Number& number, std::int64_t least, std::int64_t most) {
  number.least = std::max(number.least, least);
  number.most = std::min(number.most, most);
}

class Resolver {
 public:
  explicit Resolver(Definition& definition) : d_(definition), spec_(definition.spec) {}

  void run() {
    if (!(spec_.budget_seconds > 0 && spec_.budget_seconds <= kMaxBudget))
      refuse("budget is {} s; use more than 0, up to {:g}", spec_.budget_seconds, kMaxBudget);
    check_settings();
    expect_at_most("arguments", spec_.arguments.size(), kMaxArguments);
    for (const Kernel::Argument& argument : spec_.arguments) {
      expect_name("an argument's name", argument.name);
      d_.parameters.push_back({argument});
    }
    // Scalars and fills name the dimensions of later tensors too.
    each_parameter([&](Parameter& p) { is_tensor(p.kind) ? add_tensor(p) : void(); });
    each_parameter([&](Parameter& p) { is_tensor(p.kind) ? void() : add_scalar(p); });
    each_parameter([&](Parameter& p) { p.fill ? check_fill(*p.fill) : void(); });
    expect_at_most("dimensions and scalars", d_.numbers.size(), kMaxNumbers);
    expect_at_most("type variables", d_.types.size(), kMaxTypes);
    expect_at_most("descriptors", std::ranges::count_if(d_.parameters, &Parameter::has_descriptor),
                   kMaxDescriptors);
    if (std::ranges::none_of(d_.parameters,
                             [](const auto& p) { return p.kind == Kind::output || p.kind == Kind::inout; }))
      refuse("no argument is an output or an inout; declare what the kernel writes");

    if (spec_.launch.entry.empty()) spec_.launch.entry = spec_.name;
    check_launch(Role::kernel);
    if (spec_.reference) within("reference", [&] { check_launch(Role::reference); });
    if (spec_.setup) within("setup", [&] { check_launch(Role::setup); });
    add_keys();
    each_parameter([&](Parameter& p) { place(p); });
  }

 private:
  void each_parameter(const std::function<void(Parameter&)>& visit) {
    for (Parameter& p : d_.parameters) within("argument " + p.name, [&] { visit(p); });
  }

  /// Everything that is named shares one scope.
  void claim(const std::string& name) {
    if (name == "sms" || name == "stream" || name == "config" || name == "runtime")
      refuse("the name {} is reserved; use another", name);
    if (!names_.insert(name).second) refuse("the name {} is used for two things; rename one", name);
  }

  void check_settings() {
    expect_at_most("settings", spec_.settings.size(), kMaxSettings);
    std::set<std::string> in_configs{"family"};
    double configs = 1;
    for (const auto& [name, values] : spec_.settings) configs *= static_cast<double>(values.size());
    if (configs > kMaxConfigs) {
      refuse("settings make {:.0f} configs; the limit is {}, so drop some values", configs, kMaxConfigs);
    }
    for (const auto& [name, values] : spec_.settings) {
      expect_name("a setting's name", name);
      claim(name);
      if (!in_configs.insert(lower_case(name)).second)
        refuse("a config has another {}, as it ignores letter case; rename the setting {}", lower_case(name),
               name);
      if (values.empty() || std::set(values.begin(), values.end()).size() != values.size())
        refuse("setting {} is {}; list one value or more, each once", name, excerpt(values));
    }
  }

  int add_number(const std::string& name) {
    claim(name);
    d_.numbers.push_back({name});
    return static_cast<int>(d_.numbers.size()) - 1;
  }

  void add_tensor(Parameter& p) {
    claim(p.name);
    if (p.default_value || !p.of.empty()) refuse("a tensor has no default and no `of`; drop that");
    if (is_type_variable(p.dtype)) {
      expect_name("dtype", p.dtype);
      p.type = static_cast<int>(std::ranges::find(d_.types, p.dtype) - d_.types.begin());
      if (p.type == std::ssize(d_.types)) claim(d_.types.emplace_back(p.dtype));
    } else {
      p.fixed_dtype = parse_dtype("dtype", p.dtype);
    }
    if (p.shape.empty() || p.shape.size() > Tensor::kMaxRank)
      refuse("shape has {} dimensions; give 1 to {}", p.shape.size(), Tensor::kMaxRank);
    for (const Kernel::Term& term : p.shape) p.dimensions.push_back(dimension(term.text));
    if (p.align < 1 || p.align > kMaxAlign || !std::has_single_bit(static_cast<unsigned>(p.align)))
      refuse("align is {}; use a power of two up to {}", p.align, kMaxAlign);
    for (const auto& [name, value] : {std::pair{"rtol", p.rtol}, {"atol", p.atol}}) {
      if (value && p.kind != Kind::output && p.kind != Kind::inout)
        refuse("only an output or an inout is compared with the reference's; drop {}", name);
      if (value && !(*value >= 0 && std::isfinite(*value))) refuse("{} is {}; use 0 or more", name, *value);
    }
    if (p.fill && p.kind == Kind::output)
      refuse("an output has no fill; make it an inout if the kernel reads it");
    if (p.has_descriptor()) check_descriptor(p);
  }

  Parameter::Dimension dimension(const std::string& text) {
    std::int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    if (error == std::errc() && end == text.data() + text.size() && size >= 1 && size <= INT32_MAX)
      return {kNone, size};
    if (!is_identifier(text)) refuse("shape has {}; use a name, or a size of 1 or more", excerpt(text));
    const int number = d_.find(text) != kNone ? d_.find(text) : add_number(text);
    narrow(d_.numbers[number], 0, kMaxSize);
    return {number};
  }

  static void check_descriptor(Parameter& p) {
    constexpr int kTmaAlign = 16;
    if (p.tma && p.q_tma) refuse("tma and q_tma are both given; drop one");
    if (p.align < kTmaAlign) refuse("align is {}; a descriptor needs {} or more", p.align, kTmaAlign);
    if (p.tma && p.tma->box.size() != p.shape.size())
      refuse("box has {} sizes for {} dimensions; give one for each", p.tma->box.size(), p.shape.size());
    if (p.q_tma && p.shape.size() != 3 && p.shape.size() != 4)
      refuse("shape has {} dimensions; q_tma takes [rows, H, D] or [B, rows, H, D]", p.shape.size());
    for (std::size_t i = 0; i + 1 < p.dimensions.size(); ++i) p.dimensions[i].free = true;
  }

  void add_scalar(Parameter& p) {
    if (!p.shape.empty() || p.fill || p.rtol || p.atol || p.has_descriptor())
      refuse("only a tensor has a shape, a fill, a tolerance or a descriptor; drop that");
    const DType dtype = p.fixed_dtype = parse_dtype("dtype", p.dtype);
    if (p.kind == Kind::stride) return add_stride(p);
    if (!p.of.empty()) refuse("only a stride has `of`; drop it");
    const bool is_dimension = d_.find(p.name) != kNone;
    const bool is_whole = dtype == DType::i32 || dtype == DType::u32 || dtype == DType::i64;
    if (!is_whole && (is_dimension || (dtype != DType::f32 && dtype != DType::boolean))) {
      refuse("dtype is {}; use int32, uint32{}", p.dtype,
             is_dimension ? " or int64" : ", int64, fp32 or bool");
    }
    if (!scalars_.insert(p.name).second) claim(p.name);
    p.number = is_dimension ? d_.find(p.name) : add_number(p.name);
    Number& number = d_.numbers[p.number];
    number.dtype = dtype;
    number.default_value = p.default_value;
    if (const auto* real = p.default_value ? std::get_if<double>(&*p.default_value) : nullptr;
        real != nullptr && !std::isfinite(static_cast<float>(*real))) {
      refuse("default is {}; use a number that is finite in fp32, as a workload must hold it", *real);
    }
    if (dtype == DType::i32) narrow(number, INT32_MIN, INT32_MAX);
    if (dtype == DType::u32) narrow(number, 0, UINT32_MAX);
    if (dtype == DType::boolean) narrow(number, 0, 1);
  }

  void add_stride(Parameter& p) {
    claim(p.name);
    const auto tensor = std::ranges::find(d_.parameters, p.of, &Parameter::name);
    if (tensor == d_.parameters.end() || !is_tensor(tensor->kind))
      refuse("of is {}; name a tensor argument", excerpt(p.of));
    if (p.axis < 0 || p.axis >= std::ssize(tensor->shape))
      refuse("axis is {}; use 0 to {}, a dimension of {}", p.axis, tensor->shape.size() - 1, p.of);
    if (p.fixed_dtype != DType::i32 && p.fixed_dtype != DType::i64)
      refuse("dtype is {}; use int32 or int64", p.dtype);
    if (p.default_value) refuse("a stride has no default; drop it");
    if (tensor->has_descriptor() && p.axis + 1 == std::ssize(tensor->shape))
      refuse("axis is {}, but a descriptor's last stride is always 1; drop this argument", p.axis);
    p.tensor = static_cast<int>(tensor - d_.parameters.begin());
    tensor->dimensions[p.axis].free = true;
  }

  /// Finds a dimension or an integer scalar, which can then not be negative.
  int as_size(std::string_view what, const std::string& name) {
    const int number = d_.find(name);
    if (number == kNone || is_float(d_.numbers[number].dtype))
      refuse("{} is {}; name a dimension or an integer scalar", what, excerpt(name));
    narrow(d_.numbers[number], 0, kMaxSize);
    return number;
  }

  void check_fill(const Fill& fill) {
    if (!std::isfinite(fill.mean) || !(fill.deviation >= 0 && std::isfinite(fill.deviation)))
      refuse("the fill's mean is {} and its deviation {}; use finite numbers", fill.mean, fill.deviation);
    for (const auto& [what, bound] : {std::pair{"low", &fill.low}, {"high", &fill.high}}) {
      if (const auto* name = std::get_if<std::string>(bound)) {
        as_size(what, *name);
      } else if (!(std::abs(std::get<double>(*bound)) <= kMaxSize)) {
        refuse("{} is {}; use a number within 2^40 of 0", what, std::get<double>(*bound));
      }
    }
  }

  void check_launch(Role role) {
    const Kernel::Launch& launch = d_.launch(role);
    expect_expression("entry", launch.entry);
    if (launch.grid.empty() || launch.grid.size() > 3)
      refuse("grid has {} axes; give 1 to 3", launch.grid.size());
    if (launch.block.empty() || launch.block.size() > 3)
      refuse("block has {} axes; give 1 to 3", launch.block.size());
    if (launch.cluster.size() > 3) refuse("cluster has {} axes; give up to 3", launch.cluster.size());
    for (const Kernel::Blocks& blocks : launch.grid) {
      if (blocks.size.empty() || blocks.size == "sms") continue;
      const int number = as_size("a size in the grid", blocks.size);
      if (role == Role::kernel) d_.grid_sizes.push_back(number);
    }
    for (const LaunchTerm& term : terms_of(d_, role)) expect_expression(term.label, term.text);
  }

  void add_keys() {
    std::set<int> keyed;
    for (const std::string& name : spec_.constants) {
      const int index = d_.find(name);
      if (index == kNone) refuse("constants has {}; name a dimension or a scalar", excerpt(name));
      if (!keyed.insert(index).second) refuse("constants has {} twice; keep one", name);
      Number& number = d_.numbers[index];
      number.constant = true;
      if (!scalars_.contains(name)) {
        number.dtype = DType::i32;
        narrow(number, 0, INT32_MAX);
      }
      d_.constants.push_back(index);
    }
    for (const std::string& name : spec_.sizes) {
      if (!keyed.insert(d_.sizes.emplace_back(as_size("one of sizes", name))).second)
        refuse("sizes has {}, which is a constant or is there twice; drop it", name);
    }
    for (int i = 0; spec_.sizes.empty() && i < std::ssize(d_.numbers); ++i) {
      if (!keyed.contains(i) && (is_dimension(i, is_tensor) || std::ranges::count(d_.grid_sizes, i) > 0))
        d_.sizes.push_back(i);
    }
    expect_at_most("constants and sizes", d_.constants.size() + d_.sizes.size(), kMaxKeyed);
  }

  [[nodiscard]] bool is_dimension(int number, bool (*of_kind)(Kind)) const {
    return std::ranges::any_of(d_.parameters, [&](const Parameter& p) {
      return of_kind(p.kind) && std::ranges::count(p.dimensions, number, &Parameter::Dimension::number) > 0;
    });
  }

  void place(Parameter& p) {
    // So that each spelling of a dtype has the same digest.
    if (p.type == kNone) spec_.arguments[&p - d_.parameters.data()].dtype = to_string(p.fixed_dtype);
    if (p.kind == Kind::stride) return;
    if (p.kind == Kind::scalar) {
      p.in_kernel = !d_.numbers[p.number].constant;
      if (is_dimension(p.number, is_read)) {
        if (p.default_value) refuse("it is a dimension, which a tensor gives; drop its default");
        return;
      }
      if (p.default_value) std::ignore = bits_of(d_.numbers[p.number], *p.default_value);
    }
    p.position = static_cast<int>(d_.passed.size());
    d_.passed_names += (d_.passed.empty() ? "" : ", ") + p.name;
    d_.passed.push_back(static_cast<int>(&p - d_.parameters.data()));
  }

  Definition& d_;
  Kernel::Spec& spec_;
  std::set<std::string> names_;
  std::set<std::string> scalars_;
};

void take_digests(Definition& d) {
  Json spec = write_spec(d.spec);
  spec.erase("budget");
  Json settings = std::exchange(spec["settings"], nullptr);
  const std::uint64_t rest = hash64(spec.dump());
  d.digest = hash64(settings.dump(), rest);
  for (Json& values : settings) values = Json(values.front());
  d.check_digest = hash64(settings.dump(), rest);
}

}  // namespace

int Definition::find(std::string_view name) const {
  const auto found = std::ranges::find(numbers, name, &Number::name);
  return found == numbers.end() ? kNone : static_cast<int>(found - numbers.begin());
}

int Definition::size_of(const Kernel::Blocks& blocks) const {
  return blocks.size == "sms" ? kSms : find(blocks.size);
}

std::shared_ptr<const Definition> define(Kernel::Spec spec) {
  expect_name("a kernel's name", spec.name);
  const auto definition = std::make_shared<Definition>();
  Definition& d = *definition;
  d.spec = std::move(spec);
  within("kernel " + d.spec.name, [&] {
    Resolver(d).run();
    gather_includes(d.spec);
  });
  d.headers = headers_of(d.spec);
  take_digests(d);
  return definition;
}

}  // namespace hotforge::custom
