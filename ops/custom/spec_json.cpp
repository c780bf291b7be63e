#include "ops/custom/spec_json.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "ops/custom/definition.h"
#include "runtime/workload/json_file.h"

namespace hotforge::custom {
namespace {

using workload::within;
using Term = Kernel::Term;
using Fill = Kernel::Fill;
using QTma = Kernel::QTma;

constexpr double kLargest = std::numeric_limits<float>::max();

const std::vector<std::string_view> kKinds{"input", "output", "inout", "scratch", "scalar", "stride"};
const std::vector<std::string_view> kFills{"normal", "uniform", "permutation", "offsets"};
constexpr std::array<std::pair<const char*, Term QTma::*>, 6> kQTmaKeys{
    {{"bm", &QTma::bm},
     {"group", &QTma::group},
     {"swizzle", &QTma::swizzle},
     {"decoding", &QTma::decoding},
     {"fuse_gqa", &QTma::fuse_gqa},
     {"num_qk_stages", &QTma::num_qk_stages}}};

/// Reads the key, if it is there, and names it in errors.
void read_key(CaseReader& reader, std::string_view key, auto& field, const auto& read) {
  if (reader.has(key)) field = within(key, [&] { return read(reader.value(key)); });
}

auto list_of(auto read) {
  return [read](const Json& list) {
    if (!list.is_array()) refuse("found {} where a list belongs; write [...]", excerpt(list));
    std::vector<decltype(read(list))> items;
    for (const Json& item : list) items.push_back(read(item));
    return items;
  };
}

auto map_of(auto read) {
  return [read](const Json& object) {
    const CaseReader checked(object);
    std::map<std::string, decltype(read(object))> items;
    for (const auto& item : object.items())
      items.emplace(item.key(), within(excerpt(item.key()), [&] { return read(item.value()); }));
    return items;
  };
}

std::string read_string(const Json& value) {
  if (!value.is_string()) refuse("found {}; use a string", excerpt(value));
  return value;
}

int read_int(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  const std::optional<int> number = whole_number(value, INT32_MIN, INT32_MAX);
  if (!number) refuse("found {}; use a whole number that fits 32 bits", excerpt(value));
  return *number;
}

double read_real(const Json& value) {
  if (!value.is_number()) refuse("found {}; use a finite number", excerpt(value));
  return value;
}

Term read_term(const Json& value) {
  return value.is_string() ? Term(read_string(value)) : Term(read_int(value));
}

Fill::Bound read_bound(const Json& value) {
  return value.is_string() ? Fill::Bound(read_string(value).c_str()) : Fill::Bound(read_real(value));
}

Fill read_fill(const Json& object) {
  CaseReader reader(object);
  Fill fill{static_cast<Fill::Kind>(reader.choice("kind", kFills))};
  if (fill.kind == Fill::Kind::normal) {
    read_key(reader, "mean", fill.mean, read_real);
    read_key(reader, "deviation", fill.deviation, read_real);
  } else {
    read_key(reader, "low", fill.low, read_bound);
    read_key(reader, "high", fill.high, read_bound);
  }
  reader.finish();
  return fill;
}

Kernel::Tma read_tma(const Json& object) {
  CaseReader reader(object);
  Kernel::Tma tma;
  read_key(reader, "box", tma.box, list_of(read_term));
  read_key(reader, "swizzle", tma.swizzle, read_term);
  reader.finish();
  return tma;
}

QTma read_q_tma(const Json& object) {
  CaseReader reader(object);
  QTma options;
  for (const auto& [key, member] : kQTmaKeys) read_key(reader, key, options.*member, read_term);
  reader.finish();
  return options;
}

Kernel::Argument read_argument(const Json& object) {
  CaseReader reader(object);
  Kernel::Argument argument{reader.text("name")};
  within(excerpt(argument.name), [&] {
    argument.kind = static_cast<Kind>(reader.choice("kind", kKinds));
    argument.dtype = reader.text("dtype");
    read_key(reader, "shape", argument.shape, list_of(read_term));
    read_key(reader, "align", argument.align, read_int);
    read_key(reader, "fill", argument.fill, read_fill);
    read_key(reader, "rtol", argument.rtol, read_real);
    read_key(reader, "atol", argument.atol, read_real);
    read_key(reader, "tma", argument.tma, read_tma);
    read_key(reader, "q_tma", argument.q_tma, read_q_tma);
    if (reader.has("default")) argument.default_value = read_value("default", reader.value("default"));
    argument.of = reader.text("of");
    read_key(reader, "axis", argument.axis, read_int);
    reader.finish();
  });
  return argument;
}

Kernel::Blocks read_blocks(const Json& value) {
  if (value.is_string()) return {read_string(value)};
  if (!value.is_array()) return {.times = read_int(value)};
  if (value.empty() || value.size() > 3)
    refuse("found {}; use a size, a count, [size, per] or [size, per, times]", excerpt(value));
  return {read_string(value[0]), value.size() > 1 ? read_term(value[1]) : 1,
          value.size() > 2 ? read_term(value[2]) : 1};
}

Kernel::Launch read_launch(const Json& object) {
  CaseReader reader(object);
  Kernel::Launch launch{reader.text("entry")};
  read_key(reader, "grid", launch.grid, list_of(read_blocks));
  read_key(reader, "block", launch.block, list_of(read_term));
  read_key(reader, "cluster", launch.cluster, list_of(read_term));
  read_key(reader, "shared_bytes", launch.shared_bytes, read_term);
  reader.finish();
  return launch;
}

Json write_term(const Term& term) {
  const Json number = Json::parse(term.text, nullptr, false);
  const bool plain =
      whole_number(number, 0, INT32_MAX) && number.is_number_integer() && number.dump() == term.text;
  return plain ? number : Json(term.text);
}

Json write_list(const auto& items, const auto& write) {
  Json list = Json::array();
  for (const auto& item : items) list.push_back(write(item));
  return list;
}

Json write_fill(const Fill& fill) {
  const auto kind = kFills.at(static_cast<std::size_t>(fill.kind));
  if (fill.kind == Fill::Kind::normal)
    return {{"kind", kind}, {"mean", fill.mean}, {"deviation", fill.deviation}};
  const auto bound = [](const Fill::Bound& each) {
    return each.index() == 0 ? Json(std::get<double>(each)) : Json(std::get<std::string>(each));
  };
  return {{"kind", kind}, {"low", bound(fill.low)}, {"high", bound(fill.high)}};
}

Json write_argument(const Kernel::Argument& argument) {
  Json object{{"name", argument.name},
              {"kind", kKinds.at(static_cast<std::size_t>(argument.kind))},
              {"dtype", argument.dtype}};
  if (is_tensor(argument.kind)) object["shape"] = write_list(argument.shape, write_term);
  if (argument.align != Kernel::Argument().align) object["align"] = argument.align;
  if (argument.fill) object["fill"] = write_fill(*argument.fill);
  if (argument.rtol) object["rtol"] = *argument.rtol;
  if (argument.atol) object["atol"] = *argument.atol;
  if (const auto& tma = argument.tma)
    object["tma"] = {{"box", write_list(tma->box, write_term)}, {"swizzle", write_term(tma->swizzle)}};
  for (const auto& [key, member] : kQTmaKeys) {
    if (argument.q_tma) object["q_tma"][key] = write_term(*argument.q_tma.*member);
  }
  if (argument.default_value) object["default"] = write_value(*argument.default_value);
  if (argument.kind == Kind::stride) object.update({{"of", argument.of}, {"axis", argument.axis}});
  return object;
}

Json write_blocks(const Kernel::Blocks& blocks) {
  Json list = Json::array({blocks.size, write_term(blocks.per), write_term(blocks.times)});
  while (list.back() == 1) list.erase(list.size() - 1);
  return list.size() == 1 ? list.front() : list;
}

Json write_launch(const Kernel::Launch& launch) {
  Json object{{"entry", launch.entry},
              {"grid", write_list(launch.grid, write_blocks)},
              {"block", write_list(launch.block, write_term)}};
  if (!launch.cluster.empty()) object["cluster"] = write_list(launch.cluster, write_term);
  if (launch.shared_bytes.text != "0") object["shared_bytes"] = write_term(launch.shared_bytes);
  return object;
}

}  // namespace

Kernel::Value read_value(std::string_view name, const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_number()) refuse("{} is {}; use a finite number", name, excerpt(value));
  const bool whole =
      value.is_number_integer() && !(value.is_number_unsigned() && value.get<std::uint64_t>() > INT64_MAX);
  return whole ? Kernel::Value(value.get<std::int64_t>()) : Kernel::Value(value.get<double>());
}

Json write_value(const Kernel::Value& value) {
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return *whole;
  const auto* real = std::get_if<double>(&value);
  return real != nullptr ? Json(std::fmax(std::fmin(*real, kLargest), -kLargest)) : Json();
}

Kernel::Spec read_spec(const Json& object) {
  CaseReader reader(object);
  Kernel::Spec spec{
      .name = reader.text("name"), .file = reader.text("file"), .source = reader.text("source")};
  if (spec.source.empty()) spec.file.clear();
  read_key(reader, "headers", spec.headers, map_of(read_string));
  read_key(reader, "arguments", spec.arguments, list_of(read_argument));
  read_key(reader, "constants", spec.constants, list_of(read_string));
  read_key(reader, "sizes", spec.sizes, list_of(read_string));
  read_key(reader, "settings", spec.settings, map_of(list_of(read_int)));
  read_key(reader, "launch", spec.launch, read_launch);
  read_key(reader, "reference", spec.reference, read_launch);
  read_key(reader, "setup", spec.setup, read_launch);
  read_key(reader, "budget", spec.budget_seconds, read_real);
  reader.finish();
  return spec;
}

Json write_spec(const Kernel::Spec& spec) {
  Json object{{"name", spec.name},           {"arguments", write_list(spec.arguments, write_argument)},
              {"constants", spec.constants}, {"sizes", spec.sizes},
              {"settings", spec.settings},   {"launch", write_launch(spec.launch)}};
  if (spec.reference) object["reference"] = write_launch(*spec.reference);
  if (spec.setup) object["setup"] = write_launch(*spec.setup);
  object.update({{"budget", spec.budget_seconds}, {"file", spec.file}, {"source", spec.source}});
  if (!spec.headers.empty()) object["headers"] = spec.headers;
  return object;
}

Kernel::Spec parse_spec(std::string_view text) { return read_spec(workload::parse_json(text)); }

std::string spec_text(const Kernel& kernel) { return write_spec(kernel.definition().spec).dump(); }

}  // namespace hotforge::custom
