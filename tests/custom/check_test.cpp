// The inputs that a search makes, and its verdicts.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <set>

#include "base/hash.h"
#include "driver/stream.h"
#include "ops/custom/test_inputs.h"
#include "runtime/engine.h"
#include "runtime/workload/case.h"
#include "templates/custom/check_params.cuh"
#include "tests/custom/fixture.h"

namespace hotforge::testing {
namespace {

using Fill = Kernel::Fill;

class Checks : public CustomTest {
 protected:
  Checks() {
    spec_.source += "template <class E> __global__ void slow(const E*, E*, int, float) {}";
    spec_.arguments[1].kind = Kind::inout;
  }

  void add_reference() { spec_.reference = {"slow<T>", {{"rows"}}, {1}}; }

  /// For FAKE_CUDA_KERNELS.
  std::string script(int threads, const std::string& what) {
    call(Kernel(spec_), {matrix(), matrix()}, "threads=" + std::to_string(threads));
    return last_launch().cubin + "=" + what + " ";
  }

  KernelPlan tune() { return Kernel(spec_).prepare({x_, out_}, {.runtime = &tuning_}); }

  /// Those of a search on `item`, in the fake driver's memory, which is the host's.
  std::unique_ptr<TestInputs> inputs_of(const Kernel::Case& item) {
    return Kernel(spec_).workload({item}).data().cases[0].problem->test_inputs(
        runtime_.engine().test_setup(driver::Context::for_device(0), nullptr));
  }

  Kernel::Spec spec_ = scale_spec();
  Runtime tuning_{{.mode = Mode::tune, .cache = folder_ / "cache.db"}};
  Tensor x_ = matrix();
  Tensor out_ = matrix();
  driver::ContextScope entered_{driver::Context::for_device(0)};
};

TEST_F(Checks, TheFastestRightConfigWinsAndNoneSeesTheCallersTensors) {
  add_reference();
  const Variable kernels("FAKE_CUDA_KERNELS", script(64, "wrong") + script(256, "40"));
  fake::reset();
  const KernelPlan plan = tune();
  EXPECT_EQ(plan.config().number("threads"), 256);
  EXPECT_EQ(plan.origin(), Origin::tuned);
  int references = 0;
  for (const fake::Launch& launch : fake::record().launches) {
    references += launch.name.find("slow") != std::string::npos ? 1 : 0;
    for (int i = 0; i < std::ssize(launch.params); ++i)
      ASSERT_THAT(launch.params_as<void*>(i), ::testing::Not(::testing::AnyOf(x_.data, out_.data)));
  }
  EXPECT_EQ(references, 2);
  EXPECT_THAT(error_of(ErrorKind::unavailable,
                       [&] {
                         Kernel{spec_}({x_, out_}, nullptr, {Config("threads=64"), &tuning_});
                       }),
              HasSubstr("memory just before out was written"));
}

TEST_F(Checks, AConfigThatAStaticAssertRejectsLoses) {
  spec_.source += "static_assert(THREADS != 64, \"too few\");";
  std::ignore = tune();
  const auto trials = inspect(Kernel(spec_).workload({scale_case()}), Emit::trials, {&tuning_}).at(0).trials;
  ASSERT_EQ(trials.size(), 3);
  for (const Trial& trial : trials) {
    const bool few = trial.config.ends_with("=64");
    EXPECT_EQ(trial.status, few ? "rejected" : "timed");
    EXPECT_EQ(trial.detail.find("too few") != std::string::npos, few);
  }
}

TEST_F(Checks, ADefaultThatCannotBeTheReferenceBarsNothing) {
  {
    const Variable kernels("FAKE_CUDA_KERNELS", script(128, "wrong"));
    EXPECT_THAT(refusal([&] { tune(); }),
                HasSubstr("the default config fails the check against its own answer"));
  }
  EXPECT_EQ(tune().origin(), Origin::tuned);
}

TEST_F(Checks, NoUncheckedConfigStandsInForAWrongDefaultButMendingTheCheckLiftsTheBar) {
  add_reference();
  const Workload workload = Kernel(spec_).workload({scale_case()});
  {
    const Variable kernels("FAKE_CUDA_KERNELS", script(128, "wrong"));
    EXPECT_FALSE(bench(workload, {&runtime_}).at(0).ok);
  }
  EXPECT_THAT(error_of(ErrorKind::unavailable,
                       [&] {
                         call(Kernel(spec_), {x_, out_});
                       }),
              HasSubstr("mend the kernel"));
  spec_.arguments[1].rtol = 0.5;
  EXPECT_EQ(refusal([&] { call(Kernel(spec_), {x_, out_}); }), "no error");
}

TEST_F(Checks, IndicesNeedAFillOrASetupKernel) {
  const Kernel::Case item{{{"T", DType::i32}}, {{"rows", 4}, {"N", 2}}};
  EXPECT_THAT(refusal([&] { inputs_of(item); }),
              HasSubstr("kernel scale: x: it is int32, whose test values"));
  spec_.arguments[0].fill = {.kind = Fill::Kind::permutation, .high = "rows"};
  EXPECT_THAT(refusal([&] { inputs_of(item); }),
              HasSubstr("from 0 to 4, which has no room for its 8 distinct"));
  spec_.arguments[0].fill.reset();
  spec_.setup = {"slow<T>", {{}}, {1}};
  inputs_of(item);
  EXPECT_THAT(fake::record().launches.at(2).name, HasSubstr("slow"));
}

// Notes the first element of each tensor that it is launched on, and then damages them.
struct Vandal final : Launcher {
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }
  void launch(const void* args, Stream /*stream*/, std::byte* /*workspace*/) const override {
    for (const int index : {0, 1}) {
      const Tensor& tensor = *static_cast<const custom::Call*>(args)->tensors[index];
      int* const data = static_cast<int*>(tensor.data);
      seen.push_back({data[0], data[tensor.strides[0] * 3 + 2], static_cast<int>(tensor.strides[0])});
      data[0] = -5;
    }
  }
  mutable std::vector<std::array<int, 3>> seen;
};

TEST_F(Checks, EachCheckStartsFromTheFillsAndEachLaunchFromItsIndices) {
  spec_.source = "__global__ void scale(const T*, T*, int, float, int) {}";
  spec_.arguments.push_back({.name = "ld", .kind = Kind::stride, .dtype = "int32", .of = "x"});
  spec_.arguments[0].fill = {.kind = Fill::Kind::offsets, .low = 1, .high = "rows"};
  spec_.arguments[1].fill = {.kind = Fill::Kind::offsets, .low = 7, .high = 90};
  const auto inputs = inputs_of({{{"T", DType::i32}}, {{"rows", 4}, {"N", 3}}});
  const Vandal vandal;
  for (int i = 0; i < 2; ++i) std::ignore = inputs->check(vandal, nullptr);
  for (int i = 0; i < 2; ++i) inputs->launch(vandal, inputs->copies() - 1, nullptr);
  const std::array x{1, 4, 4};
  const std::array out{7, 90, 3};
  EXPECT_THAT(vandal.seen, ElementsAre(x, out, x, out, x, out, std::array{-5, 4, 4}, out));
}

RC_GTEST_PROP(Fills, APermutationHasNoValueTwiceAndOffsetsNeverFall, ()) {
  const std::int64_t low = *rc::gen::inRange(-50, 50);
  const std::int64_t count = *rc::gen::inRange(2, 200);
  const std::int64_t high = low + count + *rc::gen::element<std::int64_t>(0, 1, 100, 1LL << 39);
  const auto seed = *rc::gen::arbitrary<std::uint64_t>();
  const auto drawn = custom::ordered_values(Fill::Kind::permutation, low, high, count, seed);
  const std::set distinct(drawn.begin(), drawn.end());
  RC_ASSERT(std::ssize(distinct) == count);
  RC_ASSERT(*distinct.begin() >= low);
  RC_ASSERT(*distinct.rbegin() < high);
  RC_ASSERT(count < 20 || !std::ranges::is_sorted(drawn));
  const auto offsets = custom::ordered_values(Fill::Kind::offsets, low, high, count, seed);
  RC_ASSERT(std::ranges::is_sorted(offsets));
  RC_ASSERT(offsets.front() == low);
  RC_ASSERT(offsets.back() == high);
}

TEST(Tolerance, AllowsRoundingButNoOtherKindOfValue) {
  using custom::Type;
  const auto passes = [](Type type, double actual, double expected, double rtol, double atol) {
    alignas(8) std::array<std::array<std::byte, 16>, 2> memory{};
    custom::set_element(memory[0].data(), type, 1, actual);
    custom::set_element(memory[1].data(), type, 1, expected);
    return custom::error_share({memory[0].data(), memory[1].data(), type, 2, rtol, atol}, 1) <= 1;
  };
  for (const Type type : {Type::f16, Type::bf16, Type::f32, Type::e4m3}) {
    EXPECT_TRUE(passes(type, -10, -8, 0.125, 1));
    EXPECT_FALSE(passes(type, -11, -8, 0.125, 1));
    EXPECT_TRUE(passes(type, -0.0, 0, 0, 0));
    EXPECT_TRUE(passes(type, NAN, NAN, 0, 0));
    EXPECT_FALSE(passes(type, NAN, 1, 1e9, 1e9));
    EXPECT_FALSE(passes(type, 1, NAN, 1e9, 1e9));
  }
  EXPECT_TRUE(passes(Type::f32, INFINITY, INFINITY, 0, 0));
  EXPECT_FALSE(passes(Type::f32, 1, INFINITY, 1, 1));
  for (const Type type : {Type::uint8, Type::int32, Type::uint32, Type::int64}) {
    EXPECT_TRUE(passes(type, 200.9, 200, 0, 0));
    EXPECT_FALSE(passes(type, 201, 200, 0, 0));
    EXPECT_TRUE(passes(type, 201, 200, 0, 1));
  }
  const std::array<std::int64_t, 2> close{INT64_MAX, INT64_MAX - 1};
  EXPECT_GT(custom::error_share({&close[0], &close[1], Type::int64, 1}, 0), 1);
}

}  // namespace
}  // namespace hotforge::testing
