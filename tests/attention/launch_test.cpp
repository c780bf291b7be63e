// What reaches the driver, which here is the fake one with two H100s.
#include <nlohmann/json.hpp>

#include "driver/context.h"
#include "hotforge/q_tma.h"
#include "hotforge/runtime.h"
#include "tests/attention/host.h"
#include "tests/fake_driver/fake_driver.h"

namespace hotforge::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

class AttentionLaunch : public ::testing::Test {
 protected:
  void SetUp() override { fake::reset(); }

  Tensor on_device(int device, DType dtype, std::initializer_list<std::int64_t> shape) {
    const driver::ContextScope scope(driver::Context::for_device(device));
    return {buffers_.emplace_back(1 << 20).data(), dtype, shape};
  }

  AttentionArgs args_of(int queries, int keys, int depth, int device = 0) {
    const Tensor kv = on_device(device, DType::f16, {1, keys, 2, depth});
    return {on_device(device, DType::f16, {1, queries, 8, depth}), kv, kv,
            on_device(device, DType::f16, {1, queries, 8, depth})};
  }

  Runtime runtime_{RuntimeOptions()};
  CallOptions options_{.runtime = &runtime_};

 private:
  std::vector<driver::Buffer> buffers_;
};

TEST_F(AttentionLaunch, AFallToTheNaiveKernelWarnsOnceAndThePlanSaysWhy) {
  ::testing::internal::CaptureStderr();
  flash_attention(args_of(300, 300, 13), nullptr, options_);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("slow naive kernel"));
  EXPECT_EQ(fake::record().launches.at(0).name, "attention_naive");

  ::testing::internal::CaptureStderr();
  const AttentionPlan plan = prepare(args_of(1000, 50, 13), options_);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(plan.family(), "naive");
  ASSERT_FALSE(plan.rejections().empty());
  EXPECT_THAT(plan.rejections().back().reason, HasSubstr("depth 13"));
}

TEST_F(AttentionLaunch, OnlyAChunkThatFillsItsLastWaveGoesUncut) {
  const auto last_launch = [&](int queries) {
    // Every token and key has the same memory.
    const auto rows = [&](std::int64_t count, std::int64_t heads) {
      return Tensor(on_device(0, DType::f16, {1}).data, DType::f16, {1, count, heads, 16}, {0, 0, 16, 1});
    };
    const Tensor kv = rows(65536, 8);
    flash_attention(
        {rows(queries, 32), kv, kv, on_device(0, DType::f16, {1, queries, 32, 16}), Mask::causal()}, nullptr,
        {.pins = Config("bm=128"), .runtime = &runtime_});
    return fake::record().launches.back().name;
  };
  // These have 32, 128 and 136 work tiles, for 132 SMs.
  EXPECT_EQ(last_launch(128), "attention_fa3_combine");
  EXPECT_EQ(last_launch(512), "attention_fa3");
  EXPECT_EQ(last_launch(544), "attention_fa3_combine");
}

TEST_F(AttentionLaunch, MhaSm90NeverFallsBack) {
  EXPECT_THAT(refusal([&] { mha_sm90(args_of(300, 300, 13), nullptr, options_); }),
              HasSubstr("fa3: depth 13"));
  EXPECT_THAT(fake::record().launches, IsEmpty());
}

TEST_F(AttentionLaunch, EachFamilyRunsOnTheTensorsDeviceAndOnlyIfThereAreQueries) {
  const driver::ContextScope scope(driver::Context::for_device(0));
  for (const std::string family : {"fa3", "fa2", "naive"}) {
    fake::reset();
    options_.pins.set("family", family);
    const AttentionPlan plan = prepare(args_of(300, 300, 16, 1), options_);
    plan.run(args_of(0, 300, 16, 1));
    EXPECT_THAT(fake::record().launches, IsEmpty());
    plan.run(args_of(300, 0, 16, 1));
    ASSERT_EQ(fake::record().launches.size(), 1);
    EXPECT_EQ(fake::record().launches[0].name, "attention_" + family);
    EXPECT_EQ(fake::record().launches[0].device, 1);
    EXPECT_EQ(&driver::Context::current(), &driver::Context::for_device(0));
  }
  AttentionArgs mixed = args_of(300, 300, 16, 1);
  mixed.v = args_of(300, 300, 16, 0).v;
  EXPECT_THAT(refusal([&] { flash_attention(mixed, nullptr, options_); }), HasSubstr("v is on"));
}

TEST_F(AttentionLaunch, AnOutputOnAnotherTensorIsRefusedByName) {
  const auto refusal_after = [&](const std::function<void(AttentionArgs&)>& change) {
    AttentionArgs args = args_of(300, 300, 13);
    args.lse = on_device(0, DType::f32, {1, 8, 300});
    args.kv_lengths = on_device(0, DType::i32, {1});
    change(args);
    return refusal([&] { flash_attention(args, nullptr, options_); });
  };
  using A = AttentionArgs&;
  EXPECT_THAT(refusal_after([](A a) { a.out.data = static_cast<char*>(a.k.data) + 26; }),
              AllOf(StartsWith("out is"), HasSubstr("shares memory with k,")));
  EXPECT_THAT(refusal_after([](A a) { a.out = a.q; }), HasSubstr("shares memory with q,"));
  EXPECT_THAT(refusal_after([](A a) { a.lse.data = a.out.data; }), HasSubstr("shares memory with"));
  EXPECT_THAT(refusal_after([](A a) { a.lse.data = a.kv_lengths.data; }),
              AllOf(StartsWith("lse is"), HasSubstr("with kv_lengths,")));
  EXPECT_THAT(fake::record().launches, IsEmpty());
}

TEST_F(AttentionLaunch, AMergeInPlaceTakesOnlyTheVerySameView) {
  const auto values = [&] { return on_device(0, DType::f16, {10, 8, 64}); };
  const auto lse = [&] { return on_device(0, DType::f32, {8, 10}); };
  MergeArgs args{values(), lse(), values(), lse()};
  args.out = args.b;
  args.out_lse = args.a_lse;
  const auto merge = [&] { return refusal([&] { merge_attention(args, nullptr, options_); }); };
  EXPECT_EQ(merge(), "no error");
  args.out_lse.strides = {1, 8};
  EXPECT_THAT(merge(), HasSubstr("shares memory with a_lse,"));
  args.out.data = static_cast<char*>(args.out.data) + 128;
  EXPECT_THAT(merge(), HasSubstr("shares memory with b,"));
}

TEST_F(AttentionLaunch, ABoundDoesNotChooseAnInvariantCallsKernels) {
  AttentionArgs args = args_of(300, 300, 16);
  args.batch_invariant = true;
  args.max_queries = 1;
  flash_attention(args, nullptr, options_);
  ASSERT_EQ(fake::record().launches.size(), 2);
  EXPECT_EQ(fake::record().launches[1].name, "attention_fa3");
}

TEST_F(AttentionLaunch, PlansKeepToAGreenContextsSmsAndClusters) {
  const AttentionArgs args = args_of(1, 1000, 16);
  const auto grid_on = [&](Stream stream) {
    flash_attention(args, stream, options_);
    return fake::record().launches.back().grid;
  };
  EXPECT_EQ(grid_on(nullptr).cluster, 8);
  EXPECT_EQ(grid_on(fake::green_stream(64, 8)).cluster, 8);
  EXPECT_EQ(grid_on(fake::green_stream(64, 2)).cluster, 1);
  const Stream narrow = fake::green_stream(16, 2);
  EXPECT_LE(grid_on(narrow).blocks[0], 16);
  EXPECT_THAT(error_of(ErrorKind::cuda, [&] { prepare(args, options_).run(args, narrow); }),
              HasSubstr("green context"));

  const driver::ContextScope entered(driver::Context::current().for_stream(narrow));
  EXPECT_EQ(prepare(args, options_).config().number("cluster"), 1);
  options_.pins.set("cluster", 4);
  EXPECT_THAT(refusal([&] { prepare(args, options_); }), HasSubstr("this context's SMs allow 2"));
}

TEST_F(AttentionLaunch, ALooseBoundIsTunedOnLikelyLengths) {
  // Pools of 150 keys a sequence and of a whole GPU, under a model's whole context.
  for (const std::int64_t pages : {5120, 1'000'000}) {
    const auto problem = erased_problem({.q = unread(DType::bf16, {512, 1, 32, 128}),
                                         .k = unread(DType::bf16, {pages, 16, 8, 128}),
                                         .v = unread(DType::bf16, {pages, 16, 8, 128}),
                                         .out = unread(DType::bf16, {512, 1, 32, 128}),
                                         .kv_lengths = unread(DType::i32, {512}),
                                         .page_table = unread(DType::i32, {512, 8192})});
    EXPECT_EQ(problem->bucket().text(), "batch=512 queries=1 keys=131072 total=512 span=0");
    EXPECT_NEAR(problem->work().bytes, std::min(pages * 65536.0, 0x1p30), 2e7);

    nlohmann::ordered_json written{{"op", "attention"}};
    problem->write_case(written);
    CaseReader reader(written);
    EXPECT_EQ(read_problem(reader)->bucket().text(), problem->bucket().text());
    written["max_keys"] = 100;
    EXPECT_THAT(refusal([&] { read_problem(reader); }), StartsWith("max_keys is 100"));
  }
}

TEST_F(AttentionLaunch, QTmaEncodesWhatTheDriverAcceptsAndRefusesAnOddAddress) {
  Tensor q = on_device(1, DType::bf16, {7, 32, 128});
  // The fake driver keeps just the address.
  EXPECT_EQ(q_tma(q, {.group = 4, .decoding = true}).map[0], bit_cast<u64>(q.data));
  q.data = static_cast<char*>(q.data) + 2;
  EXPECT_THAT(refusal([&] { q_tma(q); }), HasSubstr("aligned to 16 bytes"));
}

}  // namespace
}  // namespace hotforge::testing
