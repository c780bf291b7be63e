// What in a config.json may make calls that the reader cannot describe.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

constexpr const char* kRecord = "record the engine with HOTFORGE_RECORD";

// A key with one of these in its name may change attention.
const Keys kSuspectParts = {"alibi",
                            "atten",
                            "attn",
                            "block",
                            "cache",
                            "capping",
                            "causal",
                            "chunk",
                            "cla_",
                            "compress",
                            "_config",
                            "conv",
                            "cross",
                            "diffusion",
                            "dilat",
                            "direction",
                            "encoder",
                            "global",
                            "gqa",
                            "head",
                            "hybrid",
                            "index",
                            "key",
                            "kv",
                            "latent",
                            "layer_type",
                            "linear",
                            "local",
                            "logit_cap",
                            "mamba",
                            "mask",
                            "mla",
                            "moba",
                            "mqa",
                            "nsa",
                            "pattern",
                            "position_embedding_type",
                            "prefix",
                            "qk",
                            "quer",
                            "rank",
                            "recurr",
                            "relative",
                            "sink",
                            "slid",
                            "soft_cap",
                            "softcap",
                            "softmax",
                            "span",
                            "spars",
                            "ssm",
                            "stride",
                            "swa",
                            "top_k",
                            "topk",
                            "use_cla",
                            "window"};

// Keys that mean the same in every type, and that the readers or note_masks() take.
const Keys kCommon = {"alibi",
                      "cross_attention_layers",
                      "is_causal",
                      "is_encoder_decoder",
                      "layer_types",
                      "num_attention_heads",
                      "use_bidirectional_attention"};

// Keys that are taken in their usual sense where the type is named as not covered anyway.
const Keys kUsual = {"num_key_value_heads", "head_dim", "sliding_window", "use_sliding_window",
                     "max_window_layers"};

// Keys that change no call. They act before or after attention, or on its scale, which is not compiled in.
const Keys kHarmless = {
    // Tokens, training and generation.
    "_*", "*token_id*", "*token_index", "*dropout*", "*pdrop", "*_eps", "use_cache", "cache_implementation",
    "output_attentions", "attn_implementation", "use_flash_att*", "top_k", "prefix",
    "encoder_no_repeat_ngram_size", "transformers.js_config", "is_llama_config", "for_llm_compressor",
    "use_mask_token", "lm_head*", "vision_use_head",
    // Projections, norms and positions.
    "attention_bias", "attention_out_bias", "*qkv_bias", "*qk_norm*", "qk_layernorm", "clip_qkv", "rope_*",
    "*_rope_theta", "*parallel_attn", "num_kv_shared_layers", "deepstack_visual_indexes",
    // Scales.
    "query_pre_attn_scalar", "attention_multiplier", "attention_value_scale", "attn_scale",
    "attn_temperature_tuning", "scale_attn_*", "reorder_and_upcast_attn", "*softmax_in_fp32",
    "final_logit_softcapping",
    // The MLP and its experts.
    "chunk_size_feed_forward", "activation_sparsity_pattern", "decoder_sparse_step", "mlp_layer_types",
    "num_local_experts", "norm_topk_prob", "top_k_experts", "topk_group", "topk_method"};

// The parts of a file that are read.
const Keys kParts = {"text_config",   "llm_config",          "language_config",   "per_layer_config",
                     "vision_config", "quantization_config", "compression_config"};

bool any_matches(Keys patterns, std::string_view key) {
  return std::ranges::any_of(patterns, [&](std::string_view pattern) { return matches(pattern, key); });
}

bool is_off(std::string_view name, const Json& value) {
  const bool on_by_default = name.find("causal") != name.npos;
  return value.empty() || (!on_by_default && (value == false || value == 0));
}

bool is_unknown(const Section& section, const std::string& key, const Json& value) {
  const std::string name = lower_case(key);
  if (is_off(name, value) || section.ignores(name) || any_matches(kHarmless, name)) return false;
  if (!section.checked() && any_matches(kUsual, key)) return false;
  // In other letters, a key would be passed over for its default.
  if (section.takes(name) || any_matches(kCommon, name) || any_matches(kParts, name)) return name != key;
  return std::ranges::any_of(kSuspectParts, [&](auto part) { return name.find(part) != name.npos; });
}

void note_keys(const Checkpoint& checkpoint, Model& model) {
  std::set<std::string> keys;
  const auto gather = [&](const Section& section, const Json& object) {
    for (const auto& [key, value] : object.items()) {
      if (is_unknown(section, key, value)) keys.insert(excerpt(key));
    }
  };
  const Section& text = checkpoint.text;
  gather(text, text.object());
  // A multimodal file may repeat its language model's keys at the top.
  gather(text, checkpoint.top.object());
  for (const Json& own : object_at(text.object(), "per_layer_config")) gather(text, own);
  if (checkpoint.vision && checkpoint.vision->checked())
    gather(*checkpoint.vision, checkpoint.vision->object());
  // Only some classes let this key turn their window off.
  if (text.checked() && !text.takes("use_sliding_window") && !text.flag("use_sliding_window", true) &&
      text.size({"sliding_window"}, kMaxContext) > 0)
    keys.insert(excerpt("use_sliding_window"));
  if (keys.empty()) return;

  constexpr std::size_t kMostNamed = 24;
  std::vector<std::string> named(keys.begin(), keys.end());
  if (named.size() > kMostNamed) {
    named.resize(kMostNamed);
    named.push_back(fmt::format("and {} more", keys.size() - kMostNamed));
  }
  model.uncovered.push_back(fmt::format(
      "keys that may change attention, and that are unknown for this model type, are not covered: "
      "{}; {}",
      fmt::join(named, ", "), kRecord));
}

void note_types(const Checkpoint& checkpoint, Model& model) {
  std::vector<std::string> names;
  const auto add = [&](std::string_view key, const std::string& name) {
    const std::string text =
        name.empty() ? fmt::format("a file with no {}", key) : fmt::format("{} {}", key, excerpt(name));
    if (std::ranges::count(names, text) == 0) names.push_back(text);
  };
  const Section& top = checkpoint.top;
  const bool nested = &checkpoint.text.object() != &top.object();
  if (nested && !top.checked()) add("model_type", top.type());
  if (!checkpoint.text.checked()) add("model_type", checkpoint.text.type());
  if (checkpoint.vision && !checkpoint.vision->checked())
    add("vision_config.model_type", checkpoint.vision->type());
  // Engines choose their code by this key, and a derived model may keep its base's type.
  for (const std::string& name : top.words("architectures")) {
    if (names.empty() && !is_checked_class(name)) add("architecture", name);
  }
  if (names.empty()) return;
  model.uncovered.push_back(
      fmt::format("{} is not covered: hotforge has not been checked on it, so the cases may be wrong; {}",
                  fmt::join(names, " with "), kRecord));
}

// Some classes have these with no key to say so.
void note_masks(const Checkpoint& checkpoint, Model& model) {
  const Section& keys = checkpoint.text;
  const auto note = [&](bool present, std::string_view what) {
    if (present) model.uncovered.push_back(fmt::format("{} is not covered; {}", what, kRecord));
  };
  note(keys.flag("alibi") || keys.type() == "bloom", "ALiBi");
  note(keys.flag("is_encoder_decoder") || checkpoint.top.flag("is_encoder_decoder"),
       "the encoder's attention");
  note(!keys.value("cross_attention_layers").is_null(), "cross attention");

  const Json& marked = keys.value("use_bidirectional_attention");
  const bool images = marked == "vision" || checkpoint.top.has_quirk("bidirectional_images");
  const bool encoder = keys.type().find("bert") != std::string::npos && !keys.flag("is_decoder");
  const bool causal = keys.flag("is_causal", true) && checkpoint.top.flag("is_causal", true);
  note(encoder || !causal || (!images && !marked.is_null() && marked != false),
       "the cases are causal, so bidirectional attention");
  note(images && checkpoint.vision, "in prompts with images, the bidirectional attention among image tokens");
}

}  // namespace

void note_unknowns(const Checkpoint& checkpoint, Model& model) {
  note_types(checkpoint, model);
  note_keys(checkpoint, model);
  note_masks(checkpoint, model);
}

}  // namespace hotforge::workload
