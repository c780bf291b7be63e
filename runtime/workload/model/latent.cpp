// DeepSeek's latent attention, and how much of it each engine's plugin takes.
#include <fmt/core.h>

#include <algorithm>

#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

constexpr int kMaxHeads = 256;
constexpr int kUsualPage = 64;

// Why none of it is covered; empty if some is.
std::string obstacle(const Section& keys, const std::vector<DecoderLayer>& layers, const Model& model) {
  for (const char* key : {"qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}) {
    if (keys.value(key).is_null()) return fmt::format("as the file has kv_lora_rank but no {}", key);
  }
  const auto is_local = [](const DecoderLayer& layer) {
    return layer.type == "sliding_attention" || layer.type == "chunked_attention";
  };
  if (std::ranges::any_of(layers, is_local)) return "in a model with windows or chunks";
  if (model.dtype == "fp32") return "in fp32";
  return model.engine == ServingEngine::sglang ? "in SGLang, whose plugin leaves it" : "";
}

// The same for the calls that read the cache.
std::string absorbed_obstacle(const Model::Latent& latent, const Model& model) {
  const int rotary = latent.depth - latent.v_depth;
  if ((latent.v_depth != 256 && latent.v_depth != 512) || rotary > 64 || rotary % 16 != 0)
    return fmt::format("as its rows have depth {} + {}", latent.v_depth, rotary);
  if (latent.heads > kMaxHeads) return fmt::format("as it has {} heads", latent.heads);
  if (model.kv_dtype == "e4m3" && model.engine == ServingEngine::vllm && latent.top_k == 0)
    return "as vLLM's plugin leaves its e4m3 queries";
  if (!model.kv_dtype.empty() && model.kv_dtype != "e4m3" && model.kv_dtype != model.dtype)
    return fmt::format("as its cache is {} and its queries {}", model.kv_dtype, model.dtype);
  return "";
}

}  // namespace

void read_latent(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model) {
  const Section& keys = checkpoint.text;
  const int rank = keys.size({"kv_lora_rank"});
  if (rank == 0) return;
  if (const std::string reason = obstacle(keys, layers, model); !reason.empty()) {
    model.uncovered.push_back("latent attention is not covered " + reason);
    return;
  }
  const int heads = keys.required(kHeadKeys, "--heads");
  const int rotary = keys.size({"qk_rope_head_dim"});
  Model::Latent latent{.heads = checkpoint.share("heads", heads),
                       .all_heads = heads,
                       .depth = rank + rotary,
                       .v_depth = rank,
                       .prompt_depth = keys.size({"qk_nope_head_dim"}) + rotary,
                       .prompt_v_depth = keys.size({"v_head_dim"}),
                       .top_k = keys.size({"index_topk"}),
                       .page = checkpoint.options.page.given_or(kUsualPage)};
  if (const std::string reason = absorbed_obstacle(latent, model); !reason.empty()) {
    model.uncovered.push_back("latent attention is not covered, but for its prompts, " + reason);
    latent.absorbed = false;
  }
  model.latent = latent;
}

}  // namespace hotforge::workload
