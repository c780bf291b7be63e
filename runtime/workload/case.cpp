#include "runtime/workload/case.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "framework/case_reader.h"

namespace hotforge::workload {
namespace {

constexpr int kVersion = 1;
constexpr std::size_t kMaxCases = 100'000;
// Each stands for thousands of buckets.
constexpr std::ptrdiff_t kMaxRanges = 256;
constexpr std::size_t kMaxId = 200;

Limits::Values read_limits(const Json& object, const Limits& limits) {
  if (limits.most.empty()) refuse("one kernel serves every size of this op; drop them");
  CaseReader reader(object);
  Limits::Values result;
  for (const auto& [key, most] : limits.most) {
    if (reader.has(key) || !limits.optional) result[key] = reader.integer(key, 1, most);
  }
  reader.finish();
  return result;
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
  if (item.id.empty()) item.id = fmt::format("{}/{}", item.problem->operation().name, index + 1);
  if (reader.has("limits")) {
    item.limits =
        within("limits", [&] { return read_limits(reader.value("limits"), item.problem->limits()); });
  }
  reader.finish();
  return item;
}

Json write_case(const Problem& problem, const std::string& id) {
  Json object{{"id", id}, {"op", problem.operation().name}};
  problem.write_case(object);
  return object;
}

Json write_case(const Case& item) {
  Json object = write_case(*item.problem, item.id);
  if (!item.limits.empty()) object["limits"] = item.limits;
  return object;
}

std::string identity(const Problem& problem) {
  return fmt::format("{} {}, sizes {}", problem.operation().name, problem.variant(), problem.bucket().text());
}

const Json& cases_of(const Json& file) {
  CaseReader reader(file);
  const int version = reader.integer("version", 1, 1 << 30);
  if (version != kVersion)
    refuse("version is {}; this hotforge reads version {}, so upgrade it", version, kVersion);
  const Json& cases = reader.value("cases");
  reader.has("uncovered");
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

std::vector<std::string> uncovered_of(const Json& file) {
  CaseReader reader(file);
  if (!reader.has("uncovered")) return {};
  const Json& list = reader.value("uncovered");
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_string)))
    refuse("uncovered is {}; use a list of strings", excerpt(list));
  return list;
}

std::string case_text(const Json& object) {
  return object.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string file_text(const Json& cases, const std::vector<std::string>& uncovered) {
  const auto list = [](std::string_view key, const Json& items) {
    std::string lines;
    for (const Json& item : items) lines += (lines.empty() ? "  " : ",\n  ") + case_text(item);
    return fmt::format(", \"{}\": [\n{}\n]", key, lines);
  };
  return fmt::format("{{\"version\": {}{}{}}}\n", kVersion,
                     uncovered.empty() ? "" : list("uncovered", uncovered), list("cases", cases));
}

void for_each_bucket(const Case& item,
                     const std::function<void(const std::shared_ptr<const Problem>&)>& visit) {
  visit(item.problem);
  if (item.limits.empty()) return;

  Json object = write_case(*item.problem, item.id);
  std::set<std::string> seen{identity(*item.problem)};
  item.problem->limits().expand(object, item.limits, [&] {
    std::shared_ptr<const Problem> problem;
    try {
      CaseReader reader(object);
      problem = read_problem(reader);
    } catch (const Error&) {
      // No call has this shape: a dense batch cannot be uneven, for one.
      return;
    }
    if (seen.insert(identity(*problem)).second) visit(problem);
  });
}

}  // namespace hotforge::workload
