// What the fake driver cannot show: that the real one agrees, and that the results are right.
#include <gmock/gmock.h>

#include <thread>

#include "driver/stream.h"
#include "runtime/engine.h"
#include "tests/runtime_gpu/call.h"
#include "tests/support/gpu.h"
#include "tests/support/host.h"

namespace hotforge::testing {
namespace {

class RuntimeSmoke : public GpuTest {
 protected:
  const TemporaryFolder folder;
  Runtime runtime{{Mode::compile, folder / "cache.db"}};
  Runtime tuning{{Mode::tune, folder / "cache.db"}};
};

using RuntimeAlone = RuntimeSmoke;

TEST_F(RuntimeSmoke, TuneModeStoresAWinnerThatAFrozenRuntimeRuns) {
  Call call(prefill());
  call.run(tuning);
  EXPECT_EQ(call.check(), "");
  EXPECT_EQ(tuning.counters().tunings, 1);

  const auto problem = erased_problem(call.args);
  const cache::TuningKey key = tuning.engine().tuning_key(*problem, current_gpu());
  const std::vector<cache::Trial> trials = tuning.engine().cache().trials(key);
  EXPECT_EQ(trials.size(), problem->select(current_gpu(), {}).candidates.size());
  for (const cache::Trial& trial : trials) {
    EXPECT_THAT(to_string(trial.status), ::testing::AnyOf("timed", "rejected"))
        << trial.config << ": " << trial.detail;
  }

  Runtime frozen({Mode::frozen, "", {folder / "cache.db"}});
  const AttentionPlan plan = prepare(call.args, {.runtime = &frozen});
  EXPECT_EQ(plan.origin(), Origin::tuned);
  EXPECT_EQ(plan.config(), prepare(call.args, {.runtime = &tuning}).config());
  plan.run(call.args, call.stream());
  EXPECT_EQ(call.check(), "");
}

TEST_F(RuntimeSmoke, AFirstCallUnderCaptureReplaysRightAfterALaterSearch) {
  for (const Case& description : {prefill(), decode()}) {
    Call call(description);
    const std::uint64_t searches = tuning.counters().tunings;
    const driver::Graph graph(call.stream(), [&] { call.run(tuning); });
    EXPECT_EQ(tuning.counters().tunings, searches);
    graph.launch(call.stream());
    EXPECT_EQ(call.check(), "");
    call.run(tuning);
    EXPECT_EQ(call.check(), "");
    EXPECT_EQ(tuning.counters().tunings, searches + 1);
    graph.launch(call.stream());
    EXPECT_EQ(call.check(), "");
  }
}

TEST_F(RuntimeSmoke, ASearchLeavesACaptureOnAnotherStreamValid) {
  Call call(prefill());
  const driver::Graph graph(call.stream(),
                            [&] { prepare(call.args, {.runtime = &tuning}).run(call.args, call.stream()); });
  EXPECT_EQ(tuning.counters().tunings, 1);
  graph.launch(call.stream());
  EXPECT_EQ(call.check(), "");
}

TEST_F(RuntimeSmoke, OnePlanRunsOnTwoStreamsAndInTwoGraphsAtOnce) {
  constexpr int kCalls = 200;
  std::size_t workspace_bytes = 0;
  for (const auto make : {prefill, decode}) {
    Call a(make(1));
    Call b(make(2));
    const AttentionPlan plan = prepare(a.args, {.runtime = &runtime});
    workspace_bytes += plan.workspace_bytes();
    for (int i = 0; i < kCalls; ++i) {
      for (const Call* call : {&a, &b}) plan.run(call->args, call->stream());
    }
    EXPECT_EQ(a.check() + b.check(), "");

    // As PyTorch does, both are captured on one stream.
    const auto capture = [&](const Call& call) {
      return driver::Graph(a.stream(), [&] {
        for (int i = 0; i < kCalls; ++i) plan.run(call.args, a.stream());
      });
    };
    const driver::Graph first = capture(a);
    const driver::Graph second = capture(b);
    first.launch(a.stream());
    second.launch(b.stream());
    EXPECT_EQ(a.check() + b.check(), "");
  }
  EXPECT_GT(workspace_bytes, 0);
}

TEST_F(RuntimeSmoke, ANewThreadWithNoContextMakesTheFirstCall) {
  Call call(decode());
  std::thread([&] { EXPECT_NO_THROW(call.run(runtime)); }).join();
  EXPECT_EQ(call.check(), "");
  const AttentionPlan plan = prepare(call.args, {.runtime = &runtime});
  std::thread([&] { EXPECT_NO_THROW(plan.run(call.args)); }).join();
  driver::synchronize();
  EXPECT_EQ(call.check(), "");
}

TEST_F(RuntimeSmoke, HostMemoryIsRefused) {
  const Instance host(prefill());
  EXPECT_THAT(refusal([&] { flash_attention(host.args(), nullptr, {.runtime = &runtime}); }),
              ::testing::HasSubstr("not GPU memory"));
}

TEST_F(RuntimeAlone, OnANearlyFullGpuTheDefaultRuns) {
  // Room for a kernel and its scratch, but not for a search's inputs.
  constexpr std::size_t kLeftBytes = 40 << 20;
  Call call({.queries = {512, 512}, .keys = {512, 512}});
  const driver::Buffer hog(driver::free_memory() - kLeftBytes);
  call.run(tuning);
  EXPECT_EQ(call.check(), "");
  EXPECT_EQ(tuning.counters().tunings, 0);
  EXPECT_EQ(prepare(call.args, {.runtime = &tuning}).origin(), Origin::heuristic);
  EXPECT_GT(driver::free_memory(), kLeftBytes / 2);
}

}  // namespace
}  // namespace hotforge::testing
