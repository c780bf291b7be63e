// latent_attention without a GPU: its arguments, kernels and workload cases.
#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "framework/embedded.h"
#include "hotforge/runtime.h"
#include "jit/compiler.h"
#include "ops/latent_attention/operation.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"

namespace hotforge::latent {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::refusal;
using ::testing::StartsWith;
using Args = LatentAttentionArgs;
using enum DType;

Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) {
  return testing::unread(dtype, shape, 0);
}

Args dense() {
  return {.q = tensor(bf16, {6, 16, 576}),
          .cache = tensor(bf16, {900, 64, 576}),
          .scale = 0.07F,
          .out = tensor(bf16, {6, 16, 512}),
          .page_table = tensor(i32, {3, 200}),
          .kv_lengths = tensor(i32, {3}),
          .q_offsets = tensor(i32, {4})};
}

Args sparse() {
  return {.q = tensor(bf16, {6, 16, 576}),
          .cache = tensor(u8, {900, 64, 656}),
          .scale = 0.07F,
          .out = tensor(bf16, {6, 16, 512}),
          .indices = tensor(i32, {6, 2048})};
}

class LatentArguments : public ::testing::Test {
 protected:
  void SetUp() override { fake::reset(); }
  void TearDown() override { EXPECT_THAT(fake::record().launches, ::testing::IsEmpty()); }

  std::string after(Args args, void (*change)(Args&)) {
    change(args);
    return refusal([&] { latent_attention(args, nullptr, {.runtime = &runtime_}); });
  }
  std::string dense_after(void (*change)(Args&)) { return after(dense(), change); }
  std::string sparse_after(void (*change)(Args&)) { return after(sparse(), change); }

 private:
  Runtime runtime_{RuntimeOptions{}};
};

TEST_F(LatentArguments, BadQueriesAndResultsAreRefusedByName) {
  EXPECT_THAT(dense_after([](Args& a) { a.q.dtype = e4m3; }), StartsWith("q is e4m3 [6, 16, 576]"));
  EXPECT_THAT(dense_after([](Args& a) {
                a.q = tensor(bf16, {3, 2, 16, 576});
              }),
              HasSubstr("without q_offsets"));
  EXPECT_THAT(dense_after([](Args& a) { a.q.strides[1] = 580; }), HasSubstr("start on 16 bytes"));
  EXPECT_THAT(dense_after([](Args& a) { a.q.strides[2] = 2; }), StartsWith("q has"));
  EXPECT_THAT(dense_after([](Args& a) { a.q.shape[1] = a.out.shape[1] = 0; }), HasSubstr("pass 1 to 256"));
  EXPECT_THAT(dense_after([](Args& a) { a.q.shape[2] = 520; }), StartsWith("depth is 520 and v_depth 512"));
  EXPECT_THAT(dense_after([](Args& a) { a.out.shape[2] = 128; }), StartsWith("depth is 576 and v_depth 128"));
  EXPECT_THAT(dense_after([](Args& a) { a.out.shape[0] = 5; }), StartsWith("out is bf16 [5, 16, 512]"));
  EXPECT_THAT(dense_after([](Args& a) { a.out.dtype = f16; }), StartsWith("out is fp16"));
  EXPECT_THAT(dense_after([](Args& a) { a.out.data = a.q.data; }), HasSubstr("shares memory with q"));
  EXPECT_THAT(dense_after([](Args& a) { a.q_rotary = tensor(bf16, {6, 1, 64}); }), StartsWith("q_rotary is"));
  EXPECT_THAT(dense_after([](Args& a) {
                a.q.shape[2] = 544;
                a.q_rotary = tensor(bf16, {6, 16, 32});
              }),
              HasSubstr("pass the latent part alone"));
  EXPECT_THAT(dense_after([](Args& a) { a.lse = tensor(f32, {6, 16}); }), StartsWith("lse is fp32 [6, 16]"));
  EXPECT_THAT(dense_after([](Args& a) {
                a.max_scores = tensor(bf16, {16, 6});
              }),
              StartsWith("max_scores is"));
  EXPECT_THAT(dense_after([](Args& a) { a.sinks = tensor(f32, {8}); }), StartsWith("sinks is fp32 [8]"));
  EXPECT_THAT(dense_after([](Args& a) { a.scale.reset(); }), StartsWith("scale is absent"));
  EXPECT_THAT(dense_after([](Args& a) { a.scale = NAN; }), StartsWith("scale is nan"));
}

TEST_F(LatentArguments, BadCachesAreRefusedByName) {
  EXPECT_THAT(dense_after([](Args& a) { a.cache.dtype = f16; }), StartsWith("cache is fp16"));
  EXPECT_THAT(dense_after([](Args& a) {
                a.cache = tensor(bf16, {9, 64, 2, 576});
              }),
              HasSubstr("page, 1, D]"));
  EXPECT_THAT(dense_after([](Args& a) { a.cache.shape[2] = 512; }), HasSubstr("must have 576 elements"));
  EXPECT_THAT(dense_after([](Args& a) { a.cache.strides[1] = 580; }), HasSubstr("start on 16 bytes"));
  EXPECT_THAT(dense_after([](Args& a) { a.cache.dtype = u8; }), HasSubstr("View plain e4m3 values as e4m3"));
  EXPECT_THAT(dense_after([](Args& a) { a.descale = tensor(f32, {1}); }), StartsWith("descale is given"));
  EXPECT_THAT(dense_after([](Args& a) {
                a.cache.shape[2] = 512;
                a.cache_rotary = tensor(bf16, {900, 64, 32});
              }),
              HasSubstr("rotary part has depth 64"));
  // DeepSeek V4's rows.
  EXPECT_THAT(sparse_after([](Args& a) {
                a.cache = tensor(u8, {900, 64, 584});
              }),
              AllOf(StartsWith("cache is uint8 [900, 64, 584]"), HasSubstr("rows of 656")));
  EXPECT_THAT(sparse_after([](Args& a) { a.q.shape[2] = 512; }), HasSubstr("a q of depth 576"));
  EXPECT_THAT(sparse_after([](Args& a) { a.cache.shape[0] = 1 << 26; }), HasSubstr("rows; the limit is"));
}

TEST_F(LatentArguments, BadTablesAndIndicesAreRefusedByName) {
  EXPECT_THAT(dense_after([](Args& a) { a.kv_lengths = {}; }), StartsWith("page_table is given without"));
  EXPECT_THAT(dense_after([](Args& a) { a.kv_lengths.shape[0] = 6; }), StartsWith("kv_lengths is int32 [6]"));
  EXPECT_THAT(dense_after([](Args& a) { a.page_table.dtype = i64; }), StartsWith("page_table is int64"));
  EXPECT_THAT(dense_after([](Args& a) { a.q_offsets.shape[0] = 0; }), StartsWith("q_offsets is int32 [0]"));
  EXPECT_THAT(dense_after([](Args& a) { a.max_keys = -1; }), HasSubstr("max_keys -1"));
  EXPECT_THAT(dense_after([](Args& a) { a.index_counts = tensor(i32, {6}); }), StartsWith("index_counts is"));
  EXPECT_THAT(dense_after([](Args& a) { a.indices = tensor(i32, {6, 9}); }), HasSubstr("drop page_table"));
  EXPECT_THAT(dense_after([](Args& a) {
                a.page_table = {};
                a.cache.shape[0] = 2;
              }),
              HasSubstr("for 3 sequences; pass page_table"));
  EXPECT_THAT(sparse_after([](Args& a) { a.indices.shape[0] = 5; }),
              StartsWith("indices is int32 [5, 2048]"));
  EXPECT_THAT(sparse_after([](Args& a) { a.indices.dtype = i64; }), StartsWith("indices is int64"));
  EXPECT_THAT(sparse_after([](Args& a) { a.indices.strides[1] = 2; }), StartsWith("indices has"));
  EXPECT_THAT(sparse_after([](Args& a) { a.indices.shape[1] = (1 << 30) + 1; }),
              HasSubstr("for each token; the limit is"));
  EXPECT_THAT(sparse_after([](Args& a) { a.index_counts = tensor(i32, {3}); }),
              StartsWith("index_counts is"));
  EXPECT_EQ(sparse_after([](Args& a) { a.q.shape[0] = a.out.shape[0] = a.indices.shape[0] = 0; }),
            "no error");
}

std::shared_ptr<const Problem> read(Json object, std::string_view changes = "") {
  object.update(Json::parse("{" + std::string(changes) + "}"));
  CaseReader reader(object);
  auto problem = kOperation.read_case(reader);
  reader.finish();
  return problem;
}

const Json kCase{{"heads", 16}, {"batch", {{4, 1, 8192}}}};

TEST(LatentCases, ARecordedCallReadsBackAsTheSameKernelAndBucket) {
  std::vector<Args> calls{dense(),  dense(),  dense(),  dense(), dense(),
                          sparse(), sparse(), sparse(), sparse()};
  calls[1].max_queries = 4;
  calls[1].max_keys = 5000;
  calls[2].cache.dtype = e4m3;
  calls[2].batch_invariant = true;
  // A table with no room, and a pool with none.
  calls[3].page_table.shape[1] = 0;
  calls[4].cache.shape[0] = 0;
  calls[6].q.shape[0] = calls[6].out.shape[0] = calls[6].indices.shape[0] = 4000;
  calls[7].cache = tensor(bf16, {1, 1 << 22, 576});
  calls[8].indices.shape[1] = 0;
  // Tokens of no sequence.
  calls.push_back(dense());
  calls[9].q_offsets.shape[0] = 1;
  calls[9].page_table.shape[0] = calls[9].kv_lengths.shape[0] = 0;
  for (const Args& args : calls) {
    const auto problem = kOperation.problem(&args);
    Json written;
    problem->write_case(written);
    EXPECT_EQ(read(written)->variant(), problem->variant()) << written;
    EXPECT_EQ(read(written)->bucket().text(), problem->bucket().text()) << written;
  }
}

TEST(LatentCases, BadOnesAreRefusedByName) {
  const auto after = [](std::string_view changes) { return refusal([&] { read(kCase, changes); }); };
  EXPECT_THAT(after(R"("heads": 257)"), StartsWith("heads is 257"));
  EXPECT_THAT(after(R"("depth": 640)"), StartsWith("depth is 640 and v_depth 512"));
  EXPECT_THAT(after(R"("kv_dtype": "fp16")"), AllOf(StartsWith("kv_dtype is"), HasSubstr("e4m3_656")));
  EXPECT_THAT(after(R"("kv_dtype": "e4m3_656", "depth": 512)"), HasSubstr("need 576 and 512"));
  EXPECT_THAT(after(R"("out_dtype": "fp16")"), StartsWith("out_dtype is \"fp16\""));
  EXPECT_THAT(after(R"("top_k": 0)"), StartsWith("top_k is 0"));
  EXPECT_THAT(after(R"("page": 0)"), StartsWith("page is 0"));
  EXPECT_THAT(after(R"("batch": [[1, 100000000, 1]])"), HasSubstr("rows over all heads"));
  EXPECT_THAT(after(R"("top_k": 8, "batch": [[1, 5000000, 9]])"), StartsWith("batch has 5000000 tokens"));
}

TEST(LatentCases, WorkCountsThePairsThatAreSeen) {
  const auto flops = [](std::string_view changes) { return read(kCase, changes)->work().flops; };
  constexpr double kEach = 2 * 16 * (576 + 512);
  EXPECT_EQ(flops(""), kEach * 4 * 8192);
  EXPECT_EQ(flops(R"("batch": [[2, 3, 10], [1, 5, 2]])"), kEach * (2 * (8 + 9 + 10) + 1 + 2));
  EXPECT_EQ(flops(R"("batch": [[2, 3, 10]], "top_k": 9)"), kEach * 2 * (8 + 9 + 9));
}

TEST(LatentSelection, EveryGpuHasATensorCoreKernelForEveryDepth) {
  for (const auto& [name, gpu] : known_gpus()) {
    for (const char* changes : {"", R"("heads": 128, "top_k": 2048, "kv_dtype": "e4m3_656")",
                                R"("depth": 288, "v_depth": 256, "kv_dtype": "e4m3")", R"("depth": 512)"}) {
      EXPECT_THAT(read(kCase, changes)->select(gpu, {}).candidates.front().text(),
                  StartsWith(gpu.arch == 90 ? "family=wgmma" : "family=mma"))
          << name << " " << changes;
    }
  }
}

TEST(LatentSelection, ARefusalNamesTheLimitThatThePinsMeet) {
  const auto with = [](const char* gpu, const char* pins) {
    return refusal([&] { static_cast<void>(read(kCase)->select(known_gpu(gpu), Config(pins))); });
  };
  EXPECT_THAT(with("l40s", "family=mma bm=32 stages=3"), HasSubstr("bytes of shared memory"));
  EXPECT_THAT(with("h100", "family=mma bm=32 stages=2 blocks=2"), HasSubstr("registers for 32 rows"));
}

TEST(LatentCompile, DefaultsBuildWithoutSpills) {
  const jit::Compiler compiler(embedded_templates());
  for (const auto& [target, changes] : {std::pair{"h100", R"("batch_invariant": true)"},
                                        {"a100", R"("batch_invariant": true, "dtype": "fp16")"},
                                        {"rtx5090", R"("top_k": 2048, "kv_dtype": "e4m3_656")"}}) {
    const Gpu& gpu = known_gpu(target);
    const auto problem = read(kCase, changes);
    const Config config = problem->select(gpu, {}).candidates.front();
    const jit::Compiled compiled = compiler.compile(problem->source(gpu, config), {gpu.target()});
    EXPECT_EQ(compiled.report.flaw(), "") << target << " " << config.text();
  }
}

}  // namespace
}  // namespace hotforge::latent
