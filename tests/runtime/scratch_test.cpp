// The runtime's scratch memory and its contexts, over the fake driver.
#include <gmock/gmock.h>

#include <deque>
#include <set>
#include <thread>

#include "driver/buffer.h"
#include "driver/stream.h"
#include "runtime/engine.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/runtime/toy/toy.h"
#include "tests/support/host.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace hotforge::testing {
namespace {

using detail::ScratchPool;
using ::testing::HasSubstr;

// Sizes whose scratch streams keep for a while, and never.
constexpr int kMedium = 4 << 20;
constexpr int kLarge = 32 << 20;
constexpr std::size_t kLargeMapping = 34 << 20;

class Scratch : public ::testing::Test {
 protected:
  Scratch() {
    fake::reset();
    // An earlier test's graphs may still be on their way out.
    EXPECT_TRUE(eventually([] { return in_use() == 0; }));
  }
  ~Scratch() override {
    fake::hold_events(false);
    runtime.reset();
    EXPECT_TRUE(eventually([] { return in_use() == 0; }));
  }

  std::byte* scratch_of(Stream stream, int size = 8) {
    toy({size}, stream, {.runtime = &*runtime});
    return fake::record().launches.back().params_as<ToyParams>().workspace;
  }

  static std::size_t in_use() { return fake::record().bytes_in_use; }

  const driver::ContextScope scope{driver::Context::for_device(0)};
  std::optional<Runtime> runtime{std::in_place, RuntimeOptions()};
};

TEST_F(Scratch, EachStreamAndEachCaptureHasItsOwn) {
  const driver::OwnedStream a;
  const driver::OwnedStream b;
  std::set<std::byte*> areas{scratch_of(nullptr), scratch_of(a.get()), scratch_of(b.get())};
  EXPECT_TRUE(areas.contains(scratch_of(a.get())));
  std::deque<driver::Graph> graphs;
  for (int capture = 0; capture < 2; ++capture) {
    graphs.emplace_back(a.get(), [&] {
      std::byte* const area = scratch_of(a.get());
      EXPECT_EQ(scratch_of(a.get()), area);
      areas.insert(area);
    });
    graphs.back().launch(a.get());
  }
  EXPECT_EQ(areas.size(), 5);
  for (const std::byte* area : areas) {
    std::string counters(kCounterBytes, 'x');
    driver::download(counters.data(), area, counters.size());
    EXPECT_EQ(counters.find_first_not_of('\0'), std::string::npos);
  }
}

TEST_F(Scratch, GoesWithItsGraphAndNoSooner) {
  const driver::OwnedStream stream;
  for (const char* mapping : {"1", "0"}) {
    const Variable can_map("FAKE_CUDA_MAPPING", mapping);
    std::deque<driver::Graph> graphs;
    std::byte* last = nullptr;
    for (int capture = 0; capture < 20; ++capture)
      graphs.emplace_back(stream.get(), [&] { last = scratch_of(stream.get(), kLarge); });
    while (graphs.size() > 1) graphs.pop_front();
    EXPECT_TRUE(eventually([] { return in_use() <= kLargeMapping; }));
    EXPECT_EQ(driver::device_of("scratch", last + kLarge), 0);
    graphs.clear();
    EXPECT_TRUE(eventually([] { return in_use() == 0; }));
  }
}

TEST_F(Scratch, SmallGraphsShareAPageThatIsFreedWithNoWait) {
  const driver::OwnedStream stream;
  std::deque<driver::Graph> graphs;
  for (int capture = 0; capture < 20; ++capture)
    graphs.emplace_back(stream.get(), [&] { scratch_of(stream.get()); });
  EXPECT_EQ(in_use(), 2 << 20);
  runtime.reset();
  graphs.clear();
  EXPECT_TRUE(eventually([] { return in_use() == 0; }));
  EXPECT_EQ(fake::record().synchronisations, 0);
}

TEST_F(Scratch, PassesFromStreamToStream) {
  for (int i = 0; i < 100; ++i) scratch_of(driver::OwnedStream().get(), kMedium);
  EXPECT_LE(in_use(), ScratchPool::kKeptBytes + 2 * kMedium);
  EXPECT_EQ(fake::record().synchronisations, 0);
}

TEST_F(Scratch, StaysWithBusyStreamsAndIsFreedOnceTheyAreIdle) {
  fake::hold_events(true);
  std::set<std::byte*> areas;
  for (int i = 0; i < 10; ++i) {
    const driver::OwnedStream stream;
    std::byte* const area = scratch_of(stream.get(), kLarge);
    EXPECT_EQ(scratch_of(stream.get(), kLarge), area);
    areas.insert(area);
  }
  EXPECT_EQ(areas.size(), 10);
  // Only trimming asks about events from here, so this waits until it has passed over them all twice.
  fake::reset();
  EXPECT_TRUE(eventually([] { return fake::record().event_queries >= 18; }));
  EXPECT_EQ(in_use(), 10 * kLargeMapping);
  fake::hold_events(false);
  EXPECT_TRUE(eventually([] { return in_use() == kLargeMapping; }));
  EXPECT_TRUE(areas.contains(scratch_of(nullptr, kLarge)));
}

TEST_F(Scratch, OutgrownScratchStaysForWorkThatIsQueued) {
  const std::byte* small = scratch_of(nullptr);
  const std::byte* large = scratch_of(nullptr, 1 << 19);
  EXPECT_EQ(driver::device_of("large", large + kCounterBytes + (1 << 19) - 1), 0);
  EXPECT_EQ(driver::device_of("small", small), 0);
  EXPECT_EQ(scratch_of(nullptr, 1 << 19), large);
}

TEST_F(Scratch, ThreadsThatShareAStreamDoNotShareItMidCall) {
  ScratchPool pool;
  const driver::Context& context = driver::Context::current();
  for (const std::size_t bytes : {kCounterBytes, std::size_t{kLarge}}) {
    const ScratchPool::Lease first(pool, context, nullptr, bytes);
    std::thread([&] {
      const driver::ContextScope entered(context);
      EXPECT_NE(ScratchPool::Lease(pool, context, nullptr, bytes).data(), first.data());
    }).join();
  }
}

TEST_F(Scratch, ACallWorksAgainAfterThereWasNoRoom) {
  for (const int size : {8, kLarge}) {
    {
      const Variable full("FAKE_CUDA_MEMORY", "1000");
      EXPECT_THAT(error_of(ErrorKind::out_of_memory, [&] { scratch_of(nullptr, size); }),
                  HasSubstr("MiB free"));
    }
    EXPECT_NE(scratch_of(nullptr, size), nullptr);
  }
}

TEST_F(Scratch, APlanBorrowsOnAGreenContextsStream) {
  const PlanFor<ToyArgs> plan = prepare(ToyArgs{kLarge}, {.runtime = &*runtime});
  plan.run({kLarge});
  const Stream green = fake::green_stream(16, 2);
  for (int call = 0; call < 3; ++call) plan.run({kLarge}, green);
  EXPECT_EQ(fake::record().allocations, 2);
}

TEST_F(Scratch, AfterADeviceResetNothingStaleIsUsedOrFreed) {
  std::optional<PlanFor<ToyArgs>> plan;
  {
#ifdef __SANITIZE_ADDRESS__
    // A real reset frees these modules and events. The fake's keeps them, to notice a stale release.
    const __lsan::ScopedDisabler kept;
#endif
    plan = prepare(ToyArgs{8}, {.runtime = &*runtime});
    for (const int size : {8, kLarge}) scratch_of(nullptr, size);
  }
  fake::reset_device(0);
  const driver::ContextScope again(driver::Context::for_device(0));
  EXPECT_THAT(refusal([&] { plan->run({8}); }), HasSubstr("destroyed or reset"));
  EXPECT_EQ(driver::device_of("scratch", scratch_of(nullptr)), 0);

  const driver::Buffer others(kCounterBytes + 8);
  plan.reset();
  runtime.reset();
  EXPECT_EQ(fake::record().stale_releases, 0);
  EXPECT_TRUE(eventually([&] { return in_use() == others.size(); }));
}

}  // namespace
}  // namespace hotforge::testing
