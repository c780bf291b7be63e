#include "driver/symbols.h"

#include <elf.h>

#include <algorithm>
#include <cstring>

namespace hotforge::driver {
namespace {

/// The bit of st_other that marks a __global__ function.
constexpr unsigned char kEntryPoint = 0x10;
constexpr std::size_t kMaxVariableBytes = 4096;

std::string_view slice(std::string_view bytes, std::size_t offset, std::size_t size = SIZE_MAX) {
  return bytes.substr(std::min(offset, bytes.size()), size);
}

/// Zeros past the end.
template <class T>
T element(std::string_view table, std::size_t index) {
  T value{};
  if (index < table.size() / sizeof(T)) std::memcpy(&value, table.data() + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

Symbols read_symbols(std::string_view cubin) {
  const auto header = element<Elf64_Ehdr>(cubin, 0);
  const auto section = [&](std::size_t i) { return element<Elf64_Shdr>(slice(cubin, header.e_shoff), i); };
  const auto contents = [&](std::size_t i) { return slice(cubin, section(i).sh_offset, section(i).sh_size); };
  const auto text = [&](std::size_t strings, std::size_t offset) {
    const std::string_view rest = slice(contents(strings), offset);
    return rest.substr(0, rest.find('\0'));
  };

  Symbols symbols;
  for (std::size_t table = 0; table < header.e_shnum; ++table) {
    if (section(table).sh_type != SHT_SYMTAB) continue;
    for (std::size_t i = 0; i < contents(table).size() / sizeof(Elf64_Sym); ++i) {
      const auto symbol = element<Elf64_Sym>(contents(table), i);
      const std::string_view name = text(section(table).sh_link, symbol.st_name);
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && (symbol.st_other & kEntryPoint) != 0) {
        symbols.entry_points.emplace_back(name);
      } else if (symbol.st_size > 0 &&
                 text(header.e_shstrndx, section(symbol.st_shndx).sh_name) == ".nv.global.init") {
        symbols.variables.emplace(name, slice(contents(symbol.st_shndx), symbol.st_value,
                                              std::min(symbol.st_size, kMaxVariableBytes)));
      }
    }
  }
  return symbols;
}

}  // namespace hotforge::driver
