#include "templates/key_bound.h"

#include <algorithm>

#include "base/error.h"

namespace hotforge {

std::vector<BatchGroup> likely_lengths(std::vector<BatchGroup> batch, const KeyRoom& room) {
  // Far above any L2 cache, so that more keys would only make the same timing longer.
  constexpr std::int64_t kMostBytes = std::int64_t{1} << 30;
  const std::int64_t total = std::min(room.keys, kMostBytes / room.bytes_each);
  std::int64_t sequences = 0;
  std::int64_t at_bound = 0;
  for (const BatchGroup& group : batch) {
    sequences += group.count;
    at_bound += std::int64_t{group.count} * group.keys;
  }
  if (at_bound <= total) return batch;

  const auto shorten = [](BatchGroup& group, std::int64_t keys) {
    group.keys = static_cast<int>(
        std::min<std::int64_t>(group.keys, std::max<std::int64_t>({keys, group.queries, 1})));
  };
  if (room.padded || sequences <= 8) {
    for (BatchGroup& group : batch) shorten(group, total / sequences);
    return batch;
  }
  BatchGroup first{1, batch.front().queries, batch.front().keys};
  shorten(first, total / 8);
  if (--batch.front().count == 0) batch.erase(batch.begin());
  for (BatchGroup& group : batch) shorten(group, (total - first.keys) / (sequences - 1));
  batch.insert(batch.begin(), first);
  return batch;
}

int longest_keys(const std::vector<BatchGroup>& batch) {
  int longest = 0;
  for (const BatchGroup& group : batch) longest = std::max(longest, group.keys);
  return longest;
}

int read_max_keys(CaseReader& reader, const std::vector<BatchGroup>& batch, int limit) {
  const int longest = longest_keys(batch);
  const int bound = reader.integer("max_keys", 1, limit, longest);
  if (bound < longest)
    refuse("max_keys is {}, but batch has a sequence of {} keys; raise it, or drop it", bound, longest);
  return bound;
}

}  // namespace hotforge
