#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "framework/case_reader.h"
#include "runtime/workload/model.h"

namespace hotforge::workload {
namespace {

constexpr int kMaxSize = 1 << 24;
constexpr int kMaxContext = 1 << 30;
constexpr int kUsualContext = 1 << 17;

using Keys = std::initializer_list<std::string_view>;

// From PyTorch's and the engines' names to hotforge's.
std::string dtype_name(const std::string& given) {
  std::string name = lower_case(given.substr(given.starts_with("torch.") ? 6 : 0));
  if (name == "bfloat16") return "bf16";
  if (name == "float16" || name == "half") return "fp16";
  if (name == "float32") return "fp32";
  if (name == "fp8" || name == "fp8_e4m3" || name == "float8_e4m3fn") return "e4m3";
  return name == "auto" ? "" : name;
}

void check_options(const ModelOptions& options) {
  const auto check = [](std::string_view flag, int value, int least, int most) {
    if (value < least || value > most) refuse("{} is {}; use {} to {}", flag, value, least, most);
  };
  check("--tp", options.tp, 1, 4096);
  check("--page", options.page, 1, 1 << 20);
  check("--max-batch", options.max_batch, 1, 1 << 20);
  check("--max-tokens", options.max_tokens, 1, kMaxSize);
  check("--max-context", options.max_context, 0, kMaxContext);
  check("--draft", options.draft, 0, 1023);
  check("--heads", options.heads, 0, kMaxSize);
  check("--kv-heads", options.kv_heads, 0, kMaxSize);
  check("--depth", options.depth, 0, kMaxSize);
  check("--hidden", options.hidden, 0, kMaxSize);
  check("--intermediate", options.intermediate, 0, kMaxSize);
  check("--window", options.window, 0, kMaxContext);

  const auto check_word = [](std::string_view flag, const std::string& word, Keys words) {
    if (!word.empty()) CaseReader(Json{{flag, word}}).choice(flag, words);
  };
  check_word("--layout", options.layout, {"paged", "continuous", "ragged", "dense"});
  check_word("--dtype", dtype_name(options.dtype), {"bf16", "fp16", "fp32"});
  check_word("--kv-dtype", dtype_name(options.kv_dtype), {"e4m3", "bf16", "fp16", "fp32"});
}

// The lower-case string at `key`; empty if there is none.
std::string word_at(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? lower_case(found->get<std::string>()) : "";
}

const Json& section(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_object() ? *found : object;
}

class ModelReader {
 public:
  ModelReader(const Json& config, const ModelOptions& options)
      : top_(config),
        text_(section(config, "text_config")),
        keys_(text_),
        options_(options),
        type_(word_at(text_.contains("model_type") ? text_ : top_, "model_type")) {}

  Model read(const Json& quantization) {
    read_dtype();
    model_.context = size({"max_position_embeddings", "n_positions"}, options_.max_context, kMaxContext);
    if (model_.context == 0) model_.context = kUsualContext;
    if (size({"kv_lora_rank"}) > 0) {
      model_.uncovered.emplace_back("latent attention (kv_lora_rank) is not covered");
    } else {
      read_heads();
      read_layers();
    }
    model_.index_heads = size({"index_n_heads"});
    if (model_.index_heads > 0) model_.index_depth = keys_.integer("index_head_dim", 1, kMaxSize);
    if (is_nvfp4(quantization)) read_matrices();
    if (model_.layers.empty() && model_.index_heads == 0 && model_.matrices.empty()) {
      model_.uncovered.emplace_back("the model uses nothing that hotforge has a kernel for");
      refuse("{}", fmt::join(model_.uncovered, "; "));
    }
    return model_;
  }

 private:
  // The flag's value if given, or else that of the first key present, or else 0.
  int size(Keys names, int given = 0, int most = kMaxSize) {
    if (given > 0) return given;
    for (const std::string_view name : names) {
      if (keys_.has(name)) return keys_.integer(name, 0, most);
    }
    return 0;
  }

  int required(Keys names, int given, std::string_view flag) {
    const int value = size(names, given);
    if (value == 0) refuse("the file gives no {}; pass {} with the model's value", *names.begin(), flag);
    return value;
  }

  int hidden() { return required({"hidden_size", "n_embd"}, options_.hidden, "--hidden"); }

  [[nodiscard]] int share(std::string_view what, std::int64_t whole) const {
    if (whole % options_.tp != 0) refuse("--tp is {}; use a divisor of the {} {}", options_.tp, whole, what);
    return static_cast<int>(std::min<std::int64_t>(whole / options_.tp, kMaxContext));
  }

  void read_dtype() {
    std::string name = dtype_name(options_.dtype);
    for (const Json* object : {&text_, &top_}) {
      for (const std::string_view key : {"torch_dtype", "dtype"}) {
        if (name.empty()) name = CaseReader(*object).text(key);
      }
    }
    name = dtype_name(name);
    if (name.empty()) name = "bf16";
    if (dtype_name(options_.dtype).empty() && name != "fp16" && name != "bf16") {
      model_.uncovered.push_back(
          fmt::format("the file's dtype is {}, but the cases are bf16; --dtype changes that", excerpt(name)));
      name = "bf16";
    }
    model_.dtype = name;
    model_.kv_dtype = dtype_name(options_.kv_dtype);
  }

  void read_heads() {
    const Keys head_keys = {"num_attention_heads", "n_head"};
    const Keys kv_keys = {"num_key_value_heads", "num_kv_heads"};
    const int heads = required(head_keys, options_.heads, "--heads");
    // Gemma's class has its own defaults, unrelated to the other sizes, and files that keep them omit them.
    const bool own_defaults = type_.starts_with("gemma");
    int kv_heads =
        own_defaults ? required(kv_keys, options_.kv_heads, "--kv-heads") : size(kv_keys, options_.kv_heads);
    if (options_.kv_heads == 0 && keys_.flag("multi_query") && !keys_.flag("new_decoder_architecture"))
      kv_heads = 1;
    if (kv_heads == 0) kv_heads = heads;
    if (heads % kv_heads != 0)
      refuse("there are {} heads and {} KV heads; one must divide the other", heads, kv_heads);

    model_.depth =
        own_defaults ? required({"head_dim"}, options_.depth, "--depth") : size({"head_dim"}, options_.depth);
    if (model_.depth == 0) {
      if (hidden() % heads != 0)
        refuse("{} heads do not divide hidden_size {}; pass --depth", heads, hidden());
      model_.depth = hidden() / heads;
    }
    model_.heads = share("heads", heads);
    model_.kv_heads = options_.tp % kv_heads == 0 ? 1 : share("KV heads, or a multiple of them", kv_heads);
    model_.softcap = keys_.real("attn_logit_softcapping", 0, 1e9, 0);
    model_.sinks = type_ == "gpt_oss";
    note_other_masks();
  }

  // Some classes have these with no key to say so.
  void note_other_masks() {
    if (keys_.flag("alibi") || type_ == "bloom")
      model_.uncovered.emplace_back("ALiBi is not covered; record it with HOTFORGE_RECORD");
    if (keys_.flag("is_encoder_decoder"))
      model_.uncovered.emplace_back("the encoder's attention is not covered");
    if (keys_.has("cross_attention_layers")) model_.uncovered.emplace_back("cross attention is not covered");
    const bool encoder = type_.find("bert") != std::string::npos && !keys_.flag("is_decoder");
    const bool marked =
        keys_.has("use_bidirectional_attention") && keys_.value("use_bidirectional_attention") != false;
    if (encoder || marked || !keys_.flag("is_causal", true)) {
      model_.uncovered.emplace_back(
          "bidirectional attention is not covered, as the cases are causal; record it with HOTFORGE_RECORD");
    }
  }

  std::set<std::string> layer_kinds(int window, int chunk) {
    std::set<std::string> kinds;
    if (keys_.has("layer_types")) {
      const Json& list = keys_.value("layer_types");
      if (!list.is_array() ||
          !std::all_of(list.begin(), list.end(), [](const Json& kind) { return kind.is_string(); })) {
        refuse("layer_types is {}; use a list of strings", excerpt(list));
      }
      for (const Json& kind : list) kinds.insert(lower_case(kind.get<std::string>()));
      if (!kinds.empty()) return kinds;
    }
    const bool alternates =
        keys_.has("sliding_window_pattern") || type_.starts_with("gemma2") || type_.starts_with("gemma3");
    if (window > 0 || alternates) kinds.insert("sliding_attention");
    if (chunk > 0) kinds.insert("chunked_attention");
    // Qwen's first `max_window_layers` layers have no window.
    if (window == 0 || alternates || size({"max_window_layers"}) > 0) kinds.insert("full_attention");
    return kinds;
  }

  void read_layers() {
    const bool allowed = options_.window > 0 || keys_.flag("use_sliding_window", true);
    const int window = allowed ? size({"sliding_window"}, options_.window, kMaxContext) : 0;
    const int chunk = size({"attention_chunk_size"}, 0, kMaxContext);
    std::set<std::string> kinds = layer_kinds(window, chunk);
    const bool sliding = kinds.erase("sliding_attention") > 0;
    const bool chunked = kinds.erase("chunked_attention") > 0;
    if (sliding && allowed && !text_.contains("sliding_window"))
      required({"sliding_window"}, window, "--window");
    if (kinds.erase("full_attention") + kinds.erase("attention") > 0 || (sliding && window == 0) ||
        (chunked && chunk == 0)) {
      model_.layers.push_back({});
    }
    if (sliding && window > 0) model_.layers.push_back({.window = window});
    if (chunked && chunk > 0) model_.layers.push_back({.chunk = chunk});
    kinds.erase("linear_attention");
    if (!kinds.empty())
      model_.uncovered.push_back(fmt::format("layers of type {} are not covered", excerpt(kinds)));
  }

  bool is_nvfp4(const Json& beside) {
    std::string other;
    for (const Json* holder :
         {&section(top_, "quantization_config"), &section(text_, "quantization_config"), &beside}) {
      const Json& settings = section(*holder, "quantization");
      if (word_at(settings, "quant_algo") == "nvfp4" || word_at(settings, "format") == "nvfp4-pack-quantized")
        return true;
      for (const std::string_view key : {"quant_algo", "quant_method"}) {
        if (other.empty()) other = word_at(settings, key);
      }
    }
    if (!other.empty()) {
      model_.uncovered.push_back(
          fmt::format("the weights are {}, not NVFP4, so no matrix product is covered", excerpt(other)));
    }
    return false;
  }

  void add_matrix(const std::string& name, std::int64_t n, std::int64_t k) {
    const auto same = [&](const Model::Matrix& matrix) { return matrix.n == n && matrix.k == k; };
    if (std::none_of(model_.matrices.begin(), model_.matrices.end(), same))
      model_.matrices.push_back({name, n, k});
  }

  void add_mlp(const std::string& prefix, std::int64_t width) {
    if (width == 0) return;
    const int part = share("columns of the MLP", width);
    add_matrix(prefix + "gate-up", std::int64_t{2} * part, hidden());
    add_matrix(prefix + "down", hidden(), part);
  }

  // Engines fuse q, k and v into one matrix, and gate with up.
  void read_matrices() {
    if (model_.heads > 0) {
      add_matrix("qkv", std::int64_t{model_.heads + 2 * model_.kv_heads} * model_.depth, hidden());
      add_matrix("o", hidden(), std::int64_t{model_.heads} * model_.depth);
    } else {
      model_.uncovered.emplace_back("the projections of latent attention are not covered");
    }
    const int expert = size({"moe_intermediate_size"});
    const bool some_dense = size({"first_k_dense_replace"}) > 0 || size({"decoder_sparse_step"}) > 1 ||
                            (keys_.has("mlp_only_layers") && !keys_.value("mlp_only_layers").empty());
    if (expert == 0 || some_dense)
      add_mlp("", required({"intermediate_size"}, options_.intermediate, "--intermediate"));
    if (size({"interleave_moe_layer_step"}) > 1) add_mlp("dense-", size({"intermediate_size_mlp"}));
    add_mlp("expert-", expert);
    add_mlp("shared-", std::max<std::int64_t>(size({"shared_expert_intermediate_size"}),
                                              std::int64_t{expert} * size({"n_shared_experts"})));
  }

  const Json& top_;
  // The language model's own keys.
  const Json& text_;
  CaseReader keys_;
  const ModelOptions& options_;
  std::string type_;
  Model model_;
};

}  // namespace

bool is_model_config(const Json& file) {
  const Keys marks = {"model_type", "architectures", "text_config", "num_attention_heads", "hidden_size"};
  return !file.contains("cases") &&
         std::any_of(marks.begin(), marks.end(), [&](std::string_view key) { return file.contains(key); });
}

Model read_model(const Json& config, const Json& quantization, const ModelOptions& options) {
  check_options(options);
  return ModelReader(config, options).read(quantization);
}

}  // namespace hotforge::workload
