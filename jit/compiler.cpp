#include "jit/compiler.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "base/error.h"
#include "base/hash.h"
#include "jit/nvrtc.h"

namespace hotforge::jit {
namespace {

namespace fs = std::filesystem;

constexpr auto npos = std::string_view::npos;
constexpr std::size_t kMaxLogInError = 8192;

using Headers = std::map<std::string_view, const Header*>;

// The names in a text's #include "..." lines. One in a comment or a dead #if counts too, which at worst costs
// a needless miss. One spelt through a macro is not seen, so NVRTC is not given it and the compile fails.
void push_includes(std::string_view text, std::vector<std::string_view>& names) {
  const auto take = [&](std::string_view token) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    if (!text.starts_with(token)) return false;
    text.remove_prefix(token.size());
    return true;
  };
  for (std::size_t hash = text.find('#'); hash != npos; hash = text.find('#')) {
    text.remove_prefix(hash + 1);
    if (take("include") && take("\"")) names.push_back(text.substr(0, text.find('"')));
  }
}

// A generated header hides a template of the same name.
Headers reached(const Source& source, const Headers& templates) {
  Headers found;
  std::vector<std::string_view> pending;
  push_includes(source.text, pending);
  while (!pending.empty()) {
    const std::string_view name = pending.back();
    pending.pop_back();
    const auto generated = std::find_if(source.generated.begin(), source.generated.end(),
                                        [&](const Header& header) { return header.name == name; });
    const Header* header = generated != source.generated.end() ? &*generated
                           : templates.contains(name)          ? templates.at(name)
                                                               : nullptr;
    if (header != nullptr && found.emplace(name, header).second) push_includes(header->text, pending);
  }
  return found;
}

Invocation invocation_for(const Source& source, const Options& options, const Headers& templates) {
  if (!options.target.starts_with("sm_")) {
    refuse("target is \"{}\"; use a real architecture, such as sm_90a", options.target);
  }
  // --no-source-include keeps files in the working directory, which no key covers, out of the program.
  Invocation invocation{.file_name = source.name + ".cu",
                        .text = source.text.c_str(),
                        .flags = {"--gpu-architecture=" + options.target, "-std=c++20", "-default-device",
                                  "--ptxas-options=-v", "--no-source-include"}};
  if (options.watchdog) invocation.flags.emplace_back("-DHOTFORGE_WATCHDOG=1");
  for (const auto& [name, header] : reached(source, templates)) {
    invocation.header_names.push_back(header->name.c_str());
    invocation.header_texts.push_back(header->text.c_str());
  }
  return invocation;
}

// Parts are hashed one by one, so that no byte can move between neighbours unnoticed.
std::string hash_parts(std::string_view label, const auto& parts) {
  std::string hashes(label);
  for (const auto& part : parts) hashes += hash128(part);
  return hashes;
}

// A functor with a brace too many or too few fails in the template that follows it.
std::string functor_advice(const Source& source) {
  constexpr std::string_view kMark = "#line 1 \"";
  std::string advice;
  for (const Header& header : source.generated) {
    const std::string_view text = header.text;
    const std::size_t mark = text.find(kMark);
    const auto open = std::count(text.begin(), text.end(), '{') - std::count(text.begin(), text.end(), '}');
    if (mark == npos || open == 0) continue;
    const std::string_view name = text.substr(mark + kMark.size());
    advice += fmt::format("{} has {} unmatched \"{}\"\n", name.substr(0, name.find('"')), std::abs(open),
                          open > 0 ? '{' : '}');
  }
  return advice;
}

}  // namespace

struct Compiler::Templates {
  std::vector<Header> storage;
  Headers by_name;
  std::string digest;
};

Compiler::Compiler(std::vector<Header> templates) {
  const auto made = std::make_shared<Templates>();
  made->storage = std::move(templates);
  for (const Header& header : made->storage) made->by_name.emplace(header.name, &header);
  std::vector<std::string_view> parts;
  for (const auto& [name, header] : made->by_name) parts.insert(parts.end(), {name, header->text});
  made->digest = hash128(hash_parts("templates", parts));
  templates_ = made;
}

Compiler Compiler::from_folder(const std::string& folder) {
  std::vector<Header> headers;
  std::error_code error;
  for (fs::recursive_directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    // Editors leave hidden files and dangling links beside those they have open.
    if (file->path().extension() != ".cuh" || file->path().filename().native().starts_with('.')) continue;
    const std::ifstream stream(file->path(), std::ios::binary);
    if (!stream) refuse("template {} cannot be read; check its permissions", file->path().native());
    std::ostringstream text;
    text << stream.rdbuf();
    headers.push_back({"templates" / file->path().lexically_relative(folder), std::move(text).str()});
  }
  if (error || headers.empty()) {
    refuse("the templates folder is \"{}\" ({}); set HOTFORGE_TEMPLATES to a checkout's templates folder",
           folder, error ? error.message() : "it has no .cuh file");
  }
  return Compiler(std::move(headers));
}

const std::string& Compiler::digest() const { return templates_->digest; }

std::string Compiler::key(const Source& source, const Options& options) const {
  const Invocation given = invocation_for(source, options, templates_->by_name);
  return hash128(hash128(given.file_name) + hash128(given.text) + hash_parts("names", given.header_names) +
                 hash_parts("texts", given.header_texts) + hash_parts("flags", given.flags));
}

Compiled Compiler::compile(const Source& source, const Options& options) const {
  Compiled compiled = run_nvrtc(invocation_for(source, options, templates_->by_name), options.cuda);
  if (compiled.cubin.empty()) {
    std::string_view log = compiled.log;
    log = log.substr(0, std::min(log.find('\n', kMaxLogInError), log.find_last_not_of('\n') + 1));
    fail(ErrorKind::compile, "{} does not compile for {} with NVRTC {}:\n{}{}", source.name, options.target,
         compiled.compiler, functor_advice(source), log);
  }
  compiled.report = read_report(compiled.log);
  return compiled;
}

std::string listing(const Source& source) {
  std::string text = source.text;
  for (const Header& header : source.generated) text += fmt::format("\n// {}\n{}", header.name, header.text);
  return text;
}

// A generated header starts at a line that has only the name by which it is included.
Source from_listing(std::string name, std::string_view listing) {
  std::vector<std::string_view> included;
  push_includes(listing, included);
  std::map<std::size_t, std::string_view, std::greater<>> starts;
  for (const std::string_view header : included)
    starts[listing.find(fmt::format("\n// {}\n", header))] = header;
  starts.erase(npos);
  Source source{std::move(name)};
  for (const auto& [start, header] : starts) {
    const std::string_view text = listing.substr(listing.find('\n', start + 1) + 1);
    source.generated.insert(source.generated.begin(), {std::string(header), std::string(text)});
    listing = listing.substr(0, start);
  }
  source.text = listing;
  return source;
}

}  // namespace hotforge::jit
