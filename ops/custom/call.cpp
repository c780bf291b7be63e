#include "ops/custom/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <bitset>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/overlap.h"
#include "base/tensor.h"

namespace hotforge::custom {
namespace {

using Value = Kernel::Value;

bool is_absent(const Value& value) { return value.index() == 0 && !std::get<Tensor>(value); }

std::string text_of(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value)) return describe(*tensor);
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return std::to_string(*whole);
  return fmt::format("{}", std::get<double>(value));
}

void check_layout(const Parameter& p, const Tensor& tensor) {
  expect_memory(p.name, tensor);
  if (elements(tensor) == 0) return;
  const int size = size_of(tensor.dtype);
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % p.align != 0) {
    refuse("{} starts at {}; align it to {} bytes, or declare a lower align", p.name, tensor.data, p.align);
  }
  if (p.has_descriptor() && size > 4)
    refuse("{} is {}; a descriptor takes elements of up to 4 bytes", p.name, describe(tensor));
  std::int64_t dense = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    const std::int64_t stride = tensor.strides[i];
    const bool free = p.dimensions[i].free;
    if (tensor.shape[i] > 1 && !free && stride != dense) {
      refuse(
          "{} has stride {} in dimension {}, where the kernel takes {}; make it contiguous, or declare that "
          "stride as an argument",
          p.name, stride, i, dense);
    }
    const bool aligned = i + 1 == tensor.rank || stride % std::max(p.align / size, 1) == 0;
    if (tensor.shape[i] > 1 && free && (stride < 0 || stride > kMaxSize || !aligned)) {
      refuse(
          "{} has stride {} in dimension {}; pad it to a positive multiple of {} bytes, or declare a lower "
          "align",
          p.name, stride, i, p.align);
    }
    if (__builtin_mul_overflow(free ? stride : dense, tensor.shape[i], &dense))
      refuse("{} is {}, which spans more than 2^63 elements; check its sizes", p.name, describe(tensor));
  }
  if (is_written(p.kind)) expect_distinct(p.name, tensor);
}

class Binder {
 public:
  Binder(const Definition& definition, std::span<const Value> values, Call& call)
      : d_(definition), values_(values), call_(call) {
    call.definition = &definition;
    if (values.size() > d_.passed.size()) {
      refuse("{} is given {} values; pass {}", d_.spec.name, values.size(), d_.passed_names);
    }
  }

  /// Takes the scalars, and then the tensors' dtypes and shapes. With `all`, an absent tensor is an error.
  void take_forms(bool all) {
    for (const int index : d_.passed) {
      const Parameter& p = d_.parameters[index];
      if (is_tensor(p.kind)) continue;
      const Value& value = value_of(p);
      call_.numbers[p.number] =
          bits_of(d_.numbers[p.number], is_absent(value) && p.default_value ? *p.default_value : value);
      known_numbers_.set(p.number);
    }
    for (const int index : d_.passed) {
      const Parameter& p = d_.parameters[index];
      if (!is_tensor(p.kind) || (!all && !is_read(p.kind) && is_absent(value_of(p)))) continue;
      const Tensor* const tensor = call_.tensors[index] = std::get_if<Tensor>(&value_of(p));
      if (tensor == nullptr || !fits(p, *tensor))
        refuse("{} is {}; pass {}", p.name, text_of(value_of(p)), wanted(p));
    }
  }

  void check_memory() const {
    for (std::size_t i = 0; i < d_.parameters.size(); ++i) {
      const Parameter& p = d_.parameters[i];
      if (is_tensor(p.kind)) check_layout(p, *call_.tensors[i]);
      if (p.kind != Kind::stride || p.fixed_dtype == DType::i64) continue;
      if (const std::int64_t stride = call_.tensors[p.tensor]->strides[p.axis]; stride > INT32_MAX)
        refuse("{} has stride {} in dimension {}; declare {} as int64", p.of, stride, p.axis, p.name);
    }
  }

  void expect_known(const Parameter& p) const {
    const auto unknown = [&](std::string_view name) {
      refuse("{0} is absent, and no other argument gives its {1}; pass {0}", p.name, name);
    };
    if (p.type != kNone && !known_types_[p.type]) unknown(p.dtype);
    for (const Parameter::Dimension& each : p.dimensions) {
      if (each.number != kNone && !known_numbers_[each.number]) unknown(d_.numbers[each.number].name);
    }
  }

 private:
  [[nodiscard]] const Value& value_of(const Parameter& p) const {
    static const Value kAbsent;
    return p.position < std::ssize(values_) ? values_[p.position] : kAbsent;
  }

  /// The first tensor to have a type variable or a dimension gives it its value.
  bool fits(const Parameter& p, const Tensor& tensor) {
    if (tensor.rank != std::ssize(p.dimensions)) return false;
    if (p.type != kNone && !known_types_[p.type]) {
      call_.types[p.type] = tensor.dtype;
      known_types_.set(p.type);
    }
    bool same = tensor.dtype == call_.dtype_of(p);
    for (int i = 0; i < tensor.rank; ++i) {
      if (const int index = p.dimensions[i].number; index != kNone && !known_numbers_[index]) {
        call_.numbers[index] = bits_of(d_.numbers[index], tensor.shape[i]);
        known_numbers_.set(index);
      }
      same &= tensor.shape[i] == call_.size_of(p.dimensions[i]);
    }
    return same;
  }

  /// "T=bf16 [rows, N=4096]"
  [[nodiscard]] std::string wanted(const Parameter& p) const {
    std::vector<std::string> sizes;
    for (std::size_t i = 0; i < p.shape.size(); ++i) {
      const int index = p.dimensions[i].number;
      const bool known = index != kNone && known_numbers_[index];
      sizes.push_back(known ? fmt::format("{}={}", p.shape[i].text, call_.numbers[index]) : p.shape[i].text);
    }
    const bool known = p.type != kNone && known_types_[p.type];
    return fmt::format("{}{}{} [{}]", p.dtype, known ? "=" : "", known ? to_string(call_.dtype_of(p)) : "",
                       fmt::join(sizes, ", "));
  }

  const Definition& d_;
  std::span<const Value> values_;
  Call& call_;
  std::bitset<kMaxNumbers> known_numbers_;
  std::bitset<kMaxTypes> known_types_;
};

}  // namespace

std::int64_t bits_of(const Number& number, const Value& value) {
  const auto* const whole = std::get_if<std::int64_t>(&value);
  if (number.dtype != DType::f32) {
    if (whole != nullptr && *whole >= number.least && *whole <= number.most) return *whole;
    refuse("{} is {}; pass a whole number from {} to {}", number.name, text_of(value), number.least,
           number.most);
  }
  if (value.index() == 0) refuse("{} is {}; pass a number", number.name, text_of(value));
  const auto real =
      static_cast<float>(whole != nullptr ? static_cast<double>(*whole) : std::get<double>(value));
  if (number.constant && !std::isfinite(real))
    refuse("{} is {}; pass a finite number, as it is compiled in", number.name, text_of(value));
  return std::bit_cast<std::uint32_t>(real);
}

Value value_of(const Number& number, std::int64_t bits) {
  return number.dtype == DType::f32 ? Value(std::bit_cast<float>(static_cast<std::uint32_t>(bits)))
                                    : Value(bits);
}

Tensor Binding::form_of(const Parameter& p) const {
  Tensor form;
  form.dtype = dtype_of(p);
  for (const Parameter::Dimension& dimension : p.dimensions) form.shape[form.rank++] = size_of(dimension);
  return form;
}

bool Binding::is_empty() const {
  return std::ranges::any_of(definition->grid_sizes, [&](int index) { return numbers[index] == 0; });
}

bool Binding::has_variant_of(const Binding& other) const {
  return definition->digest == other.definition->digest && types == other.types &&
         std::ranges::all_of(definition->constants, [&](int i) { return numbers[i] == other.numbers[i]; });
}

std::string Binding::variant() const {
  const Definition& d = *definition;
  std::string text = fmt::format("{} {:016x}", d.spec.name, d.digest);
  for (std::size_t i = 0; i < d.types.size(); ++i)
    text += fmt::format(" {}={}", d.types[i], to_string(types[i]));
  for (const int i : d.constants)
    text += fmt::format(" {}={}", d.numbers[i].name, text_of(value_of(d.numbers[i], numbers[i])));
  return text;
}

Call bind(const Definition& definition, std::span<const Value> values) {
  Call call;
  Binder binder(definition, values, call);
  binder.take_forms(true);
  binder.check_memory();
  return call;
}

Tensor form_of_absent(const Definition& definition, std::span<const Value> values, const Parameter& output) {
  Call call;
  Binder binder(definition, values, call);
  binder.take_forms(false);
  binder.expect_known(output);
  return call.form_of(output);
}

}  // namespace hotforge::custom
