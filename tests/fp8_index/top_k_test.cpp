// fp8_index with top_k: its turns on the host, and its arguments and launches over the fake driver.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "framework/embedded.h"
#include "hotforge/runtime.h"
#include "jit/compiler.h"
#include "ops/fp8_index/selection.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/fp8_index/harness/instance.h"
#include "tests/support/host.h"

namespace hotforge::indexer {
namespace {

using ::testing::HasSubstr;
using testing::refusal;
using ::testing::StartsWith;

Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) {
  return testing::unread(dtype, shape, 0);
}

Fp8IndexArgs prompt(int tokens, int keys) {
  return {.q = tensor(DType::e4m3, {tokens, 64, 128}),
          .q_s = tensor(DType::f32, {tokens, 64}),
          .k = tensor(DType::e4m3, {keys, 128}),
          .k_s = tensor(DType::f32, {keys}),
          .out = tensor(DType::i32, {tokens, 2048}),
          .causal = true,
          .top_k = 2048};
}

TEST(Fp8IndexTopK, AnyTurnsGiveTheTopOfTheWholeCallsScores) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    testing::IndexCase c = testing::random_index_case(seed, 4, 16, seed % 2 * 16, 70);
    c.fill = c.fill_all = false;
    c.columns = 80;
    testing::IndexInstance instance(c);
    instance.run_scalar_on_host(2);
    const bool pool_rows = seed % 4 == 1;
    const int k = 1 + static_cast<int>(seed % 23);
    for (const int tokens : {1, 4, 200})
      ASSERT_EQ(instance.top_on_host(k, pool_rows, tokens), instance.top_of_scores(k, pool_rows)) << c.text();
  }
}

TEST(Fp8IndexTopK, ALongPromptTakesTurnsInABoundedWorkspace) {
  Runtime runtime(RuntimeOptions{});
  const Fp8IndexArgs args = prompt(4096, 131072);
  const Fp8IndexPlan plan = prepare(args, {.runtime = &runtime});
  EXPECT_EQ(plan.workspace_bytes(), kCounterBytes + (256 << 20));
  fake::reset();
  plan.run(args);
  const std::vector<fake::Launch> launches = fake::record().launches;
  ASSERT_EQ(launches.size(), 16);
  for (int turn = 0; turn < 8; ++turn) {
    EXPECT_EQ(launches[2 * turn].name, "fp8_index_wgmma");
    EXPECT_EQ(launches[2 * turn + 1].grid.blocks[0], 512);
    EXPECT_EQ(launches[2 * turn + 1].params_as<SelectionParams>().out,
              static_cast<int*>(args.out.data) + turn * 512 * 2048);
  }

  const Fp8IndexPlan small = prepare(prompt(4, 4096), {.runtime = &runtime});
  EXPECT_EQ(small.workspace_bytes(), kCounterBytes + (8 << 20));
  EXPECT_THAT(refusal([&] { small.run(prompt(4, 1 << 22)); }), HasSubstr("prepare another plan"));
  fake::reset();
  small.run(prompt(4, 0));
  ASSERT_EQ(fake::record().launches.size(), 1);
  EXPECT_EQ(fake::record().launches[0].name, "fp8_index_top_k");
}

TEST(Fp8IndexTopK, BadArgumentsAreRefusedByName) {
  using A = Fp8IndexArgs&;
  const auto after = [](void (*change)(A)) {
    Fp8IndexArgs args = prompt(8, 5000);
    change(args);
    return refusal([&] { (void)kOperation.check(args); });
  };
  EXPECT_EQ(after([](A a) { a.top_k = -1; }), "top_k is -1; pass 1 to 4096");
  EXPECT_THAT(after([](A a) { a.top_k = 100; }), StartsWith("out is int32 [8, 2048]"));
  EXPECT_THAT(after([](A a) { a.out.dtype = DType::f32; }), HasSubstr("[T, top_k]"));
  EXPECT_THAT(after([](A a) { a.pool_rows = true; }),
              StartsWith("pool_rows is set, but there is no page_table"));
  EXPECT_THAT(after([](A a) { a.top_k = 0, a.pool_rows = true; }),
              StartsWith("pool_rows is set, but top_k is 0"));
  EXPECT_THAT(after([](A a) { a = prompt(8, 1 << 25); }), HasSubstr("pass a lower max_num_keys"));
}

TEST(Fp8IndexTopK, ARecordedCallReadsBackAndBuildsWithoutSpills) {
  const Fp8IndexArgs args = prompt(8, 50000);
  Json written;
  kOperation.problem(&args)->write_case(written);
  CaseReader reader(written);
  const auto problem = kOperation.read_case(reader);
  EXPECT_THAT(problem->variant(), HasSubstr("top_k<=2048"));
  const jit::Compiler compiler(embedded_templates());
  for (const char* target : {"h100", "a100"}) {
    const Gpu& gpu = known_gpu(target);
    const jit::Compiled compiled =
        compiler.compile(problem->source(gpu, problem->select(gpu, {}).candidates.front()), {gpu.target()});
    EXPECT_EQ(compiled.report.kernels.size(), 2);
    EXPECT_EQ(compiled.report.flaw(), "") << target;
  }
  written["pool_rows"] = true;
  CaseReader unpaged(written);
  EXPECT_THAT(refusal([&] { (void)kOperation.read_case(unpaged); }), StartsWith("pool_rows is true"));
}

}  // namespace
}  // namespace hotforge::indexer
