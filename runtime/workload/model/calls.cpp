// From a model's layers to the attention calls that an engine makes for them.
#include <algorithm>
#include <cmath>

#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

constexpr int kVllmPage = 16;
constexpr int kSglangPage = 1;
constexpr int kMaxPage = 1 << 20;

int element_bytes(const std::string& dtype) { return dtype == "e4m3" ? 1 : dtype == "fp32" ? 4 : 2; }

std::int64_t bytes_per_key(const Model& model, const Model::Layer& layer) {
  return std::int64_t{layer.kv_heads} * (layer.depth + layer.v_depth) *
         element_bytes(model.kv_dtype.empty() ? model.dtype : model.kv_dtype);
}

// One sequence's state in a Gated DeltaNet layer on one rank: a convolution's window, and a matrix a head.
double recurrent_bytes(const Checkpoint& checkpoint, const Model& model) {
  const Section& keys = checkpoint.text;
  const auto size = [&](std::string_view key) -> double { return keys.size({key}); };
  const double key_depth = size("linear_key_head_dim");
  const double values = size("linear_num_value_heads") * size("linear_value_head_dim");
  const double channels = 2 * size("linear_num_key_heads") * key_depth + values;
  const double window = channels * (size("linear_conv_kernel_dim") - 1 + model.draft);
  const int bytes = element_bytes(model.dtype);
  const int state_bytes = keys.value("mamba_ssm_dtype") == "float32" ? 4 : bytes;
  return (window * bytes + values * key_depth * state_bytes) / checkpoint.options.tp;
}

// vLLM cuts one pool into blocks of equal bytes, so a layer with small keys fits more of them in a page. A
// block must also hold a sequence's recurrent state.
void set_vllm_pages(const Checkpoint& checkpoint, bool recurrent, Model& model) {
  std::int64_t widest = 1;
  for (const Model::Layer& layer : model.layers) widest = std::max(widest, bytes_per_key(model, layer));
  double page = kVllmPage;
  if (recurrent && checkpoint.text.takes("linear_conv_kernel_dim")) {
    page *=
        std::max(1.0, std::ceil(recurrent_bytes(checkpoint, model) / (page * static_cast<double>(widest))));
  } else if (recurrent) {
    model.uncovered.emplace_back(
        "the larger page that vLLM gives a model with recurrent layers is not covered; pass --page with the "
        "block size in its log");
  }
  // Layers that all keep the same keys share one page table, whatever their bytes.
  const bool alike = std::ranges::all_of(
      model.layers, [&](const Model::Layer& layer) { return layer.window == model.layers.front().window; });
  for (Model::Layer& layer : model.layers) {
    const std::int64_t own = bytes_per_key(model, layer);
    // Where the bytes do not divide, the block is padded.
    const std::int64_t ratio = !alike && widest % own == 0 ? widest / own : 1;
    layer.page = static_cast<int>(std::min<double>(page * static_cast<double>(ratio), kMaxPage));
  }
}

void add_call(Model& model, const Model::Layer& layer) {
  if (std::ranges::count(model.layers, layer) == 0) model.layers.push_back(layer);
}

}  // namespace

Model::Images images_of(const Checkpoint& checkpoint) {
  if (checkpoint.text.value("use_bidirectional_attention") == "vision") return Model::Images::within_window;
  return checkpoint.top.has_quirk("bidirectional_images") ? Model::Images::whole : Model::Images::causal;
}

void read_calls(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model) {
  const Section& keys = checkpoint.text;
  const auto count = [&](std::string_view type) {
    return std::ranges::count(layers, type, &DecoderLayer::type);
  };
  const bool all_full = count("full_attention") == std::ssize(layers);
  for (const DecoderLayer& each : layers) {
    if (!each.attention) continue;
    Model::Layer layer = *each.attention;
    if (model.engine == ServingEngine::sglang && keys.has_quirk("sglang_drops_window")) layer.window = 0;
    // Where layers are all alike, vLLM gives them the file's window.
    if (model.engine == ServingEngine::vllm && all_full) layer.window = window_of(keys);
    // Engines make each chunk of a sequence a causal sequence of its own.
    if (model.engine != ServingEngine::none && layer.chunk > 0) {
      model.max_pieces = std::min(2 * model.max_batch + model.max_tokens / layer.chunk, 1 << 20);
      layer.chunk = 0;
    }
    layer.page = checkpoint.options.page;
    if (model.engine == ServingEngine::sglang) layer.page = checkpoint.options.page.given_or(kSglangPage);
    add_call(model, layer);
  }
  if (model.engine == ServingEngine::vllm) model.images = images_of(checkpoint);
  std::ranges::stable_sort(model.layers, {},
                           [](const auto& layer) { return std::pair(layer.chunk, layer.window); });
  if (model.engine == ServingEngine::vllm && !checkpoint.options.page.given())
    set_vllm_pages(checkpoint, count("linear_attention") > 0, model);
}

}  // namespace hotforge::workload
