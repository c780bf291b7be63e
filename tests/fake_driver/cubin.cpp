#include <elf.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <regex>
#include <sstream>

#include "base/hash.h"
#include "tests/fake_driver/parts.h"

namespace hotforge::fake {
namespace {

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// An entry point's attributes each start with a format, a name, and a value or the size of what follows.
std::map<int, std::size_t> parameter_bytes(std::string_view attributes) {
  std::map<int, std::size_t> sizes;
  constexpr char kSized = 4;
  constexpr char kParameter = 0x17;
  for (std::size_t at = 0; at + 4 <= attributes.size();) {
    const auto value = read<std::uint16_t>(&attributes[at + 2]);
    // A parameter's position starts its second word, and its size is in the top 14 bits of its third.
    if (attributes[at + 1] == kParameter)
      sizes[read<std::uint16_t>(&attributes[at + 8])] = read<std::uint32_t>(&attributes[at + 12]) >> 18;
    at += 4 + (attributes[at] == kSized ? value : 0);
  }
  return sizes;
}

}  // namespace

std::optional<Cubin> read_cubin(const void* image) {
  const auto* const bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return std::nullopt;
  const auto header = read<Elf64_Ehdr>(bytes);
  const auto section = [&](int i) {
    return read<Elf64_Shdr>(bytes + header.e_shoff + i * sizeof(Elf64_Shdr));
  };

  const std::size_t size = std::max(header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr),
                                    header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr));
  // Version 8 of the format moved the architecture to the second byte of the flags.
  const unsigned flags = header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags;
  Cubin cubin{hash128({bytes, size}), static_cast<int>(flags & 0xFF)};
  // From CUDA 13 on, every cubin has a note that names its toolkit.
  constexpr std::string_view kRelease = "Cuda compilation tools, release ";
  if (const std::size_t at = std::string_view(bytes, size).find(kRelease); at != std::string_view::npos)
    std::from_chars(bytes + at + kRelease.size(), bytes + size, cubin.cuda);
  for (int i = 0; i < header.e_shnum; ++i) {
    constexpr std::string_view kPrefix = ".nv.info.";
    const Elf64_Shdr info = section(i);
    const std::string_view name = bytes + section(header.e_shstrndx).sh_offset + info.sh_name;
    if (!name.starts_with(kPrefix)) continue;
    cubin.entry_points.emplace(name.substr(kPrefix.size()),
                               parameter_bytes({bytes + info.sh_offset, info.sh_size}));
  }
  return cubin;
}

std::optional<Cubin> read_ptx(std::string_view text) {
  Cubin cubin{hash128(text)};
  std::map<int, std::size_t>* parameters = nullptr;
  std::istringstream lines{std::string(text)};
  const std::regex statement(
      R"(^\.target sm_(\d+)|\.entry (\w+)|^\t\.param (?:\.align \d+ )?\.[a-z](\d+) [^\[]*(?:\[(\d+)\])?)");
  for (std::string line; std::getline(lines, line);) {
    std::smatch found;
    if (line.starts_with("{")) parameters = nullptr;
    if (!(line.starts_with('.') || parameters) || !std::regex_search(line, found, statement)) continue;
    if (found[1].matched) cubin.arch = std::stoi(found[1]);
    if (found[2].matched) parameters = &cubin.entry_points[found[2]];
    if (found[3].matched) {
      parameters->emplace(parameters->size(),
                          std::stoul(found[3]) / 8 * (found[4].matched ? std::stoul(found[4]) : 1));
    }
  }
  return cubin.arch != 0 ? std::optional(cubin) : std::nullopt;
}

}  // namespace hotforge::fake
