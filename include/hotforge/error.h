// The library's one error type.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#define HOTFORGE_API __attribute__((visibility("default")))

namespace hotforge {

enum class ErrorKind {
  invalid_argument,  ///< A bad argument, pin, variable or input file. Nothing was launched.
  unavailable,       ///< The driver, a GPU or NVRTC is missing or too old, or no kernel is right.
  compile,           ///< NVRTC rejected a kernel or a functor.
  not_cached,        ///< Frozen mode met a kernel that no cache holds.
  cuda,              ///< A driver call failed.
  out_of_memory,     ///< The GPU has too little free memory.
  cache,             ///< An explicit cache command failed.
};

/// The message names the argument, its value and the fix. It is safe to print on a terminal.
class HOTFORGE_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message);
  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

namespace detail {
/// Writes control and invisible characters as JSON does, and bytes that are not UTF-8 as \xff. Tabs and
/// newlines stay.
HOTFORGE_API std::string printable(std::string_view text);
}  // namespace detail

}  // namespace hotforge
