// Memory and contexts under the real driver: graphs and streams that come and go, green contexts, and resets.
#include <cuda.h>
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <deque>
#include <iostream>

#include "driver/context.h"
#include "tests/runtime_gpu/call.h"
#include "tests/support/gpu.h"
#include "tests/support/host.h"

namespace hotforge::testing {
namespace {

// The driver's calls that the library has no use for.
#define HOTFORGE_QUOTE(name) #name
#define HOTFORGE_ASK(name, ...) \
  EXPECT_EQ(reinterpret_cast<decltype(&(name))>(entry_point(HOTFORGE_QUOTE(name)))(__VA_ARGS__), CUDA_SUCCESS)

void* entry_point(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

class Resources : public GpuTest {
 protected:
  Runtime runtime{RuntimeOptions()};
};

/// These read the GPU's free memory.
class ResourcesAlone : public Resources {
 protected:
  static constexpr int kCount = 2000;

  /// Runs `work` for each size of workspace, and expects at most 64 MB to stay behind.
  static void expect_no_leak(const std::function<void(const AttentionPlan&, Call&)>& work) {
    Case invariant = decode();
    invariant.batch_invariant = true;
    for (const auto& [description, pins] :
         {std::pair{decode(), ""},
          {invariant, ""},
          {prefill(), current_gpu().arch == 90 ? "scheduler=queued" : ""}}) {
      Runtime fresh{RuntimeOptions()};
      Call call(description);
      const AttentionPlan plan = prepare(call.args, {Config(pins), &fresh});
      const auto before = static_cast<std::int64_t>(driver::free_memory());
      const auto left = [&] { return before - static_cast<std::int64_t>(driver::free_memory()); };
      work(plan, call);
      HOTFORGE_ASK(cuCtxSynchronize);
      const std::int64_t at_once = left();
      EXPECT_TRUE(eventually([&] { return left() <= 64'000'000; }));
      std::cout << "workspace " << plan.workspace_bytes() << ": " << at_once << " bytes left, then " << left()
                << '\n';
      EXPECT_EQ(call.check(), "");
    }
  }
};

TEST_F(ResourcesAlone, GraphsThatComeAndGoLeaveLittleBehind) {
  expect_no_leak([](const AttentionPlan& plan, Call& call) {
    // Each is destroyed while its launch may still run.
    for (int i = 0; i < kCount; ++i)
      driver::Graph(call.stream(), [&] { plan.run(call.args, call.stream()); }).launch(call.stream());
  });
}

TEST_F(ResourcesAlone, GraphsThatGoTogetherLeaveLittleBehind) {
  expect_no_leak([](const AttentionPlan& plan, Call& call) {
    std::deque<driver::Graph> graphs;
    for (int i = 0; i < 300; ++i)
      graphs.emplace_back(call.stream(), [&] { plan.run(call.args, call.stream()); });
    for (const driver::Graph& graph : graphs) graph.launch(call.stream());
  });
}

TEST_F(ResourcesAlone, StreamsThatComeAndGoLeaveLittleBehind) {
  expect_no_leak([](const AttentionPlan& plan, Call& call) {
    for (int i = 0; i < kCount; ++i) plan.run(call.args, driver::OwnedStream().get());
  });
}

TEST_F(Resources, StreamsThatBorrowScratchStayRight) {
  std::deque<Call> calls;
  for (unsigned seed = 1; seed <= 6; ++seed) {
    Case c = decode(seed);
    c.batch_invariant = true;
    calls.emplace_back(c);
  }
  for (int round = 0; round < 20; ++round) {
    for (int repeat = 0; repeat <= round; ++repeat) {
      for (const Call& call : calls) call.run(runtime);
    }
    for (Call& call : calls) ASSERT_EQ(call.check(), "");
  }
}

TEST_F(Resources, TuningUnderALooseBoundTakesLikelyLengths) {
  constexpr int kSequences = 512;
  constexpr int kContext = 131072;
  const driver::Buffer rows(std::size_t{2} * kSequences * 32 * 128 * 2);
  const driver::Buffer pool(std::size_t{kSequences} * 160 * 8 * 128 * 2);
  const driver::Buffer table(std::size_t{kSequences} * kContext / 16 * 4);
  const Tensor pages(pool.data(), DType::bf16, {kSequences * 10, 16, 8, 128});
  Runtime tuning{{Mode::tune}};
  const AttentionPlan plan =
      prepare({.q = {rows.data(), DType::bf16, {kSequences, 1, 32, 128}},
               .k = pages,
               .v = pages,
               .out = {rows.data() + rows.size() / 2, DType::bf16, {kSequences, 1, 32, 128}},
               .kv_lengths = {table.data(), DType::i32, {kSequences}},
               .page_table = {table.data(), DType::i32, {kSequences, kContext / 16}},
               .max_keys = kContext},
              {.runtime = &tuning});
  EXPECT_EQ(plan.origin(), Origin::tuned);
}

#if CUDA_VERSION >= 12050
TEST_F(Resources, GreenContextsRunWhatFitsThem) {
  if (current_gpu().arch < 90 || current_gpu().cuda < 12050) GTEST_SKIP() << "this needs SM90 and CUDA 12.5";
  for (const auto& [flags, sms] :
       {std::pair<unsigned, unsigned>{CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, 16},
        {CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, 64},
        {CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, 2},
        {0, 64}}) {
    CUdevResource whole{};
    CUdevResource part{};
    unsigned parts = 1;
    CUdevResourceDesc share = nullptr;
    CUgreenCtx green = nullptr;
    CUstream stream = nullptr;
    HOTFORGE_ASK(cuDeviceGetDevResource, 0, &whole, CU_DEV_RESOURCE_TYPE_SM);
    HOTFORGE_ASK(cuDevSmResourceSplitByCount, &part, &parts, &whole, nullptr, flags, sms);
    HOTFORGE_ASK(cuDevResourceGenerateDesc, &share, &part, 1);
    HOTFORGE_ASK(cuGreenCtxCreate, &green, share, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    HOTFORGE_ASK(cuGreenCtxStreamCreate, &stream, green, CU_STREAM_NON_BLOCKING, 0);
    const driver::Context& context = driver::Context::current().for_stream(stream);
    EXPECT_EQ(context.gpu.sms, sms);

    Case invariant = decode();
    invariant.batch_invariant = true;
    for (const Case& description : {Case{.queries = {1}, .keys = {1000}}, decode(), prefill(), invariant}) {
      Call call(description);
      // By its stream alone, then in a graph, then tuned as the current context.
      flash_attention(call.args, stream, {.runtime = &runtime});
      driver::synchronize(stream);
      EXPECT_EQ(call.check(), "");
      driver::Graph(stream, [&] {
        flash_attention(call.args, stream, {.runtime = &runtime});
      }).launch(stream);
      driver::synchronize(stream);
      EXPECT_EQ(call.check(), "");
      if (description.queries.size() > 1) continue;
      Runtime tuning{{Mode::tune}};
      const driver::ContextScope entered(context);
      const AttentionPlan plan = prepare(call.args, {.runtime = &tuning});
      EXPECT_EQ(plan.origin(), Origin::tuned);
      plan.run(call.args, stream);
      driver::synchronize(stream);
      EXPECT_EQ(call.check(), "");
    }
    HOTFORGE_ASK(cuStreamDestroy, stream);
    HOTFORGE_ASK(cuGreenCtxDestroy, green);
  }
}
#endif

TEST_F(Resources, ARuntimeFromBeforeAResetFreesNothingOfOthers) {
  const auto work = [] {
    Case invariant = decode();
    invariant.batch_invariant = true;
    std::optional<Runtime> old(std::in_place, RuntimeOptions());
    for (const Case& description : {decode(), invariant}) {
      Call call(description);
      call.run(*old);
      EXPECT_EQ(call.check(), "");
    }
    HOTFORGE_ASK(cuDevicePrimaryCtxReset, 0);

    // The same steps again are likely to be given the same addresses.
    const driver::ContextScope entered(driver::Context::for_device(0));
    Runtime fresh{RuntimeOptions()};
    std::deque<Call> calls;
    for (const Case& description : {decode(), invariant}) calls.emplace_back(description).run(fresh);
    old.reset();
    for (Call& call : calls) {
      EXPECT_EQ(call.check(), "");
      call.run(fresh);
      EXPECT_EQ(call.check(), "");
    }
  };
  // In a process of its own.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(
      {
        work();
        std::_Exit(HasFailure() ? 1 : 0);
      },
      ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace hotforge::testing
