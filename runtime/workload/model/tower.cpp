// A vision tower's attention.
#include "base/error.h"
#include "runtime/workload/json_file.h"
#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

// The patches in a square whose side, in pixels, is at `key`. Some classes give sizes as [height, width].
int patches_in(const Section& keys, std::string_view key) {
  const auto side = [&](std::string_view name, std::size_t axis) {
    if (!keys.value(name).is_array()) return keys.size({name});
    const std::vector<int> sides = keys.sizes(name);
    return sides.size() == 2 ? sides[axis] : 0;
  };
  std::int64_t patches = 1;
  for (const std::size_t axis : {0, 1}) {
    const int patch = side("patch_size", axis);
    patches *= patch == 0 ? 0 : side(key, axis) / patch;
  }
  if (patches < 1 || patches > 1 << 20) {
    refuse("{} is {} and patch_size is {}; use sizes in pixels that give 1 to 2^20 patches", key,
           excerpt(keys.value(key)), excerpt(keys.value("patch_size")));
  }
  return static_cast<int>(patches);
}

// Over all ranks.
Model::Tower read_sizes(const Section& keys) {
  Model::Tower tower{
      .heads = keys.size(kHeadKeys), .kv_heads = keys.size(kKvHeadKeys), .depth = keys.size({"head_dim"})};
  // Where a file has both, hidden_size is the width of the tower's output.
  const int embed = keys.size({"embed_dim"});
  const int width = embed > 0 ? embed : keys.size(kHiddenKeys);
  if (tower.heads == 0 || (tower.depth == 0 && (width == 0 || width % tower.heads != 0)))
    refuse("there are {} heads and hidden_size is {}; use heads that divide it", tower.heads, width);
  if (tower.depth == 0) tower.depth = width / tower.heads;
  if (tower.kv_heads == 0) tower.kv_heads = tower.heads;
  if (tower.heads % tower.kv_heads != 0)
    refuse("num_key_value_heads is {}; use a divisor of the {} heads", tower.kv_heads, tower.heads);
  if (keys.has_quirk("fixed_size"))
    tower.patches = patches_in(keys, "image_size") + (keys.has_quirk("class_token") ? 1 : 0);
  if (keys.takes("window_size")) tower.window_patches = patches_in(keys, "window_size");
  return tower;
}

}  // namespace

void read_tower(const Checkpoint& checkpoint, Model& model) {
  if (!checkpoint.vision || checkpoint.vision->has_quirk("no_attention")) return;
  Model::Tower tower;
  try {
    tower = within("vision_config", [&] { return read_sizes(*checkpoint.vision); });
  } catch (const Error&) {
    // A type that is named as not covered may spell its sizes in any way.
    if (checkpoint.vision->checked()) throw;
    return;
  }
  const int tp = checkpoint.options.tp;
  if (tower.kv_heads % tp == 0) {
    tower.heads /= tp;
    tower.kv_heads /= tp;
  } else if (model.engine != ServingEngine::vllm) {
    // vLLM then runs the whole tower on each rank.
    model.uncovered.push_back(
        fmt::format("--tp {} does not divide the vision tower's {} heads, so a split of it is not covered; "
                    "the cases have "
                    "it whole",
                    tp, tower.kv_heads));
  }
  model.tower = tower;
}

}  // namespace hotforge::workload
