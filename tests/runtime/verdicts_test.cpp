// A binary that was found wrong on a GPU model never runs there.
#include <gmock/gmock.h>

#include <set>

#include "cache/maintenance.h"
#include "runtime/deploy/needs.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/runtime/toy/toy.h"
#include "tests/support/host.h"

namespace hotforge::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Status = tuner::SearchResult::Status;

class Verdicts : public ::testing::Test {
 protected:
  Verdicts() { fake::reset(); }

  // In a runtime of its own unless one is given, as another process would.
  Status search(int size, const char* kernels, bool retune = false, Runtime* in = nullptr) const {
    const Variable script("FAKE_CUDA_KERNELS", kernels);
    const Runtime other({.cache = file});
    detail::Engine& engine = in != nullptr ? in->engine() : other.engine();
    const auto problem = toy_problem({size});
    if (retune) engine.cache().forget_trials(engine.tuning_key(*problem, context.gpu));
    return engine.tune(*problem, context, {}, {.timer = {.pause = {}}, .retune = retune}).status;
  }

  // The entry point that a call launches, or its error.
  static std::string call(Runtime& in, int size, const char* pins = "") {
    const std::size_t before = fake::record().launches.size();
    const std::string error = error_of(ErrorKind::unavailable, [&] {
      toy({size}, nullptr, {Config(pins), &in});
    });
    return fake::record().launches.size() > before ? fake::record().launches.back().name : error;
  }

  const TemporaryFolder folder;
  const std::string file = folder / "cache.db";
  const driver::Context& context = driver::Context::for_device(0);
  const driver::ContextScope scope{context};
  Runtime runtime{{.cache = file}};
};

TEST_F(Verdicts, HoldInEveryBucketModeAndFileAndUnderPins) {
  // The large bucket's default and winner, toy_3, then fails in a small one.
  search(kLargeToy, "toy_3=50");
  search(8, "toy_3=wrong toy_2=50");
  cache::export_file({file}, folder / "shipped.db");
  for (const Mode mode : {Mode::compile, Mode::frozen, Mode::tune}) {
    Runtime later({mode, "", {folder / "shipped.db"}});
    EXPECT_EQ(call(later, kLargeToy), "toy_4");
    EXPECT_EQ(call(later, 2 * kLargeToy), "toy_4");
    EXPECT_THAT(call(later, 64, "tile=3"),
                AllOf(HasSubstr("wrong answer on the NVIDIA H100"), HasSubstr("size=8"),
                      HasSubstr("the guard was written"), HasSubstr("--retune")));
  }
  EXPECT_EQ(runtime.engine().resolve(*toy_problem({kLargeToy}), known_gpu("h200")).config.number("tile"), 3);
}

TEST_F(Verdicts, AnotherBucketsSearchDoesNotRunTheBinary) {
  search(8, "toy_1=wrong");
  fake::reset();
  EXPECT_EQ(search(64, "toy_1=1"), Status::tuned);
  for (const fake::Launch& launch : fake::record().launches) ASSERT_NE(launch.name, "toy_1");
}

TEST_F(Verdicts, IfNoneIsLeftTheCallFailsInEveryMode) {
  EXPECT_EQ(search(kLargeToy, "toy_3=wrong toy_4=wrong"), Status::no_winner);
  for (const Mode mode : {Mode::compile, Mode::frozen, Mode::tune}) {
    Runtime later({mode, file});
    EXPECT_THAT(call(later, 2 * kLargeToy), HasSubstr("every kernel for toy"));
  }
}

TEST_F(Verdicts, EachOperationGoesThroughItsBinariesOnceAndThenFails) {
  const Workload workload = Workload::parse(R"({"version": 1, "cases": [
      {"op": "attention", "heads": 8, "depth": 64, "batch": [[1, 512, 512]]},
      {"op": "attention", "heads": 8, "depth": 64, "batch": [[4, 1, 512]], "batch_invariant": true},
      {"op": "fp4_gemv", "m": 4, "n": 256, "k": 1024},
      {"op": "fp8_index", "heads": 64, "depth": 128, "batch": [[1, 1, 512]]}]})");
  detail::Engine engine({});
  for (const workload::Case& item : workload.data().cases) {
    const Problem& problem = *item.problem;
    std::set<std::string> barred;
    while (const std::optional<detail::Resolution> best = engine.try_resolve(problem, context.gpu)) {
      const std::string binary = engine.kernels().key(problem.source(context.gpu, best->config), context.gpu);
      ASSERT_TRUE(barred.insert(binary).second) << item.id;
      engine.record({.model = context.gpu.model, .binary = binary, .detail = "it is off by one"});
    }
    EXPECT_THAT(error_of(ErrorKind::unavailable, [&] { engine.plan(item.problem, context); }),
                HasSubstr("off by one"))
        << item.id;
  }
}

TEST_F(Verdicts, ReachPlansThatWereAlreadyMade) {
  const PlanFor<ToyArgs> plan = prepare(ToyArgs{64}, {.runtime = &runtime});
  EXPECT_EQ(call(runtime, 64), "toy_1");
  EXPECT_EQ(call(runtime, 64, "tile=1"), "toy_1");
  search(8, "toy_1=wrong");
  // Another process's verdict is seen at the next first call.
  EXPECT_EQ(call(runtime, 16), "toy_2");
  EXPECT_EQ(call(runtime, 64), "toy_2");
  EXPECT_THAT(call(runtime, 64, "tile=1"), HasSubstr("wrong answer"));
  EXPECT_THAT(error_of(ErrorKind::unavailable, [&] { plan.run({64}); }), HasSubstr("prepare the plan again"));

  // The runtime's own is seen at once, even by a plan that was tuned.
  search(kLargeToy, "");
  EXPECT_EQ(call(runtime, kLargeToy), "toy_3");
  search(32, "toy_3=wrong", false, &runtime);
  EXPECT_EQ(call(runtime, kLargeToy), "toy_4");
}

TEST_F(Verdicts, OnlyARetuneOfTheBucketThatFailedLiftsOne) {
  search(8, "toy_1=wrong");
  EXPECT_EQ(search(8, "toy_1=50"), Status::known);
  EXPECT_EQ(search(64, "toy_1=50", true), Status::tuned);
  EXPECT_EQ(call(runtime, 64), "toy_2");
  search(8, "toy_1=wrong", true);
  EXPECT_THAT(call(runtime, 64, "tile=1"), HasSubstr("wrong answer"));
  search(8, "toy_1=50", true);
  EXPECT_EQ(call(runtime, 64, "tile=1"), "toy_1");
  EXPECT_EQ(call(runtime, 8), "toy_1");
}

}  // namespace
}  // namespace hotforge::testing
