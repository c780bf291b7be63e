#include "ops/custom/operation.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/tensor.h"
#include "base/text.h"
#include "ops/custom/launcher.h"
#include "ops/custom/source.h"
#include "ops/custom/spec_json.h"
#include "ops/custom/test_inputs.h"
#include "runtime/workload/json_file.h"

namespace hotforge::custom {
namespace {

constexpr int kMaxLimit = 1 << 30;
constexpr double kMaxBuckets = 4096;

static_assert(2 + kMaxKeyed <= Signature().size() && kMaxTypes <= sizeof(std::int64_t));

void expand(Json& object, const Limits::Values& limits, const std::function<void()>& visit) {
  double buckets = 1;
  for (const auto& [name, most] : limits) buckets *= static_cast<double>(ladder(1, most).size());
  if (buckets > kMaxBuckets)
    refuse("limits reach {:.0f} buckets; the limit is {:.0f}, so lower or drop some", buckets, kMaxBuckets);
  const std::function<void(Limits::Values::const_iterator)> vary = [&](auto limit) {
    if (limit == limits.end()) return visit();
    for (const int size : ladder(1, limit->second)) {
      object["call"][limit->first] = size;
      vary(std::next(limit));
    }
  };
  vary(limits.begin());
}

/// The values that the pins leave each setting, under its name in a config.
std::vector<std::pair<std::string, std::vector<int>>> pinned_settings(const Kernel::Spec& spec,
                                                                      const Config& first,
                                                                      const Config& pins) {
  for (const auto& [name, value] : pins.entries()) {
    if (!first.find(name) || (name == "family" && first.find(name) != value)) {
      refuse("the config pins {}={}, but the default of {} is \"{}\"; change or drop that pin", name, value,
             spec.name, first.text());
    }
  }
  std::vector<std::pair<std::string, std::vector<int>>> settings;
  for (const auto& [spelt, values] : spec.settings) {
    auto& [name, left] = settings.emplace_back(lower_case(spelt), values);
    if (!pins.find(name)) continue;
    left = {pins.number(name)};
    if (std::ranges::count(values, left.front()) == 0)
      refuse("config value {} is {}; use one of {}", name, left.front(), fmt::join(values, ", "));
  }
  return settings;
}

class CustomProblem final : public Problem {
 public:
  explicit CustomProblem(const Binding& binding)
      : d_(binding.definition->shared_from_this()), binding_(binding) {}

  [[nodiscard]] const Definition& definition() const { return *d_; }
  [[nodiscard]] const Operation& operation() const override { return custom::operation(); }
  [[nodiscard]] std::string variant() const override { return binding_.variant(); }
  [[nodiscard]] Work work() const override { return {0, binding_.is_empty() ? 0 : bytes_of(binding_)}; }
  [[nodiscard]] SearchPolicy search_policy() const override { return {d_->spec.budget_seconds, false}; }

  [[nodiscard]] Bucket bucket() const override {
    Bucket bucket;
    for (const int index : d_->sizes) bucket.add(d_->numbers[index].name, binding_.numbers[index]);
    return bucket;
  }

  void write_case(Json& object) const override {
    Json call = Json::object();
    for (std::size_t i = 0; i < d_->types.size(); ++i) call[d_->types[i]] = to_string(binding_.types[i]);
    for (std::size_t i = 0; i < d_->numbers.size(); ++i)
      call[d_->numbers[i].name] = write_value(value_of(d_->numbers[i], binding_.numbers[i]));
    object["call"] = std::move(call);
    object["kernel"] = write_spec(d_->spec);
  }

  [[nodiscard]] Limits limits() const override {
    Limits limits{.expand = expand, .optional = true};
    for (const int index : d_->sizes) limits.most.emplace_back(d_->numbers[index].name, kMaxLimit);
    return limits;
  }

  [[nodiscard]] Selection select(const Gpu& /*gpu*/, const Config& pins) const override {
    Selection selection{.candidates = {defaults()}, .rest_unproven = true};
    std::vector<Config>& configs = selection.candidates;
    for (const auto& [name, values] : pinned_settings(d_->spec, configs.front(), pins)) {
      const std::size_t count = configs.size();
      configs.reserve(count * values.size());
      for (std::size_t i = count; i < count * values.size(); ++i) configs.push_back(configs[i % count]);
      for (std::size_t i = pins.find(name) ? 0 : count; i < configs.size(); ++i)
        configs[i].set(name, values[i / count]);
    }
    return selection;
  }

  [[nodiscard]] jit::Source source(const Gpu& /*gpu*/, const Config& config) const override {
    return source_of(binding_, config, Role::kernel);
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Gpu& gpu, const Config& /*config*/,
                                                   const driver::Module& module) const override {
    return launcher_of(binding_, Role::kernel, gpu, module);
  }

  [[nodiscard]] std::unique_ptr<TestInputs> test_inputs(const TestSetup& setup) const override {
    return test_inputs_of(binding_, defaults(), setup);
  }

 private:
  [[nodiscard]] Config defaults() const {
    Config config;
    config.set("family", d_->spec.name);
    for (const auto& [name, values] : d_->spec.settings) config.set(name, values.front());
    return config;
  }

  std::shared_ptr<const Definition> d_;
  Binding binding_;
};

Binding read_call(const Definition& d, const Json& object) {
  CaseReader reader(object);
  Binding binding{&d};
  for (std::size_t i = 0; i < d.types.size(); ++i) {
    std::ignore = reader.value(d.types[i]);
    binding.types[i] = parse_dtype(d.types[i], reader.text(d.types[i]));
  }
  for (std::size_t i = 0; i < d.numbers.size(); ++i) {
    const Number& number = d.numbers[i];
    if (!reader.has(number.name) && number.default_value) {
      binding.numbers[i] = bits_of(number, *number.default_value);
      continue;
    }
    const Json& value = reader.value(number.name);
    // As everywhere in a workload, a whole number may be written 128.0.
    const std::optional<int> whole =
        is_float(number.dtype) ? std::nullopt : whole_number(value, INT32_MIN, INT32_MAX);
    binding.numbers[i] = bits_of(number, whole ? *whole : read_value(number.name, value));
  }
  reader.finish();
  if (binding.is_empty()) refuse("a size in the grid is 0, so nothing would run; use 1 or more");
  return binding;
}

class CustomOperation final : public Operation {
 public:
  CustomOperation() : Operation("custom", {}, {}) { register_operation(this); }

  [[nodiscard]] Signature signature(const void* args) const override {
    const Call& call = *static_cast<const Call*>(args);
    Signature signature{static_cast<std::int64_t>(call.definition->digest),
                        std::bit_cast<std::int64_t>(call.types)};
    std::int64_t* next = signature.data() + 2;
    for (const int index : call.definition->constants) *next++ = call.numbers[index];
    for (const int index : call.definition->sizes) *next++ = Bucket::round(call.numbers[index]);
    return signature;
  }

  [[nodiscard]] std::shared_ptr<const Problem> problem(const void* args) const override {
    return std::make_shared<CustomProblem>(*static_cast<const Call*>(args));
  }

  [[nodiscard]] std::shared_ptr<const Problem> read_case(CaseReader& reader) const override {
    const Json& spec = reader.value("kernel");
    const Json& call = reader.value("call");
    const auto definition = define(workload::within("kernel", [&] { return read_spec(spec); }));
    return std::make_shared<CustomProblem>(
        workload::within("call", [&] { return read_call(*definition, call); }));
  }

 private:
  void for_each_listed_tensor(
      const void* args, const std::function<void(std::string_view, const Tensor&)>& visit) const override {
    const Call& call = *static_cast<const Call*>(args);
    const std::vector<Parameter>& parameters = call.definition->parameters;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (call.tensors[i] != nullptr) visit(parameters[i].name, *call.tensors[i]);
    }
  }
};

const Operation& kOperation = *new CustomOperation;

}  // namespace

const Operation& operation() { return kOperation; }

const Definition* definition_of(const Problem& problem) {
  const auto* const custom = dynamic_cast<const CustomProblem*>(&problem);
  return custom != nullptr ? &custom->definition() : nullptr;
}

}  // namespace hotforge::custom
