// The fake driver's pure functions.
#pragma once

#include <cuda.h>

#include <map>
#include <optional>
#include <string>

namespace hotforge::fake {

struct Cubin {
  std::string hash;
  /// As Gpu::arch.
  int arch = 0;
  /// The major version of the toolkit that made it.
  int cuda = 12;
  /// The size of each entry point's parameters, in order.
  std::map<std::string, std::map<int, std::size_t>> entry_points;
};

/// Nothing if it is no ELF file.
std::optional<Cubin> read_cubin(const void* image);

/// The same facts about PTX. Nothing if it is none.
std::optional<Cubin> read_ptx(std::string_view text);

/// The limits that cuTensorMapEncodeTiled documents, for maps without interleaving.
bool is_valid_map(const void* map, CUtensorMapDataType type, unsigned rank, const void* base,
                  const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                  CUtensorMapSwizzle swizzle);

}  // namespace hotforge::fake
