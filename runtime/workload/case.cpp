#include "runtime/workload/case.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "templates/case_reader.h"

namespace hotforge::workload {
namespace {

constexpr int kVersion = 1;
constexpr std::size_t kMaxCases = 100'000;
// Each stands for thousands of buckets.
constexpr std::ptrdiff_t kMaxRanges = 256;
constexpr std::size_t kMaxId = 200;

// A case's sizes are either a batch of sequences or a count of rows.
std::map<std::string, int> read_limits(const Json& limits, bool batched) {
  CaseReader reader(limits);
  std::map<std::string, int> result;
  if (batched) {
    result["sequences"] = reader.integer("sequences", 1, 1 << 20);
    result["tokens"] = reader.integer("tokens", 1, 1 << 24);
    result["keys"] = reader.integer("keys", 1, 1 << 30);
  } else {
    result["m"] = reader.integer("m", 1, 1 << 20);
  }
  reader.finish();
  return result;
}

// One size from each bucket between those of `least` and `most`.
std::vector<int> ladder(int least, int most) {
  std::vector<int> sizes;
  for (std::int64_t size = Bucket::round(least); size < most; size *= 2)
    sizes.push_back(static_cast<int>(size));
  if (least <= most) sizes.push_back(most);
  return sizes;
}

// Sequences with no queries make up the count, as they do in a batch padded for a CUDA graph.
std::vector<BatchGroup> batch_of(int sequences, int longest, int tokens, int keys) {
  std::vector<BatchGroup> batch{{tokens / longest, longest, keys}};
  if (tokens % longest != 0) batch.push_back({1, tokens % longest, keys});
  const int idle = sequences - (tokens + longest - 1) / longest;
  if (idle > 0) batch.push_back({idle, 0, keys});
  return batch;
}

}  // namespace

Case read_case(const Json& object, std::size_t index) {
  CaseReader reader(object);
  // Otherwise "Op" would be reported only as a missing key.
  for (const auto& entry : object.items()) {
    if (entry.key() != "op" && lower_case(entry.key()) == "op")
      refuse("write the key {} in lower case", excerpt(entry.key()));
  }
  Case item{reader.text("id"), read_problem(reader), {}};
  if (item.id.size() > kMaxId ||
      std::any_of(item.id.begin(), item.id.end(), [](unsigned char c) { return c < ' '; })) {
    refuse("id is {}; use one line of at most {} bytes", excerpt(item.id), kMaxId);
  }
  if (item.id.empty()) item.id = fmt::format("{}/{}", item.problem->op(), index + 1);
  if (reader.has("limits")) {
    item.limits =
        within("limits", [&] { return read_limits(reader.value("limits"), object.contains("batch")); });
  }
  reader.finish();
  return item;
}

Json write_case(const Problem& problem, const std::string& id) {
  Json object{{"id", id}, {"op", problem.op()}};
  problem.write_case(object);
  return object;
}

Json write_case(const Case& item) {
  Json object = write_case(*item.problem, item.id);
  if (!item.limits.empty()) object["limits"] = item.limits;
  return object;
}

std::string identity(const Problem& problem) {
  return fmt::format("{} {}, sizes {}", problem.op(), problem.variant(), problem.bucket().text());
}

const Json& cases_of(const Json& file) {
  CaseReader reader(file);
  const int version = reader.integer("version", 1, 1 << 30);
  if (version != kVersion)
    refuse("version is {}; this hotforge reads version {}, so upgrade it", version, kVersion);
  const Json& cases = reader.value("cases");
  reader.finish();
  if (!cases.is_array() || cases.empty())
    refuse("cases is {}; give a list of one case or more", excerpt(cases));
  if (cases.size() > kMaxCases) refuse("there are {} cases; the limit is {}", cases.size(), kMaxCases);
  const auto ranges =
      std::count_if(cases.begin(), cases.end(), [](const Json& item) { return item.contains("limits"); });
  if (ranges > kMaxRanges)
    refuse("{} cases have limits; at most {} may, and one for each kind of call is enough", ranges,
           kMaxRanges);
  return cases;
}

std::string case_text(const Json& object) {
  return object.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string file_text(const Json& cases) {
  std::string lines;
  for (const Json& item : cases) {
    lines += (lines.empty() ? "  " : ",\n  ") + case_text(item);
  }
  return fmt::format("{{\"version\": {}, \"cases\": [\n{}\n]}}\n", kVersion, lines);
}

void for_each_bucket(const Case& item,
                     const std::function<void(const std::shared_ptr<const Problem>&)>& visit) {
  visit(item.problem);
  if (item.limits.empty()) return;

  Json object = write_case(*item.problem, item.id);
  const int bound = object.value("max_keys", 0);
  object.erase("max_keys");
  std::set<std::string> seen{identity(*item.problem)};
  const auto visit_with = [&](const char* key, Json value) {
    object[key] = std::move(value);
    std::shared_ptr<const Problem> problem;
    try {
      CaseReader reader(object);
      problem = read_problem(reader);
    } catch (const Error&) {
      // No call has this shape: a dense batch cannot be uneven, for one.
      return;
    }
    if (seen.insert(identity(*problem)).second) visit(problem);
  };

  if (item.limits.contains("m")) {
    for (const int rows : ladder(1, item.limits.at("m"))) visit_with("m", rows);
    return;
  }
  const int most_tokens = item.limits.at("tokens");
  const int most_keys = std::max(item.limits.at("keys"), bound);
  for (const int sequences : ladder(1, item.limits.at("sequences"))) {
    for (const int longest : ladder(1, most_tokens)) {
      const auto full =
          static_cast<int>(std::min<std::int64_t>(std::int64_t{sequences} * longest, most_tokens));
      // There may be fewer keys than queries, as in cross attention.
      for (const int keys : ladder(1, most_keys)) {
        for (const int tokens : ladder(longest, full)) {
          visit_with("batch", write_batch(batch_of(sequences, longest, tokens, keys)));
        }
        // Where a call gives only a bound on the queries, any sequence may be taken to reach it.
        visit_with("batch", write_batch({{sequences, longest, keys}}));
      }
    }
  }
}

}  // namespace hotforge::workload
