// No model is misread in silence.
#include <rapidcheck.h>

#include "tests/workload/models.h"

namespace hotforge::testing {
namespace {

using ::testing::AllOf;

TEST(UnknownModels, TypesAndClassesAreNamed) {
  const std::string sizes = R"("hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2)";
  const std::pair<std::string, const char*> files[] = {
      {sizes, "no model_type"},
      {sizes + R"(, "model_type": "llama9")", "model_type \"llama9\""},
      {R"("model_type": "novel_vl", "llm_config": {)" + kLlama + "}", "model_type \"novel_vl\""},
      {R"("model_type": "llava", "text_config": {"model_type": "novel", )" + sizes + "}",
       "model_type \"novel\""},
      {kLlama + R"(, "architectures": ["LlamaBidirectionalModel"])", "\"LlamaBidirectionalModel\""}};
  for (const auto& [keys, name] : files)
    EXPECT_THAT(model(keys).uncovered(), ElementsAre(AllOf(HasSubstr(name), HasSubstr("HOTFORGE_RECORD"))));
  EXPECT_THAT(model(kLlama + R"(, "architectures": ["LlamaForCausalLM"])").uncovered(), IsEmpty());
}

TEST(UnknownModels, KeysThatMayChangeAttentionAreNamed) {
  const Json keys =
      Json::parse(R"({"dual_chunk_attention_config": {"chunk_size": 8}, "audio_config": {"layers": 2},
    "local_span": 512, "kv_share_every": 2, "num_sink_tokens": 4, "causal": false, "global_head_dim": 64,
    "attention_chunk_size": 64, "Hidden_Size": 64, "Head_Dim": 64})");
  for (const auto& [key, value] : keys.items()) {
    const std::string entry = fmt::format(R"("{}": {})", key, value.dump());
    for (const std::string& file : {fmt::format("{}, {}", kLlama, entry),
                                    fmt::format(R"("model_type": "llava", "text_config": {{{}}})", entry)})
      EXPECT_THAT(model(file).uncovered(), ElementsAre(HasSubstr('"' + key + '"'))) << file;
  }
  EXPECT_THAT(
      model(R"("model_type": "llava", "text_config": {}, "vision_config": {"window_size": 14})").uncovered(),
      ElementsAre(HasSubstr("\"window_size\"")));
  EXPECT_THAT(model(kGemma4 + R"(, "per_layer_config": {"1": {"sparse_blocks": 4}})").uncovered(),
              ElementsAre(HasSubstr("\"sparse_blocks\"")));
  EXPECT_THAT(model(R"("model_type": "mistral", "use_sliding_window": false)").uncovered(),
              ElementsAre(HasSubstr("\"use_sliding_window\"")));
}

TEST(UnknownModels, KeysThatAreOffOrHarmlessAreNot) {
  EXPECT_THAT(
      model(kLlama + R"(, "audio_config": null, "sparse_attention": false, "pruned_heads": {}, "top_k": 50,
    "attention_bias": true, "attention_dropout": 0.1, "trained_by": "me", "image_token_index": 7)")
          .uncovered(),
      IsEmpty());
}

TEST(UnknownModels, APrintedWorkloadKeepsTheNames) {
  const Workload workload = model(kLlama + R"(, "local_span": 512)");
  ASSERT_EQ(workload.uncovered().size(), 1);
  Json file = Json::parse(workload.text());
  EXPECT_EQ(Workload::parse(file.dump()).uncovered(), workload.uncovered());
  file["uncovered"] = "all";
  EXPECT_THAT(refusal([&] { Workload::parse(file.dump()); }), HasSubstr("uncovered is \"all\""));
}

TEST(UnknownModels, AnyMixOfKeysIsRefusedOrGivesDistinctCases) {
  const Lines types{"llama",         "qwen2",       "qwen3_5_text", "gemma4_text",
                    "mimo_v2_flash", "llama4_text", "falcon",       "novel"};
  const Lines keys{"num_attention_heads",
                   "num_key_value_heads",
                   "head_dim",
                   "num_hidden_layers",
                   "layer_types",
                   "sliding_window",
                   "sliding_window_pattern",
                   "max_window_layers",
                   "hybrid_layer_pattern",
                   "attention_chunk_size",
                   "per_layer_config",
                   "swa_num_attention_heads",
                   "linear_key_head_dim",
                   "linear_conv_kernel_dim",
                   "rope_scaling",
                   "quantization_config",
                   "intermediate_size",
                   "vision_config",
                   "patch_size",
                   "image_size",
                   "architectures",
                   "mlp_only_layers"};
  const Json values =
      Json::parse(R"([null, true, 0, 1, 2, 16, 64, 4096, 16777216, -1, 0.5, "", "LLG", [], [0, 1], {},
    ["sliding_attention", "linear_attention"], {"0": {"head_dim": 32}}, {"factor": 1e9, "type": "linear"},
    {"quant_algo": "NVFP4", "kv_cache_scheme": 8}, {"quant_algo": "NVFP4", "ignore": ["*mlp*"]},
    {"kv_cache_scheme": {"type": "float", "num_bits": 8}, "quant_method": "modelopt"}])");
  const auto any_of = [](const auto& list) {
    return list[*rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, list.size()))];
  };
  EXPECT_TRUE(rc::check([&] {
    Json file{{"model_type", "llava"},
              {"text_config", {{"model_type", any_of(types)}}},
              {"vision_config", Json::object()}};
    for (int changes = 0; changes < 3; ++changes) {
      Json& part = file[any_of(Lines{"text_config", "text_config", "vision_config"})];
      part[any_of(keys)] = any_of(values);
    }
    const ModelOptions options{.tp = any_of(std::vector{1, 2}),
                               .max_batch = 2,
                               .max_tokens = 2,
                               .engine = any_of(Lines{"", "vllm", "sglang"})};
    Json cases = Json::array();
    RC_ASSERT(refusal([&] { cases = cases_of(Workload::parse(file.dump(), options)); }) !=
              "another kind of error");
    std::set<std::string> ids;
    for (const Json& item : cases) RC_ASSERT(ids.insert(item["id"].get<std::string>()).second);
  }));
}

}  // namespace
}  // namespace hotforge::testing
