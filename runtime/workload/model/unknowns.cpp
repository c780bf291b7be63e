// What in a config.json may make calls that the reader cannot describe.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

constexpr const char* kRecord = "record the engine with HOTFORGE_RECORD";

bool is_off(std::string_view name, const Json& value) {
  const bool on_by_default = name.find("causal") != name.npos;
  return value.empty() || (!on_by_default && (value == false || value == 0));
}

bool is_unknown(const Section& section, const std::string& key, const Json& value) {
  const std::string name = lower_case(key);
  if (is_off(name, value) || section.ignores(name) || is_listed_key("harmless", name)) return false;
  if (!section.checked() && is_listed_key("usual", key)) return false;
  // In other letters, a key would be passed over for its default.
  if (section.takes(name) || is_listed_key("common", name)) return name != key;
  return is_listed_key("suspect", fmt::format("_{}_", name));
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
  const bool images = images_of(checkpoint) != Model::Images::causal;
  const bool encoder = keys.type().find("bert") != std::string::npos && !keys.flag("is_decoder");
  const bool causal = keys.flag("is_causal", true) && checkpoint.top.flag("is_causal", true);
  note(encoder || !causal || (!images && !marked.is_null() && marked != false),
       "the cases are causal, so bidirectional attention");
  note(images && checkpoint.vision && lower_case(checkpoint.options.engine) != "vllm",
       "in prompts with images, the bidirectional attention among image tokens");
}

}  // namespace

void note_unknowns(const Checkpoint& checkpoint, Model& model) {
  note_types(checkpoint, model);
  note_keys(checkpoint, model);
  note_masks(checkpoint, model);
}

}  // namespace hotforge::workload
