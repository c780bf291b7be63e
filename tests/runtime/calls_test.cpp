// Calls and plans within one process, over the fake driver.
#include <gmock/gmock.h>

#include <barrier>
#include <thread>

#include "driver/buffer.h"
#include "driver/stream.h"
#include "runtime/engine.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/runtime/toy/toy.h"
#include "tests/support/host.h"

namespace hotforge::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

fake::Launch last_launch() { return fake::record().launches.back(); }

std::array<std::uint64_t, 3> counts(const Runtime& runtime) {
  const Counters counters = runtime.counters();
  return {counters.compiles, counters.hits, counters.tunings};
}

driver::Buffer buffer_on(int device, std::size_t bytes = 256) {
  const driver::ContextScope scope(driver::Context::for_device(device));
  return driver::Buffer(bytes);
}

Tensor view(const driver::Buffer& buffer) { return {buffer.data(), DType::u8, {16}}; }

class Calls : public ::testing::Test {
 protected:
  Calls() { fake::reset(); }

  const Variable times{"FAKE_CUDA_KERNELS", "toy_2=50"};
  const driver::ContextScope scope{driver::Context::for_device(0)};
  Runtime runtime{RuntimeOptions()};
  Runtime tuning{RuntimeOptions{Mode::tune}};
  const CallOptions options{.runtime = &runtime};
  const CallOptions tuned{.runtime = &tuning};
};

TEST(Options, ComeFromTheEnvironment) {
  const Variable mode("HOTFORGE_MODE", "Frozen");
  const Variable cache("HOTFORGE_CACHE", "a b.db");
  const Variable shipped("HOTFORGE_SHIPPED", ":x.db::/y.db");
  const Variable watchdog("HOTFORGE_WATCHDOG", "");
  const RuntimeOptions options = RuntimeOptions::from_environment();
  EXPECT_EQ(options.mode, Mode::frozen);
  EXPECT_EQ(options.cache, "a b.db");
  EXPECT_THAT(options.shipped, ElementsAre("x.db", "/y.db"));
  EXPECT_FALSE(options.watchdog);
  for (const char* name : {"HOTFORGE_MODE", "HOTFORGE_WATCHDOG"}) {
    const Variable bad(name, "fast");
    EXPECT_THAT(refusal(RuntimeOptions::from_environment),
                HasSubstr(name + std::string(" is \"fast\"; use")));
  }
}

TEST_F(Calls, SizesShareABinaryAndVariantsDoNot) {
  for (const int size : {5, 8, 1000, 5}) toy({size}, nullptr, options);
  EXPECT_THAT(counts(runtime), ElementsAre(1, 0, 0));
  toy({5, 1}, nullptr, options);
  EXPECT_THAT(counts(runtime), ElementsAre(2, 0, 0));
  EXPECT_EQ(fake::record().modules_loaded, 2);
  EXPECT_EQ(fake::record().launches.size(), 5);
}

TEST_F(Calls, APlanDescribesItselfAndOutlivesItsRuntime) {
  std::optional<Runtime> brief(std::in_place, RuntimeOptions());
  const PlanFor<ToyArgs> plan = prepare(ToyArgs{100}, {.runtime = &*brief});
  brief.reset();
  EXPECT_THAT(fake::record().launches, IsEmpty());
  EXPECT_EQ(plan.config().text(), "family=toy tile=1 wide=0");
  EXPECT_EQ(plan.family(), "toy");
  EXPECT_EQ(plan.origin(), Origin::heuristic);
  EXPECT_EQ(plan.workspace_bytes(), kCounterBytes + 128);
  EXPECT_THAT(plan.source(), HasSubstr("void toy_1"));
  EXPECT_THAT(plan.ptx(), HasSubstr(".entry toy_1"));
  plan.run({77});
  EXPECT_EQ(last_launch().params_as<ToyParams>().size, 77);
}

TEST_F(Calls, ARepeatedCallNeitherAllocatesNorWaits) {
  const driver::OwnedStream stream;
  toy({8}, stream.get(), tuned);
  const PlanFor<ToyArgs> plan = prepare(ToyArgs{8}, tuned);
  fake::reset();
  toy({7}, stream.get(), tuned);
  plan.run({6}, stream.get());
  const fake::Record record = fake::record();
  EXPECT_EQ(record.allocations + record.synchronisations + record.modules_loaded, 0);
  ASSERT_EQ(record.launches.size(), 2);
  for (const fake::Launch& launch : record.launches) EXPECT_EQ(launch.stream, stream.get());
}

TEST_F(Calls, PinsAreKeptOrRefused) {
  const auto pinned = [&](const char* pins) { return prepare(ToyArgs{8}, {Config(pins), &tuning}); };
  EXPECT_EQ(pinned("tile=7").origin(), Origin::pinned);
  EXPECT_THAT(counts(tuning), ElementsAre(1, 0, 0));
  EXPECT_EQ(pinned("wide=1").config().text(), "family=toy tile=2 wide=1");
  // The best of the pinned candidates does not pass for the best of all.
  EXPECT_EQ(pinned("").config().text(), "family=toy tile=2 wide=0");
  EXPECT_EQ(tuning.counters().tunings, 2);
  EXPECT_THAT(refusal([&] { pinned("tile=10"); }), HasSubstr("tile is 10; use 1 to 9"));
  EXPECT_THAT(refusal([&] { pinned("bm=1"); }), HasSubstr("no setting named bm"));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(error_of(ErrorKind::compile, [&] { pinned("tile=9"); }), HasSubstr("static_assert(9 != 9)"));
  }
}

TEST_F(Calls, TuneModeSearchesEachBucketOnceAndFreesItsInputs) {
  const std::size_t before = fake::record().bytes_in_use;
  toy({0}, nullptr, tuned);
  EXPECT_THAT(fake::record().launches, IsEmpty());
  for (const int size : {5, 8, 100}) {
    toy({size}, nullptr, tuned);
    EXPECT_EQ(last_launch().name, "toy_2");
  }
  EXPECT_THAT(counts(tuning), ElementsAre(4, 0, 2));
  EXPECT_LT(fake::record().bytes_in_use - before, 1 << 20);
}

TEST_F(Calls, ASearchThatCannotFitAllocatesNothing) {
  const Variable memory("FAKE_CUDA_MEMORY", "500000000");
  const tuner::SearchResult result =
      runtime.engine().tune(*toy_problem({1 << 29}), driver::Context::current());
  EXPECT_EQ(result.status, tuner::SearchResult::Status::out_of_memory);
  EXPECT_THAT(result.detail, HasSubstr("needs over 512 MiB"));
  EXPECT_EQ(fake::record().allocations, 0);
}

TEST_F(Calls, TuneModeLeavesHalfOfTheFreeMemory) {
  const Variable memory("FAKE_CUDA_MEMORY", "1500000000");
  EXPECT_EQ(prepare(ToyArgs{1 << 29}, tuned).origin(), Origin::tuned);
  EXPECT_EQ(prepare(ToyArgs{1 << 30, 1}, tuned).origin(), Origin::heuristic);
}

TEST_F(Calls, GreenContextsAreTunedApartByTheirSmsAndClusters) {
  for (const auto& [sms, cluster_blocks] : {std::pair{132, 16}, {16, 8}, {16, 2}, {32, 2}, {16, 8}})
    toy({8}, fake::green_stream(sms, cluster_blocks), tuned);
  EXPECT_EQ(tuning.counters().tunings, 4);
}

TEST_F(Calls, ASearchReplacesGuessesInLaterCalls) {
  EXPECT_EQ(prepare(ToyArgs{100}, options).origin(), Origin::heuristic);
  runtime.engine().tune(*toy_problem({8}), driver::Context::current());
  EXPECT_EQ(prepare(ToyArgs{100}, options).origin(), Origin::nearby);
  EXPECT_EQ(runtime.engine().tune(*toy_problem({8}), driver::Context::current()).status,
            tuner::SearchResult::Status::known);
  EXPECT_EQ(runtime.counters().tunings, 1);
}

TEST_F(Calls, FrozenModeNamesTheMissingKey) {
  const TemporaryFolder folder;
  Runtime frozen({Mode::frozen, folder / "cache.db"});
  const Gpu& gpu = known_gpu("h100");
  const std::string key =
      frozen.engine().kernels().key(toy_problem({5})->source(gpu, Config("tile=1 wide=0")), gpu);
  EXPECT_THAT(error_of(ErrorKind::not_cached, [&] { toy({5}, nullptr, {.runtime = &frozen}); }),
              AllOf(HasSubstr(key), HasSubstr("variant=0"), HasSubstr("size=8"),
                    HasSubstr(folder / "cache.db"), HasSubstr("hotforge prewarm")));
  EXPECT_THAT(counts(frozen), ElementsAre(0, 0, 0));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(Calls, AFirstCallUnderCaptureNeitherTunesNorWaits) {
  const driver::OwnedStream stream;
  for (int capture = 0; capture < 2; ++capture) {
    const driver::Graph graph(stream.get(), [&] { toy({8}, stream.get(), tuned); });
    EXPECT_EQ(last_launch().name, "toy_1");
  }
  EXPECT_EQ(fake::record().synchronisations, 0);
  EXPECT_THAT(counts(tuning), ElementsAre(1, 0, 0));
  toy({8}, stream.get(), tuned);
  EXPECT_EQ(last_launch().name, "toy_2");
}

TEST_F(Calls, ASearchLeavesACaptureOnAnotherStreamValid) {
  const driver::OwnedStream stream;
  const driver::Graph graph(stream.get(), [&] { prepare(ToyArgs{8}, tuned).run({8}, stream.get()); });
  EXPECT_EQ(last_launch().name, "toy_2");
}

TEST_F(Calls, TheCallersWorkspaceIsUsedOrRefused) {
  const driver::Buffer memory = buffer_on(0, 2 * kCounterBytes);
  const auto call = [&](Workspace workspace) { toy({8}, nullptr, {{}, &runtime, workspace}); };
  EXPECT_THAT(refusal([&] { call({memory.data(), 100}); }), HasSubstr("workspace.bytes is 100"));
  EXPECT_THAT(refusal([&] { call({memory.data() + 16, 100'000}); }), HasSubstr("aligned to 256"));
  EXPECT_THAT(refusal([&] { call({nullptr, 100'000}); }), HasSubstr("workspace.data"));
  EXPECT_THAT(refusal([&] {
                toy({.size = 8, .b = view(memory)}, nullptr, {{}, &runtime, {memory.data(), memory.size()}});
              }),
              AllOf(HasSubstr("workspace is"), HasSubstr("shares memory with b")));
  EXPECT_THAT(fake::record().launches, IsEmpty());
  call({memory.data(), memory.size()});
  EXPECT_EQ(last_launch().params_as<ToyParams>().workspace, memory.data());
  EXPECT_EQ(fake::record().allocations, 1);
}

TEST_F(Calls, RunOnTheTensorsDeviceAndLeaveTheCurrentOne) {
  const driver::Buffer far = buffer_on(1);
  for (const CallOptions& each : {options, tuned}) {
    toy({.a = view(far), .b = view(far)}, nullptr, each);
    prepare(ToyArgs{.a = view(far)}, each).run({.a = view(far)});
  }
  for (const fake::Launch& launch : fake::record().launches) ASSERT_EQ(launch.device, 1);
  EXPECT_EQ(driver::device_of("scratch", last_launch().params_as<ToyParams>().workspace), 1);
  EXPECT_EQ(driver::Context::current().device, 0);
  toy({}, nullptr, options);
  EXPECT_EQ(last_launch().device, 0);
  EXPECT_EQ(runtime.counters().compiles, 1);
}

TEST_F(Calls, MixedDevicesAndHostMemoryAreRefused) {
  const driver::Buffer near = buffer_on(0);
  const driver::Buffer far = buffer_on(1, 2 * kCounterBytes);
  const auto message = [&](const ToyArgs& args) { return refusal([&] { toy(args, nullptr, options); }); };
  EXPECT_THAT(message({.a = view(near), .b = view(far)}),
              HasSubstr("b is on device 1, but a is on device 0"));
  EXPECT_THAT(message({.b = Tensor(this, DType::u8, {1})}), HasSubstr("not GPU memory"));
  Tensor labelled = view(near);
  labelled.device = 7;
  EXPECT_THAT(message({.a = labelled}), HasSubstr("device is 7"));
  const Workspace workspace{far.data(), far.size()};
  EXPECT_THAT(refusal([&] {
                toy({.a = view(near)}, nullptr, {{}, &runtime, workspace});
              }),
              HasSubstr("workspace is on device 1"));
  const PlanFor<ToyArgs> plan = prepare(ToyArgs{.a = view(near)}, options);
  EXPECT_THAT(refusal([&] { plan.run({.a = view(far)}); }), HasSubstr("prepared for device 0"));
  EXPECT_THAT(fake::record().launches, IsEmpty());
}

TEST_F(Calls, ManyThreadsCompileAndTuneEachThingOnce) {
  constexpr int kThreads = 8;
  constexpr int kCalls = 200;
  const TemporaryFolder folder;
  Runtime shared({Mode::tune, folder / "cache.db"});
  const std::array memory{buffer_on(0), buffer_on(1)};
  std::barrier start(kThreads);
  const auto work = [&](int thread) {
    start.arrive_and_wait();
    for (int call = 0; call < kCalls; ++call) {
      toy({.size = 2 << call % 3, .a = view(memory.at(thread % 2))}, nullptr, {.runtime = &shared});
    }
  };
  {
    std::array<std::jthread, kThreads> threads;
    for (int i = 0; i < kThreads; ++i) threads.at(i) = std::jthread(work, i);
  }
  EXPECT_THAT(counts(shared), ElementsAre(4, 0, 3));
  // A search's own launches have size 1.
  int calls = 0;
  for (const fake::Launch& launch : fake::record().launches) {
    calls += launch.params_as<ToyParams>().size > 1 && launch.name == "toy_2" ? 1 : 0;
  }
  EXPECT_EQ(calls, kThreads * kCalls);
}

}  // namespace
}  // namespace hotforge::testing
