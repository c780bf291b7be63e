// A call's bound on keys, apart from its lengths. The host never sees those, and an engine's bound is often
// the model's whole context.
#pragma once

#include <cstdint>
#include <vector>

#include "templates/case_reader.h"

namespace hotforge {

/// What a call's K and V say about its lengths.
struct KeyRoom {
  /// The keys that they hold, over all sequences.
  std::int64_t keys = 0;
  std::int64_t bytes_each = 0;
  /// Every sequence takes as much memory as the longest.
  bool padded = false;
};

/// Lengths to tune on. `batch` has them at the bound, and is returned if it fits in the room and in 1 GiB.
/// Otherwise its sequences share that much, and the first takes an eighth so that the winner must cope with
/// uneven lengths.
std::vector<BatchGroup> likely_lengths(std::vector<BatchGroup> batch, const KeyRoom& room);

/// The most keys in one sequence.
int longest_keys(const std::vector<BatchGroup>& batch);

/// A case's `max_keys`, which is by default its longest sequence's.
int read_max_keys(CaseReader& reader, const std::vector<BatchGroup>& batch, int limit);

}  // namespace hotforge
