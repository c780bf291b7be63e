// Strict reading of one case of a workload file.
#pragma once

#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hotforge/tensor.h"

namespace hotforge {

using Json = nlohmann::ordered_json;

/// Reads a JSON object's keys by type and range. Errors name the key, its value and what is allowed.
/// Words match in any letter case, whole numbers may be written 128.0, and null counts as absent.
class CaseReader {
 public:
  /// Refuses anything but an object.
  explicit CaseReader(const Json& object);

  /// Whether the key is present. This and each reader below also mark the key as known.
  bool has(std::string_view key);
  /// Without a fallback, the key is required.
  int integer(std::string_view key, int least, int most);
  int integer(std::string_view key, int least, int most, int fallback);
  double real(std::string_view key, double least, double most, double fallback);
  bool flag(std::string_view key, bool fallback = false);
  std::string text(std::string_view key, std::string_view fallback = {});
  /// The index of the key's value among `words`; 0 if the key is absent.
  int choice(std::string_view key, const std::vector<std::string_view>& words);
  DType dtype(std::string_view key, std::initializer_list<DType> allowed, DType fallback);
  /// A required value of any other form.
  const Json& value(std::string_view key);

  /// Refuses any key that nothing asked for, and lists the known ones.
  void finish() const;

 private:
  const Json& object_;
  std::set<std::string, std::less<>> known_;
};

/// Nothing if the value is not a whole number within the range.
std::optional<int> whole_number(const Json& value, int least, int most);

/// A value as error messages quote it: in ASCII, and cut short if long.
std::string excerpt(const Json& value);

}  // namespace hotforge
