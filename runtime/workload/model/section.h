// One object of a config.json, as its model class would see it.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "framework/case_reader.h"
#include "runtime/workload/model/types.h"

namespace hotforge::workload {

inline constexpr int kMaxModelSize = 1 << 24;
inline constexpr int kMaxContext = 1 << 30;

/// The spellings of one key, the usual one first.
using Keys = std::initializer_list<std::string_view>;

/// A key that the object omits takes its type's default. One that is null there has no value.
/// A section points into the JSON that it was given.
class Section {
 public:
  /// `type` names the object's type, and `entry` is what find_type() has for it.
  Section(const Json& object, std::string type, const Json* entry);

  /// The same, with an object's keys laid over it.
  [[nodiscard]] Section with(const Json& overrides) const;

  [[nodiscard]] const Json& object() const { return *object_; }
  [[nodiscard]] const std::string& type() const { return type_; }
  [[nodiscard]] bool checked() const { return entry_ != nullptr; }
  [[nodiscard]] bool has_quirk(std::string_view quirk) const;
  /// Whether the type is known to take the key, or to pay it no heed.
  [[nodiscard]] bool takes(std::string_view key) const;
  [[nodiscard]] bool ignores(std::string_view key) const;

  /// Whether the key is there, even as null.
  [[nodiscard]] bool mentions(std::string_view key) const;
  /// Each reader refuses a value of another form. Without a value, they give null, 0 or an empty result.
  [[nodiscard]] const Json& value(std::string_view key) const;
  [[nodiscard]] int size(Keys names, int most = kMaxModelSize) const;
  [[nodiscard]] double real(std::string_view key) const;
  [[nodiscard]] bool flag(std::string_view key, bool fallback = false) const;
  [[nodiscard]] const Json& list(std::string_view key) const;
  [[nodiscard]] std::vector<int> sizes(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> words(std::string_view key) const;
  /// Refuses a missing size, and names `flag` as the way to give it.
  [[nodiscard]] int required(Keys names, std::string_view flag) const;

 private:
  // The first level that has the key; if none has, an empty object.
  [[nodiscard]] const Json& level_of(std::string_view key) const;

  const Json* object_;
  std::string type_;
  const Json* entry_;
  std::vector<const Json*> levels_;
};

/// The object at `key`; an empty one if there is none.
const Json& object_at(const Json& object, std::string_view key);
/// The string at `key`, in lower case; empty if there is none.
std::string word_at(const Json& object, std::string_view key);

}  // namespace hotforge::workload
