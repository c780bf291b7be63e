// The fields of a problem. A table of them gives the variant's text, the keys of a workload case, and the
// kernels' traits.
#pragma once

#include <span>
#include <string>

#include "framework/case_reader.h"
#include "framework/scalar.h"

namespace hotforge {

class SourceWriter;

/// A field's value when a case leaves its key out.
struct Default {
  Default() = default;
  constexpr Default(std::optional<std::int64_t> value, std::string_view like) : value(value), like(like) {}
  template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T> Default(T value)
      : value(static_cast<std::int64_t>(value)) {}
  Default(std::nullopt_t /*none*/) : value(Scalar::kAbsent) {}

  /// Nothing if the key is required.
  std::optional<std::int64_t> value = 0;
  std::string_view like;
};

inline constexpr Default kRequired(std::nullopt, {});

/// The value of the earlier field with this key.
inline Default like(std::string_view key) { return {0, key}; }

/// A format for the field's part of the variant's text, which is left out at the field's default. Caches find
/// tunings by that text, so it may never change for values that a release had.
struct Text {
  Text(const char* format = "", bool always = false) : format(format), always(always) {}

  std::string_view format;
  bool always;
};

inline Text always(const char* format) { return {format, true}; }

/// Which calls a plan can run, by their value of a field against its own.
enum class Serves { equal, lower, any };

/// For a field that the operation's own `read` and `write` handle.
inline constexpr std::string_view kNoKey;

struct Field {
  /// In workload cases. A flag whose key is an argument's name takes that argument's value.
  std::string_view key;
  Scalar member;
  Values values;
  Default fallback;
  Text text;
  /// Its name in the kernels' traits, if they have it.
  std::string_view trait;
  Serves serves = Serves::equal;
};

/// `object` is the struct that holds the fields' members.
void read_fields(std::span<const Field> fields, CaseReader& reader, void* object);
void write_fields(std::span<const Field> fields, const void* object, Json& keys);
std::string text_of(std::span<const Field> fields, const void* object);
void write_traits(std::span<const Field> fields, const void* object, SourceWriter& writer);
/// Whether a kernel compiled for one variant can run a call of a different one.
bool serves(std::span<const Field> fields, const void* compiled, const void* called);

}  // namespace hotforge
