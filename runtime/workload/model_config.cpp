#include <fmt/format.h>

#include <algorithm>

#include "runtime/workload/model.h"
#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

void check_sizes(const ModelOptions& options) {
  const auto check = [](std::string_view flag, int value, int least, int most) {
    if (value < least || value > most) refuse("{} is {}; use {} to {}", flag, value, least, most);
  };
  check("--tp", options.tp, 1, 4096);
  check("--page", options.page, 1, 1 << 20);
  check("--max-batch", options.max_batch, 1, 1 << 20);
  check("--max-tokens", options.max_tokens, 1, kMaxModelSize);
  check("--max-context", options.max_context, 0, kMaxContext);
  check("--draft", options.draft, 0, 1023);
  check("--heads", options.heads, 0, kMaxModelSize);
  check("--kv-heads", options.kv_heads, 0, kMaxModelSize);
  check("--depth", options.depth, 0, kMaxModelSize);
  check("--hidden", options.hidden, 0, kMaxModelSize);
  check("--intermediate", options.intermediate, 0, kMaxModelSize);
  check("--window", options.window, 0, kMaxContext);
}

void read_indexer(const Section& keys, Model& model) {
  model.index_heads = keys.size({"index_n_heads"});
  if (model.index_heads == 0) return;
  model.index_depth = keys.size({"index_head_dim"});
  if (model.index_depth == 0)
    refuse("index_n_heads is {}, but there is no index_head_dim; add it", model.index_heads);
  constexpr int kMaxTopK = 4096;
  const int top_k = keys.size({"index_topk"});
  if (top_k == 0 || top_k > kMaxTopK) {
    model.uncovered.push_back(
        fmt::format("the top-k of the indexer's scores is not covered, as index_topk is {}",
                    top_k == 0 ? "missing" : fmt::format("over {}", kMaxTopK)));
  } else {
    model.index_top_k = top_k;
  }
}

}  // namespace

bool is_model_config(const Json& file) {
  const Keys marks = {"model_type", "architectures", "text_config", "num_attention_heads", "hidden_size"};
  return !file.contains("cases") &&
         std::any_of(marks.begin(), marks.end(), [&](std::string_view key) { return file.contains(key); });
}

Model read_model(const Json& config, const Json& quantization, const ModelOptions& options) {
  check_sizes(options);
  const Checkpoint checkpoint(config, quantization, options);
  Model model;
  note_unknowns(checkpoint, model);
  read_serving(checkpoint, model);
  const std::vector<DecoderLayer> layers = read_layers(checkpoint, model.uncovered);
  read_calls(checkpoint, layers, model);
  read_latent(checkpoint, layers, model);
  read_tower(checkpoint, model);
  read_indexer(checkpoint.text, model);
  read_matrices(checkpoint, layers, model);
  if (model.layers.empty() && !model.latent && !model.tower && model.index_heads == 0 &&
      model.matrices.empty()) {
    model.uncovered.emplace_back("the model uses nothing that hotforge has a kernel for");
    refuse("{}", fmt::join(model.uncovered, "; "));
  }
  return model;
}

}  // namespace hotforge::workload
