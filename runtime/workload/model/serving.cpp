// Dtypes and limits. An engine's are those of its server on an H100, with no option set.
#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "runtime/workload/model/readers.h"

namespace hotforge::workload {
namespace {

constexpr int kUsualContext = 1 << 17;
constexpr int kVllmBatch = 1024;
// SGLang picks 2048 to 4096, by the memory that is left for the cache.
constexpr int kSglangBatch = 4096;

// From PyTorch's and the engines' names to hotforge's.
std::string dtype_name(const std::string& given) {
  std::string name = lower_case(given.substr(given.starts_with("torch.") ? 6 : 0));
  if (name == "bfloat16") return "bf16";
  if (name == "float16" || name == "half") return "fp16";
  if (name == "float32") return "fp32";
  if (name == "fp8" || name == "fp8_e4m3" || name == "float8_e4m3fn") return "e4m3";
  return name == "auto" ? "" : name;
}

// The flag's word, which may be empty.
std::string one_of(std::string_view flag, const std::string& word, Keys words) {
  if (!word.empty()) CaseReader(Json{{flag, word}}).choice(flag, words);
  return lower_case(word);
}

std::string file_dtype(const Checkpoint& checkpoint, Model& model) {
  std::string name;
  for (const Section* section : {&checkpoint.top, &checkpoint.text}) {
    for (const std::string_view key : {"dtype", "torch_dtype"}) {
      if (name.empty()) name = dtype_name(CaseReader(section->object()).text(key));
    }
  }
  const bool wide = name.empty() || name == "fp32";
  if (model.engine == ServingEngine::vllm && (wide || checkpoint.text.has_quirk("vllm_drops_fp16")))
    return "bf16";
  if (model.engine == ServingEngine::sglang) {
    if (word_at(checkpoint.quantization, "quant_method") == "mxfp4") return "bf16";
    if (wide) return checkpoint.top.type().starts_with("gemma") ? "bf16" : "fp16";
  }
  if (name == "fp16") return name;
  if (!name.empty() && name != "bf16") {
    model.uncovered.push_back(
        fmt::format("the file's dtype is {}, but the cases are bf16; --dtype changes that", excerpt(name)));
  }
  return "bf16";
}

// Whether the engine takes a checkpoint's word that its cache is FP8.
bool keeps_fp8_cache(ServingEngine engine, const Json& settings) {
  const std::string method = word_at(settings, "quant_method");
  const bool modelopt = method.starts_with("modelopt") || (method.empty() && settings.contains("quant_algo"));
  const Json& scheme = object_at(settings, "kv_cache_scheme");
  if (scheme.empty()) return modelopt || (engine == ServingEngine::sglang && method == "fp8");
  const auto is = [&](const char* key, bool value) { return scheme.contains(key) && scheme[key] == value; };
  if (modelopt) return engine == ServingEngine::sglang || is("dynamic", false);
  if (method != "compressed-tensors") return false;
  return engine == ServingEngine::vllm ||
         (word_at(scheme, "strategy") == "tensor" && !is("symmetric", false) && !is("dynamic", true));
}

std::string file_kv_dtype(const Checkpoint& checkpoint, Model& model) {
  const Json& settings = checkpoint.quantization;
  for (const char* key : {"kv_cache_scheme", "kv_cache_quant_algo"}) {
    const Json scheme = settings.value(key, Json());
    const std::string word = word_at(settings, key);
    if (scheme.is_null() || word == "none") continue;
    if (word != "fp8" && (word_at(scheme, "type") != "float" || scheme.value("num_bits", Json()) != 8)) {
      model.uncovered.push_back(
          fmt::format("a cache whose {} is {} is not covered; pass --kv-dtype", key, excerpt(scheme)));
    } else if (model.engine == ServingEngine::none) {
      model.uncovered.push_back(fmt::format(
          "the e4m3 cache that {} asks for is not covered, as the cases have {}; pass --engine or --kv-dtype",
          key, model.dtype));
    } else if (keeps_fp8_cache(model.engine, settings)) {
      return "e4m3";
    }
    break;
  }
  return "";
}

// Engines stretch the context by some kinds of RoPE scaling.
double scaled_context(ServingEngine engine, const Section& keys, int context) {
  const bool old_key = keys.value("rope_scaling").is_object();
  const Json& object = object_at(keys.object(), old_key ? "rope_scaling" : "rope_parameters");
  const Section rope(object, "", nullptr);
  const std::string type = word_at(object, object.contains("rope_type") ? "rope_type" : "type");
  if (type == "llama3" || keys.type().starts_with("gemma3")) return context;
  const double factor = std::max(rope.real("factor"), 1.0);
  const int original = rope.size({"original_max_position_embeddings"}, kMaxContext);
  const int trained = keys.size({"original_max_position_embeddings"}, kMaxContext);
  if (type == "longrope" || type == "su")
    return engine == ServingEngine::vllm && trained > 0 ? trained : context;
  if (engine == ServingEngine::sglang) return original > 0 ? context : context * factor;
  // Some releases of vLLM work YaRN's length out, and others take the file's.
  if (type == "yarn") return std::max<double>(context, original * factor);
  return context * factor;
}

int file_context(const Section& keys, ServingEngine engine) {
  const int context = keys.size(kContextKeys, kMaxContext);
  if (context == 0) return kUsualContext;
  if (engine != ServingEngine::none)
    return static_cast<int>(std::min<double>(scaled_context(engine, keys, context), kMaxContext));
  // A class's default is often below what its models are served with.
  const bool given = std::ranges::any_of(kContextKeys, [&](auto key) { return keys.object().contains(key); });
  return given ? context : std::max(context, kUsualContext);
}

}  // namespace

void read_serving(const Checkpoint& checkpoint, Model& model) {
  const ModelOptions& options = checkpoint.options;
  const std::string engine = one_of("--engine", options.engine, {"vllm", "sglang"});
  model.engine = engine.empty()     ? ServingEngine::none
                 : engine == "vllm" ? ServingEngine::vllm
                                    : ServingEngine::sglang;
  model.layout = one_of("--layout", options.layout, {"paged", "continuous", "ragged", "dense"});
  if (model.layout.empty()) model.layout = "paged";
  model.dtype = one_of("--dtype", dtype_name(options.dtype), {"bf16", "fp16", "fp32"});
  if (model.dtype.empty()) model.dtype = file_dtype(checkpoint, model);
  model.kv_dtype = one_of("--kv-dtype", dtype_name(options.kv_dtype), {"e4m3", "bf16", "fp16", "fp32"});
  if (model.kv_dtype.empty()) model.kv_dtype = file_kv_dtype(checkpoint, model);

  model.context = options.max_context > 0 ? options.max_context : file_context(checkpoint.text, model.engine);
  model.draft = options.draft;
  model.max_batch = options.max_batch;
  model.max_tokens = options.max_tokens;
  if (model.engine == ServingEngine::vllm) model.max_batch = options.max_batch.given_or(kVllmBatch);
  if (model.engine == ServingEngine::sglang) {
    model.max_batch = options.max_batch.given_or(kSglangBatch);
    // Its budget of tokens holds for prompts alone.
    const std::int64_t decoding = std::int64_t{model.max_batch} * (model.draft + 1);
    model.max_tokens = options.max_tokens.given_or(
        static_cast<int>(std::clamp<std::int64_t>(decoding, model.max_tokens, kMaxModelSize)));
  }
}

}  // namespace hotforge::workload
