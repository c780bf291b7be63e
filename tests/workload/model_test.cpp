// Each config holds only the keys that bear on the workload.
#include "tests/workload/models.h"

namespace hotforge::testing {
namespace {

TEST(Models, Llama) {
  const Workload workload = model(kLlama);
  EXPECT_THAT(kinds(workload), ElementsAre("32/8x128 causal"));
  EXPECT_THAT(workload.uncovered(), IsEmpty());
  const Json first = cases_of(workload)[0];
  EXPECT_EQ(first["limits"], Json::parse(R"({"keys": 131072, "sequences": 256, "tokens": 8192})"));
  EXPECT_EQ(first["dtype"], "bf16");
  EXPECT_EQ(first["page"], 16);
}

TEST(Models, WindowsThatAreOff) {
  EXPECT_THAT(kinds(model(kLlama + R"(, "sliding_window": null)")), ElementsAre("32/8x128 causal"));
  EXPECT_THAT(
      kinds(model(
          R"("model_type": "qwen2", "hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4,
                             "sliding_window": 131072, "use_sliding_window": false, "max_window_layers": 28)")),
      ElementsAre("28/4x128 causal"));
}

TEST(Models, WindowedLayers) {
  EXPECT_THAT(kinds(model(kLlama + R"(, "sliding_window": 4096)")),
              ElementsAre("32/8x128 causal window=4096"));
  EXPECT_THAT(
      kinds(model(
          R"("model_type": "gemma3_text", "hidden_size": 1152, "head_dim": 256, "num_attention_heads": 4,
                             "num_key_value_heads": 1, "sliding_window": 512, "sliding_window_pattern": 6, "attn_logit_softcapping": null)")),
      ElementsAre("4/1x256 causal", "4/1x256 causal window=512"));
  EXPECT_THAT(
      kinds(model(
          R"("model_type": "gemma2", "head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 8,
                             "sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0)")),
      ElementsAre("16/8x256 causal softcap=50.0", "16/8x256 causal window=4096 softcap=50.0"));
}

TEST(Models, GptOssHasSinksAndNoNvfp4) {
  const Workload workload =
      model(R"("model_type": "gpt_oss", "hidden_size": 2880, "head_dim": 64, "num_attention_heads": 64,
    "num_key_value_heads": 8, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"],
    "quantization_config": {"quant_method": "mxfp4"})");
  EXPECT_THAT(kinds(workload),
              ElementsAre("64/8x64 causal sink=true", "64/8x64 causal window=128 sink=true"));
  EXPECT_THAT(workload.uncovered(), ElementsAre(HasSubstr("mxfp4")));
}

TEST(Models, Llama4KeepsItsSizesUnderTextConfig) {
  EXPECT_THAT(
      kinds(
          model(R"("model_type": "llama4", "vision_config": {"num_attention_heads": 16, "hidden_size": 1408},
    "text_config": {"model_type": "llama4_text", "head_dim": 128, "num_attention_heads": 40, "num_key_value_heads": 8,
                    "attention_chunk_size": 8192, "max_position_embeddings": 10485760.0})")),
      ElementsAre("40/8x128 causal", "40/8x128 chunked_causal chunk=8192", "16/16x88 none"));
}

TEST(Models, LinearLayersNeedNoKernelAndUnknownOnesAreNamed) {
  const Workload workload =
      model(kLlama + R"(, "layer_types": ["linear_attention", "full_attention", "sparse_attention"],
                                                "time_step_limit": [NaN, Infinity])");
  EXPECT_THAT(kinds(workload), ElementsAre("32/8x128 causal"));
  EXPECT_THAT(workload.uncovered(), ElementsAre(HasSubstr("[\"sparse_attention\"]")));
}

TEST(Models, AttentionThatIsNotPlainCausalIsNamed) {
  const std::string sizes = R"("hidden_size": 384, "num_attention_heads": 12, )";
  const std::pair<const char*, const char*> models[] = {
      {R"("model_type": "xlm-roberta")", "bidirectional"},
      {R"("is_causal": false)", "bidirectional"},
      {R"("use_bidirectional_attention": true)", "bidirectional"},
      {R"("cross_attention_layers": [3])", "cross attention"},
      {R"("model_type": "bloom")", "ALiBi"}};
  for (const auto& [keys, gap] : models)
    EXPECT_THAT(model(sizes + keys).uncovered(), Contains(HasSubstr(gap)));
  EXPECT_THAT(
      model(sizes + R"("model_type": "bert", "is_decoder": true, "use_bidirectional_attention": false)")
          .uncovered(),
      ElementsAre(HasSubstr("has not been checked")));
}

TEST(Models, TensorParallelism) {
  EXPECT_THAT(kinds(model(kQwen3)), ElementsAre("64/4x128 causal"));
  EXPECT_THAT(kinds(model(kQwen3, {.tp = 2})), ElementsAre("32/2x128 causal"));
  EXPECT_THAT(kinds(model(kQwen3, {.tp = 8})), ElementsAre("8/1x128 causal"));
  EXPECT_THAT(refusal([] { model(kQwen3, {.tp = 3}); }), HasSubstr("--tp is 3"));
  EXPECT_THAT(refusal([] { model(kQwen3, {.tp = 0}); }), HasSubstr("--tp is 0"));
}

TEST(Models, Nvfp4Matrices) {
  const Lines llama{"32/8x128 causal", "gemv 6144x4096", "gemv 4096x4096", "gemv 28672x4096",
                    "gemv 4096x14336"};
  EXPECT_EQ(kinds(model(kLlama + kNvfp4)), llama);
  EXPECT_EQ(kinds(model(kLlama + R"(, "quantization_config": {"format": "nvfp4-pack-quantized"})")), llama);
  const TemporaryFolder folder;
  write_file(folder / "config.json", "{" + kLlama + "}");
  write_file(folder / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4"}})");
  EXPECT_EQ(kinds(Workload::read(folder.path())), llama);
  EXPECT_EQ(kinds(Workload::read(folder / "config.json")), llama);

  EXPECT_THAT(
      kinds(model(kQwen3 + kNvfp4, {.tp = 8})),
      ElementsAre("8/1x128 causal", "gemv 1280x4096", "gemv 4096x1024", "gemv 384x4096", "gemv 4096x192"));
}

TEST(Models, Nvfp4LeavesOutTheModulesThatTheCheckpointDoes) {
  const auto ignoring = [](const std::string& list) {
    return kinds(model(
        kLlama + R"(, "num_hidden_layers": 2, "quantization_config": {"quant_algo": "NVFP4", "ignore": )" +
        list + "}"));
  };
  for (const char* list : {R"(["*.self_attn*"])", R"(["re:.*attn[.][qkvo]_proj$"])",
                           R"(["model.layers.0.self_attn", "model.language_model.layers.1.self_attn*"])"})
    EXPECT_THAT(ignoring(list), ElementsAre("32/8x128 causal", "gemv 28672x4096", "gemv 4096x14336")) << list;
  for (const char* list :
       {R"(["model.layers.0.*"])", R"(["re:.*mlp.gate$", "model.layers.1.mlp.gate"])", R"(["re:("])"})
    EXPECT_EQ(ignoring(list).size(), 5) << list;
  EXPECT_THAT(refusal([&] { ignoring("[3]"); }), HasSubstr("ignore holds 3"));
}

TEST(Models, Nvfp4MatricesFollowTheLayers) {
  const std::string sizes = R"(, "hidden_size": 1024, "intermediate_size": 3072)" + kNvfp4;
  EXPECT_THAT(kinds(model(kGemma4 + sizes + R"(, "enable_moe_block": true, "moe_intermediate_size": 256)")),
              ElementsAre("8/4x512 causal", "8/4x256 causal window=64", "gemv 4096x1024", "gemv 1024x2048",
                          "gemv 8192x1024", "gemv 1024x4096", "gemv 6144x1024", "gemv 1024x3072",
                          "gemv 512x1024", "gemv 1024x256"));
  const Workload gated = model(R"("model_type": "qwen3_5_text")" + sizes);
  EXPECT_THAT(kinds(gated), Contains("gemv 10240x1024"));
  EXPECT_THAT(gated.uncovered(), ElementsAre(HasSubstr("projections of linear attention")));
  EXPECT_THAT(kinds(model(R"("model_type": "gpt2")" + kNvfp4)), Contains("gemv 3072x768"));
}

TEST(Models, Gemma4HasDeeperFullLayers) {
  const Lines expected{"8/2x384 causal", "8/4x256 causal window=64"};
  const std::string global = R"(, "global_head_dim": 384, "num_global_key_value_heads": 2)";
  EXPECT_EQ(kinds(model(kGemma4 + global + R"(, "attention_k_eq_v": true)")), expected);
  EXPECT_EQ(kinds(model(kGemma4 + global)).front(), "8/4x384 causal");
  const Workload saved =
      model(kGemma4 + R"(, "per_layer_config": {"01": {"head_dim": 384, "num_key_value_heads": 2}})");
  EXPECT_EQ(kinds(saved), expected);
  EXPECT_EQ(saved.only({"append"}).size(), 2);
  EXPECT_THAT(refusal([] { model(kGemma4 + R"(, "per_layer_config": {"2": {}})"); }),
              HasSubstr("from 0 to 1"));
}

TEST(Models, MiMoHasItsOwnHeadsAndSinksInWindows) {
  const Workload workload =
      model(R"("model_type": "mimo_v2_flash", "num_attention_heads": 32, "num_key_value_heads": 2,
    "swa_num_key_value_heads": 16, "hybrid_layer_pattern": [0, 1], "attention_chunk_size": 128)");
  EXPECT_THAT(kinds(workload), ElementsAre("32/2x192 causal v_depth=128",
                                           "32/16x192 causal v_depth=128 window=128 sink=true"));
  EXPECT_THAT(workload.uncovered(), IsEmpty());
}

TEST(Models, VisionTowers) {
  const std::string qwen = R"("model_type": "qwen2_vl", "hidden_size": 1024, "num_attention_heads": 8,
    "vision_config": {"embed_dim": 960, "hidden_size": 1024, "num_heads": 12})";
  EXPECT_THAT(kinds(model(qwen, {.tp = 2, .kv_dtype = "e4m3"})),
              ElementsAre("4/4x128 causal kv_dtype=e4m3", "6/6x80 none"));
  EXPECT_THAT(each(model(qwen), "/layout"), ElementsAre("paged", "ragged"));
  EXPECT_THAT(model(qwen, {.tp = 8}).uncovered(), ElementsAre(HasSubstr("vision tower's 12 heads")));
  EXPECT_THAT(model(qwen, {.tp = 8, .engine = "vllm"}).uncovered(), IsEmpty());

  const auto with_tower = [](const std::string& type, const std::string& keys) {
    return model(
        fmt::format(R"("model_type": "{}", "text_config": {{}}, "vision_config": {{{}}})", type, keys));
  };
  EXPECT_EQ(each(with_tower("llava", R"("image_size": 336, "patch_size": 14)"), "/id").back(),
            "vision/1x577x577");
  EXPECT_EQ(each(with_tower("qwen2_5_vl", ""), "/id").back(), "vision/64x64x64");
  EXPECT_THAT(with_tower("gemma3", "").uncovered(), ElementsAre(HasSubstr("among image tokens")));
  EXPECT_THAT(with_tower("llava", R"("model_type": "swin", "num_heads": [3, 6])").uncovered(),
              ElementsAre(HasSubstr("vision_config.model_type \"swin\"")));
  EXPECT_THAT(refusal([&] { with_tower("llava", R"("patch_size": 0)"); }),
              HasSubstr("vision_config: image_size"));
}

TEST(Models, SizesComeFromTheFlagOrTheFileOrTheClass) {
  const std::string gemma =
      R"("model_type": "gemma3", "text_config": {"hidden_size": 2560, "sliding_window": 1024})";
  EXPECT_THAT(kinds(model(gemma)), ElementsAre("8/4x256 causal", "8/4x256 causal window=1024"));
  EXPECT_THAT(kinds(model(gemma, {.heads = 6, .kv_heads = 3, .depth = 64, .window = 9})),
              ElementsAre("6/3x64 causal", "6/3x64 causal window=9"));
  EXPECT_THAT(kinds(model(R"("model_type": "gpt2", "num_attention_heads": 6)")),
              ElementsAre("6/6x128 causal"));
  EXPECT_THAT(refusal([] { model(R"("model_type": "novel")"); }), HasSubstr("--heads"));
  EXPECT_THAT(refusal([] { model(R"("model_type": "mistral3")"); }), HasSubstr("--heads"));
  EXPECT_THAT(kinds(model(R"("hidden_size": 768, "num_attention_heads": 12, "head_dim": null)")),
              ElementsAre("12/12x64 causal"));
}

TEST(Models, Dtypes) {
  const std::string sizes = R"("hidden_size": 768, "num_attention_heads": 12)";
  EXPECT_EQ(cases_of(model(sizes))[0]["dtype"], "bf16");
  EXPECT_EQ(cases_of(model(sizes + R"(, "dtype": "float16")"))[0]["dtype"], "fp16");
  EXPECT_EQ(cases_of(model(kLlama, {.dtype = "fp16"}))[0]["dtype"], "fp16");
  EXPECT_THAT(model(sizes + R"(, "torch_dtype": "float32")").uncovered(), Contains(HasSubstr("fp32")));
  EXPECT_THAT(kinds(model(kLlama, {.kv_dtype = "e4m3"})), ElementsAre("32/8x128 causal kv_dtype=e4m3"));
  EXPECT_THAT(refusal([] { model(kLlama, {.kv_dtype = "int4"}); }), HasSubstr("--kv-dtype is \"int4\""));
  EXPECT_THAT(refusal([] { model(kLlama, {.layout = "flat"}); }), HasSubstr("--layout is \"flat\""));
}

TEST(Models, CasesKeepToTheServingLimits) {
  for (const int most : {1, 7, 300}) {
    const Json cases = cases_of(
        model(kLlama, {.max_batch = most, .max_tokens = 2 * most, .max_context = 3 * most, .draft = 1}));
    bool drafts = false;
    for (const Json& item : cases) {
      if (item["op"] == "append_kv") continue;
      int sequences = 0;
      int tokens = 0;
      for (const auto& [count, queries, keys] : item["batch"].get<std::vector<std::array<int, 3>>>()) {
        sequences += count;
        tokens += count * queries;
        drafts = drafts || queries == 2;
        EXPECT_TRUE(queries >= 1 && queries <= keys && keys <= 3 * most) << item;
      }
      EXPECT_TRUE(sequences <= most && tokens <= 2 * most) << item;
    }
    EXPECT_TRUE(drafts);
    EXPECT_EQ(cases.back().value("sequences", 1), most);
  }
}

}  // namespace
}  // namespace hotforge::testing
