#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {

namespace {

/// As the manual has it. The families are not asked, or one that refused too much would just be left out.
bool should_take(std::string_view family, const Case& c) {
  if (family == "naive") return true;
  const auto suits = [&](int depth) {
    return depth % ((c.e4m3_kv ? 16 : 8) * (depth > 256 ? 2 : 1)) == 0 &&
           depth <= (family == "decode" ? 256 : 512);
  };
  const bool tensor_cores = c.dtype != DType::f32 && c.strides != Strides::misaligned && suits(c.depth) &&
                            suits(c.value_depth.value_or(c.depth));
  return tensor_cores && (family == "fa3" ? current_gpu().arch == 90 : current_gpu().arch >= 80);
}

}  // namespace

std::vector<Config> configs_for(const Instance& instance, bool all_candidates) {
  const auto problem = erased_problem(instance.args());
  std::vector<Config> configs;
  for (const attention::AttentionFamily* family :
       {&attention::kFa3, &attention::kFa2, &attention::kDecode, &attention::kNaive}) {
    if (!should_take(family->name, instance.description())) continue;
    const auto candidates = problem->select(current_gpu(), Config().set("family", family->name)).candidates;
    configs.insert(configs.end(), candidates.begin(),
                   all_candidates ? candidates.end() : candidates.begin() + 1);
  }
  return configs;
}

std::string run_and_check(Instance& instance, const Config& config, Stream stream, const Answer& answer,
                          const Runner& run) {
  std::string complaint;
  try {
    run(instance, config, stream);
    complaint = instance.check();
  } catch (const Error& error) {
    complaint = std::string(error.what()) + "; in " + instance.description().text();
  }
  if (complaint.empty() && answer) complaint = answer(instance);
  return complaint.empty() ? complaint : complaint + "; with " + config.text();
}

void AttentionGpuTest::with_pins(const Case& c, const std::string& pins, const Answer& answer) {
  jobs_.emplace_back([=](Stream stream) {
    Instance instance(c);
    return run_and_check(instance, Config(pins), stream, answer);
  });
}

void AttentionGpuTest::on_each_family_by(const Runner& run, const Case& c, const Answer& answer,
                                         std::string_view only) {
  for (const Config& config : configs_for(Instance(c), false)) {
    if (!only.empty() && config.word("family") != only) continue;
    jobs_.emplace_back([=](Stream stream) {
      Instance instance(c);
      return run_and_check(instance, config, stream, answer, run);
    });
  }
}

void AttentionGpuTest::queue(const Case& c, bool all_candidates, const Answer& answer) {
  for (const Config& config : configs_for(Instance(c), all_candidates)) with_pins(c, config.text(), answer);
}

}  // namespace hotforge::testing
