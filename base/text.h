// Small string helpers.
#pragma once

#include <cctype>
#include <string>
#include <string_view>

namespace hotforge {

inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

constexpr std::size_t kMaxIdentifier = 64;

/// Whether `text` is a C identifier of up to kMaxIdentifier characters, and so safe in generated source.
inline bool is_identifier(std::string_view text) {
  constexpr std::string_view kAllowed = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_";
  return !text.empty() && text.size() <= kMaxIdentifier && kAllowed.find(text[0]) >= 10 &&
         text.find_first_not_of(kAllowed) == std::string_view::npos;
}

/// Drops what editors add, a BOM and carriage returns, so that the same code has the same cache key however
/// it was saved.
std::string plain_text(std::string_view source);

/// Returns the path, or refuses one that starts with ~, naming it as `name`.
std::string checked_path(std::string_view name, const std::string& path);

}  // namespace hotforge
