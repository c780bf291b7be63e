#include "base/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "base/error.h"

namespace hotforge {
namespace {

// Controls but tab and newline, and the characters that are invisible or reorder or break a line.
bool is_hidden(unsigned code) {
  using Range = std::pair<unsigned, unsigned>;
  constexpr std::array kRanges{Range{0, 8},
                               Range{0xB, 0x1F},
                               Range{0x7F, 0x9F},
                               Range{0xAD, 0xAD},
                               Range{0x61C, 0x61C},
                               Range{0x180E, 0x180E},
                               Range{0x200B, 0x200F},
                               Range{0x2028, 0x202E},
                               Range{0x2060, 0x206F},
                               Range{0xFEFF, 0xFEFF},
                               Range{0xFFF9, 0xFFFB},
                               Range{0xFFFE, 0xFFFF},
                               Range{0xE0000, 0xE007F}};
  return std::any_of(kRanges.begin(), kRanges.end(),
                     [&](Range range) { return code >= range.first && code <= range.second; });
}

struct Character {
  unsigned code;
  std::size_t bytes;
};

// Nothing unless the text starts with well-formed UTF-8.
std::optional<Character> first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const std::size_t bytes = std::countl_one(lead);
  if (bytes == 0) return Character{lead, 1};
  if (bytes == 1 || bytes > std::min<std::size_t>(4, text.size())) return std::nullopt;
  unsigned code = lead & (0x7F >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) return std::nullopt;
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array kLeast{0x80U, 0x800U, 0x10000U};
  if (code < kLeast.at(bytes - 2) || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
    return std::nullopt;
  return Character{code, bytes};
}

std::string escape(unsigned code) {
  if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
}

}  // namespace

std::string detail::printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::optional<Character> next = first_character(text);
    const std::string_view bytes = text.substr(0, next ? next->bytes : 1);
    if (!next) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(bytes[0]));
    } else if (is_hidden(next->code)) {
      result += escape(next->code);
    } else {
      result += bytes;
    }
    text.remove_prefix(bytes.size());
  }
  return result;
}

std::string plain_text(std::string_view source) {
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  // Python makes its functors anew at each call.
  if (source.find('\r') == std::string_view::npos) return std::string(source);
  std::string result;
  for (std::size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  return result;
}

std::string checked_path(std::string_view name, const std::string& path) {
  if (path.starts_with('~')) {
    refuse("{} is \"{}\", and only a shell expands ~; write $HOME, or ./~ for a file of that name", name,
           path);
  }
  return path;
}

}  // namespace hotforge
