#include "framework/model.h"

#include <fmt/core.h>

#include <algorithm>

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

// Images of 1024, 512, 2048 and 256 pixels a side, in patches of 16.
constexpr BatchGroup kImages[] = {{1, 4096, 4096}, {8, 1024, 1024},   {1, 1024, 1024},
                                  {4, 4096, 4096}, {1, 16384, 16384}, {16, 256, 256}};

// An engine fits a step's images into its budget of tokens, and towers merge up to this many patches in one.
constexpr int kPatchesPerToken = 16;
// Qwen's processors keep images of up to this many patches, whatever the budget.
constexpr int kLargestImage = 1 << 16;
constexpr int kSmallestImage = 16;

Step fitted(Step step, int sequences, const Model& model) {
  step.keys = std::min(step.keys, model.context);
  step.decoding = std::min({step.decoding, sequences - 1, model.max_tokens / 2});
  step.queries = std::min({step.queries, step.keys, model.max_tokens - step.decoding});
  step.count = std::min({step.count, sequences, model.max_tokens / step.queries});
  return step;
}

std::string batch_id(const std::string& name, const BatchGroup& group) {
  return fmt::format("{}/{}x{}x{}", name, group.count, group.queries, group.keys);
}

// Adds `keys` with the batch, unless a case has that id.
void add_case(std::vector<Json>& cases, const std::string& id, const Json& keys, const Batch& batch) {
  if (std::ranges::any_of(cases, [&](const Json& item) { return item["id"] == id; })) return;
  Json& item = cases.emplace_back(keys);
  item["id"] = id;
  write_batch(batch, item);
}

}  // namespace

std::string ModelCases::unique(const std::string& name) {
  const int use = ++uses_[name];
  return use == 1 ? name : fmt::format("{}{}", name, use);
}

void ModelCases::add_batches(const std::string& name, const Json& keys, Steps steps, const Json& limits) {
  const std::int64_t decode_tokens = std::int64_t{model.max_batch} * (model.draft + 1);
  const auto tokens =
      std::min<std::int64_t>(model.max_tokens, steps == Steps::decode ? decode_tokens : model.max_tokens);
  Json all_limits{{"sequences", model.max_batch}, {"tokens", tokens}, {"keys", model.context}};
  all_limits.update(limits);

  std::vector<Json> cases;
  const auto add_step = [&](Step step, bool decodes) {
    step = fitted(step, std::min<int>(model.max_batch, all_limits["sequences"]), model);
    if (step.decoding > 0 && steps != Steps::all) return;
    Batch batch{{{step.count, step.queries, step.keys}}};
    std::string id = batch_id(name, batch.groups.front());
    if (step.decoding > 0) {
      batch.groups.insert(batch.groups.begin(), {step.decoding, 1, step.keys});
      id += fmt::format("+{}", step.decoding);
    }
    // Engines replay decode steps from a captured graph, whose bound must hold for any lengths.
    if (decodes && model.engine != ServingEngine::none) batch.max_keys = model.context;
    add_case(cases, id, keys, batch);
  };
  for (const Step& step : kSteps) {
    const bool decodes = step.queries == 1;
    if (steps == (decodes ? Steps::prefill : Steps::decode)) continue;
    if (decodes && model.draft > 0) add_step({step.count, model.draft + 1, step.keys}, decodes);
    add_step(step, decodes);
  }
  add(std::move(cases), all_limits);
}

void ModelCases::add_images(const std::string& name, const Json& keys) {
  const Model::Tower tower = model.tower.value_or(Model::Tower());
  const int tokens =
      std::max({std::min(model.max_tokens, 1 << 16) * kPatchesPerToken, kLargestImage, tower.patches});
  std::vector<Json> cases;
  const auto add_group = [&](int count, int patches) {
    const BatchGroup group{std::clamp(count, 1, std::max(tokens / patches, 1)), patches, patches};
    add_case(cases, batch_id(name, group), keys, {{group}});
  };
  for (const BatchGroup& images : kImages) {
    // Most layers of a tower with windows use them.
    if (const int window = tower.window_patches) add_group(images.count * images.keys / window, window);
    add_group(images.count, tower.patches > 0 ? tower.patches : images.keys);
  }
  const bool fixed = tower.patches > 0;
  add(std::move(cases), {{"sequences", tokens / (fixed ? tower.patches : kSmallestImage)},
                         {"tokens", tokens},
                         {"keys", fixed ? tower.patches : tokens}});
}

void ModelCases::add(std::vector<Json> cases, const Json& limits) {
  cases.front()["limits"] = limits;
  kinds_.push_back(std::move(cases));
}

Json model_cases(const Model& model) {
  ModelCases gathered(model);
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
