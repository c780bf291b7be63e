// Attention in workload files.
#include <nlohmann/json.hpp>

#include "base/tensor.h"
#include "framework/functor_case.h"
#include "framework/model.h"
#include "ops/attention/operation.h"

namespace hotforge::attention {
namespace {

using Kind = Mask::Kind;

constexpr int kAnyInt = std::numeric_limits<int>::max();

Tensor placeholder(DType dtype) { return hotforge::without_memory(Tensor(nullptr, dtype, {1, 1, 1})); }

// The general form: {"kind": "window", "left": 127, "right": 0}, or {"kind": "both", "a": ..., "b": ...}.
Mask read_expression(const Json& object, int depth) {
  if (depth >= Mask::kMaxParts)
    refuse("mask is nested {} deep; the limit is {} parts", depth + 1, Mask::kMaxParts);
  CaseReader reader(object);
  if (!reader.has("kind")) refuse("a mask object has no kind; add one, such as \"kind\": \"causal\"");
  // In the order of Mask::Kind.
  const auto kind =
      static_cast<Kind>(reader.choice("kind", {"causal", "window", "chunked", "key_range", "tensor", "alibi",
                                               "custom", "both", "either", "spans"}));
  Mask::Node node{.kind = kind, .first = placeholder(DType::i32)};
  if (kind == Kind::window) {
    node.a = reader.integer("left", Mask::kUnlimited, kAnyInt, Mask::kUnlimited);
    node.b = reader.integer("right", Mask::kUnlimited, kAnyInt, Mask::kUnlimited);
  }
  if (kind == Kind::chunked) {
    node.a = reader.integer("size", 1, kAnyInt);
    if (!reader.flag("starts")) node.first = {};
  }
  if (kind == Kind::tensor) {
    node.first.dtype =
        reader.dtype("dtype", {DType::boolean, DType::bf16, DType::f16, DType::f32}, DType::boolean);
  }
  if (kind == Kind::custom) node.functor = read_functor(reader.value("functor"));
  Mask mask;
  if (kind == Kind::both || kind == Kind::either) {
    const Mask a = read_expression(reader.value("a"), depth + 1);
    const Mask b = read_expression(reader.value("b"), depth + 1);
    mask = kind == Kind::both ? a & b : a | b;
  } else {
    mask = mask_of(node);
  }
  reader.finish();
  return mask;
}

Json write_expression(const Mask& mask) {
  const auto leaf = [](const Mask::Node& node) -> Json {
    switch (node.kind) {
      case Kind::causal: return {{"kind", "causal"}};
      case Kind::window: return {{"kind", "window"}, {"left", node.a}, {"right", node.b}};
      case Kind::chunked:
        if (node.first) return {{"kind", "chunked"}, {"size", node.a}, {"starts", true}};
        return {{"kind", "chunked"}, {"size", node.a}};
      case Kind::key_range: return {{"kind", "key_range"}};
      case Kind::tensor: return {{"kind", "tensor"}, {"dtype", to_string(node.first.dtype)}};
      case Kind::spans: return {{"kind", "spans"}};
      case Kind::alibi: return {{"kind", "alibi"}};
      default: return {{"kind", "custom"}, {"functor", write_functor(node.functor)}};
    }
  };
  return fold<Json>(mask, "none", leaf, [](bool both, const Json& a, const Json& b) -> Json {
    return {{"kind", both ? "both" : "either"}, {"a", a}, {"b", b}};
  });
}

Mask read_mask(CaseReader& reader) {
  if (reader.has("mask") && reader.value("mask").is_object()) return read_expression(reader.value("mask"), 0);
  const int word = reader.choice("mask", {"none", "causal", "chunked", "chunked_causal"});
  const bool causal = word % 2 == 1;
  const bool chunked = word >= 2;
  if (!chunked && reader.has("chunk"))
    refuse("chunk is given, but mask is not chunked or chunked_causal; drop it");
  if (!causal && reader.has("window"))
    refuse("window is given, but mask is not causal or chunked_causal; drop it");
  const Mask chunks = chunked ? Mask::chunked(reader.integer("chunk", 1, kAnyInt)) : Mask();
  return causal ? chunks & Mask::window(reader.integer("window", 1, kAnyInt, 0) - 1, 0) : chunks;
}

void write_mask(const Mask& mask, Json& object) {
  const std::string text = mask_text(mask);
  const Reach reach = reach_of(mask);
  if (text == "none" || text == "causal" || text == "chunked" || text == "(chunked&causal)") {
    object["mask"] = text == "(chunked&causal)" ? "chunked_causal" : text;
    if (reach.chunk != 0) object["chunk"] = reach.chunk;
  } else if (text == "window" && reach.right == 0 && reach.span() != 0) {
    object["mask"] = "causal";
    object["window"] = reach.span();
  } else {
    object["mask"] = write_expression(mask);
  }
}

// As the vLLM plugin makes it.
Json image_mask(Model::Images images, int window) {
  const Json spans = {{"kind", "spans"}};
  if (window > 0 && images == Model::Images::whole)
    return {
        {"kind", "either"}, {"a", {{"kind", "window"}, {"left", window - 1}, {"right", 0}}}, {"b", spans}};
  const Json either = {{"kind", "either"}, {"a", {{"kind", "causal"}}}, {"b", spans}};
  return {{"kind", "both"}, {"a", either}, {"b", {{"kind", "window"}, {"left", window - 1}}}};
}

void add_layer(ModelCases& cases, const Model::Layer& layer, Json keys) {
  const Model& model = cases.model;
  const std::string name = layer.window > 0 ? "window" : layer.chunk > 0 ? "chunked" : "causal";
  const Json limits = {{"sequences", std::max(model.max_batch, model.max_pieces)}};
  cases.add_batches(cases.unique(name), keys,
                    model.layout == "dense" ? ModelCases::Steps::even : ModelCases::Steps::all, limits);
  if (model.images == Model::Images::causal) return;
  keys.erase("window");
  keys["mask"] = image_mask(model.images, layer.window);
  cases.add_batches(cases.unique(name + "-images"), keys, ModelCases::Steps::prefill, limits);
}

// New tokens see each other, and then each chunk of earlier keys. The results are merged by their LSEs.
void add_latent_prompts(ModelCases& cases, const Model::Latent& latent) {
  Json keys = {{"op", "attention"},
               {"dtype", cases.model.dtype},
               {"heads", latent.heads},
               {"depth", latent.prompt_depth},
               {"v_depth", latent.prompt_v_depth},
               {"layout", "ragged"},
               {"mask", "causal"}};
  cases.add_batches("latent-prompt", keys, ModelCases::Steps::prefill);
  keys.update({{"mask", "none"}, {"lse", true}});
  cases.add_batches("latent-context", keys, ModelCases::Steps::prefill);
}

}  // namespace

void read_case(CaseReader& reader, AttentionProblem& problem) {
  Variant& v = problem.variant;
  if (v.kv_dtype != v.dtype && !v.e4m3_kv())
    refuse("kv_dtype is \"{}\"; use one of {}, e4m3", to_string(v.kv_dtype), to_string(v.dtype));
  if (v.q_dtype != v.dtype && (v.q_dtype != DType::e4m3 || !v.e4m3_kv()))
    refuse("q_dtype is \"{}\"; use {}, or e4m3 beside a kv_dtype of e4m3", to_string(v.q_dtype),
           to_string(v.dtype));
  if (v.q_dtype == DType::e4m3) v.dtype = v.out_dtype == DType::f16 ? DType::f16 : DType::bf16;
  if (v.heads % v.kv_heads != 0)
    refuse("kv_heads is {}; use a divisor of heads, which is {}", v.kv_heads, v.heads);
  const auto whole = [](int columns, DType dtype) { return columns * size_of(dtype) % 16 == 0; };
  v.unaligned |=
      !whole(v.depth, v.kv_dtype) || !whole(v.value_depth, v.kv_dtype) || !whole(v.value_depth, v.out_dtype);
  v.page = read_page(reader, problem.operand == Operand::paged, kMaxLength, 16);

  problem.batch = read_batch(reader, kMaxBatch, kMaxLength);
  if (const int longest = problem.batch.longest(&BatchGroup::queries); longest > kMaxLength)
    refuse("batch has a sequence of {} tokens; the limit is {}", longest, kMaxLength);
  if (const std::int64_t rows = problem.batch.tokens() * v.heads; rows > kMaxRows)
    refuse("batch has {} query rows over all heads; the limit is {}", rows, kMaxRows);
  problem.softcap = static_cast<float>(reader.real("softcap", 0, 1e29, 0));
  v.softcap = problem.softcap != 0;
  if (v.batch_invariant && problem.partitions != 0)
    refuse("partitions is given, but batch_invariant fixes the cuts; drop one of them");
  problem.mask = without_memory(read_mask(reader));
  v.mask = mask_digest(problem.mask);
}

void write_case(const AttentionProblem& problem, Json& object) {
  if (problem.variant.page != 0) object["page"] = problem.variant.page;
  write_mask(problem.mask, object);
  if (problem.variant.softcap) object["softcap"] = problem.softcap;
  write_batch(problem.batch, object);
}

void add_cases(ModelCases& cases) {
  const Model& model = cases.model;
  for (const Model::Layer& layer : model.layers) {
    Json keys = {{"op", "attention"},          {"dtype", model.dtype}, {"heads", layer.heads},
                 {"kv_heads", layer.kv_heads}, {"depth", layer.depth}, {"v_depth", layer.v_depth},
                 {"layout", model.layout}};
    keys["mask"] = layer.chunk > 0 ? "chunked_causal" : "causal";
    if (model.layout == "paged") keys["page"] = layer.page;
    if (layer.window > 0) keys["window"] = layer.window;
    if (layer.chunk > 0) keys["chunk"] = layer.chunk;
    if (layer.sinks) keys["sink"] = true;
    if (layer.softcap > 0) keys["softcap"] = layer.softcap;
    if (!model.kv_dtype.empty()) keys["kv_dtype"] = model.kv_dtype;
    // Engines round the queries to the cache's e4m3. For deep heads, only some releases of vLLM do.
    const bool rounds = model.kv_dtype == "e4m3" && model.engine != ServingEngine::none;
    if (!rounds || layer.depth > 256) add_layer(cases, layer, keys);
    keys["q_dtype"] = "e4m3";
    // FlashAttention-3 then gives bf16, unless it is handed an output.
    if (model.engine == ServingEngine::sglang) keys["dtype"] = "bf16";
    if (rounds) add_layer(cases, layer, keys);
  }
  if (model.latent) add_latent_prompts(cases, *model.latent);
  if (const std::optional<Model::Tower>& tower = model.tower) {
    cases.add_images("vision", {{"op", "attention"},
                                {"dtype", model.dtype},
                                {"heads", tower->heads},
                                {"kv_heads", tower->kv_heads},
                                {"depth", tower->depth},
                                {"layout", "ragged"}});
  }
}

}  // namespace hotforge::attention
