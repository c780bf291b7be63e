#include "hotforge/workload.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "framework/case_reader.h"
#include "runtime/workload/case.h"
#include "runtime/workload/model.h"

namespace hotforge {
namespace {

namespace fs = std::filesystem;
using workload::within;

std::vector<workload::Case> read_cases(const Json& list) {
  std::vector<workload::Case> cases;
  for (const Json& object : list) {
    std::string place = fmt::format("case {}", cases.size() + 1);
    if (object.contains("id") && object["id"].is_string())
      place += fmt::format(" ({})", excerpt(object["id"]));
    cases.push_back(within(place, [&] { return workload::read_case(object, cases.size()); }));
  }
  return cases;
}

// In any letter case, so that the reader gets to say what is wrong with the key.
bool mentions(const Json& object, std::string_view key) {
  const auto entries = object.items();
  return std::any_of(entries.begin(), entries.end(),
                     [&](const auto& entry) { return lower_case(entry.key()) == key; });
}

// `folder` is where a config.json lies, or empty for text with no file.
detail::WorkloadData read_input(std::string_view text, const ModelOptions& options, const fs::path& folder) {
  const Json file = workload::parse_json(text);
  if (!workload::is_model_config(file)) {
    if (!file.is_object() || (!file.empty() && !mentions(file, "version") && !mentions(file, "cases"))) {
      refuse(
          "holds {}; a workload is {{\"version\": 1, \"cases\": [...]}}, and a model's config.json has a "
          "model_type",
          excerpt(file));
    }
    std::vector<workload::Case> cases = read_cases(workload::cases_of(file));
    if (options != ModelOptions{}) refuse("is a workload; --tp and the like apply only to a config.json");
    return {std::move(cases), workload::uncovered_of(file)};
  }
  Json quantization;
  const fs::path beside = folder / "hf_quant_config.json";
  if (std::error_code ignored; !folder.empty() && fs::exists(beside, ignored)) {
    quantization = within(beside.string(), [&] { return workload::parse_json(workload::read_text(beside)); });
  }
  const Model model = workload::read_model(file, quantization, options);
  return {read_cases(model_cases(model)), model.uncovered};
}

}  // namespace

Workload::Workload(detail::WorkloadData data)
    : data_(std::make_shared<const detail::WorkloadData>(std::move(data))) {}

Workload Workload::read(const std::string& path, const ModelOptions& model) {
  if (path.empty())
    refuse("the workload's path is \"\"; name a workload, a model's config.json, or its folder");
  checked_path("the workload's path", path);
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? fs::path(path) / "config.json" : fs::path(path);
  const fs::path folder = file.has_parent_path() ? file.parent_path() : ".";
  return Workload(
      within(file.string(), [&] { return read_input(workload::read_text(file), model, folder); }));
}

Workload Workload::parse(std::string_view text, const ModelOptions& model) {
  return Workload(within("workload text", [&] { return read_input(text, model, {}); }));
}

Workload Workload::only(const std::vector<std::string>& prefixes) const {
  if (prefixes.empty()) return *this;
  const std::vector<workload::Case>& cases = data_->cases;
  for (const std::string& prefix : prefixes) {
    if (std::none_of(cases.begin(), cases.end(),
                     [&](const auto& item) { return item.id.starts_with(prefix); })) {
      refuse("no case has an id that starts with \"{}\"; the first is \"{}\"", prefix, cases.front().id);
    }
  }
  detail::WorkloadData chosen{{}, data_->uncovered};
  for (const workload::Case& item : cases) {
    const auto matches = [&](const std::string& prefix) { return item.id.starts_with(prefix); };
    if (std::any_of(prefixes.begin(), prefixes.end(), matches)) chosen.cases.push_back(item);
  }
  return Workload(std::move(chosen));
}

std::size_t Workload::size() const { return data_->cases.size(); }

const std::vector<std::string>& Workload::uncovered() const { return data_->uncovered; }

std::string Workload::text() const {
  Json list = Json::array();
  for (const workload::Case& item : data_->cases) list.push_back(workload::write_case(item));
  return workload::file_text(list, data_->uncovered);
}

}  // namespace hotforge
