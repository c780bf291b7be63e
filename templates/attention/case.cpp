// Attention in workload files.
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/tensor.h"
#include "templates/attention/problem.h"
#include "templates/functor_case.h"
#include "templates/key_bound.h"

namespace hotforge::attention {
namespace {

using Json = nlohmann::ordered_json;
using Kind = Mask::Kind;

constexpr std::array<std::string_view, 4> kOperands{"dense", "ragged", "continuous", "paged"};
constexpr int kAnyInt = std::numeric_limits<int>::max();

Tensor placeholder(DType dtype) { return without_memory(Tensor(nullptr, dtype, {1, 1, 1})); }

// The general form: {"kind": "window", "left": 127, "right": 0}, or {"kind": "both", "a": ..., "b": ...}.
Mask read_expression(const Json& object, int depth) {
  if (depth >= Mask::kMaxParts)
    refuse("mask is nested {} deep; the limit is {} parts", depth + 1, Mask::kMaxParts);
  CaseReader reader(object);
  if (!reader.has("kind")) refuse("a mask object has no kind; add one, such as \"kind\": \"causal\"");
  // In the order of Mask::Kind.
  const auto kind = static_cast<Kind>(reader.choice(
      "kind", {"causal", "window", "chunked", "key_range", "tensor", "alibi", "custom", "both", "either"}));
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

void check_batch(const std::vector<BatchGroup>& batch, int heads) {
  const Sizes sizes = sizes_of(batch);
  if (std::max(sizes.queries, sizes.keys) > kMaxLength) {
    refuse("batch has a sequence of {} tokens; the limit is {}", std::max(sizes.queries, sizes.keys),
           kMaxLength);
  }
  if (sizes.batch > kMaxBatch) refuse("batch has {} sequences; the limit is {}", sizes.batch, kMaxBatch);
  if (sizes.total_queries * heads > kMaxRows) {
    refuse("batch has {} query rows over all heads; the limit is {}", sizes.total_queries * heads, kMaxRows);
  }
}

}  // namespace

std::shared_ptr<const Problem> read_case(CaseReader& reader) {
  Variant v;
  v.dtype = reader.dtype("dtype", kFloats, DType::bf16);
  v.e4m3_kv = reader.dtype("kv_dtype", {v.dtype, DType::e4m3}, v.dtype) == DType::e4m3;
  v.out_dtype = reader.dtype("out_dtype", kFloats, v.dtype);
  v.heads = reader.integer("heads", 1, kMaxHeads);
  v.kv_heads = reader.integer("kv_heads", 1, v.heads, v.heads);
  if (v.heads % v.kv_heads != 0)
    refuse("kv_heads is {}; use a divisor of heads, which is {}", v.kv_heads, v.heads);
  v.depth = reader.integer("depth", 1, kMaxDepth);
  v.value_depth = reader.integer("v_depth", 1, kMaxDepth, v.depth);
  v.any_scale = reader.flag("any_scale");
  const auto whole = [](int columns, DType dtype) { return columns * size_of(dtype) % 16 == 0; };
  v.aligned = !reader.flag("unaligned") && whole(v.depth, v.kv_dtype()) &&
              whole(v.value_depth, v.kv_dtype()) && whole(v.value_depth, v.out_dtype);

  Scenario scenario;
  scenario.operand =
      static_cast<Operand>(reader.choice("layout", {kOperands[0], kOperands[1], kOperands[2], kOperands[3]}));
  if (scenario.operand == Operand::paged) {
    v.page = reader.integer("page", 1, kMaxLength, 16);
  } else if (reader.has("page")) {
    refuse("page is given, but layout is not paged; drop it, or add \"layout\": \"paged\"");
  }
  scenario.batch = reader.batch("batch");
  check_batch(scenario.batch, v.heads);
  scenario.max_keys = read_max_keys(reader, scenario.batch, kMaxLength);
  scenario.softcap = static_cast<float>(reader.real("softcap", 0, 1e29, 0));
  v.softcap = scenario.softcap != 0;
  scenario.sinks = reader.flag("sink");
  scenario.lse = reader.flag("lse");
  scenario.partitions = reader.integer("partitions", 0, kMaxPartitions, 0);
  v.batch_invariant = reader.flag("batch_invariant");
  if (v.batch_invariant && scenario.partitions != 0)
    refuse("partitions is given, but batch_invariant fixes the cuts; drop one of them");
  return std::make_shared<AttentionProblem>(v, read_mask(reader), std::move(scenario));
}

void AttentionProblem::write_case(Json& object) const {
  const Variant& v = variant_;
  object["dtype"] = to_string(v.dtype);
  if (v.e4m3_kv) object["kv_dtype"] = "e4m3";
  if (v.out_dtype != v.dtype) object["out_dtype"] = to_string(v.out_dtype);
  object["heads"] = v.heads;
  object["kv_heads"] = v.kv_heads;
  object["depth"] = v.depth;
  if (v.value_depth != v.depth) object["v_depth"] = v.value_depth;
  write_mask(mask_, object);
  object["layout"] = kOperands.at(static_cast<std::size_t>(scenario_.operand));
  if (v.page != 0) object["page"] = v.page;
  if (v.softcap) object["softcap"] = scenario_.softcap;
  if (v.any_scale) object["any_scale"] = true;
  if (!v.aligned) object["unaligned"] = true;
  if (scenario_.sinks) object["sink"] = true;
  if (scenario_.lse) object["lse"] = true;
  if (scenario_.partitions != 0) object["partitions"] = scenario_.partitions;
  if (v.batch_invariant) object["batch_invariant"] = true;
  if (scenario_.max_keys > longest_keys(scenario_.batch)) object["max_keys"] = scenario_.max_keys;
  object["batch"] = write_batch(scenario_.batch);
}

}  // namespace hotforge::attention
