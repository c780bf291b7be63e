#include "framework/batch.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace hotforge {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();
constexpr std::string_view kForm = "use a list of [count, query tokens, keys], such as [[4, 1, 4096]]";

BatchGroup read_group(const Json& entry, std::size_t index) {
  if (!entry.is_array() || entry.size() != 3) refuse("batch[{}] is {}; {}", index, excerpt(entry), kForm);
  const auto size = [&](int position, std::string_view name, int least) {
    const std::optional<int> number = whole_number(entry[position], least, kLargest);
    if (!number) {
      refuse("batch[{}] has {} {}; use a whole number from {} to {}", index, name, excerpt(entry[position]),
             least, kLargest);
    }
    return *number;
  };
  return {size(0, "count", 1), size(1, "query tokens", 0), size(2, "keys", 0)};
}

// Sequences with no queries make up the count, as they do in a batch padded for a CUDA graph.
Batch padded_batch(int sequences, int longest, int tokens, int keys) {
  Batch batch{{{tokens / longest, longest, keys}}};
  if (tokens % longest != 0) batch.groups.push_back({1, tokens % longest, keys});
  const int idle = sequences - (tokens + longest - 1) / longest;
  if (idle > 0) batch.groups.push_back({idle, 0, keys});
  return batch;
}

void expand(Json& object, const Limits::Values& limits, const std::function<void()>& visit) {
  const int most_tokens = limits.at("tokens");
  const int most_keys = std::max(limits.at("keys"), object.value("max_keys", 0));
  object.erase("max_keys");
  const auto visit_with = [&](const Batch& batch) {
    write_batch(batch, object);
    visit();
  };
  for (const int sequences : ladder(1, limits.at("sequences"))) {
    for (const int longest : ladder(1, most_tokens)) {
      const auto full =
          static_cast<int>(std::min<std::int64_t>(std::int64_t{sequences} * longest, most_tokens));
      // There may be fewer keys than queries, as in cross attention.
      for (const int keys : ladder(1, most_keys)) {
        for (const int tokens : ladder(longest, full))
          visit_with(padded_batch(sequences, longest, tokens, keys));
        // Where a call gives only a bound on the queries, any sequence may be taken to reach it.
        visit_with({{{sequences, longest, keys}}});
      }
    }
  }
}

}  // namespace

std::int64_t Batch::sequences() const {
  std::int64_t total = 0;
  for (const BatchGroup& group : groups) total += group.count;
  return total;
}

std::int64_t Batch::tokens() const {
  std::int64_t total = 0;
  for (const BatchGroup& group : groups) total += std::int64_t{group.count} * group.queries;
  return total;
}

int Batch::longest(int BatchGroup::*length) const {
  int most = 0;
  for (const BatchGroup& group : groups) most = std::max(most, group.*length);
  return most;
}

int Batch::key_bound() const { return std::max(max_keys, longest(&BatchGroup::keys)); }

std::vector<int> Batch::each(int BatchGroup::*length) const {
  std::vector<int> lengths;
  for (const BatchGroup& group : groups) lengths.insert(lengths.end(), group.count, group.*length);
  return lengths;
}

Batch read_batch(CaseReader& reader, int most_sequences, int most_keys) {
  const Json& list = reader.value("batch");
  if (!list.is_array() || list.empty()) refuse("batch is {}; {}", excerpt(list), kForm);
  Batch batch;
  for (const Json& entry : list) batch.groups.push_back(read_group(entry, batch.groups.size()));
  // This comes first, as it keeps the sum of tokens within 64 bits.
  if (batch.sequences() > most_sequences)
    refuse("batch has {} sequences; the limit is {}", batch.sequences(), most_sequences);
  if (batch.tokens() > kLargest)
    refuse("batch has {} query tokens; keep the total at most {}", batch.tokens(), kLargest);
  const int longest = batch.longest(&BatchGroup::keys);
  if (longest > most_keys) refuse("batch has a sequence of {} keys; the limit is {}", longest, most_keys);
  batch.max_keys = reader.integer("max_keys", 1, most_keys, longest);
  if (batch.max_keys < longest)
    refuse("max_keys is {}, but batch has a sequence of {} keys; raise it, or drop it", batch.max_keys,
           longest);
  return batch;
}

void write_batch(const Batch& batch, Json& object) {
  if (batch.max_keys > batch.longest(&BatchGroup::keys)) object["max_keys"] = batch.max_keys;
  Json& list = object["batch"] = Json::array();
  for (const BatchGroup& group : batch.groups) list.push_back({group.count, group.queries, group.keys});
}

int read_page(CaseReader& reader, bool paged, int most, int fallback) {
  if (paged) return reader.integer("page", 1, most, fallback);
  if (reader.has("page"))
    refuse("page is given, but layout is not paged; drop it, or add \"layout\": \"paged\"");
  return 0;
}

Limits batch_limits() { return {{{"sequences", 1 << 20}, {"tokens", 1 << 24}, {"keys", 1 << 30}}, expand}; }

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

}  // namespace hotforge
