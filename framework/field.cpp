#include "framework/field.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/tensor.h"
#include "framework/source_writer.h"

namespace hotforge {
namespace {

using Type = Scalar::Type;

bool is_dtype(const Field& field) {
  return field.member.type() == Type::dtype || field.member.type() == Type::optional_dtype;
}

std::optional<std::int64_t> default_of(const Field& field, std::span<const Field> fields,
                                       const void* object) {
  if (field.fallback.like.empty()) return field.fallback.value;
  return std::ranges::find(fields, field.fallback.like, &Field::key)->member.get(object);
}

// Empty for a flag or a number.
std::string_view word_of(const Field& field, std::int64_t value) {
  if (is_dtype(field)) return value == Scalar::kAbsent ? "none" : to_string(static_cast<DType>(value));
  return field.member.type() == Type::word ? field.values.list().at(value) : "";
}

std::int64_t read(const Field& field, CaseReader& reader) {
  if (field.member.type() == Type::flag) return reader.flag(field.key) ? 1 : 0;
  const std::vector<std::string_view> words = field.values.list();
  if (words.empty()) return reader.integer(field.key, field.values.least, field.values.most);
  const int index = reader.choice(field.key, words);
  return is_dtype(field) ? static_cast<int>(parse_dtype(field.key, words[index])) : index;
}

}  // namespace

void read_fields(std::span<const Field> fields, CaseReader& reader, void* object) {
  for (const Field& field : fields) {
    if (field.key.empty()) continue;
    const std::optional<std::int64_t> fallback = default_of(field, fields, object);
    field.member.set(object, fallback && !reader.has(field.key) ? *fallback : read(field, reader));
  }
}

void write_fields(std::span<const Field> fields, const void* object, Json& keys) {
  for (const Field& field : fields) {
    const std::int64_t value = field.member.get(object);
    const bool shown = field.text.always || field.member.type() == Type::word;
    if (field.key.empty() || value == Scalar::kAbsent ||
        (!shown && value == default_of(field, fields, object)))
      continue;
    const std::string_view word = word_of(field, value);
    keys[field.key] = field.member.type() == Type::flag ? Json(value != 0)
                      : word.empty()                    ? Json(value)
                                                        : Json(word);
  }
}

std::string text_of(std::span<const Field> fields, const void* object) {
  std::string text;
  for (const Field& field : fields) {
    const std::int64_t value = field.member.get(object);
    if (!field.text.always && value == default_of(field, fields, object)) continue;
    const auto format = fmt::runtime(field.text.format);
    const std::string_view word = word_of(field, value);
    text += word.empty() ? fmt::format(format, static_cast<std::uint64_t>(value)) : fmt::format(format, word);
  }
  return text;
}

void write_traits(std::span<const Field> fields, const void* object, SourceWriter& writer) {
  for (const Field& field : fields) {
    const std::int64_t value = field.member.get(object);
    if (field.trait.empty()) continue;
    if (is_dtype(field)) {
      writer.type(field.trait, value == Scalar::kAbsent ? "void" : device_type(static_cast<DType>(value)));
    } else if (field.member.type() == Type::flag) {
      writer.constant("bool", field.trait, value != 0 ? "true" : "false");
    } else {
      writer.constant("int", field.trait, std::to_string(value));
    }
  }
}

bool serves(std::span<const Field> fields, const void* compiled, const void* called) {
  bool differs = false;
  for (const Field& field : fields) {
    const auto order = field.member.get(called) <=> field.member.get(compiled);
    if (std::is_eq(order)) continue;
    if (field.serves == Serves::equal || (field.serves == Serves::lower && std::is_gt(order))) return false;
    differs = true;
  }
  // Otherwise they differ in a member that the table lacks.
  return differs;
}

}  // namespace hotforge
