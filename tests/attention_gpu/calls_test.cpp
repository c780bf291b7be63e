// How calls behave: every mask, plans, streams, threads, repeatability and warnings.
#include <gmock/gmock.h>

#include <thread>

#include "base/tensor.h"
#include "driver/stream.h"
#include "hotforge/runtime.h"
#include "templates/common/numeric.cuh"
#include "tests/attention_gpu/jobs.h"

namespace hotforge::testing {
namespace {

using ::testing::HasSubstr;

class AttentionCalls : public AttentionGpuTest {};

// Enough items that blocks finish in another order each time.
Case busy(unsigned seed = 1) {
  return {.queries = {400, 1, 233, 90},
          .keys = {400, 900, 300, 90},
          .mask = causal(),
          .heads = 32,
          .kv_heads = 8,
          .depth = 64,
          .operand = Operand::paged,
          .ragged_queries = true,
          .sharpness = 4,
          .seed = seed};
}

std::string result_bits(const Instance& instance) {
  std::string bits;
  for (const Tensor& tensor : {instance.args().out, instance.args().lse}) {
    bits.append(static_cast<const char*>(tensor.data), elements(tensor) * size_of(tensor.dtype));
  }
  return bits;
}

TEST_F(AttentionCalls, EveryKindOfMask) {
  for (const TestMask& mask :
       {window(37, 11), chunked(100), causal() & padded(), materialized(DType::boolean, true),
        materialized(DType::bf16, false), causal() & materialized(DType::f32, true), causal() & alibi(true),
        window(40, 0) | chunked(150), padded() | window(9, 9), stripes()}) {
    on_each_family(
        {.queries = {200, 3, 70}, .keys = {333, 500, 40}, .mask = mask, .heads = 4, .sharpness = 2});
  }
}

TEST_F(AttentionCalls, ExampleFunctors) {
  // More than 32 key tiles, which a kernel classifies in more than one run.
  for (const TestMask& mask : {packed_documents(), prefix_lm()}) {
    on_each_family({.queries = {500, 130}, .keys = {500, 4500}, .mask = mask, .heads = 2, .kv_heads = 1});
  }
  on_each_family({.queries = {64, 5, 33},
                  .keys = {4500, 5, 140},
                  .mask = speculative_tree(),
                  .operand = Operand::paged,
                  .ragged_queries = true});
}

TEST_F(AttentionCalls, EveryConventionOfLengths) {
  for (int choice = 0; choice < 8; ++choice) {
    on_each_family({.queries = {50, 2, 130},
                    .keys = {210, 40, 160},
                    .mask = causal(),
                    .operand = Operand::continuous,
                    .lengths_exclude_new = (choice & 1) != 0,
                    .new_keys = (choice & 2) != 0 ? std::vector{70, 0, 160} : std::vector<int>{},
                    .top_left = (choice & 4) != 0});
  }
}

TEST_F(AttentionCalls, EveryFa2SettingIsRight) {
  const Case dense{
      .queries = {389, 1, 0, 70}, .keys = {421, 777, 5, 33}, .mask = window(300, 0), .sharpness = 4};
  for (const char* pins : {"bm=96 warp_rows=16 pack=2", "bm=192 bn=32 warp_rows=32 stages=1",
                           "bn=128 warp_rows=16 q_registers=1 pack=1"}) {
    with_pins(dense, std::string("family=fa2 ") + pins);
  }
  Case paged = dense;
  paged.depth = 40;
  paged.operand = Operand::paged;
  paged.page = 5;
  for (const char* pins :
       {"bm=32 warp_rows=16", "bm=256 bn=16 warp_rows=16", "bn=48 warp_rows=32 q_registers=1 stages=1"}) {
    with_pins(paged, std::string("family=fa2 ") + pins);
  }
}

TEST_F(AttentionCalls, PrefillOverAnE4m3Cache) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    Case c{.queries = {200, 3, 70},
           .keys = {333, 500, 40},
           .mask = window(150, 0),
           .dtype = dtype,
           .depth = dtype == DType::f16 ? 48 : 128,
           .e4m3_kv = true,
           .k_descales = {0.5F, 3, -1},
           .v_descales = {0.01F, 2}};
    with_pins(c, "family=fa2 stages=1");
    c.operand = Operand::paged;
    c.softcap = 5;
    with_pins(c, "family=fa2 stages=2 bn=48 warp_rows=32");
    // With one key, the output is its value row: here every finite code.
    const auto code = [](const Element& at) -> double {
      return at.column % 128 == 127 ? 0.0F : static_cast<float>(bit_cast<E4M3>(static_cast<u8>(at.column)));
    };
    with_pins({.queries = {200}, .keys = {1}, .dtype = dtype, .depth = 256, .v = code, .e4m3_kv = true}, "",
              [=](const Instance& instance) {
                for (Element at{}; at.column < 256; ++at.column) {
                  if (instance.out(at) != code(at))
                    return "code " + std::to_string(at.column) + " is not exact";
                }
                return std::string();
              });
  }
}

TEST_F(AttentionCalls, TheSameConfigGivesTheSameBits) {
  on_each_family_by(
      [](Instance& instance, const Config& config, Stream stream) {
        instance.run(config, stream);
        const std::string first = result_bits(instance);
        for (int repeat = 0; repeat < 4; ++repeat) {
          instance.run(config, stream);
          EXPECT_TRUE(result_bits(instance) == first) << config.text();
        }
      },
      busy());
}

TEST_F(AttentionCalls, SchedulersGiveTheSameBits) {
  checks_by_itself_ = true;
  if (current_gpu().arch != 90) GTEST_SKIP() << "FA3 needs SM90";
  Instance instance(busy());
  Config config =
      erased_problem(instance.args())->select(current_gpu(), Config("family=fa3")).candidates.front();
  ASSERT_EQ(run_and_check(instance, config.set("scheduler", "queued"), nullptr), "");
  const std::string queued = result_bits(instance);
  for (const char* scheduler : {"transient", "tiled"}) {
    instance.run(config.set("scheduler", scheduler), nullptr);
    EXPECT_TRUE(result_bits(instance) == queued) << scheduler;
  }
}

TEST_F(AttentionCalls, OnePlanServesTwoStreamsAndNewThreadsAtOnce) {
  checks_by_itself_ = true;
  std::array<Instance, 2> instances{Instance(busy(1)), Instance(busy(2))};
  const std::array<driver::OwnedStream, 2> streams;
  for (const Config& config : configs_for(instances[0], false)) {
    for (Instance& instance : instances) instance.poison();
    const std::array mirrors{Mirror(instances[0].arena(), streams[0].get()),
                             Mirror(instances[1].arena(), streams[1].get())};
    const AttentionPlan plan = prepare(instances[0].args(mirrors[0]), {.pins = config});
    // These threads have no current context.
    const auto launch = [&](int i) {
      for (int repeat = 0; repeat < 10; ++repeat)
        EXPECT_NO_THROW(plan.run(instances[i].args(mirrors[i]), streams[i].get()));
    };
    {
      const std::jthread first(launch, 0);
      const std::jthread second(launch, 1);
    }
    for (int i = 0; i < 2; ++i) {
      mirrors[i].download(instances[i].args().out);
      mirrors[i].download(instances[i].args().lse);
      EXPECT_EQ(instances[i].check(), "") << config.text();
    }
  }
}

TEST_F(AttentionCalls, APlanIsRightPastTheSizesItWasPreparedFor) {
  Case small = busy();
  small.queries = {2};
  small.keys = {7};
  on_each_family_by(
      [=](Instance& instance, const Config& config, Stream stream) {
        Instance first(small);
        const AttentionPlan plan = prepare(first.args(Mirror(first.arena(), stream)), {.pins = config});
        const Mirror mirror(instance.arena(), stream);
        plan.run(instance.args(mirror), stream);
        mirror.download(instance.args().out);
        mirror.download(instance.args().lse);
      },
      busy());
}

TEST_F(AttentionCalls, NewValuesOfAFunctorCompileNothing) {
  checks_by_itself_ = true;
  Runtime runtime{RuntimeOptions()};
  const auto run = [&](Instance& instance, const Config& /*config*/, Stream stream) {
    const Mirror mirror(instance.arena(), stream);
    flash_attention(instance.args(mirror), stream, {.runtime = &runtime});
    mirror.download(instance.args().out);
    mirror.download(instance.args().lse);
  };
  for (unsigned seed = 1; seed <= 4; ++seed) {
    Instance instance({.queries = {200}, .keys = {200}, .mask = stripes() & prefix_lm(), .seed = seed});
    EXPECT_EQ(run_and_check(instance, {}, nullptr, {}, run), "");
  }
  EXPECT_EQ(runtime.counters().compiles, 1);
}

TEST_F(AttentionCalls, MhaSm90RunsFa3OrSaysWhyNot) {
  checks_by_itself_ = true;
  const auto run = [](Instance& instance, const Config& /*config*/, Stream stream) {
    const Mirror mirror(instance.arena(), stream);
    mha_sm90(instance.args(mirror), stream);
    mirror.download(instance.args().out);
    mirror.download(instance.args().lse);
  };
  Instance half(busy());
  Instance single({.queries = {30}, .keys = {30}, .dtype = DType::f32});
  if (current_gpu().arch == 90) {
    EXPECT_EQ(run_and_check(half, {}, nullptr, {}, run), "");
    EXPECT_THAT(run_and_check(single, {}, nullptr, {}, run), HasSubstr("q is fp32"));
  } else {
    EXPECT_THAT(run_and_check(half, {}, nullptr, {}, run), HasSubstr("needs SM90"));
  }
}

}  // namespace
}  // namespace hotforge::testing
