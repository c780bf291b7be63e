// A batch of sequences in a problem. The host never sees a call's lengths, only bounds on them, and an
// engine's bound is often the model's whole context.
#pragma once

#include <cstdint>
#include <vector>

#include "framework/case_reader.h"
#include "framework/operation.h"

namespace hotforge {

/// `count` sequences, each with so many query tokens and keys.
struct BatchGroup {
  int count = 1;
  int queries = 1;
  int keys = 1;
};

struct Batch {
  std::vector<BatchGroup> groups;
  /// The call's bound on keys, where it is above the lengths.
  int max_keys = 0;

  [[nodiscard]] std::int64_t sequences() const;
  /// Queries in all.
  [[nodiscard]] std::int64_t tokens() const;
  /// The most queries or keys in one sequence.
  [[nodiscard]] int longest(int BatchGroup::*length) const;
  [[nodiscard]] int key_bound() const;
  /// Each sequence's queries or keys.
  [[nodiscard]] std::vector<int> each(int BatchGroup::*length) const;
};

/// A case's `batch`, a non-empty list of [count, query tokens, keys], and its `max_keys`. The total of
/// queries fits in 31 bits.
Batch read_batch(CaseReader& reader, int most_sequences, int most_keys);
void write_batch(const Batch& batch, Json& object);

/// A case's `page`, which only a paged layout may have; 0 for others.
int read_page(CaseReader& reader, bool paged, int most, int fallback);

/// Limits on a batch's sequences, tokens and keys.
Limits batch_limits();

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

}  // namespace hotforge
