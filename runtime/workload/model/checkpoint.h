// What a model's files say, sorted into the parts that the readers in this folder take.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "framework/model.h"
#include "runtime/workload/model/section.h"

namespace hotforge::workload {

inline const Keys kHeadKeys = {"num_attention_heads", "n_head", "num_heads"};
inline const Keys kKvHeadKeys = {"num_key_value_heads", "num_kv_heads"};
inline const Keys kHiddenKeys = {"hidden_size", "n_embd"};
inline const Keys kLayerKeys = {"num_hidden_layers", "n_layer"};
inline const Keys kContextKeys = {"max_position_embeddings", "n_positions"};
/// Where a multimodal file keeps the language model's keys.
inline const Keys kTextKeys = {"text_config", "llm_config", "language_config"};

class Checkpoint {
 public:
  /// `beside` is the hf_quant_config.json beside the file, or null.
  Checkpoint(const Json& config, const Json& beside, const ModelOptions& options);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  /// One tensor-parallel rank's part of `whole`.
  [[nodiscard]] int share(std::string_view what, std::int64_t whole) const;

  const ModelOptions& options;
  /// The sizes that flags give, by their keys.
  const Json flags;
  const Section top;
  /// The language model's keys, under the flags. They are the top's if the file has no text_config.
  const Section text;
  const std::optional<Section> vision;
  /// How the weights and the KV cache are quantised; empty if they are not.
  const Json& quantization;
};

}  // namespace hotforge::workload
