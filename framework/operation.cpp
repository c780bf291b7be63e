#include "framework/operation.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/bucket.h"
#include "base/error.h"
#include "base/overlap.h"
#include "framework/case_reader.h"

namespace hotforge {
namespace {

std::vector<const Operation*>& registry() {
  static auto* const all = new std::vector<const Operation*>;
  return *all;
}

}  // namespace

Limits limit_on(const std::string& key, int most) {
  return {{{key, most}}, [](Json& object, const Limits::Values& limits, const std::function<void()>& visit) {
            for (const int size : ladder(1, limits.begin()->second)) {
              object[limits.begin()->first] = size;
              visit();
            }
          }};
}

std::vector<int> ladder(int least, int most) {
  std::vector<int> sizes;
  for (std::int64_t size = Bucket::round(least); size < most; size *= 2)
    sizes.push_back(static_cast<int>(size));
  if (least <= most) sizes.push_back(most);
  return sizes;
}

Limits Problem::limits() const { return operation().limits; }

Operation::Operation(std::string_view name, Interface interface, Limits limits)
    : name(name), interface(std::move(interface)), limits(std::move(limits)) {
  for (const Argument& each : this->interface.arguments) {
    if (each.is<Tensor, Mask, Functor>()) holders_.push_back(&each);
    if (each.usage.written) written_.push_back(&each);
  }
}

void Operation::check_strides(const void* args) const {
  for (const Argument* each : written_) expect_distinct(each->name, each->member.of<Tensor>(args));
}

void Operation::check_overlap(const void* args) const {
  for (const Argument* each : written_) {
    const auto& tensor = each->member.of<Tensor>(args);
    if (!tensor) continue;
    const Written written(each->name, tensor, each->usage.may_be);
    for_each_tensor(
        args, [&](std::string_view other, const Tensor& view) { written.expect_apart(other, view); }, false);
  }
}

void register_operation(const Operation* operation) {
  registry().push_back(operation);
  std::ranges::sort(registry(), {}, &Operation::name);
}

const std::vector<const Operation*>& operations() { return registry(); }

std::shared_ptr<const Problem> read_problem(CaseReader& reader) {
  std::vector<std::string_view> names;
  for (const Operation* each : operations()) names.push_back(each->name);
  if (!reader.has("op")) refuse("op is missing; add one of {}", fmt::join(names, ", "));
  return operations()[reader.choice("op", names)]->read_case(reader);
}

}  // namespace hotforge
