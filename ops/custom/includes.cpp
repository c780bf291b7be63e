#include "ops/custom/includes.h"

#include <algorithm>
#include <deque>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "framework/embedded.h"
#include "runtime/workload/json_file.h"

namespace hotforge::custom {
namespace {

namespace fs = std::filesystem;

constexpr auto npos = std::string_view::npos;
constexpr std::size_t kMaxFileName = 256;

/// Whether it can stand in an #include and a #line.
bool is_file_name(std::string_view name) {
  return !name.empty() && name.size() <= kMaxFileName && name.find_first_of("\"\\>\t\n") == npos &&
         detail::printable(name) == name;
}

struct Include {
  /// Empty if a macro spells it.
  std::string name;
  bool quoted = false;
  /// From the word "include" to the end of the name.
  std::string_view text;
};

/// Puts what `replace` returns in the place of each directive's Include::text.
std::string replace_includes(std::string_view text,
                             const std::function<std::string(const Include&)>& replace) {
  constexpr std::string_view kWord = "include";
  std::string result;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    const auto skip = [&](std::size_t from) {
      return std::min(line.find_first_not_of(" \t", from), line.size());
    };
    const std::size_t word = line.substr(skip(0)).starts_with('#') ? skip(skip(0) + 1) : line.size();
    if (!line.substr(word).starts_with(kWord)) {
      result += line;
      continue;
    }
    const std::string_view rest = line.substr(skip(word + kWord.size()));
    Include include{.quoted = rest.starts_with('"'), .text = line.substr(word, kWord.size())};
    const std::size_t close = include.quoted          ? rest.find('"', 1)
                              : rest.starts_with('<') ? rest.find('>')
                                                      : npos;
    if (close != npos) {
      include.name = rest.substr(1, close - 1);
      include.text = line.substr(word, line.size() - rest.size() + close + 1 - word);
    }
    result.append(line.substr(0, word))
        .append(replace(include))
        .append(line.substr(word + include.text.size()));
  }
  return result;
}

/// One of hotforge's device headers; empty if there is none for that name.
std::string built_in(const std::string& name) {
  if (name == "stdint.h" || name == "cstdint") return "templates/custom/stdint.cuh";
  if (!name.starts_with("templates/")) return {};
  static const auto* const names = [] {
    auto* all = new std::set<std::string>;
    for (const jit::Header& header : embedded_templates()) all->insert(header.name);
    return all;
  }();
  return names->contains(name) ? name : "";
}

class Gatherer {
 public:
  explicit Gatherer(Kernel::Spec& spec)
      : spec_(spec),
        given_(std::exchange(spec.headers, {})),
        folders_(std::exchange(spec.include_dirs, {})) {}

  void run() {
    for (const auto& [name, text] : given_) {
      if (!is_file_name(name))
        refuse("headers has the name {}; use one that an #include can spell", excerpt(name));
    }
    for (const std::string& folder : folders_) {
      if (std::error_code ignored; !fs::is_directory(checked_path("one of include_dirs", folder), ignored))
        refuse("include_dirs has \"{}\", which is no folder; check its path", folder);
    }
    if (spec_.source.empty() && spec_.file.empty()) refuse("there is no source; give source or file");
    File main{spec_.file.empty() ? spec_.name + ".cu" : fs::path(spec_.file).filename().string()};
    if (spec_.source.empty()) main.path = checked_path("file", spec_.file);
    spec_.source = load(main, spec_.source);
    if (spec_.source.empty()) refuse("{} is empty; put the kernel in it", spec_.file);
    spec_.file = is_file_name(main.name) ? main.name : spec_.name + ".cu";
    for (; !pending_.empty(); pending_.pop_front()) {
      const File& file = pending_.front();
      spec_.headers[file.name] = load(file, file.path.empty() ? given_.at(file.name) : "");
    }
  }

 private:
  struct File {
    std::string name;
    /// Empty for a text that was given.
    fs::path path;
  };

  std::string load(const File& file, const std::string& given) {
    const std::string place = file.path.empty() ? file.name : file.path.string();
    std::string text =
        file.path.empty() ? given : workload::within(place, [&] { return workload::read_text(place); });
    if (text.size() + bytes_ > kMaxSourceBytes)
      refuse("with {}, the source and its includes pass the limit of {} MiB", place, kMaxSourceBytes >> 20);
    if (text.find('\0') != npos) refuse("{} has a NUL byte; save it as UTF-8, not UTF-16", place);
    // A workload is JSON, which would change bytes that are not UTF-8, such as a Latin-1 comment's.
    text = Json::parse(Json(plain_text(text)).dump(-1, ' ', false, Json::error_handler_t::replace));
    bytes_ += text.size();
    return replace_includes(text, [&](const Include& include) {
      const std::string name = is_file_name(include.name) ? find(include, file) : "";
      return name.empty() || name == include.name ? std::string(include.text) : "include \"" + name + "\"";
    });
  }

  /// The name that the header has in the spec; empty if it is none of the user's.
  std::string find(const Include& include, const File& from) {
    std::error_code ignored;
    if (const fs::path beside = from.path.parent_path() / include.name;
        include.quoted && !from.path.empty() && fs::is_regular_file(beside, ignored)) {
      return add_file(include.name, beside);
    }
    const std::string sibling = (fs::path(from.name).parent_path() / include.name).lexically_normal();
    for (const std::string& name : {include.name, sibling}) {
      if (given_.contains(name)) return add({name});
    }
    if (!built_in(include.name).empty()) return {};
    for (const fs::path folder : folders_) {
      if (fs::is_regular_file(folder / include.name, ignored))
        return add_file(include.name, folder / include.name);
    }
    return {};
  }

  // One file has one name however it is spelt, which #pragma once needs, and two files never share one.
  std::string add_file(std::string name, const fs::path& path) {
    std::error_code ignored;
    std::string& known = names_[fs::weakly_canonical(path, ignored)];
    if (!known.empty()) return known;
    while (given_.contains(name) || spec_.headers.contains(name)) name.insert(0, "./");
    return known = add({name, path});
  }

  std::string add(const File& file) {
    if (spec_.headers.emplace(file.name, "").second) pending_.push_back(file);
    if (spec_.headers.size() > kMaxHeaders)
      refuse("with {}, the source includes more than the limit of {} files", file.name, kMaxHeaders);
    return file.name;
  }

  Kernel::Spec& spec_;
  std::map<std::string, std::string> given_;
  std::vector<std::string> folders_;
  std::map<fs::path, std::string> names_;
  std::deque<File> pending_;
  std::size_t bytes_ = 0;
};

}  // namespace

void gather_includes(Kernel::Spec& spec) {
  const bool reads_files = spec.source.empty() || !spec.include_dirs.empty();
  Gatherer(spec).run();
  // As a workload's reader will, for which a name that was not found may be that of another folder's file.
  if (reads_files) Gatherer(spec).run();
}

std::vector<jit::Header> headers_of(const Kernel::Spec& spec) {
  // Numbers keep the user's names apart from hotforge's, and from the marks in a listing.
  const auto numbered = [](std::ptrdiff_t number) { return fmt::format("generated/user_{}.cuh", number); };
  const auto replace = [&](const Include& include) -> std::string {
    const auto found = spec.headers.find(include.name);
    const std::string name = found != spec.headers.end()
                                 ? numbered(1 + std::distance(spec.headers.begin(), found))
                                 : built_in(include.name);
    if (!name.empty()) return "include \"" + name + "\"";
    if (include.name.empty()) return "error spell the name of this header out, in place of";
    return fmt::format("error neither headers nor include_dirs has a file for this {}", include.text);
  };
  std::vector<jit::Header> headers;
  const auto add = [&](const std::string& name, const std::string& text) {
    headers.push_back({numbered(std::ssize(headers)),
                       fmt::format("#line 1 \"{}\"\n{}\n", name, replace_includes(text, replace))});
  };
  add(spec.file, spec.source);
  for (const auto& [name, text] : spec.headers) add(name, text);
  return headers;
}

}  // namespace hotforge::custom
