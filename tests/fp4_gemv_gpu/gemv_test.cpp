// fp4_gemv on a GPU, against the fp64 reference.
#include <fmt/core.h>

#include <cmath>

#include "driver/stream.h"
#include "runtime/engine.h"
#include "tests/fp4_gemv_gpu/fixture.h"

namespace hotforge::testing {
namespace {

class Fp4GemvSmoke : public GemvTest {};
class Fp4GemvCases : public GemvTest {};
class Fp4GemvShapes : public GemvTest {};
class Fp4GemvEpilogue : public GemvTest {};
class Fp4GemvStreams : public GemvTest {};

constexpr std::array kActivationTypes{DType::bf16, DType::f16};

Answer is(const std::vector<double>& row) {
  return [=](const GemvInstance& instance) {
    for (int n = 0; n < std::ssize(row); ++n) {
      if (instance.out(0, n) != row[n])
        return fmt::format("out[{}] is {}, not {}", n, instance.out(0, n), row[n]);
    }
    return std::string();
  };
}

void set_global_scale(GemvInstance& instance, const std::vector<double>& values) {
  instance.args.global_scale = instance.vector(DType::f32, static_cast<int>(values.size()));
  for (int i = 0; i < std::ssize(values); ++i) write(instance.args.global_scale, i, values[i]);
}

TEST_F(Fp4GemvSmoke, EachFamilyIsRight) {
  on_each_ending({.m = 1, .n = 3001, .k = 1152, .out_dtype = DType::bf16});
  on_each_ending({.m = 19, .n = 333, .k = 720, .dtype = DType::f16, .padding = 16});
}

TEST_F(Fp4GemvCases, NibblesAreLowFirstAndScalesHaveNoSign) {
  const auto change = [](GemvInstance& instance) {
    instance.fill(0, 0, 0xC0);
    for (int k = 0; k < 16; ++k) write(instance.args.a, k, k + 1);
    GemvInstance::byte(instance.args.packed, 0, 0) = 0x21;
    GemvInstance::byte(instance.args.packed, 0, 1) = 0xF7;
  };
  for (const DType dtype : kActivationTypes) on_each_candidate({.dtype = dtype}, change, is({-7}));
}

TEST_F(Fp4GemvCases, TheGlobalScaleComesBeforeRounding) {
  const auto change = [](GemvInstance& instance) {
    instance.fill(1, 0x77, 0x7E);
    set_global_scale(instance, {1.0 / 2688});
  };
  for (const DType dtype : kActivationTypes)
    on_each_candidate({.k = 4096, .dtype = dtype, .out_dtype = DType::f16}, change, is({4096}));
}

TEST_F(Fp4GemvCases, TinyAndHugeScalesSurvive) {
  const auto change = [](GemvInstance& instance) {
    instance.fill(1, 0x77, 0x7E);
    for (int i = 0; i < 2; ++i) GemvInstance::byte(instance.args.scales, 0, i) = 0x01;
  };
  for (const DType dtype : kActivationTypes)
    on_each_candidate({.n = 2, .k = 32, .dtype = dtype}, change, is({0.375, 86016}));
}

TEST_F(Fp4GemvCases, EveryCodeAndScaleDecodesExactly) {
  GemvCase c = kEveryCodeAndScale;
  for (const DType dtype : kActivationTypes) {
    c.dtype = dtype;
    on_each_ending(c, set_every_code_and_scale);
  }
}

TEST_F(Fp4GemvCases, FusedRowsHaveTheirOwnGlobalScale) {
  const auto change = [](GemvInstance& instance) {
    instance.fill(1, 0x22, 0x38);
    set_global_scale(instance, {0.5, 0.25});
  };
  on_each_candidate({.n = 2}, change, is({8, 4}));
}

TEST_F(Fp4GemvCases, ActivationsKeepTheirWholeRange) {
  for (const double size : {0x1p100, 0x1p-100})
    on_each_ending(
        {.k = 512}, [=](GemvInstance& instance) { instance.fill(size, 0x11, 0x38); }, is({256 * size}));
  for (const double size : {65504.0, 0x1p-24}) {
    on_each_ending(
        {.k = 512, .dtype = DType::f16}, [=](GemvInstance& instance) { instance.fill(size, 0x11, 0x38); },
        is({256 * size}));
  }
}

TEST_F(Fp4GemvCases, NaNStaysInItsOwnRowOrColumn) {
  on_each_candidate({.m = 3, .n = 40, .k = 528}, [](GemvInstance& instance) {
    write(instance.args.a, 528 + 7, std::nan(""));
    GemvInstance::byte(instance.args.scales, 17, 32) = 0xFF;
  });
}

TEST_F(Fp4GemvShapes, SmallIntegersGiveExactResults) {
  for (const auto& [n, k] : {std::pair(64, 256), {200, 128}, {4096, 14336}})
    on_each_candidate({.n = n, .k = k, .exact = true});
}

TEST_F(Fp4GemvShapes, SignedRandomDataIsWithinRounding) {
  for (const auto& [n, k] : {std::pair(64, 256), {200, 128}, {4096, 14336}})
    on_each_candidate({.n = n, .k = k});
  for (const int m : {2, 3, 8, 16})
    on_each_candidate({.m = m, .n = 2300, .k = 5120, .out_dtype = DType::bf16});
  on_each_candidate({.m = 35, .n = 150, .k = 28672, .dtype = DType::f16});
}

TEST_F(Fp4GemvShapes, KNeedOnlyBeAMultipleOf16) {
  for (const int k : {16, 48, 704, 1152, 2880, 4112}) {
    on_each_candidate({.m = 1, .n = 77, .k = k, .out_dtype = DType::f16});
    on_each_ending({.m = 9, .n = 77, .k = k, .dtype = DType::f16});
  }
}

TEST_F(Fp4GemvShapes, NMayBeAVocabulary) { on_each_candidate({.m = 2, .n = 262144, .k = 256}); }

TEST_F(Fp4GemvShapes, RowsMayBeStridedAndUnaligned) {
  for (const int padding : {16, 1}) {
    for (const int m : {1, 4, 21}) on_each_ending({.m = m, .n = 45, .k = 1024, .padding = padding});
  }
}

TEST_F(Fp4GemvShapes, AnEmptySumIsZero) { with_pins({.m = 2, .n = 5, .k = 0}, ""); }

TEST_F(Fp4GemvShapes, EveryMmaSettingIsRight) {
  for (const char* pins : {"warps=1", "warps=3", "warps=7 splits=3", "stages=1", "stages=5 warps=4",
                           "blocks=1", "blocks=3 warps=2", "splits=20", "activations=registers",
                           "activations=shared", "overlap=1", "batch=3"}) {
    for (const int m : {1, 13})
      with_pins({.m = m, .n = 20011, .k = 1280}, fmt::format("family=mma {}", pins));
  }
}

TEST_F(Fp4GemvShapes, OffsetsMayPass32Bits) {
  checks_by_itself_ = true;
  GemvInstance instance({.n = 3, .k = 512});
  const Mirror mirror(instance.arena, nullptr);
  constexpr std::int64_t kStride = (std::int64_t{1} << 31) + 256;
  const driver::Buffer far(2 * kStride + 256);
  Fp4GemvArgs args = on_gpu(instance.args, mirror);
  for (int n = 0; n < 3; ++n)
    driver::upload(far.data() + n * kStride, &GemvInstance::byte(instance.args.packed, n, 0), 256);
  args.packed = Tensor(far.data(), DType::u8, {3, 256}, {kStride, 1});
  for (const char* pins : {"family=mma", "family=warp", "family=tiled", "family=wgmma"}) {
    if (current_gpu().arch != 90 && std::string_view(pins).ends_with("wgmma")) continue;
    driver::fill(args.out.data, 0xFF, 3 * sizeof(float));
    fp4_gemv(args, nullptr, {.pins = Config(pins)});
    mirror.download(instance.args.out);
    EXPECT_EQ(instance.check(), "") << pins;
  }
}

TEST_F(Fp4GemvEpilogue, BuiltInStepsApplyInOrder) {
  const GemvCase c{.m = 18, .n = 300, .k = 512, .out_dtype = DType::bf16, .padding = 16};
  for (int steps = 1; steps < 8; ++steps) {
    on_each_ending(c, [=](GemvInstance& instance) {
      Fp4GemvArgs& args = instance.args;
      args.global_scale = instance.vector(DType::f32, c.n);
      args.multiplier = 0.02F;
      if ((steps & 1) != 0) args.bias = instance.vector(DType::f16, c.n);
      args.silu = (steps & 2) != 0;
      if ((steps & 4) != 0) args.residual = instance.matrix(DType::f32, c.m, c.n);
    });
  }
}

TEST_F(Fp4GemvEpilogue, TheResidualMayBeTheOutput) {
  on_each_ending({.m = 5, .n = 99, .k = 512}, [](GemvInstance& instance) {
    instance.args.residual = instance.args.out = instance.matrix(DType::bf16, 5, 99);
  });
}

TEST_F(Fp4GemvEpilogue, AFunctorFollowsTheBuiltInSteps) {
  on_each_ending({.m = 20, .n = 99, .k = 512}, [](GemvInstance& instance) {
    const Tensor shift = instance.vector(DType::bf16, 99);
    instance.args.bias = instance.vector(DType::f32, 99);
    instance.args.epilogue =
        Functor("clip", "float apply(int m, int n, float v) const { return fminf(v, top + m) - shift[n]; }")
            .bind("top", 3.0F)
            .bind("shift", shift);
    instance.epilogue = [=](int m, int n, double value) { return std::min(value, 3.0 + m) - read(shift, n); };
  });
}

TEST_F(Fp4GemvEpilogue, AFunctorMayReplaceTheStoreAndSeesEachElementOnce) {
  constexpr int kM = 20;
  constexpr int kN = 99;
  const auto change = [](GemvInstance& instance) {
    instance.args.epilogue =
        Functor("elsewhere", R"(void store(int m, int n, float v) const {
                                                       to[m * width + n] = v;
                                                       atomicAdd(calls + m * width + n, 1);
                                                     })")
            .bind_output("calls", instance.arena.integers(std::vector(std::size_t{kM} * kN, 0)))
            .bind_output("to", std::exchange(instance.args.out, {}))
            .bind("width", kN);
  };
  on_each_ending({.m = kM, .n = kN, .k = 512}, change, [](GemvInstance& instance) {
    const auto& fields = instance.args.epilogue.fields();
    for (int i = 0; i < kM * kN; ++i) {
      if (read(fields[0].tensor, i) != 1) return fmt::format("element {} was not stored once", i);
    }
    instance.args.out = fields[1].tensor;
    return instance.check();
  });
}

// A kernel that fails the tuner's check never runs again, so the check must not fail a right one.
TEST_F(Fp4GemvEpilogue, TheTunerPassesFunctorsThatGiveNanOverflowOrDependOnOrder) {
  for (const char* body :
       {"return sqrtf(v);", "return v * 1e5F;", "if (v > 0) list[atomicAdd(count, 1)] = n; return v;"}) {
    jobs_.emplace_back([=](Stream stream) -> std::string {
      GemvInstance instance({.m = 2, .n = 4096, .k = 512, .out_dtype = DType::f16});
      instance.args.epilogue =
          Functor("odd", fmt::format("float apply(int m, int n, float v) const {{ {} }}", body))
              .bind_output("count", instance.arena.integers({0}))
              .bind_output("list", instance.arena.integers(std::vector(2 * 4096, 0)));
      const auto problem = erased_problem(instance.args);
      Runtime runtime{RuntimeOptions()};
      detail::Engine& engine = runtime.engine();
      const driver::Context& context = driver::Context::current();
      const Verdict verdict =
          problem->test_inputs(engine.test_setup(context, stream, 0))
              ->check(*engine.plan(problem, context, Config("family=warp")).launcher, nullptr);
      return verdict.ok ? "" : body + (": " + verdict.detail);
    });
  }
}

// Each call reads what the one before wrote and overwrites what it read, with nothing between them.
TEST_F(Fp4GemvStreams, OverlappedLaunchesKeepTheirOrder) {
  checks_by_itself_ = true;
  constexpr int kSize = 2048;
  constexpr int kCalls = 40;
  GemvInstance instance({.m = 2, .n = kSize, .k = kSize, .out_dtype = DType::bf16, .exact = true});
  instance.args.multiplier = 1 / (3.9F * std::sqrt(float{kSize}));
  const driver::OwnedStream stream;
  for (const char* pins :
       {"family=mma", "family=mma splits=2", "family=warp", "family=tiled", "family=wgmma"}) {
    if (current_gpu().arch != 90 && std::string_view(pins).ends_with("wgmma")) continue;
    const auto chain = [&](bool constant_weights, bool apart) {
      const Mirror mirror(instance.arena, stream.get());
      Fp4GemvArgs args = on_gpu(instance.args, mirror);
      const Fp4GemvPlan plan = prepare(args, {.pins = Config(pins)});
      args.constant_weights = constant_weights;
      for (int i = 0; i < kCalls; ++i) {
        plan.run(args, stream.get());
        if (apart) driver::synchronize(stream.get());
        std::swap(args.a, args.out);
      }
      std::vector<std::uint16_t> bits(std::size_t{2} * kSize);
      driver::download(bits.data(), args.a.data, 2 * bits.size(), stream.get());
      return bits;
    };
    const std::vector<std::uint16_t> expected = chain(false, true);
    const double first = read(Tensor(expected.data(), DType::bf16, {1}), 0);
    ASSERT_TRUE(std::isnormal(first)) << first;
    EXPECT_EQ(chain(false, false), expected) << pins;
    EXPECT_EQ(chain(true, false), expected) << pins;
  }
}

TEST_F(Fp4GemvStreams, ConstantWeightsChangeNoResult) {
  for (const int m : {1, 16}) {
    on_each_candidate({.m = m, .n = 700, .k = 8192},
                      [](GemvInstance& instance) { instance.args.constant_weights = true; });
  }
}

}  // namespace
}  // namespace hotforge::testing
