// top_k without a GPU: its arguments, configs, launches and workload cases.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "framework/embedded.h"
#include "hotforge/runtime.h"
#include "jit/compiler.h"
#include "ops/top_k/operation.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"

namespace hotforge::topk {
namespace {

using ::testing::HasSubstr;
using testing::refusal;
using ::testing::StartsWith;

Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) {
  return testing::unread(dtype, shape, 0);
}

TopKArgs good() {
  return {.scores = tensor(DType::f32, {6, 50000}),
          .k = 100,
          .out = tensor(DType::i32, {6, 100}),
          .key_ends = tensor(DType::i32, {6}),
          .page_table = tensor(DType::i32, {3, 800}),
          .page_size = 64};
}

std::shared_ptr<const Problem> read(const Json& object) {
  CaseReader reader(object);
  auto problem = kOperation.read_case(reader);
  reader.finish();
  return problem;
}

std::shared_ptr<const Problem> sized(int rows, int keys, int k = 2048) {
  return read({{"rows", rows}, {"keys", keys}, {"k", k}});
}

TEST(TopKArguments, BadOnesAreRefusedByNameAndLaunchNothing) {
  using A = TopKArgs&;
  Runtime runtime(RuntimeOptions{});
  const auto after = [&](void (*change)(A)) {
    TopKArgs args = good();
    change(args);
    return refusal([&] { top_k(args, nullptr, {.runtime = &runtime}); });
  };
  fake::reset();
  EXPECT_THAT(after([](A a) { a.scores.dtype = DType::bf16; }), StartsWith("scores is bf16 [6, 50000]"));
  EXPECT_THAT(after([](A a) { a.scores.strides[1] = 2; }), StartsWith("scores has"));
  EXPECT_THAT(after([](A a) { a.scores.shape[1] = 1 << 30; }), HasSubstr("columns; the limit is"));
  EXPECT_EQ(after([](A a) { a.k = 0; }), "k is 0; pass 1 to 4096");
  EXPECT_EQ(after([](A a) { a.k = 4097; }), "k is 4097; pass 1 to 4096");
  EXPECT_THAT(after([](A a) { a.k = 99; }), StartsWith("out is int32 [6, 100]"));
  EXPECT_THAT(after([](A a) { a.key_ends.shape[0] = 5; }), StartsWith("key_ends is int32 [5]"));
  EXPECT_THAT(after([](A a) { a.key_starts = tensor(DType::i64, {6}); }), StartsWith("key_starts is int64"));
  EXPECT_THAT(after([](A a) { a.page_size = 0; }), StartsWith("page_size is 0; with a page_table"));
  EXPECT_THAT(after([](A a) { a.page_table = {}; }),
              StartsWith("page_size is 64, but there is no page_table"));
  EXPECT_THAT(after([](A a) { a.page_table.shape[0] = 4; }), HasSubstr("pass row_sequences"));
  EXPECT_THAT(after([](A a) { a.page_table.shape[0] = 0; }), HasSubstr("pass row_sequences"));
  EXPECT_THAT(after([](A a) { a.row_sequences = tensor(DType::i32, {3}); }), StartsWith("row_sequences is"));
  EXPECT_THAT(after([](A a) { a.max_num_keys = -1; }), StartsWith("max_num_keys is -1"));
  EXPECT_THAT(after([](A a) { a.out.data = a.scores.data; }), HasSubstr("shares memory with scores"));
  EXPECT_EQ(after([](A a) { a.scores.shape[0] = a.out.shape[0] = a.key_ends.shape[0] = 0; }), "no error");
  EXPECT_THAT(fake::record().launches, ::testing::IsEmpty());
}

TEST(TopKLaunch, ACallIsOneLaunchOfAClusterForEachRow) {
  Runtime runtime(RuntimeOptions{});
  TopKArgs args = good();
  const TopKPlan plan = prepare(args, {.runtime = &runtime});
  EXPECT_EQ(plan.workspace_bytes(), 0);
  fake::reset();
  args.k = static_cast<int>(args.out.shape[1] = 7);
  plan.run(args);
  const fake::Record record = fake::record();
  ASSERT_EQ(record.launches.size(), 1);
  const driver::Grid& grid = record.launches[0].grid;
  EXPECT_GT(grid.cluster, 1);
  EXPECT_EQ(grid.blocks[0], 6 * grid.cluster);
  EXPECT_TRUE(grid.programmatic);
  EXPECT_EQ(record.launches[0].params_as<Params>().k, 7);
  EXPECT_EQ(record.synchronisations + record.allocations, 0);

  args.out = tensor(DType::i32, {6, args.k = 1025});
  EXPECT_THAT(refusal([&] { plan.run(args); }), HasSubstr("the plan is for \"k<=1024\""));
}

TEST(TopKSelection, EverySizeHasAConfigWhoseClustersRunAtOnce) {
  for (auto [name, gpu] : known_gpus()) {
    for (const int cluster_blocks : {16, 3}) {
      gpu.cluster_blocks = cluster_blocks;
      for (int bits = 0; bits < 11 * 12 * 3; ++bits) {
        const int rows = 1 << bits % 11;
        const auto problem = sized(rows, 512 << bits / 11 % 12, 1024 << bits / 132);
        const Settings s = settings_of(problem->select(gpu, {}).candidates.front());
        ASSERT_TRUE(s.cluster == 1 ||
                    (gpu.arch >= 90 && s.cluster <= cluster_blocks && rows * s.cluster <= gpu.sms))
            << name << " " << problem->bucket().text();
      }
    }
  }
}

TEST(TopKSelection, RowsTakeMoreThanHalfOfTheGpuOnlyIfTheyMayNeedSeveralTiles) {
  const auto cluster = [](int rows, int keys) {
    return settings_of(sized(rows, keys)->select(known_gpu("h100"), {}).candidates.front()).cluster;
  };
  EXPECT_EQ(cluster(64, 32768), 1);
  EXPECT_EQ(cluster(64, 65536), 2);
  EXPECT_EQ(cluster(32, 65536), 2);
  EXPECT_EQ(cluster(32, 131072), 3);
}

TEST(TopKSelection, PinsAreKeptOrRefused) {
  const auto select = [](const char* target, const char* pins) {
    return sized(8, 8192)->select(known_gpu(target), Config(pins)).candidates.front().text();
  };
  for (const char* pins :
       {"threads=128", "threads=1024", "items=8", "cluster=16", "alone=0", "few=256", "eager=0"})
    EXPECT_THAT(select("h100", pins), HasSubstr(pins));
  EXPECT_THAT(refusal([&] { select("a100", "cluster=2"); }), HasSubstr("clusters need SM90"));
  EXPECT_THAT(refusal([&] { select("h100", "threads=128 items=16"); }), HasSubstr("at least twice that k"));
  EXPECT_THAT(refusal([&] { select("h100", "threads=1024 cluster=16"); }), HasSubstr("over 8192 threads"));
  EXPECT_THAT(refusal([&] { select("h100", "threads=128 few=256"); }), HasSubstr("at most threads"));
}

TEST(TopKSelection, PinningTheDefaultsThreadsChangesNothing) {
  const Gpu gpu = known_gpu("h100");
  for (const int rows : {1, 8, 200, 4096}) {
    for (const int keys : {1024, 4096, 16384, 131072}) {
      const auto problem = sized(rows, keys);
      const Config usual = problem->select(gpu, {}).candidates.front();
      const Config pins = Config().set("threads", usual.number("threads"));
      EXPECT_EQ(problem->select(gpu, pins).candidates.front().text(), usual.text()) << rows << " x " << keys;
    }
  }
}

TEST(TopKCompile, DefaultsBuildForEveryGpuWithoutSpills) {
  const jit::Compiler compiler(embedded_templates());
  for (const auto& [target, rows, keys, k] : {std::tuple{"h100", 4, 131072, 2048},
                                              {"h100", 4096, 8192, 4096},
                                              {"a100", 64, 32768, 2048},
                                              {"l40s", 8, 4096, 512},
                                              {"b200", 8, 65536, 1024},
                                              {"rtx5090", 8, 65536, 4096}}) {
    const Gpu& gpu = known_gpu(target);
    const auto problem = sized(rows, keys, k);
    const Config config = problem->select(gpu, {}).candidates.front();
    const jit::Compiled compiled = compiler.compile(problem->source(gpu, config), {gpu.target()});
    EXPECT_EQ(compiled.report.flaw(), "") << target << " " << config.text();
    EXPECT_EQ(compiled.ptx.find("barrier.cluster") != std::string::npos, config.number("cluster") > 1);
    // Scores that are indexed at run time would leave the registers.
    EXPECT_EQ(compiled.ptx.find(".local"), std::string::npos);
  }
}

TEST(TopKCases, ARecordedCallReadsBackAsTheSameKernelAndBucket) {
  TopKArgs args = good();
  args.scores = tensor(DType::f32, {6000, 1 << 20});
  args.out = tensor(DType::i32, {6000, args.k = 3000});
  args.key_ends = {};
  const auto problem = kOperation.problem(&args);
  Json written;
  problem->write_case(written);
  EXPECT_EQ(written,
            (Json{{"rows", 6000}, {"keys", 44739}, {"k", 3000}, {"max_keys", 1 << 20}, {"page", 64}}));
  EXPECT_EQ(read(written)->variant(), "k<=4096");
  EXPECT_EQ(read(written)->bucket().text(), "rows=8192 keys=1048576");
  EXPECT_EQ(problem->bucket().text(), read(written)->bucket().text());
}

TEST(TopKCases, BadOnesAreRefusedByName) {
  EXPECT_THAT(refusal([] { sized(1, 10, 5000); }), StartsWith("k is 5000"));
  EXPECT_THAT(refusal([] { read({{"rows", 1}, {"k", 1}}); }), StartsWith("keys is missing"));
  EXPECT_THAT(refusal([] {
                read({{"rows", 1}, {"keys", 9}, {"k", 1}, {"max_keys", 8}});
              }),
              StartsWith("max_keys is 8, but keys is 9"));
}

}  // namespace
}  // namespace hotforge::topk
