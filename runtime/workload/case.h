// One case of a workload, and the range of sizes that it stands for.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "framework/operation.h"
#include "runtime/workload/json_file.h"

namespace hotforge::workload {

struct Case {
  std::string id;
  std::shared_ptr<const Problem> problem;
  /// Upper bounds by name. With any, the case also stands for every call of its kind within them.
  Limits::Values limits;
};

/// A case with no id gets one from its operation and `index`.
Case read_case(const Json& object, std::size_t index);
Json write_case(const Problem& problem, const std::string& id);
Json write_case(const Case& item);

/// Equal for problems that the runtime cannot tell apart: the operation, the variant and the bucket.
std::string identity(const Problem& problem);

/// The list of cases in a parsed workload file, after a check of the keys around it.
const Json& cases_of(const Json& file);
/// What the file says that its cases leave out of a model.
std::vector<std::string> uncovered_of(const Json& file);
/// One line of JSON.
std::string case_text(const Json& object);
/// A workload file with one case a line.
std::string file_text(const Json& cases, const std::vector<std::string>& uncovered = {});

/// Visits the case's problem, then one problem for each other bucket within its limits.
void for_each_bucket(const Case& item,
                     const std::function<void(const std::shared_ptr<const Problem>&)>& visit);

/// Runs `work`, and names the case in any Error it throws.
template <class Work>
auto for_case(const Case& item, const Work& work) {
  return within("case " + item.id, work);
}

}  // namespace hotforge::workload

namespace hotforge::detail {

struct WorkloadData {
  std::vector<workload::Case> cases;
  std::vector<std::string> uncovered;
};

}  // namespace hotforge::detail
