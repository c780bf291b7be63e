// Arguments, workload cases, configs, compiles and launches, with no GPU.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <nlohmann/json.hpp>

#include "driver/context.h"
#include "framework/embedded.h"
#include "hotforge/runtime.h"
#include "jit/compiler.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"
#include "tests/support/problems.h"

namespace hotforge::gemv {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::refusal;

// No kernel runs, so the memory is never touched.
Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape) {
  return testing::unread(dtype, shape, 0);
}

Fp4GemvArgs call(int m = 2, int n = 40, int k = 512) {
  return {tensor(DType::bf16, {m, k}), tensor(DType::u8, {n, k / 2}), tensor(DType::e4m3, {n, k / 16}),
          tensor(DType::bf16, {m, n})};
}

std::string refusal_after(const std::function<void(Fp4GemvArgs&)>& change) {
  Fp4GemvArgs args = call();
  change(args);
  return refusal([&] { fp4_gemv(args); });
}

std::shared_ptr<const Problem> problem_of(const Json& object) {
  CaseReader reader(object);
  auto problem = kOperation.read_case(reader);
  reader.finish();
  return problem;
}

TEST(Arguments, AnOutputOnAnInputIsRefused) {
  using A = Fp4GemvArgs&;
  const auto shifted = [](const Tensor& input, int bytes) { return static_cast<char*>(input.data) + bytes; };
  EXPECT_THAT(refusal_after([&](A x) { x.out.data = shifted(x.a, 64); }), HasSubstr("shares memory with a,"));
  EXPECT_THAT(refusal_after([&](A x) { x.out.data = shifted(x.scales, -16); }), HasSubstr("with scales,"));
  EXPECT_THAT(refusal_after([&](A x) { x.bias = Tensor(x.out.data, DType::bf16, {40}), x.bias.device = 0; }),
              HasSubstr("with bias,"));
  EXPECT_THAT(refusal_after([&](A x) {
                x.residual = x.out;
                x.out.data = shifted(x.residual, 80);
              }),
              HasSubstr("with residual,"));
  EXPECT_EQ(refusal_after([](A x) { x.residual = x.out; }), "no error");
  // Columns of the buffer that holds the activations.
  EXPECT_EQ(refusal_after([&](A x) {
              x.a.strides[0] = x.out.strides[0] = 552;
              x.out.data = shifted(x.a, 1024);
            }),
            "no error");
}

TEST(Arguments, BadOnesAreRefusedByName) {
  using A = Fp4GemvArgs&;
  EXPECT_THAT(refusal_after([](A x) { x = call(2, 40, 24); }),
              AllOf(HasSubstr("K is 24"), HasSubstr("multiple of 16")));
  EXPECT_THAT(refusal_after([](A x) { x.a.dtype = DType::f32; }),
              HasSubstr("a is fp32 [2, 512]; pass bf16 or fp16"));
  EXPECT_THAT(refusal_after([](A x) { x.a.strides[1] = 2; }), HasSubstr("a has a last stride of 2"));
  EXPECT_THAT(refusal_after([](A x) { x.packed.shape[1] = 512; }),
              HasSubstr("packed is uint8 [40, 512]; pass uint8 [N, K/2] = [any, 256]"));
  EXPECT_THAT(refusal_after([](A x) { x.scales.shape[0] = 128; }),
              AllOf(HasSubstr("scales is e4m3 [128, 32]"), HasSubstr("[40, 32]")));
  EXPECT_THAT(refusal_after([](A x) { x.out = {}; }), HasSubstr("out is absent"));
  EXPECT_THAT(refusal_after([](A x) { x.out.shape[1] = 41; }), HasSubstr("out is bf16 [2, 41]"));
  EXPECT_THAT(refusal_after([](A x) { x.out.strides[0] = 39; }), HasSubstr("out has stride 39"));
  EXPECT_THAT(refusal_after([](A x) { x.global_scale = tensor(DType::f32, {2}); }),
              HasSubstr("global_scale is fp32 [2]"));
  EXPECT_THAT(refusal_after([](A x) { x.bias = tensor(DType::f32, {39}); }), HasSubstr("bias is fp32 [39]"));
  EXPECT_THAT(refusal_after([](A x) {
                x.residual = tensor(DType::f32, {1, 40});
              }),
              HasSubstr("residual is fp32 [1, 40]"));
  EXPECT_THAT(refusal_after([](A x) { x = call(1, 1, 2 * kMaxK); }), HasSubstr("the limits are"));
  EXPECT_THAT(refusal_after([](A x) { x.scales.device = 1; }), HasSubstr("scales is on device 1"));
}

TEST(Arguments, RowsNeedOnlyBeAsAlignedAsContiguousOnes) {
  Fp4GemvArgs args = call(2, 40, 704);
  args.scales.strides[0] = 88;
  EXPECT_FALSE(kOperation.check(args).variant.unaligned);
  args.scales.strides[0] = 45;
  EXPECT_TRUE(kOperation.check(args).variant.unaligned);
  EXPECT_THAT(erased_problem(args)->select(known_gpu("h100"), {}).warning, HasSubstr("not aligned"));
}

TEST(Cases, BadOnesAreRefusedByName) {
  EXPECT_THAT(refusal([] { problem_of({{"n", 8}, {"k", 40}}); }), HasSubstr("k is 40"));
  EXPECT_THAT(refusal([] { problem_of({{"k", 32}}); }), HasSubstr("n is missing"));
  EXPECT_THAT(refusal([] { problem_of({{"n", 8}, {"k", 32}, {"out", false}}); }), HasSubstr("out is false"));
}

Fp4GemvArgs any_call() {
  const auto floats = rc::gen::element(DType::bf16, DType::f16, DType::f32);
  const auto coin = rc::gen::arbitrary<bool>();
  const int m = *rc::gen::inRange(0, 40);
  const int n = *rc::gen::element(1, 40);
  Fp4GemvArgs args = call(m, n, *rc::gen::element(16, 704));
  args.a.dtype = *rc::gen::element(DType::bf16, DType::f16);
  args.out.dtype = *floats;
  args.packed.strides[0] += *rc::gen::element(0, 1);
  if (*coin) args.bias = tensor(*floats, {n});
  if (*coin) args.residual = tensor(*floats, {m, n});
  if (*coin)
    args.epilogue = Functor("f", "void store(int, int, float) const {}").bind("to", tensor(*floats, {n}));
  if (args.epilogue && *coin) args.out = {};
  args.silu = *coin;
  args.constant_weights = *coin;
  return args;
}

std::string key_of(const Problem& problem) { return problem.variant() + problem.bucket().text(); }

RC_GTEST_PROP(CaseKeys, ARecordedCallReadsBackAsTheSameKernel, ()) {
  const auto problem = erased_problem(any_call());
  Json object;
  problem->write_case(object);
  const auto again = problem_of(object);
  RC_ASSERT(key_of(*again) == key_of(*problem));
  const Gpu& gpu = known_gpu("h100");
  const Config config = problem->select(gpu, {}).candidates[0];
  RC_ASSERT(jit::listing(again->source(gpu, config)) == jit::listing(problem->source(gpu, config)));
}

RC_GTEST_PROP(CaseKeys, SignaturesDifferWhereKeysDo, ()) {
  std::map<Signature, std::string> keys;
  for (int i = 0; i < 20; ++i) {
    const Fp4GemvArgs args = any_call();
    const std::string key = key_of(*erased_problem(args));
    RC_ASSERT(keys.emplace(kOperation.signature(&args), key).first->second == key);
  }
}

RC_GTEST_PROP(Candidates, AreFewAndSuitTheRowsForAnyShape, ()) {
  const auto size = [](int most) {
    return *rc::gen::resize(100, rc::gen::inRange(1, 2 << *rc::gen::inRange(0, most)));
  };
  const int m = size(15);
  const auto problem = problem_of({{"m", m}, {"n", size(18)}, {"k", 16 * size(16)}});
  for (const auto& [name, gpu] : known_gpus()) {
    const std::vector<Config> candidates = problem->select(gpu, {}).candidates;
    RC_ASSERT(candidates.size() <= 14U);
    const auto offers = [&](std::string_view family) {
      return std::ranges::any_of(candidates,
                                 [&](const Config& each) { return each.word("family") == family; });
    };
    RC_ASSERT(candidates.front().word("family") == (m <= 16 ? "mma" : gpu.arch == 90 ? "wgmma" : "tiled"));
    // Families compete on both sides of the handover.
    RC_ASSERT(offers("mma") == (m <= 32));
    RC_ASSERT(offers("wgmma") == (m > 8 && gpu.arch == 90));
    for (const Config& config : candidates)
      RC_ASSERT(problem->select(gpu, config).candidates == std::vector{config});
  }
}

TEST(Pins, ImpossibleOnesSayWhy) {
  const auto problem = problem_of({{"m", 16}, {"n", 8192}, {"k", 28672}});
  const auto reason = [&](const char* pins) {
    return refusal([&] { (void)problem->select(known_gpu("h100"), Config(pins)); });
  };
  EXPECT_THAT(reason("family=mma splits=1"), HasSubstr("shared memory"));
  EXPECT_THAT(reason("family=mma warps=0"), HasSubstr("warps is 0"));
  EXPECT_THAT(reason("family=wgmma bm=256 bn=256 bk=64"), HasSubstr("registers"));
  EXPECT_THAT(reason("stages=99"), HasSubstr("stages is 99"));
}

jit::Compiled compiled(const Problem& problem, const Gpu& gpu, const Config& config) {
  static const jit::Compiler compiler = jit::Compiler(embedded_templates());
  return compiler.compile(problem.source(gpu, config), {gpu.target()});
}

TEST(Compile, EveryCandidateForAnH100IsFreeOfSpills) {
  const Gpu& gpu = known_gpu("h100");
  for (const Json& shape : {Json{{"m", 1}, {"n", 4096}, {"k", 14336}},
                            Json{{"m", 16}, {"n", 2880}, {"k", 2880}, {"dtype", "fp16"}},
                            Json{{"m", 2000}, {"n", 4096}, {"k", 4096}, {"bias", "bf16"}}}) {
    const auto problem = problem_of(shape);
    for (const Config& config : problem->select(gpu, {}).candidates) {
      const jit::Compiled result = compiled(*problem, gpu, config);
      EXPECT_EQ(result.report.flaw(), "") << shape << config.text();
      EXPECT_THAT(result.ptx, HasSubstr("griddepcontrol.wait"));
      EXPECT_EQ(result.ptx.find("mma.sync.aligned.m16n8k16") != std::string::npos,
                config.word("family") == "mma");
    }
  }
}

TEST(Compile, FamiliesServeEveryTarget) {
  const auto many = problem_of({{"m", 1000}, {"n", 4096}, {"k", 2880}});
  const auto problem =
      problem_of({{"m", 4}, {"n", 1000}, {"k", 720}, {"bias", "bf16"}, {"silu", true}, {"residual", "fp32"}});
  for (const char* name : {"a100", "l40s", "b200", "rtx5090"}) {
    const std::vector<Config> candidates = problem->select(known_gpu(name), {}).candidates;
    for (const Config& config : {candidates.front(), candidates.back()})
      EXPECT_EQ(compiled(*problem, known_gpu(name), config).report.flaw(), "")
          << name << " " << config.text();
    const Config tiled = many->select(known_gpu(name), {}).candidates.front();
    EXPECT_EQ(compiled(*many, known_gpu(name), tiled).report.flaw(), "") << name << " " << tiled.text();
  }
}

class Launches : public ::testing::Test {
 protected:
  Launches() { fake::reset(); }

  Runtime runtime{RuntimeOptions()};
  CallOptions options{.runtime = &runtime};
};

TEST_F(Launches, AFaultyEpilogueIsExplained) {
  const auto log = [&](const char* source, bool out) {
    Fp4GemvArgs args = call();
    args.epilogue = Functor("mine", source);
    if (!out) args.out = {};
    return testing::error_of(ErrorKind::compile, [&] { fp4_gemv(args, nullptr, options); });
  };
  EXPECT_THAT(log("float score(int, int, float v) const { return v; }", true),
              HasSubstr("an epilogue defines"));
  EXPECT_THAT(log("float apply(int, int, float v) const { return v; }", false),
              HasSubstr("must define store"));
  EXPECT_THAT(log("\nfloat apply(int, int, float v) const { return gain; }", true), HasSubstr("mine(2)"));
}

TEST_F(Launches, NewValuesAndTokenCountsCompileNothing) {
  Fp4GemvArgs args = call(9);
  args.epilogue =
      Functor("gain", "float apply(int, int, float v) const { return gain * v; }").bind("gain", 2.0F);
  fp4_gemv(args, nullptr, options);
  Fp4GemvArgs other = call(16);
  other.epilogue = Functor(args.epilogue).bind("gain", 3.0F);
  other.global_scale = tensor(DType::f32, {40});
  other.constant_weights = true;
  fp4_gemv(other, nullptr, options);
  EXPECT_EQ(runtime.counters().compiles, 1U);
  const fake::Launch last = fake::record().launches.back();
  EXPECT_EQ(last.params_as<Params>().end_token, 16);
  EXPECT_TRUE(last.grid.programmatic);
  EXPECT_EQ(last.params_as<Params>().functor[0], bit_cast<u32>(3.0F));
  EXPECT_TRUE(last.params_as<Params>().constant_weights);
}

TEST_F(Launches, SplitsAreJoinedForEachTileOfTokens) {
  options.pins = Config("splits=2");
  const Fp4GemvPlan plan = prepare(call(16), options);
  EXPECT_EQ(plan.workspace_bytes(), kCounterBytes + sizeof(float) * 2 * 16 * 40);
  plan.run(call(20));
  std::string launches;
  for (const fake::Launch& launch : fake::record().launches) {
    const auto params = launch.params_as<Params>();
    launches += fmt::format("{} {}-{}; ", launch.name, params.first_token, params.end_token);
  }
  EXPECT_EQ(launches, "fp4_gemv_mma 0-16; fp4_gemv_join 0-16; fp4_gemv_mma 16-20; fp4_gemv_join 16-20; ");
  EXPECT_THAT(refusal([&] { plan.run(call(16, 41)); }),
              AllOf(HasSubstr("n=41"), HasSubstr("prepare another plan")));
}

TEST_F(Launches, AnEmptyResultLaunchesNothing) {
  fp4_gemv(call(0), nullptr, options);
  fp4_gemv(call(1, 0), nullptr, options);
  EXPECT_THAT(fake::record().launches, ::testing::IsEmpty());
}

}  // namespace
}  // namespace hotforge::gemv
