// Models with latent attention.
#include "tests/workload/models.h"

namespace hotforge::testing {
namespace {

using ::testing::IsSupersetOf;
using ::testing::UnorderedElementsAre;

const std::string kV3 = R"("model_type": "deepseek_v3")";
const std::string kV32 = R"("model_type": "deepseek_v32")";

Lines latent_kinds(const Workload& workload) {
  Lines lines = kinds(workload);
  std::erase_if(lines, [](const std::string& line) { return !line.starts_with("latent"); });
  return lines;
}

TEST(LatentModels, DenseOnesHaveTheirPromptsToo) {
  const Workload workload = model(kV3, {.tp = 8});
  EXPECT_THAT(kinds(workload), UnorderedElementsAre("16/16x192 causal v_depth=128",
                                                    "16/16x192 none v_depth=128", "latent 16 v_depth=512"));
  EXPECT_THAT(workload.uncovered(), IsEmpty());
  EXPECT_THAT(kinds(model(R"("model_type": "glm4_moe_lite")")),
              UnorderedElementsAre("20/20x256 causal", "20/20x256 none", "latent 20 v_depth=512"));
  const Workload kimi = model(
      R"("model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"], "num_attention_heads": 64)");
  EXPECT_THAT(latent_kinds(kimi), ElementsAre("latent 64 v_depth=512"));
  EXPECT_THAT(kimi.uncovered(), IsEmpty());
}

TEST(LatentModels, DenseLimitsReachShortPromptsAndGraphsPassTheContext) {
  for (const Json& item : cases_of(model(kV3, {.max_context = 100000, .draft = 1, .engine = "vllm"}))) {
    if (item["op"] != "latent_attention") continue;
    EXPECT_EQ(item["max_keys"], 100000);
    EXPECT_LE(item["batch"][0][1], 2);
    EXPECT_EQ(item.value("/limits/tokens"_json_pointer, 8192), 8192);
  }
}

TEST(LatentModels, SparseOnesAddTheIndexerAndItsTopK) {
  EXPECT_THAT(kinds(model(kV32)),
              UnorderedElementsAre("128/128x192 causal v_depth=128", "128/128x192 none v_depth=128",
                                   "latent 128 v_depth=512 top_k=2048", "index 64x128 ragged",
                                   "index 64x128 paged", "top 2048"));
  EXPECT_THAT(model(kV32).uncovered(), IsEmpty());
  EXPECT_THAT(kinds(model(R"("model_type": "glm_moe_dsa")", {.tp = 8})),
              IsSupersetOf({"latent 8 v_depth=512 top_k=2048", "8/8x256 causal"}));
  EXPECT_THAT(model(kV32 + R"(, "index_topk": 5000)").uncovered(),
              ElementsAre(HasSubstr("index_topk is over 4096")));
}

TEST(LatentModels, CachesAndHeadsAreThoseOfTheEngine) {
  EXPECT_THAT(latent_kinds(model(kV3, {.kv_dtype = "e4m3"})),
              ElementsAre("latent 128 v_depth=512 kv_dtype=e4m3"));
  EXPECT_THAT(latent_kinds(model(kV32, {.tp = 8, .engine = "vllm"})),
              ElementsAre("latent 16 v_depth=512 top_k=2048", "latent 128 v_depth=512 top_k=2048"));
  EXPECT_THAT(latent_kinds(model(kV32, {.tp = 8, .kv_dtype = "e4m3", .engine = "vllm"})),
              ElementsAre("latent 16 v_depth=512 kv_dtype=e4m3_656 top_k=2048",
                          "latent 128 v_depth=512 kv_dtype=e4m3_656 top_k=2048"));
  EXPECT_THAT(
      latent_kinds(model(kV32, {.tp = 4, .kv_dtype = "e4m3", .engine = "vllm"})),
      ElementsAre("latent 32 v_depth=512 kv_dtype=e4m3_656 top_k=2048", "latent 32 v_depth=512 top_k=2048"));
}

TEST(LatentModels, WhatIsLeftIsNamed) {
  const auto only_prompts = [](const Workload& workload, const char* reason) {
    EXPECT_EQ(kinds(workload).size(), 2);
    EXPECT_THAT(latent_kinds(workload), IsEmpty());
    EXPECT_THAT(workload.uncovered(), ElementsAre(HasSubstr(reason)));
  };
  only_prompts(model(kV3, {.kv_dtype = "e4m3", .engine = "vllm"}), "e4m3 queries");
  only_prompts(model(kV3 + R"(, "kv_lora_rank": 384)"), "depth 384 + 64");
  only_prompts(model(kV3, {.kv_dtype = "fp16"}), "its cache is fp16");
  EXPECT_THAT(model(kV32, {.engine = "sglang"}).uncovered(), ElementsAre(HasSubstr("in SGLang")));
  EXPECT_THAT(refusal([] { model(kV3, {.dtype = "fp32"}); }), HasSubstr("not covered in fp32"));
  EXPECT_THAT(refusal([] { model(kV3 + R"(, "sliding_window": 128)"); }), HasSubstr("windows or chunks"));
  EXPECT_THAT(refusal([] { model(kLlama + R"(, "kv_lora_rank": 512)"); }), HasSubstr("no qk_nope_head_dim"));
}

}  // namespace
}  // namespace hotforge::testing
