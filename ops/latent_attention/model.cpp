// The workload cases of a model's latent attention.
#include "framework/model.h"

#include <fmt/core.h>

#include <algorithm>

#include "ops/latent_attention/operation.h"

namespace hotforge::latent {
namespace {

// From this many heads, vLLM widens scaled rows into a buffer for a prompt.
constexpr int kWidenedHeads = 32;

// Only the number of tokens chooses a sparse call's config. These are the costliest first.
constexpr BatchGroup kSparseSteps[] = {{32, 1, 8192}, {1, 2048, 16384}, {128, 1, 4096}, {8, 1, 8192},
                                       {1, 1, 8192},  {1, 8192, 16384}, {1, 512, 8192}, {256, 1, 4096},
                                       {64, 1, 8192}, {16, 1, 8192},    {4, 1, 8192}};

void add_sparse(ModelCases& cases, const std::string& name, const Json& keys) {
  const Model& model = cases.model;
  std::vector<Json> found;
  for (BatchGroup step : kSparseSteps) {
    step.keys = std::min(step.keys, model.context);
    step.queries =
        std::min({step.queries == 1 ? model.draft + 1 : step.queries, step.keys, model.max_tokens});
    step.count = std::min({step.count, model.max_batch, model.max_tokens / step.queries});
    const std::string id = fmt::format("{}/{}x{}x{}", name, step.count, step.queries, step.keys);
    if (std::ranges::any_of(found, [&](const Json& item) { return item["id"] == id; })) continue;
    Json& item = found.emplace_back(keys);
    item["id"] = id;
    write_batch({{step}}, item);
  }
  cases.add(std::move(found), {{"sequences", 1}, {"tokens", model.max_tokens}, {"keys", 1}});
}

}  // namespace

void add_cases(ModelCases& cases) {
  const Model& model = cases.model;
  if (!model.latent || !model.latent->absorbed) return;
  const Model::Latent& latent = *model.latent;
  Json keys = {{"op", "latent_attention"}, {"dtype", model.dtype},      {"heads", latent.heads},
               {"depth", latent.depth},    {"v_depth", latent.v_depth}, {"page", latent.page}};
  const bool narrow = model.kv_dtype == "e4m3";
  if (narrow) keys["kv_dtype"] = "e4m3";
  if (latent.top_k == 0) {
    // Short prompts go the way of decoding.
    cases.add_batches("latent", keys, ModelCases::Steps::decode, {{"tokens", model.max_tokens}});
    return;
  }
  keys["top_k"] = latent.top_k;
  const bool vllm = model.engine == ServingEngine::vllm;
  // vLLM gives such rows a rotary part of zeros, if the model has none.
  if (narrow && latent.v_depth == 512 && (latent.depth == 576 || (vllm && latent.depth == 512)))
    keys.update({{"kv_dtype", "e4m3_656"}, {"depth", 576}});
  add_sparse(cases, "sparse", keys);
  if (!vllm) return;
  if (narrow && latent.heads >= kWidenedHeads) {
    keys.erase("kv_dtype");
    add_sparse(cases, "sparse-widened", keys);
  } else if (latent.all_heads != latent.heads && latent.all_heads <= kMaxHeads) {
    // For a long prompt, later releases have ranks trade their heads for a share of its tokens.
    keys["heads"] = latent.all_heads;
    add_sparse(cases, "sparse-all-heads", keys);
  }
}

}  // namespace hotforge::latent
