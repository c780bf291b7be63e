#include "runtime/workload/model/checkpoint.h"

#include <algorithm>

#include "base/error.h"

namespace hotforge::workload {
namespace {

Json size_flags(const ModelOptions& options) {
  Json keys = Json::object();
  for (const auto& [key, value] : {std::pair{"num_attention_heads", options.heads},
                                   {"num_key_value_heads", options.kv_heads},
                                   {"head_dim", options.depth},
                                   {"hidden_size", options.hidden},
                                   {"intermediate_size", options.intermediate},
                                   {"sliding_window", options.window}}) {
    if (value > 0) keys[key] = value;
  }
  if (options.window > 0) keys["use_sliding_window"] = true;
  if (options.kv_heads > 0) keys["multi_query"] = false;
  return keys;
}

// Null if the file has no such part.
const Json* find_part(const Json& config, std::string_view key) {
  const auto found = config.find(key);
  if (found == config.end() || found->is_null()) return nullptr;
  if (!found->is_object()) refuse("{} is {}; use an object of keys", key, excerpt(*found));
  return &*found;
}

Section section_of(const Json& object, const Section& top, Part part) {
  std::string type = word_at(object, "model_type");
  if (type.empty()) type = top.type();
  return {object, type, find_type(part, type)};
}

Section top_of(const Json& config) {
  const std::string type = word_at(config, "model_type");
  return {config, type, find_type(Part::multimodal, type)};
}

Section text_of(const Section& top) {
  for (const std::string_view key : kTextKeys) {
    if (const Json* object = find_part(top.object(), key)) return section_of(*object, top, Part::text);
  }
  // Given no sizes at all, a multimodal class may pick others than its language model's defaults.
  if (top.checked() && top.size(kHeadKeys) == 0) return {top.object(), top.type(), nullptr};
  return section_of(top.object(), top, Part::text);
}

std::optional<Section> vision_of(const Section& top) {
  const Json* object = find_part(top.object(), "vision_config");
  return object == nullptr ? std::nullopt : std::optional(section_of(*object, top, Part::vision));
}

// Engines take the first of these that is there.
const Json& quantization_of(const Section& top, const Section& text, const Json& beside) {
  for (const Json* settings :
       {&object_at(top.object(), "quantization_config"), &object_at(text.object(), "quantization_config"),
        &object_at(top.object(), "compression_config"), &beside}) {
    if (!settings->is_object() || settings->empty()) continue;
    const Json& inner = object_at(*settings, "quantization");
    return inner.empty() ? *settings : inner;
  }
  return object_at(top.object(), "quantization_config");
}

}  // namespace

Checkpoint::Checkpoint(const Json& config, const Json& beside, const ModelOptions& options)
    : options(options),
      flags(size_flags(options)),
      top(top_of(config)),
      text(text_of(top).with(flags)),
      vision(vision_of(top)),
      quantization(quantization_of(top, text, beside)) {}

int Checkpoint::share(std::string_view what, std::int64_t whole) const {
  if (whole % options.tp != 0) refuse("--tp is {}; use a divisor of the {} {}", options.tp, whole, what);
  return static_cast<int>(std::min<std::int64_t>(whole / options.tp, kMaxContext));
}

}  // namespace hotforge::workload
