// The NVFP4 matrices of a checkpoint. Engines fuse q, k and v into one, and gate with up.
#include <algorithm>
#include <regex>
#include <set>

#include "base/error.h"
#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

// The modules that a checkpoint leaves unquantised: by name, by wildcards, or by "re:" and an expression.
class Exclusions {
 public:
  explicit Exclusions(const Json& settings) {
    const Section keys(settings, "", nullptr);
    for (const std::string_view key : {"ignore", "exclude_modules"}) {
      for (const std::string& entry : keys.words(key)) add(entry);
    }
  }

  [[nodiscard]] bool has(std::size_t layer, std::string_view module) const {
    const Keys roots = {"model", "model.language_model", "language_model.model"};
    return std::ranges::any_of(
        roots, [&](auto root) { return has(fmt::format("{}.layers.{}.{}", root, layer, module)); });
  }

 private:
  void add(const std::string& entry) {
    // An entry that is passed over only costs a few cases that no call needs.
    if (entry.size() > 256) return;
    if (entry.starts_with("re:")) {
      try {
        expressions_.emplace_back(entry.substr(3));
      } catch (const std::regex_error&) {
        // Python has forms that C++ lacks.
      }
    } else if (entry.find_first_of("*?[") != std::string::npos) {
      wildcards_.push_back(entry);
    } else {
      names_.insert(entry);
    }
  }

  [[nodiscard]] bool has(const std::string& name) const {
    const auto starts = [&](const std::regex& expression) {
      return std::regex_search(name, expression, std::regex_constants::match_continuous);
    };
    return names_.contains(name) || names_.contains(name.substr(0, name.rfind('.'))) ||
           std::ranges::any_of(wildcards_, [&](const auto& pattern) { return matches(pattern, name); }) ||
           std::ranges::any_of(expressions_, starts);
  }

  std::set<std::string> names_;
  std::vector<std::string> wildcards_;
  std::vector<std::regex> expressions_;
};

bool is_nvfp4(const Json& settings, Model& model) {
  const std::string algorithm = word_at(settings, "quant_algo");
  if (algorithm.ends_with("nvfp4") || word_at(settings, "format") == "nvfp4-pack-quantized") return true;
  const std::string other = algorithm.empty() ? word_at(settings, "quant_method") : algorithm;
  if (!other.empty()) {
    model.uncovered.push_back(
        fmt::format("the weights are {}, not NVFP4, so no matrix product is covered", excerpt(other)));
  }
  return false;
}

// Whether a layer of a model with experts has a plain MLP in their place.
bool is_dense(const Section& keys, int index) {
  const auto at = static_cast<std::size_t>(index);
  if (const auto types = keys.words("mlp_layer_types"); at < types.size()) return types[at] == "dense";
  if (keys.value("moe_layer_freq").is_array()) {
    if (const auto marks = keys.sizes("moe_layer_freq"); at < marks.size()) return marks[at] == 0;
  }
  const int step = keys.size({"decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"});
  return index < keys.size({"first_k_dense_replace", "moe_layer_start_index"}) ||
         (step > 1 && (index + 1) % step != 0) ||
         std::ranges::count(keys.sizes("mlp_only_layers"), index) > 0;
}

class MatrixReader {
 public:
  MatrixReader(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model)
      : checkpoint_(checkpoint), layers_(layers), model_(model), excluded_(checkpoint.quantization) {}

  void read() {
    for (index_ = 0; index_ < layers_.size(); ++index_) add_attention();
    for (index_ = 0; index_ < layers_.size(); ++index_) add_mlps();
    if (checkpoint_.text.size({"hidden_size_per_layer_input"}) > 0) missing_.insert("per-layer embeddings");
    for (const std::string& part : missing_)
      model_.uncovered.push_back(fmt::format("the projections of {} are not covered", part));
  }

 private:
  [[nodiscard]] const Section& keys() const { return layers_[index_].keys; }
  [[nodiscard]] int hidden() const { return keys().required(kHiddenKeys, "--hidden"); }

  void add(const std::string& name, const std::string& module, std::int64_t n, std::int64_t k) {
    const auto same = [&](const Model::Matrix& matrix) { return matrix.n == n && matrix.k == k; };
    if (std::ranges::none_of(model_.matrices, same) && !excluded_.has(index_, module))
      model_.matrices.push_back({name, n, k});
  }

  void add_attention() {
    if (const std::optional<Model::Layer>& layer = layers_[index_].attention) {
      // The gate on the output comes from the same product as the queries.
      const std::int64_t queries = std::int64_t{layer->heads} * (keys().flag("attn_output_gate") ? 2 : 1);
      add("qkv", "self_attn.q_proj",
          queries * layer->depth + std::int64_t{layer->kv_heads} * (layer->depth + layer->v_depth), hidden());
      add("o", "self_attn.o_proj", hidden(), std::int64_t{layer->heads} * layer->v_depth);
    } else if (layers_[index_].type == "linear_attention") {
      if (!excluded_.has(index_, "linear_attn.out_proj") || !excluded_.has(index_, "linear_attn.in_proj_qkv"))
        missing_.insert("linear attention");
    } else if (keys().size({"kv_lora_rank"}) > 0 && !excluded_.has(index_, "self_attn.o_proj")) {
      missing_.insert("latent attention");
    }
  }

  void add_mlp(const std::string& prefix, const std::string& module, std::int64_t width) {
    if (width == 0) return;
    const std::int64_t part = checkpoint_.share("columns of the MLP", width);
    const bool gated = !keys().has_quirk("plain_mlp");
    add(prefix + (gated ? "gate-up" : "up"), module + ".up_proj", gated ? 2 * part : part, hidden());
    add(prefix + "down", module + ".down_proj", hidden(), part);
  }

  [[nodiscard]] std::int64_t dense_width() const {
    if (keys().value("intermediate_size").is_array()) {
      if (const auto widths = keys().sizes("intermediate_size"); index_ < widths.size())
        return widths[index_];
    }
    const Keys names = {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"};
    if (keys().has_quirk("plain_mlp") && keys().size(names) == 0) return std::int64_t{4} * hidden();
    // Layers that read another's keys may spend what they save on the MLP.
    const bool wide =
        keys().flag("use_double_wide_mlp") &&
        index_ + static_cast<std::size_t>(keys().size({"num_kv_shared_layers"})) >= layers_.size();
    return std::int64_t{wide ? 2 : 1} * keys().required(names, "--intermediate");
  }

  void add_mlps() {
    const bool dense = is_dense(keys(), static_cast<int>(index_));
    if (const int width = keys().size({"intermediate_size_mlp"})) {
      // Llama 4's intermediate_size is that of its experts, routed and shared alike.
      if (dense) return add_mlp("dense-", "feed_forward", width);
      add_mlp("", "feed_forward.experts.0", dense_width());
      return add_mlp("", "feed_forward.shared_expert", dense_width());
    }
    const int expert = keys().flag("enable_moe_block", true) ? keys().size({"moe_intermediate_size"}) : 0;
    if (expert == 0 || dense || keys().flag("enable_moe_block")) add_mlp("", "mlp", dense_width());
    if (expert == 0 || dense) return;
    add_mlp("expert-", "mlp.experts.0", expert);
    add_mlp("shared-", "mlp.shared_expert", keys().size({"shared_expert_intermediate_size"}));
    add_mlp("shared-", "mlp.shared_experts",
            std::int64_t{expert} * keys().size({"n_shared_experts", "moe_num_shared_experts"}));
  }

  const Checkpoint& checkpoint_;
  const std::vector<DecoderLayer>& layers_;
  Model& model_;
  const Exclusions excluded_;
  std::size_t index_ = 0;
  std::set<std::string> missing_;
};

}  // namespace

void read_matrices(const Checkpoint& checkpoint, const std::vector<DecoderLayer>& layers, Model& model) {
  if (is_nvfp4(checkpoint.quantization, model)) MatrixReader(checkpoint, layers, model).read();
}

}  // namespace hotforge::workload
