// --engine. The expected values follow vLLM 0.26 and 0.36, and SGLang 1.0.1.
#include "tests/workload/models.h"

namespace hotforge::testing {
namespace {

const ModelOptions kVllm{.engine = "vllm"};
const ModelOptions kSglang{.engine = "sglang"};

Json first(const std::string& keys, const ModelOptions& options) { return cases_of(model(keys, options))[0]; }

TEST(Engines, HaveTheirOwnPagesAndLimits) {
  EXPECT_EQ(first(kLlama, kVllm)["limits"],
            Json::parse(R"({"keys": 131072, "sequences": 1024, "tokens": 8192})"));
  EXPECT_EQ(first(kLlama, kVllm)["page"], 16);
  EXPECT_EQ(first(kLlama, kSglang)["limits"]["sequences"], 4096);
  EXPECT_EQ(first(kLlama, kSglang)["page"], 1);
  EXPECT_EQ(first(kLlama, {.draft = 3, .engine = "sglang"})["limits"]["tokens"], 16384);
  const Json given = first(kLlama, {.page = 16, .max_batch = 256, .engine = "SGLang"});
  EXPECT_EQ(given["page"], 16);
  EXPECT_EQ(given["limits"]["sequences"], 256);
  EXPECT_THAT(refusal([] { model(kLlama, {.engine = "tgi"}); }),
              HasSubstr("--engine is \"tgi\"; use one of vllm"));
}

TEST(Engines, AppendNothingAndBoundDecodeStepsByTheContext) {
  for (const Json& item : cases_of(model(kLlama, {.draft = 2, .engine = "vllm"}))) {
    ASSERT_EQ(item["op"], "attention");
    EXPECT_EQ(item.value("max_keys", 0), item["batch"].back()[1] <= 3 ? 131072 : 0) << item;
  }
}

TEST(Engines, VllmPromisesConstantWeights) {
  const auto promises = [](const ModelOptions& options) {
    std::set<bool> found;
    for (const Json& item : cases_of(model(kLlama + kNvfp4, options))) {
      if (item["op"] == "fp4_gemv") found.insert(item.value("constant_weights", false));
    }
    return found;
  };
  EXPECT_THAT(promises(kVllm), ElementsAre(true));
  EXPECT_THAT(promises({}), ElementsAre(false));
}

TEST(Engines, VllmFitsARecurrentStateInAPage) {
  // The state is 32 x 128 x 128 x 4 + 8192 x 3 x 2 bytes, and a key 2 x 512 x 2: 1048 keys.
  const std::string qwen = R"("model_type": "qwen3_5_moe_text", "mamba_ssm_dtype": "float32")";
  EXPECT_EQ(first(qwen, kVllm)["page"], 1056);
  EXPECT_EQ(first(qwen, {.kv_dtype = "e4m3", .engine = "vllm"})["page"], 2096);
  EXPECT_EQ(first(qwen, {.tp = 4, .engine = "vllm"})["page"], 528);
  EXPECT_EQ(first(qwen, {.draft = 2, .engine = "vllm"})["page"], 1072);
  EXPECT_EQ(first(R"("model_type": "qwen3_next")", kVllm)["page"], 544);
  EXPECT_EQ(first(qwen, {.page = 32, .engine = "vllm"})["page"], 32);
  EXPECT_EQ(first(qwen, kSglang)["page"], 1);
  EXPECT_THAT(model(kLlama + R"(, "layer_types": ["linear_attention", "full_attention"])", kVllm).uncovered(),
              ElementsAre(HasSubstr("pass --page")));
}

TEST(Engines, VllmGivesEachKindOfLayerPagesOfEqualBytes) {
  const std::string gemma = kGemma4 + R"(, "attention_k_eq_v": true, "num_global_key_value_heads": 1)";
  EXPECT_THAT(each(model(gemma, kVllm), "/page"), ElementsAre(32, 16));
  EXPECT_THAT(each(model(gemma, {.tp = 4, .engine = "vllm"}), "/page"), ElementsAre(16, 32));
}

TEST(Engines, CutChunkedLayersIntoCausalSequences) {
  const Workload workload = model(R"("model_type": "llama4_text")", {.max_batch = 8, .engine = "vllm"});
  EXPECT_THAT(kinds(workload), ElementsAre("40/8x128 causal"));
  EXPECT_THAT(each(workload, "/limits/sequences"), ElementsAre(17));
}

TEST(Engines, DifferOnWindows) {
  EXPECT_THAT(kinds(model(R"("model_type": "mistral")", kVllm)), ElementsAre("32/8x128 causal window=4096"));
  EXPECT_THAT(kinds(model(R"("model_type": "mistral")", kSglang)), ElementsAre("32/8x128 causal"));
  const std::string qwen = R"("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 32)";
  EXPECT_THAT(kinds(model(qwen)), ElementsAre("32/32x128 causal"));
  EXPECT_THAT(kinds(model(qwen, kVllm)), ElementsAre("32/32x128 causal window=4096"));
}

TEST(Engines, ResolveTheCachesDtype) {
  const auto fp8 = [](const std::string& settings, const ModelOptions& options) {
    return first(kLlama + R"(, "quantization_config": {)" + settings + "}", options).contains("kv_dtype");
  };
  const std::string scheme =
      R"("kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": false, "strategy": )";
  const std::tuple<std::string, bool, bool> checkpoints[] = {
      {R"("quant_method": "modelopt", )" + scheme + "null}", true, true},
      {R"("quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"})", true, true},
      {R"("quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": null})", false, false},
      {R"("quant_method": "compressed-tensors", )" + scheme + R"("tensor"})", true, true},
      {R"("quant_method": "compressed-tensors", )" + scheme + R"("attn_head"})", true, false},
      {R"("quant_method": "fp8", "kv_cache_quant_algo": "FP8")", false, true}};
  for (const auto& [settings, vllm, sglang] : checkpoints) {
    EXPECT_EQ(fp8(settings, kVllm), vllm) << settings;
    EXPECT_EQ(fp8(settings, kSglang), sglang) << settings;
    EXPECT_FALSE(fp8(settings, {.kv_dtype = "bf16", .engine = "vllm"}) || fp8(settings, {})) << settings;
  }
  const std::string nvfp4 =
      kLlama + R"(, "quantization_config": {"quant_algo": "NVFP4", "kv_cache_quant_algo": )";
  EXPECT_THAT(model(nvfp4 + R"("FP8"})").uncovered(), ElementsAre(HasSubstr("pass --engine or --kv-dtype")));
  EXPECT_THAT(model(nvfp4 + R"("NVFP4"})", kVllm).uncovered(),
              ElementsAre(HasSubstr("\"NVFP4\" is not covered")));
}

TEST(Engines, RoundTheQueriesForAnE4m3Cache) {
  for (const char* engine : {"vllm", "sglang"}) {
    EXPECT_THAT(kinds(model(kLlama, {.kv_dtype = "e4m3", .engine = engine})),
                ElementsAre("32/8x128 causal kv_dtype=e4m3 q_dtype=e4m3"));
  }
  EXPECT_THAT(kinds(model(kLlama, {.kv_dtype = "e4m3"})), ElementsAre("32/8x128 causal kv_dtype=e4m3"));
  EXPECT_THAT(kinds(model(kGemma4, {.kv_dtype = "e4m3", .engine = "vllm"})),
              ElementsAre("8/4x512 causal kv_dtype=e4m3", "8/4x512 causal kv_dtype=e4m3 q_dtype=e4m3",
                          "8/4x256 causal window=64 kv_dtype=e4m3 q_dtype=e4m3"));
}

TEST(Engines, VllmLetsTheTokensOfAnImageSeeEachOther) {
  const std::string spans = R"({"kind": "spans"})";
  const std::string causal = R"({"kind": "either", "a": {"kind": "causal"}, "b": )" + spans + "}";
  const std::string window = R"({"kind": "window", "left": 63, "right": )";
  const std::string gemma3 =
      R"("model_type": "gemma3", "text_config": {"sliding_window": 64}, "vision_config": {})";
  EXPECT_THAT(each(model(gemma3, kVllm), "/mask"),
              ElementsAre("causal", Json::parse(causal), "causal",
                          Json::parse(R"({"kind": "either", "a": )" + window + R"(0}, "b": )" + spans + "}"),
                          "none"));
  EXPECT_THAT(model(gemma3, kVllm).uncovered(), IsEmpty());
  EXPECT_THAT(model(gemma3, kSglang).uncovered(), ElementsAre(HasSubstr("among image tokens")));
  EXPECT_EQ(each(model(kGemma4 + R"(, "use_bidirectional_attention": "vision")", kVllm), "/mask").back(),
            Json::parse(R"({"kind": "both", "a": )" + causal + R"(, "b": )" + window + "-1}}"));
}

TEST(Engines, NarrowFp32EachInItsOwnWay) {
  const std::string wide = R"("model_type": "gpt2", "torch_dtype": "float32")";
  EXPECT_EQ(first(wide, kVllm)["dtype"], "bf16");
  EXPECT_EQ(first(wide, kSglang)["dtype"], "fp16");
  EXPECT_EQ(first(R"("model_type": "gemma2", "dtype": "float16")", kVllm)["dtype"], "bf16");
  EXPECT_EQ(
      first(R"("model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"})", kSglang)["dtype"],
      "bf16");
}

TEST(Engines, StretchTheContextByRopeScaling) {
  const std::tuple<const char*, int, int> scalings[] = {
      {R"("type": "linear", "factor": 2)", 8192, 8192},
      {R"("rope_type": "llama3", "factor": 8)", 4096, 4096},
      {R"("rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096)", 16384, 4096},
      {R"("type": "longrope")", 1024, 4096}};
  for (const auto& [scaling, vllm, sglang] : scalings) {
    const std::string keys = fmt::format(
        R"("model_type": "phi3", "original_max_position_embeddings": 1024, "rope_scaling": {{{}}})", scaling);
    EXPECT_EQ(first(keys, kVllm)["limits"]["keys"], vllm) << scaling;
    EXPECT_EQ(first(keys, kSglang)["limits"]["keys"], sglang) << scaling;
  }
}

TEST(Engines, CallTheIndexerAsDeepGemmIsCalled) {
  const Workload workload =
      model(R"("model_type": "deepseek_v32", "max_position_embeddings": 8192)", kSglang);
  EXPECT_THAT(each(workload, "/mask"), ElementsAre("range", "range", nullptr));
  EXPECT_THAT(each(workload, "/page"), ElementsAre(nullptr, 64, nullptr));
  EXPECT_THAT(each(workload, "/max_keys"), ElementsAre(nullptr, 8192, 8192));
  EXPECT_THAT(each(workload, "/limits/sequences"), ElementsAre(1, 4096, nullptr));
  EXPECT_THAT(each(workload, "/limits/keys"), ElementsAre(40 * 8192, 8192, 8192));
}

}  // namespace
}  // namespace hotforge::testing
