#include "runtime/workload/json_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "framework/case_reader.h"

namespace hotforge::workload {
namespace {

// A pass that builds nothing, so that bad text is refused before any code recurses over it.
class Checker {
 public:
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool key(std::string& name) {
    if (!keys_.back().insert(name).second) refuse("an object has the key {} twice; keep one", excerpt(name));
    return true;
  }
  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                          const std::exception& error) {
    // The library's message starts with a bracketed code, and may end with a very long token.
    const std::string_view message = error.what();
    std::string cause(message.substr(message.find("] ") + 2, 200));
    std::replace_if(
        cause.begin(), cause.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    refuse("not valid JSON: {}", cause);
  }

  static bool null() { return true; }
  static bool boolean(bool /*value*/) { return true; }
  static bool number_integer(std::int64_t /*value*/) { return true; }
  static bool number_unsigned(std::uint64_t /*value*/) { return true; }
  static bool number_float(double /*value*/, const std::string& /*text*/) { return true; }
  static bool string(std::string& /*value*/) { return true; }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return true; }

 private:
  bool open() {
    if (keys_.size() == kMaxNesting) refuse("values are nested more than {} deep; flatten them", kMaxNesting);
    keys_.emplace_back();
    return true;
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
};

// Python writes these floats as bare words, and some models' configs hold them. No size is one of them, so
// they become strings, which any reader of a number refuses.
std::string with_quoted_words(std::string_view original) {
  constexpr std::array<std::string_view, 3> kWords{"-Infinity", "Infinity", "NaN"};
  std::string text;
  for (bool quoted = false; !original.empty();) {
    const auto* word =
        std::find_if(kWords.begin(), kWords.end(), [&](auto each) { return original.starts_with(each); });
    const bool bare = !quoted && word != kWords.end();
    const std::string_view piece = original.substr(0, bare ? word->size() : original[0] == '\\' ? 2 : 1);
    quoted = quoted != (piece == "\"");
    text += bare ? fmt::format("\"{}\"", piece) : std::string(piece);
    original.remove_prefix(piece.size());
  }
  return text;
}

}  // namespace

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (file && text.size() <= kMaxFileBytes) {
    text.append(block.data(), file.read(block.data(), block.size()).gcount());
  }
  if (!file && !file.eof()) refuse("cannot be read: {}", std::strerror(errno));
  return text;
}

Json parse_json(std::string_view text) {
  if (text.size() > kMaxFileBytes) refuse("larger than the limit of {} MiB", kMaxFileBytes >> 20);
  if (text.find_first_not_of(" \t\r\n\xEF\xBB\xBF") == std::string_view::npos)
    refuse("empty; it should hold a JSON object");
  if (text.find('\0') != std::string_view::npos) refuse("has NUL bytes; save JSON as UTF-8, not UTF-16");
  const std::string finite = with_quoted_words(text);
  Checker checker;
  nlohmann::json::sax_parse(finite, &checker);
  // Parsing straight into an ordered object takes time quadratic in its keys.
  return nlohmann::json::parse(finite);
}

}  // namespace hotforge::workload
