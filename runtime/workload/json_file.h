// Reading JSON that users wrote, within limits.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/error.h"
#include "framework/case_reader.h"

namespace hotforge::workload {

inline constexpr std::size_t kMaxFileBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMaxNesting = 32;

/// Reads a file or a pipe, and stops just past kMaxFileBytes.
std::string read_text(const std::string& path);

/// Refuses text that is empty, too large, too deep, malformed or has a key twice in one object.
Json parse_json(std::string_view text);

/// Runs `read`, and puts `place` before the message of any Error it throws.
template <class Read>
auto within(std::string_view place, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", place, error.what());
  }
}

}  // namespace hotforge::workload
