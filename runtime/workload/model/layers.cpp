#include "runtime/workload/model/layers.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"

namespace hotforge::workload {
namespace {

constexpr int kMaxLayers = 4096;
// For a file that gives no count: enough for every pattern to show each kind of layer.
constexpr int kSomeLayers = 128;

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr const char* kChunked = "chunked_attention";
constexpr const char* kLinear = "linear_attention";

using Types = std::vector<std::string>;

// Every layer is `usual`, but for a full one at the end of each period.
Types periodic(int count, int period, const char* usual) {
  Types types;
  for (int i = 1; i <= count; ++i) types.emplace_back(period > 0 && i % period == 0 ? kFull : usual);
  return types;
}

// From a list in which 0 stands for a full layer.
Types marked(const std::vector<int>& marks, const char* usual) {
  Types types;
  for (const int mark : marks) types.emplace_back(mark == 0 ? kFull : usual);
  return types;
}

Types implied_types(const Checkpoint& checkpoint) {
  const Section& keys = checkpoint.text;
  const int given = keys.size(kLayerKeys, kMaxLayers);
  const int count = given > 0 ? given : kSomeLayers;
  if (const auto marks = keys.sizes("hybrid_layer_pattern"); !marks.empty()) return marked(marks, kSliding);
  if (const int period = keys.size({"full_attention_interval"})) return periodic(count, period, kLinear);
  // A string, such as "LLLG", spells out one period.
  const std::string letters = word_at(keys.object(), "sliding_window_pattern");
  const int period =
      letters.empty() ? keys.size({"sliding_window_pattern"}) : static_cast<int>(letters.size());
  if (period > 0) return periodic(count, period, kSliding);
  if (window_of(keys) > 0) {
    Types types = periodic(count, 0, kSliding);
    // Qwen's first layers have no window. --window is never left without a layer.
    const int most = checkpoint.options.window > 0 ? count - 1 : count;
    std::fill_n(types.begin(), std::min(keys.size({"max_window_layers"}), most), kFull);
    return types;
  }
  if (keys.size({"attention_chunk_size"}, kMaxContext) == 0) return periodic(count, 0, kFull);
  if (const auto marks = keys.sizes("no_rope_layers"); !marks.empty()) return marked(marks, kChunked);
  const int interval = keys.size({"no_rope_layer_interval"});
  return periodic(count, interval > 0 ? interval : 4, kChunked);
}

Types layer_types(const Checkpoint& checkpoint) {
  Types types = checkpoint.text.words("layer_types");
  if (types.empty()) types = implied_types(checkpoint);
  if (types.size() > kMaxLayers) refuse("there are {} layers; the limit is {}", types.size(), kMaxLayers);
  for (std::string& type : types) type = lower_case(type) == "attention" ? kFull : lower_case(type);
  if (checkpoint.text.has_quirk("last_layer_full")) types.back() = kFull;
  return types;
}

// transformers saves the keys in which a layer differs under its index, such as "05".
void apply_own_keys(const Section& text, std::vector<DecoderLayer>& layers) {
  const Json& own = text.value("per_layer_config");
  if (own.is_null()) return;
  if (!own.is_object()) refuse("per_layer_config is {}; use an object, keyed by layer", excerpt(own));
  std::set<std::size_t> seen;
  for (const auto& [key, keys] : own.items()) {
    const bool digits = !key.empty() && key.size() < 9 && key.find_first_not_of("0123456789") == key.npos;
    const std::size_t index = digits ? std::stoul(key) : layers.size();
    if (index >= layers.size() || !keys.is_object() || !seen.insert(index).second) {
      refuse("per_layer_config has {} for {}; give one object for each layer from 0 to {}", excerpt(keys),
             excerpt(key), layers.size() - 1);
    }
    layers[index].keys = text.with(keys);
  }
}

void replace_size(int& size, const Section& keys, std::string_view key) {
  if (const int given = keys.size({key})) size = given;
}

// Heads and depths, over all ranks.
Model::Layer read_sizes(const Section& keys, bool sliding) {
  Model::Layer layer{.heads = keys.required(kHeadKeys, "--heads"),
                     .kv_heads = keys.size(kKvHeadKeys),
                     .depth = keys.size({"head_dim"}),
                     .v_depth = keys.size({"v_head_dim"})};
  if (keys.flag("multi_query") && !keys.flag("new_decoder_architecture")) layer.kv_heads = 1;
  if (layer.kv_heads == 0) layer.kv_heads = layer.heads;
  if (layer.depth == 0) {
    const int hidden = keys.required(kHiddenKeys, "--hidden");
    if (hidden % layer.heads != 0)
      refuse("{} heads do not divide hidden_size {}; pass --depth", layer.heads, hidden);
    layer.depth = hidden / layer.heads;
  }
  if (sliding) {
    if (keys.has_quirk("window_doubles_kv_heads")) layer.kv_heads *= 2;
    replace_size(layer.heads, keys, "swa_num_attention_heads");
    replace_size(layer.kv_heads, keys, "swa_num_key_value_heads");
    replace_size(layer.depth, keys, "swa_head_dim");
    replace_size(layer.v_depth, keys, "swa_v_head_dim");
  } else if (!keys.mentions("per_layer_config")) {
    replace_size(layer.depth, keys, "global_head_dim");
    if (keys.flag("attention_k_eq_v", true)) replace_size(layer.kv_heads, keys, "num_global_key_value_heads");
  }
  if (layer.v_depth == 0) layer.v_depth = layer.depth;
  if (layer.heads % layer.kv_heads != 0)
    refuse("there are {} heads and {} KV heads; one must divide the other", layer.heads, layer.kv_heads);
  return layer;
}

Model::Layer read_attention(const Checkpoint& checkpoint, const Section& keys, const std::string& type) {
  const bool sliding = type == kSliding;
  Model::Layer layer = read_sizes(keys, sliding);
  layer.heads = checkpoint.share("heads", layer.heads);
  layer.kv_heads = checkpoint.options.tp % layer.kv_heads == 0
                       ? 1
                       : checkpoint.share("KV heads, or a multiple of them", layer.kv_heads);
  if (sliding) layer.window = window_of(keys);
  if (sliding && layer.window == 0 && !keys.mentions("sliding_window") &&
      keys.flag("use_sliding_window", true))
    refuse("the file gives no sliding_window; pass --window with the model's value");
  if (type == kChunked) layer.chunk = keys.size({"attention_chunk_size"}, kMaxContext);
  layer.softcap = keys.real("attn_logit_softcapping");
  layer.sinks = keys.flag(sliding ? "add_swa_attention_sink_bias" : "add_full_attention_sink_bias");
  return layer;
}

}  // namespace

int window_of(const Section& keys) {
  if (!keys.flag("use_sliding_window", true)) return 0;
  return keys.size({"sliding_window", "sliding_window_size"}, kMaxContext);
}

std::vector<DecoderLayer> read_layers(const Checkpoint& checkpoint, std::vector<std::string>& uncovered) {
  std::vector<DecoderLayer> layers;
  for (const std::string& type : layer_types(checkpoint)) layers.push_back({checkpoint.text, type, {}});
  apply_own_keys(checkpoint.text, layers);
  if (checkpoint.text.size({"kv_lora_rank"}) > 0) return layers;
  std::set<std::string> others;
  for (DecoderLayer& layer : layers) {
    if (layer.type == kFull || layer.type == kSliding || layer.type == kChunked) {
      layer.attention = read_attention(checkpoint, layer.keys, layer.type);
    } else if (layer.type != kLinear) {
      others.insert(layer.type);
    }
  }
  if (!others.empty()) uncovered.push_back(fmt::format("layers of type {} are not covered", excerpt(others)));
  return layers;
}

}  // namespace hotforge::workload
