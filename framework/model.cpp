#include "framework/model.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "framework/batch.h"

namespace hotforge {
namespace {

// `count` sequences of `queries` tokens each, beside `decoding` sequences of one. All have `keys` keys.
struct Step {
  int count;
  int queries;
  int keys;
  int decoding = 0;
};

// By the share of a server's time that such steps take. Other sizes borrow the nearest one's config, so the
// list spans each axis in steps of about four. No case holds over 2^19 keys, which bounds tuning's memory.
constexpr Step kSteps[] = {
    {32, 1, 4096},       {1, 2048, 2048},    {128, 1, 1024},  {1, 2016, 4096, 31}, {8, 1, 4096},
    {1, 8192, 8192},     {1, 1, 4096},       {1, 512, 512},   {32, 1, 1024},       {128, 1, 4096},
    {8, 1, 16384},       {1, 448, 2048, 63}, {4, 2048, 2048}, {1, 1, 1024},        {1, 2048, 16384},
    {32, 1, 16384},      {8, 1, 1024},       {1, 1, 16384},   {256, 1, 2048},      {16, 512, 512},
    {1, 8064, 8192, 31}, {1, 128, 128},      {4, 512, 8192},  {1, 1, 65536},       {8, 1, 65536},
    {2, 1, 8192},        {128, 1, 256},      {1, 128, 8192},  {16, 128, 128},      {1, 96, 4096, 31},
    {8, 1, 256},         {1, 8192, 32768},   {8, 16, 4096},   {1, 16, 1024},       {1, 512, 65536},
};

Step fitted(Step step, int context, const ModelOptions& options) {
  step.keys = std::min(step.keys, context);
  step.decoding = std::min({step.decoding, options.max_batch - 1, options.max_tokens / 2});
  step.queries = std::min({step.queries, step.keys, options.max_tokens - step.decoding});
  step.count = std::min({step.count, options.max_batch, options.max_tokens / step.queries});
  return step;
}

}  // namespace

std::string ModelCases::layout() const {
  return options.layout.empty() ? "paged" : lower_case(options.layout);
}

void ModelCases::add_batches(const std::string& name, const Json& keys, Steps steps) {
  std::vector<Json> cases;
  std::set<std::string> ids;
  const auto add_step = [&](Step step) {
    step = fitted(step, model.context, options);
    if (step.decoding > 0 && steps != Steps::all) return;
    Batch batch{{{step.count, step.queries, step.keys}}};
    std::string id = fmt::format("{}/{}x{}x{}", name, step.count, step.queries, step.keys);
    if (step.decoding > 0) {
      batch.groups.insert(batch.groups.begin(), {step.decoding, 1, step.keys});
      id += fmt::format("+{}", step.decoding);
    }
    if (!ids.insert(id).second) return;
    Json& item = cases.emplace_back(keys);
    item["id"] = id;
    write_batch(batch, item);
  };
  for (const Step& step : kSteps) {
    if (steps == (step.queries == 1 ? Steps::prefill : Steps::decode)) continue;
    if (step.queries == 1 && options.draft > 0) add_step({step.count, options.draft + 1, step.keys});
    add_step(step);
  }
  const std::int64_t decode_tokens = std::int64_t{options.max_batch} * (options.draft + 1);
  const auto tokens =
      std::min<std::int64_t>(options.max_tokens, steps == Steps::decode ? decode_tokens : options.max_tokens);
  add(std::move(cases), {{"sequences", options.max_batch}, {"tokens", tokens}, {"keys", model.context}});
}

void ModelCases::add(std::vector<Json> cases, const Json& limits) {
  cases.front()["limits"] = limits;
  kinds_.push_back(std::move(cases));
}

Json model_cases(const Model& model, const ModelOptions& options) {
  ModelCases gathered(model, options);
  for (const Operation* operation : operations()) operation->add_cases(gathered);
  std::vector<std::vector<Json>>& kinds = gathered.kinds_;
  // The kinds take turns, so that a budget reaches them all. Those with batches take most of a server's time.
  std::ranges::stable_partition(kinds, [](const auto& kind) { return kind.front().contains("batch"); });
  Json cases = Json::array();
  for (std::size_t rank = 0, before = -1; before != cases.size(); ++rank) {
    before = cases.size();
    for (const std::vector<Json>& kind : kinds) {
      if (rank < kind.size()) cases.push_back(kind[rank]);
    }
  }
  for (const Json& item : gathered.untuned) cases.push_back(item);
  return cases;
}

}  // namespace hotforge
