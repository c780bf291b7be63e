// What a call launches, and what it refuses.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "driver/context.h"
#include "driver/stream.h"
#include "driver/tensor_map.h"
#include "ops/custom/operation.h"
#include "runtime/workload/case.h"
#include "tests/custom/fixture.h"

namespace hotforge::testing {
namespace {

using Values = std::vector<Kernel::Value>;
using Calls = CustomTest;

TEST_F(Calls, TheFirstCompilesAndEachPassesItsValues) {
  const Kernel kernel(scale_spec());
  EXPECT_EQ(runtime_.counters().compiles, 0);
  const Tensor x = matrix();
  const Tensor out = matrix();
  call(kernel, {x, out, 0.5});
  const fake::Launch launch = last_launch();
  EXPECT_EQ(launch.params_as<void*>(0), x.data);
  EXPECT_EQ(launch.params_as<void*>(1), out.data);
  EXPECT_EQ(launch.params_as<int>(2), 10);
  EXPECT_EQ(launch.params_as<float>(3), 0.5);
  EXPECT_THAT(launch.grid.blocks, ElementsAre(3, 1, 1));
  EXPECT_EQ(launch.grid.threads, 128);

  call(kernel, {matrix(4001), matrix(4001)});
  EXPECT_EQ(last_launch().params_as<float>(3), 2);
  EXPECT_EQ(last_launch().grid.blocks[0], 1001);
  call(Kernel(scale_spec()), {x, out});
  EXPECT_EQ(runtime_.counters().compiles, 1);

  call(kernel, {x, out}, "THREADS=64");
  EXPECT_EQ(last_launch().grid.threads, 64);
  call(kernel, {matrix(10, 32), matrix(10, 32)});
  call(kernel, {matrix(10, 64, DType::f32), matrix(10, 64, DType::f32)});
  EXPECT_EQ(runtime_.counters().compiles, 4);
  EXPECT_EQ(fake::record().synchronisations, 0);
}

TEST_F(Calls, OneWithNoBlocksDoesNothing) {
  call(Kernel(scale_spec()), {matrix(0), matrix(0)});
  EXPECT_EQ(runtime_.counters().compiles, 0);
  Kernel(scale_spec()).prepare({matrix(), matrix()}, {.runtime = &runtime_}).run({matrix(0), matrix(0)});
  EXPECT_TRUE(fake::record().launches.empty());
}

TEST_F(Calls, BadValuesAreRefusedBeforeALaunch) {
  const Tensor x = matrix();
  const auto changed = [](const std::function<void(Tensor&)>& change) {
    Tensor tensor = matrix();
    change(tensor);
    return tensor;
  };
  const std::vector<std::pair<Values, std::string>> cases{
      {{x}, "out is absent; pass T=bf16 [rows=10, N=64]"},
      {{x, matrix(), 1, 2}, "scale is given 4 values; pass x, out, factor"},
      {{3, x}, "x is 3; pass T [rows, N]"},
      {{x, matrix(), x}, "factor is bf16 [10, 64]; pass a number"},
      {{x, matrix(11)}, "out is bf16 [11, 64]; pass T=bf16 [rows=10, N=64]"},
      {{x, matrix(10, 64, DType::f16)}, "out is fp16 [10, 64]"},
      {{unread(DType::bf16, {640}, 0), x}, "x is bf16 [640]"},
      {{matrix(1LL << 31, 8), x}, "rows is 2147483648; pass a whole number from 0 to 2147483647"},
      {{changed([](Tensor& t) { t.strides[0] = 128; }), x},
       "x has stride 128 in dimension 0, where the kernel takes 64"},
      {{changed([](Tensor& t) { t.data = static_cast<char*>(t.data) + 2; }), x}, "align it to 16 bytes"},
      {{changed([](Tensor& t) { t.data = nullptr; }), x}, "null pointer"},
      {{x, changed([](Tensor& t) { t.device = 1; })}, "out is on device 1"},
      {{x, x}, "shares memory with x"},
  };
  const Kernel kernel(scale_spec());
  for (const auto& each : cases)
    EXPECT_THAT(refusal([&] { call(kernel, each.first); }), HasSubstr(each.second));
  EXPECT_TRUE(fake::record().launches.empty());
}

TEST_F(Calls, APlanTakesOtherSizesButNoOtherVariant) {
  const KernelPlan plan = Kernel(scale_spec()).prepare({matrix(), matrix()}, {.runtime = &runtime_});
  EXPECT_TRUE(fake::record().launches.empty());
  EXPECT_THAT(plan.source(), HasSubstr("constexpr int N = 64;"));
  plan.run({matrix(999), matrix(999)});
  EXPECT_EQ(last_launch().params_as<int>(2), 999);
  EXPECT_THAT(refusal([&] {
                plan.run({matrix(1, 8), matrix(1, 8)});
              }),
              HasSubstr("N=8\" but the plan is for"));
}

TEST_F(Calls, ScalarsOfEachTypeArePassedOrCompiledIn) {
  const Kernel kernel({.name = "k",
                       .source =
                           "static_assert(GAIN == 0.1F && FLAG && BIG == -(1LL << 40));\n"
                           "__global__ void k(int* out, bool on, unsigned u, long long wide, int count) {}",
                       .arguments = {{"out", Kind::output, "int32", {"count", 3}},
                                     {"on", Kind::scalar, "bool"},
                                     {"GAIN", Kind::scalar, "fp32"},
                                     {"u", Kind::scalar, "uint32"},
                                     {"FLAG", Kind::scalar, "bool"},
                                     {"BIG", Kind::scalar, "int64"},
                                     {"wide", Kind::scalar, "int64"},
                                     {"count", Kind::scalar, "int32"}},
                       .constants = {"GAIN", "FLAG", "BIG"},
                       .launch = {.grid = {{}}, .block = {1}}});
  Values values{matrix(5, 3, DType::i32), true, 0.1, 4'000'000'000U, true, -(1LL << 40), -7, 5};
  call(kernel, values);
  EXPECT_EQ(last_launch().params_as<bool>(1), true);
  EXPECT_EQ(last_launch().params_as<unsigned>(2), 4'000'000'000U);
  EXPECT_EQ(last_launch().params_as<std::int64_t>(3), -7);
  values[7] = 6;
  EXPECT_THAT(refusal([&] { call(kernel, values); }), HasSubstr("pass int32 [count=6, 3]"));
  values[3] = -1;
  EXPECT_THAT(refusal([&] { call(kernel, values); }), HasSubstr("u is -1; pass a whole number from 0"));
  values[1] = 0.5;
  EXPECT_THAT(refusal([&] { call(kernel, values); }), HasSubstr("on is 0.5"));
}

TEST_F(Calls, ADeclaredStrideIsTheCallers) {
  Kernel::Spec spec = scale_spec();
  spec.source = "__global__ void scale(const T*, T*, int, float, int ld) {}";
  spec.arguments.push_back({.name = "ld", .kind = Kind::stride, .dtype = "int32", .of = "out"});
  const auto with_stride = [&](std::int64_t stride) {
    Tensor out = matrix();
    out.strides[0] = stride;
    return refusal([&] { call(Kernel(spec), {matrix(), out}); });
  };
  EXPECT_EQ(with_stride(72), "no error");
  EXPECT_EQ(last_launch().params_as<int>(4), 72);
  EXPECT_THAT(with_stride(68), HasSubstr("multiple of 16 bytes"));
  EXPECT_THAT(with_stride(32), HasSubstr("its own memory for each element"));
  EXPECT_THAT(with_stride(1LL << 31), HasSubstr("declare ld as int64"));
}

TEST_F(Calls, TheLaunchsShapeComesFromTheCompiledSource) {
  Kernel::Spec spec = scale_spec();
  spec.source += "struct Layout { T tile[THREADS][N * 8]; };";
  spec.launch = {.grid = {{"rows", "N / 32"}, {"sms", 1, 2}, {"rows"}},
                 .block = {32, "THREADS / 32", 2},
                 .cluster = {2, 4},
                 .shared_bytes = "sizeof(Layout)"};
  const Kernel kernel(spec);
  call(kernel, {matrix(), matrix()});
  const fake::Launch launch = last_launch();
  EXPECT_THAT(launch.grid.blocks, ElementsAre(6, 264, 10));
  EXPECT_THAT(launch.grid.threads_yz, ElementsAre(4, 2));
  EXPECT_EQ(launch.grid.cluster, 2);
  EXPECT_THAT(launch.grid.cluster_yz, ElementsAre(4, 1));
  EXPECT_EQ(launch.shared_bytes, 128 << 10);
  EXPECT_THAT(refusal([&] {
                call(kernel, {matrix(65536), matrix(65536)});
              }),
              HasSubstr("limit of 65535 blocks"));
  EXPECT_THAT(error_of(ErrorKind::cuda,
                       [&] {
                         call(kernel, {matrix(), matrix()}, "threads=256");
                       }),
              HasSubstr("262144 bytes of dynamic shared memory"));
}

TEST_F(Calls, DescriptorsAreMadeForEachCall) {
  const Kernel kernel(
      {.name = "k",
       .source = "using Map = const hotforge::TensorMap;\n"
                 "__global__ void k(__grid_constant__ Map q, int n, __grid_constant__ Map out) {}",
       .arguments = {{.name = "q", .dtype = "bf16", .shape = {"n", 8, 128}, .q_tma = {{"BM", 4, 64, 0, 1}}},
                     {"n", Kind::scalar, "int32"},
                     {.name = "out",
                      .kind = Kind::output,
                      .dtype = "T",
                      .shape = {"n", 256},
                      .tma = {{{"BM", 32}, 64}}}},
       .settings = {{"BM", {64}}},
       .launch = {.grid = {{"n", "BM"}}, .block = {128}}});
  const Tensor q = unread(DType::bf16, {100, 8, 128}, 0);
  Tensor out = matrix(100, 256);
  out.strides[0] = 512;
  call(kernel, {q, out});
  using Words = std::array<std::uint64_t, 16>;
  EXPECT_EQ(last_launch().params_as<Words>(0), q_tma(q, {64, 4, 64, false, true}).map);
  EXPECT_EQ(last_launch().params_as<int>(1), 100);
  alignas(128) Words expected{};
  const driver::ContextScope entered(driver::Context::for_device(0));
  driver::encode({out.data, 2, 2, {256, 100}, {1024}, {32, 64}, 64}, expected.data());
  EXPECT_EQ(last_launch().params_as<Words>(2), expected);
  EXPECT_THAT(refusal([&] { call(kernel, {q, matrix(100, 256, DType::f32)}); }), HasSubstr("box [32, 64]"));
  EXPECT_THAT(refusal([&] { call(kernel, {q, matrix(100, 256, DType::i64)}); }), HasSubstr("up to 4 bytes"));
}

TEST_F(Calls, TheFirstMayComeInACapture) {
  Runtime tuning({.mode = Mode::tune, .cache = folder_ / "cache.db"});
  const driver::ContextScope entered(driver::Context::for_device(0));
  const driver::OwnedStream stream;
  const driver::Graph graph(stream.get(), [&] {
    Kernel{scale_spec()}({matrix(), matrix()}, stream.get(), {.runtime = &tuning});
  });
  EXPECT_EQ(last_launch().stream, stream.get());
  EXPECT_EQ(tuning.counters().tunings, 0);
}

RC_GTEST_PROP(Signature, IsEqualExactlyWhenTheVariantAndBucketAre, ()) {
  Kernel::Spec spec = scale_spec();
  spec.constants.emplace_back("factor");
  const Kernel first(spec);
  spec.source += "\n";
  const Kernel second(spec);
  const auto draw = [&] {
    const Tensor x = matrix(*rc::gen::inRange(3, 6), *rc::gen::element(8, 8, 8, 16),
                            *rc::gen::element(DType::f16, DType::f16, DType::f16, DType::bf16));
    const Values values{x, x, *rc::gen::element(0.0, 0.0, 0.0, -0.0, 1.0)};
    const custom::Call call =
        custom::bind((*rc::gen::inRange(0, 4) == 0 ? first : second).definition(), values);
    return std::pair(custom::operation().signature(&call),
                     workload::identity(*custom::operation().problem(&call)));
  };
  const auto [signature, identity] = draw();
  const auto [other_signature, other_identity] = draw();
  RC_ASSERT((signature == other_signature) == (identity == other_identity));
}

}  // namespace
}  // namespace hotforge::testing
