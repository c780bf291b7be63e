// From a call's arguments to what is compiled in, what chooses the config, and what the kernel is given.
// Nothing here allocates unless it refuses.
#pragma once

#include <cstdint>
#include <string>

#include "hotforge/fp8_index.h"
#include "templates/fp8_index/params.cuh"

namespace hotforge::indexer {

inline constexpr std::initializer_list<DType> kElements{DType::e4m3, DType::bf16, DType::f16};
constexpr int kMaxHeads = 4096;
constexpr int kMaxDepth = 4096;
/// These keep slots, keys and the sum of all items' costs within 32 bits.
constexpr int kMaxBatch = 1 << 22;
constexpr int kMaxTokens = 1 << 26;
constexpr int kMaxKeys = (1 << 30) - 1;
constexpr std::int64_t kMaxPairs = std::int64_t{1} << 37;

/// All that is compiled in. Masks, ranges and filling are run-time values.
struct Variant {
  DType dtype = DType::e4m3;
  int heads = 0;
  int depth = 0;
  /// Keys in a page; 0 if they are not paged.
  int page = 0;
  /// Every row of q and k starts on a 16-byte boundary.
  bool aligned = true;

  friend bool operator==(const Variant&, const Variant&) = default;
};

std::string describe(const Variant& variant);

struct Sizes {
  std::int64_t batch = 0;
  /// Tokens in an average sequence. The longest says little: one prompt may sit among many decodes.
  std::int64_t queries = 0;
  /// A bound on any one sequence's keys.
  std::int64_t keys = 0;
};

struct Call {
  Variant variant;
  Sizes sizes;
  IndexParams params;

  /// Whether there is nothing to launch.
  [[nodiscard]] bool empty() const { return params.batch == 0 || params.tokens == 0 || params.columns == 0; }
};

/// Refuses bad arguments.
Call check_call(const Fp8IndexArgs& args);

/// For a launch. Also refuses a call that a kernel compiled for `compiled` cannot run, and an output that
/// shares memory with an input.
Call check_call(const Fp8IndexArgs& args, const Variant& compiled);

/// Visits those that are present.
template <class Visit>
void for_each_tensor(const Fp8IndexArgs& args, const Visit& visit) {
  const auto see = [&](std::string_view name, const Tensor& tensor) {
    if (tensor) visit(name, tensor);
  };
  see("q", args.q);
  see("q_s", args.q_s);
  see("k", args.k);
  see("k_s", args.k_s);
  see("out", args.out);
  see("valid_length", args.valid_length);
  see("cache_row_offsets", args.cache_row_offsets);
  see("page_table", args.page_table);
  see("key_lengths", args.key_lengths);
  see("key_starts", args.key_starts);
  see("key_ends", args.key_ends);
}

}  // namespace hotforge::indexer
