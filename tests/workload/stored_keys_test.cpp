// Caches find a tuning by the text of its variant and bucket, and hold its config as text. A change to any of
// these orphans the tunings that users have shipped, so rows may be added here but never edited.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "runtime/engine.h"
#include "runtime/workload/case.h"

namespace hotforge {
namespace {

std::shared_ptr<const Problem> problem_of(Json object, std::string_view changes) {
  object.update(Json::parse("{" + std::string(changes) + "}"));
  return workload::read_case(object, 0).problem;
}

/// Keys that are laid over a case, and the text that results.
using Rows = std::initializer_list<std::pair<std::string_view, std::string_view>>;

void expect_variants(const Json& object, Rows rows) {
  for (const auto& [changes, text] : rows) EXPECT_EQ(problem_of(object, changes)->variant(), text);
}

void expect_buckets(const Json& object, Rows rows) {
  for (const auto& [changes, text] : rows) EXPECT_EQ(problem_of(object, changes)->bucket().text(), text);
}

void expect_configs(const Json& object, const char* target, Rows rows) {
  for (const auto& [changes, text] : rows) {
    EXPECT_THAT(problem_of(object, changes)->select(known_gpu(target), Config(text)).candidates,
                ::testing::ElementsAre(Config(text)))
        << text;
  }
}

const Json kAttention{{"op", "attention"}, {"heads", 8}, {"depth", 64}, {"batch", {{3, 100, 1000}}}};
const Json kIndexer{{"op", "fp8_index"}, {"heads", 64}, {"depth", 128}, {"batch", {{3, 100, 1000}}}};
const Json kGemv{{"op", "fp4_gemv"}, {"n", 4096}, {"k", 1024}};
const Json kMerge{{"op", "merge_attention"}, {"rows", 100}, {"heads", 8}, {"depth", 64}};

TEST(StoredKeys, AttentionVariants) {
  expect_variants(
      kAttention,
      {{"", "bf16 heads=8/8 depth=64 mask=none"},
       {R"("layout": "continuous", "sink": true, "lse": true)", "bf16 heads=8/8 depth=64 mask=none"},
       {R"("dtype": "fp32", "layout": "ragged")", "fp32 heads=8/8 depth=64 mask=none"},
       {R"("dtype": "fp16", "kv_heads": 2, "v_depth": 32, "out_dtype": "fp32", "kv_dtype": "e4m3",
           "layout": "paged", "softcap": 30, "any_scale": true, "unaligned": true, "batch_invariant": true)",
        "fp16 heads=8/2 depth=64 v_depth=32 out=fp32 kv=e4m3 page=16 softcap any_scale unaligned "
        "batch_invariant mask=none"}});
}

TEST(StoredKeys, Masks) {
  for (const auto& [mask, text] : Rows{
           {R"("causal")", "causal"},
           {R"("causal", "window": 128)", "window"},
           {R"("chunked", "chunk": 64)", "chunked"},
           {R"("chunked_causal", "chunk": 64)", "(chunked&causal)"},
           {R"({"kind": "chunked", "size": 64})", "chunked"},
           {R"({"kind": "chunked", "size": 64, "starts": true})", "chunked:starts"},
           {R"({"kind": "tensor"})", "tensor:bool"},
           {R"({"kind": "tensor", "dtype": "bf16"})", "tensor:bf16"},
           {R"({"kind": "either", "a": {"kind": "key_range"}, "b": {"kind": "alibi"}})", "(key_range|alibi)"},
           {R"({"kind": "custom", "functor": {"name": "nth", "source": "bool visible(Position) const;",
                "fields": [{"name": "step", "dtype": "int32", "value": 4},
                           {"name": "gains", "dtype": "fp32", "shape": [8]}]}})",
            "nth:87c011c7b83a0f85"}}) {
    EXPECT_EQ(problem_of(kAttention, "\"mask\": " + std::string(mask))->variant(),
              "bf16 heads=8/8 depth=64 mask=" + std::string(text));
  }
}

TEST(StoredKeys, AttentionBuckets) {
  expect_buckets(
      kAttention,
      {{"", "batch=4 queries=128 keys=1024 total=512 span=0"},
       {R"("batch": [[63, 1, 4096], [1, 2048, 5000]])", "batch=64 queries=2048 keys=8192 total=4096 span=0"},
       {R"("mask": "causal", "window": 100)", "batch=4 queries=128 keys=1024 total=512 span=128"},
       {R"("mask": "chunked", "chunk": 200)", "batch=4 queries=128 keys=1024 total=512 span=256"},
       {R"("partitions": 3)", "batch=4 queries=128 keys=1024 total=512 span=0 partitions=4"}});
}

TEST(StoredKeys, Indexer) {
  expect_variants(kIndexer, {{R"("mask": "range", "fill": true)", "e4m3 heads=64 depth=128 page=0"},
                             {R"("dtype": "bf16", "layout": "paged", "unaligned": true)",
                              "bf16 heads=64 depth=128 page=64 unaligned"}});
  expect_buckets(kIndexer, {{"", "batch=4 queries=128 keys=1024"},
                            {R"("batch": [[7, 1, 100], [1, 33, 5000]])", "batch=8 queries=8 keys=8192"}});
}

TEST(StoredKeys, Gemv) {
  expect_variants(
      kGemv, {{"", "bf16 out=bf16 n=4096 k=1024 m=1"},
              {R"("m": 3)", "bf16 out=bf16 n=4096 k=1024 m=4"},
              {R"("m": 100, "dtype": "fp16", "out_dtype": "fp32", "aligned": false, "bias": "bf16",
                  "silu": true, "residual": "fp16")",
               "fp16 out=fp32 n=4096 k=1024 unaligned bias=bf16 silu residual=fp16 m=16"},
              {R"("out": false, "epilogue": {"name": "keep", "source": "void store(int, int, float) const;",
                  "fields": [{"name": "to", "dtype": "fp32", "shape": [8], "output": true}]})",
               "bf16 out=none n=4096 k=1024 epilogue=e2dad7f32983a9d4 m=1"}});
  expect_buckets(kGemv, {{"", "constant_weights=0"}, {R"("constant_weights": true)", "constant_weights=1"}});
}

TEST(StoredKeys, Merge) {
  expect_variants(kMerge, {{"", "bf16"}, {R"("dtype": "fp32")", "fp32"}});
  expect_buckets(kMerge, {{"", ""}});
}

TEST(StoredKeys, Append) {
  expect_variants(
      {{"op", "append_kv"}, {"kv_heads", 8}, {"depth", 64}},
      {{"", "bf16 kv_heads=8 depth=64"},
       {R"("kv_dtype": "e4m3", "v_depth": 32, "rotary": 6, "rotary_dtype": "fp32", "heads": 16, "q_dtype": "fp16")",
        "bf16 kv=e4m3 kv_heads=8 depth=64 v_depth=32 rotary=6 angles=fp32 heads=16 q=fp16 unaligned"}});
}

TEST(StoredKeys, PinsAndNarrowContexts) {
  Runtime runtime{RuntimeOptions()};
  Gpu gpu = known_gpu("h100");
  const auto key = [&](const char* pins) {
    return runtime.engine().tuning_key(*problem_of(kMerge, ""), gpu, Config(pins)).variant;
  };
  EXPECT_EQ(key(""), "bf16");
  EXPECT_EQ(key("bn=64 family=fa2"), "bf16 pinned(family=fa2 bn=64)");
  gpu.cluster_blocks = 2;
  EXPECT_EQ(key("bn=64"), "bf16 clusters(2) pinned(bn=64)");
}

TEST(StoredKeys, ConfigsOfEveryFamilyStillApply) {
  expect_configs(kAttention, "h100",
                 {{"",
                   "family=fa3 bm=64 bn=128 chain=1 load=tma num_qk_stages=1 overlap=48 pack=1 pingpong=1 "
                   "q_buffers=2 scheduler=queued split=0 stages=3 store=tma swizzle=128"},
                  {"", "family=fa2 bm=64 bn=64 pack=1 q_registers=1 stages=2 warp_rows=16"},
                  {"",
                   "family=decode balance=1 blocks=1 bm=32 bn=32 cluster=1 heads=1 partitions=0 stages=2 "
                   "warp_split_k=1 warps=8"},
                  {"", "family=naive"},
                  {R"("batch_invariant": true)", "family=invariant"}});
  expect_configs(kIndexer, "h100",
                 {{"", "family=wgmma bn=256 bq=8 consumers=4 stages=2 tokens=2"}, {"", "family=scalar"}});
  expect_configs(kIndexer, "b200", {{"", "family=tcgen05 bn=256 bq=4 consumers=2 stages=4 tokens=2"}});
  expect_configs(kGemv, "h100",
                 {{"", "family=mma activations=shared batch=8 blocks=2 overlap=0 splits=1 stages=2 warps=4"},
                  {"", "family=warp warps=4"}});
  expect_configs(kMerge, "h100", {{"", "family=merge"}});
}

TEST(StoredKeys, OfTopK) {
  const Json top_k{{"op", "top_k"}, {"rows", 6}, {"keys", 5000}, {"k", 2000}};
  expect_variants(top_k, {{"", "k<=2048"}, {R"("k": 1, "page": 64)", "k<=1024"}});
  expect_variants(kIndexer, {{R"("top_k": 2048)", "e4m3 heads=64 depth=128 page=0 top_k<=2048"}});
  expect_buckets(top_k, {{"", "rows=8 keys=8192"}, {R"("max_keys": 163840)", "rows=8 keys=262144"}});
  expect_configs(
      top_k, "h100",
      {{"", "family=histogram alone=16 cluster=4 eager=1 few=128 items=32 prefetch=1 threads=512"}});
}

TEST(StoredKeys, OfLatentAttention) {
  const Json latent{{"op", "latent_attention"}, {"heads", 16}, {"batch", {{3, 2, 1000}}}};
  expect_variants(
      latent,
      {{R"("page": 1, "sink": true, "lse": true)", "bf16 heads=16 depth=576 v_depth=512"},
       {R"("top_k": 2048, "kv_dtype": "e4m3_656")", "bf16 heads=16 depth=576 v_depth=512 kv=uint8 sparse"},
       {R"("dtype": "fp16", "depth": 288, "v_depth": 256, "out_dtype": "fp32", "kv_dtype": "e4m3",
           "batch_invariant": true)",
        "fp16 heads=16 depth=288 v_depth=256 out=fp32 kv=e4m3 batch_invariant"}});
  expect_buckets(latent, {{"", "batch=4 queries=2 keys=1024"},
                          {R"("max_keys": 163840)", "batch=4 queries=2 keys=262144"},
                          {R"("top_k": 100)", "batch=8 queries=1 keys=128"}});
}

}  // namespace
}  // namespace hotforge
