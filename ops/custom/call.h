// Checking the values of a call of a user's kernel. It allocates nothing unless it fails.
#pragma once

#include <array>
#include <span>

#include "ops/custom/definition.h"

namespace hotforge::custom {

/// All of a call but its memory.
struct Binding {
  [[nodiscard]] DType dtype_of(const Parameter& p) const {
    return p.type == kNone ? p.fixed_dtype : types[p.type];
  }
  [[nodiscard]] std::int64_t size_of(const Parameter::Dimension& dimension) const {
    return dimension.number == kNone ? dimension.size : numbers[dimension.number];
  }
  /// The parameter's dtype and shape, with no memory or strides.
  [[nodiscard]] Tensor form_of(const Parameter& p) const;
  /// Whether the kernel would have no blocks.
  [[nodiscard]] bool is_empty() const;
  [[nodiscard]] bool has_variant_of(const Binding& other) const;
  /// The kernel's name and digest, its types and its constants.
  [[nodiscard]] std::string variant() const;

  const Definition* definition = nullptr;
  std::array<DType, kMaxTypes> types{};
  /// From bits_of().
  std::array<std::int64_t, kMaxNumbers> numbers{};
};

/// The operation's arguments. Its tensors are the caller's objects, by the index of their parameter.
struct Call : Binding {
  std::array<const Tensor*, kMaxArguments> tensors{};
};

Call bind(const Definition& definition, std::span<const Kernel::Value> values);

/// For bindings: the dtype and shape of an output that `values` leaves empty.
HOTFORGE_API Tensor form_of_absent(const Definition& definition, std::span<const Kernel::Value> values,
                                   const Parameter& output);

/// A word whose first bytes are the value as a kernel takes it. Refuses one that does not suit the number.
std::int64_t bits_of(const Number& number, const Kernel::Value& value);
Kernel::Value value_of(const Number& number, std::int64_t bits);

}  // namespace hotforge::custom
