#include "hotforge/kernel.h"

#include <nlohmann/json.hpp>

#include "ops/custom/operation.h"
#include "ops/custom/spec_json.h"
#include "runtime/call.h"
#include "runtime/workload/case.h"

namespace hotforge {

Kernel::Kernel(Spec spec) : definition_(custom::define(std::move(spec))) {}

Kernel::Kernel(const Workload& workload, std::string_view name) {
  for (const workload::Case& item : workload.data().cases) {
    const custom::Definition* const found = custom::definition_of(*item.problem);
    if (found == nullptr || found->spec.name != name) continue;
    if (definition_ && definition_->digest != found->digest) {
      refuse("case {} has another kernel named {} than an earlier case; choose one with Workload::only",
             item.id, name);
    }
    definition_ = found->shared_from_this();
  }
  if (!definition_) refuse("name is \"{}\"; name the kernel of one of the workload's custom cases", name);
}

void Kernel::operator()(std::span<const Value> values, Stream stream, const CallOptions& options) const {
  const custom::Call call = custom::bind(*definition_, values);
  if (!call.is_empty()) detail::call(custom::operation(), &call, stream, options);
}

KernelPlan Kernel::prepare(std::span<const Value> values, const CallOptions& options) const {
  const custom::Call call = custom::bind(*definition_, values);
  return {detail::prepare(custom::operation(), &call, options), *this};
}

KernelPlan Kernel::prepare(std::initializer_list<Value> values, const CallOptions& options) const {
  return prepare(std::span(values), options);
}

Workload Kernel::workload(const std::vector<Case>& cases) const {
  const Json spec = custom::write_spec(definition_->spec);
  Json list = Json::array();
  for (const Case& item : cases) {
    Json object{{"id", fmt::format("{}/{}", definition_->spec.name, list.size() + 1)},
                {"op", custom::operation().name},
                {"call", Json::object()},
                {"kernel", spec}};
    for (const auto& [name, dtype] : item.types) object["call"][name] = to_string(dtype);
    for (const auto& [name, value] : item.values) object["call"][name] = custom::write_value(value);
    if (!item.limits.empty()) object["limits"] = item.limits;
    list.push_back(std::move(object));
  }
  return Workload::parse(workload::file_text(list));
}

void KernelPlan::run(std::span<const Kernel::Value> values, Stream stream) const {
  const custom::Call call = custom::bind(kernel_.definition(), values);
  launch(&call, stream, {});
}

}  // namespace hotforge
