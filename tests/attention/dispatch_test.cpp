// Which kernel a call gets on each GPU, and what NVRTC makes of it.
#include <fmt/core.h>

#include "base/tensor.h"
#include "examples/mask_functors.h"
#include "framework/embedded.h"
#include "jit/compiler.h"
#include "tests/attention/host.h"

namespace hotforge::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

struct Shape {
  int depth = 128;
  int queries = 4096;
  int page = 0;
  DType dtype = DType::bf16;
  Mask mask = Mask::causal();
  float softcap = 0;
  int heads = 32;
  int kv_heads = 8;
  bool e4m3 = false;
};

AttentionArgs args_of(const Shape& s) {
  AttentionArgs args{.mask = s.mask, .softcap = s.softcap};
  args.q = args.out = unread(s.dtype, {4, s.queries, s.heads, s.depth});
  args.k = args.v =
      unread(s.e4m3 ? DType::e4m3 : s.dtype, {4, s.page == 0 ? 4096 : s.page, s.kv_heads, s.depth});
  if (s.page != 0) {
    args.page_table = unread(DType::i32, {4, 4096 / s.page});
    args.kv_lengths = unread(DType::i32, {4});
  }
  return args;
}

Selection select(const AttentionArgs& args, const Gpu& gpu, std::string_view pins = "") {
  return erased_problem(args)->select(gpu, Config(pins));
}

Selection select(const Shape& shape, std::string_view gpu, std::string_view pins = "") {
  return select(args_of(shape), known_gpu(gpu), pins);
}

std::string family(const Selection& selection) {
  return std::string(selection.candidates.front().word("family"));
}

std::string reason_against(const Selection& selection, std::string_view family) {
  for (const Rejection& rejection : selection.rejections) {
    if (rejection.family == family) return rejection.reason;
  }
  return "not rejected";
}

TEST(AttentionDispatch, TensorCoresTakeEveryDepthPageAndGroupOnEveryGpu) {
  for (const auto& [name, gpu] : known_gpus()) {
    for (int depth = 8; depth <= 256; depth += 8) {
      const int group = std::array{1, 4, 7, 71}[depth / 8 % 4];
      for (const int page : {0, 1, 16, 24}) {
        const Selection selection =
            select({.depth = depth, .page = page, .heads = group, .kv_heads = 1}, name);
        ASSERT_EQ(family(selection), gpu.arch == 90 ? "fa3" : "fa2")
            << name << " depth " << depth << " page " << page;
        ASSERT_EQ(selection.warning, "");
      }
    }
  }
  for (const auto& [name, gpu] : known_gpus()) {
    for (int depth = 16; depth <= 256; depth += 16) {
      ASSERT_NE(family(select({.depth = depth, .page = 16, .e4m3 = true}, name)), "naive")
          << name << " depth " << depth;
    }
  }
  EXPECT_THAT(reason_against(select(Shape{}, "b200"), "fa3"), HasSubstr("this GPU is SM100"));
}

TEST(AttentionDispatch, FewQueriesTakeTheDecodeKernelUnlessPinned) {
  for (const auto& [name, gpu] : known_gpus()) {
    for (const int queries : {1, gpu.arch == 90 ? 4 : 16}) {
      EXPECT_EQ(family(select({.queries = queries, .page = 16}, name)), "decode") << name;
      EXPECT_EQ(family(select({.queries = queries, .page = 16}, name, "family=fa2")), "fa2") << name;
    }
    EXPECT_NE(family(select({.queries = 17, .page = 16}, name)), "decode") << name;
  }
}

TEST(AttentionDispatch, OnHopperOnlyNarrowKeysTakeASecondPassOfTheDecodeKernel) {
  EXPECT_EQ(family(select({.queries = 8, .page = 16}, "h100")), "fa3");
  for (const Shape& shape :
       {Shape{.depth = 64, .queries = 8, .page = 16}, {.queries = 8, .page = 16, .e4m3 = true}}) {
    const Selection selection = select(shape, "h100");
    EXPECT_EQ(family(selection), "decode");
    EXPECT_EQ(selection.candidates.front().number("bm"), 16);
  }
}

TEST(AttentionDispatch, DeepHeadsAndManyRowsStayOnTensorCores) {
  for (const auto& [name, gpu] : known_gpus()) {
    for (const int queries : {1, 4096}) {
      for (int depth = 288; depth <= 512; depth += 32) {
        for (const bool e4m3 : {false, true}) {
          const Selection selection =
              select({.depth = depth, .queries = queries, .page = 16, .e4m3 = e4m3}, name);
          ASSERT_EQ(family(selection), gpu.arch == 90 ? "fa3" : "fa2") << name << " depth " << depth;
        }
      }
    }
  }
  EXPECT_EQ(family(select({.queries = 16, .page = 16}, "h100")), "fa3");
}

TEST(AttentionDispatch, EveryCandidateForCachedSequencesBalances) {
  for (const int queries : {16, 300, 4096}) {
    for (const Config& config : select({.queries = queries, .page = 16}, "h100").candidates) {
      EXPECT_EQ(config.word("scheduler"), "balanced") << config.text();
      EXPECT_EQ(config.number("split"), 1) << config.text();
    }
  }
}

TEST(AttentionDispatch, TheNaiveKernelTakesTheRestWithReasonsAndAWarning) {
  AttentionArgs misaligned = args_of({});
  misaligned.k.data = static_cast<char*>(misaligned.k.data) + 2;
  for (const auto& [args, reason] : {std::pair{args_of({.dtype = DType::f32}), "fp32"},
                                     {args_of({.depth = 127}), "depth 127"},
                                     {args_of({.depth = 528}), "depth 528"},
                                     {misaligned, "multiples of 16 bytes"}}) {
    const Selection selection = select(args, known_gpu("h100"));
    EXPECT_EQ(family(selection), "naive");
    EXPECT_THAT(reason_against(selection, "fa3"), HasSubstr(reason));
    EXPECT_THAT(reason_against(selection, "fa2"), HasSubstr(reason));
    EXPECT_THAT(selection.warning, AllOf(HasSubstr("slow naive kernel"), HasSubstr(reason)));
  }
  EXPECT_THAT(select(args_of({}), {"Tesla T4", 75, 40, 65536}).warning, HasSubstr("this GPU is SM75"));
  EXPECT_EQ(select(Shape{}, "h100", "family=naive").warning, "");
}

TEST(AttentionDispatch, EveryCandidateKeepsThePins) {
  for (const char* pins : {"family=fa2", "family=fa2 bn=32", "family=fa2 bm=64 stages=1", "family=fa2 bn=128",
                           "warp_rows=16", "bn=64", "scheduler=tiled", "pack=2"}) {
    const Config wanted(pins);
    for (const Config& config : select(Shape{}, "h100", pins).candidates) {
      for (const auto& [name, value] : wanted.entries()) EXPECT_EQ(config.word(name), value) << pins;
      EXPECT_THAT(select(Shape{}, "h100", config.text()).candidates, ::testing::ElementsAre(config));
    }
  }
}

TEST(AttentionDispatch, ImpossiblePinsAreRefusedWithEachFamilysReason) {
  const auto complaint = [](const Shape& shape, std::string_view gpu, std::string_view pins) {
    return refusal([&] { select(shape, gpu, pins); });
  };
  EXPECT_THAT(complaint({}, "h100", "family=fa4"),
              AllOf(StartsWith("config value family is \"fa4\""), HasSubstr("fa3, fa2")));
  EXPECT_THAT(complaint({}, "h100", "tile=64"), HasSubstr("no setting named tile"));
  EXPECT_THAT(complaint({}, "h100", "bn=50"), AllOf(HasSubstr("fa3: bn is 50"), HasSubstr("fa2: bn is 50")));
  EXPECT_THAT(complaint({}, "a100", "family=fa3"), HasSubstr("this GPU is SM80"));
  EXPECT_THAT(complaint({}, "a100", "pack=3"), HasSubstr("pack is 3"));
  EXPECT_THAT(complaint({}, "a100", "bm=0"), HasSubstr("bm is 0"));
  EXPECT_THAT(complaint({}, "a100", "bm=wide"), HasSubstr("wide"));
  EXPECT_THAT(complaint({}, "l40s", "family=fa2 bn=128 stages=2"),
              HasSubstr("bytes of shared memory, and there are 101376"));
  EXPECT_THAT(complaint({.depth = 256}, "b200", "warp_rows=32"), HasSubstr("registers a thread"));
  EXPECT_THAT(complaint({.dtype = DType::f32}, "h100", "family=fa2"), HasSubstr("fp32"));
}

jit::Compiled compile(const Problem& problem, std::string_view name, std::string_view pins) {
  const Gpu& gpu = known_gpu(name);
  const Config config = problem.select(gpu, Config(pins)).candidates.front();
  return jit::Compiler(embedded_templates()).compile(problem.source(gpu, config), {gpu.target()});
}

void expect_clean(const Shape& shape, std::string_view gpu, std::string_view pins,
                  const std::vector<const char*>& instructions) {
  const auto problem = erased_problem(args_of(shape));
  SCOPED_TRACE(fmt::format("{} on {} with {}", problem->variant(), gpu, pins));
  const jit::Compiled compiled = compile(*problem, gpu, pins);
  EXPECT_EQ(compiled.report.flaw(), "");
  for (const char* instruction : instructions)
    EXPECT_NE(compiled.ptx.find(instruction), std::string::npos) << instruction;
}

constexpr std::array kOneGpuOfEachTarget{"a100", "l40s", "h100", "b200", "rtx5090"};

TEST(AttentionCompiles, Fa2ForEveryTarget) {
  const std::vector instructions{"cp.async.cg", "ldmatrix.sync.aligned.m8n8.x4.trans",
                                 "mma.sync.aligned.m16n8k16.row.col.f32.bf16", "ex2.approx.ftz"};
  for (const char* gpu : kOneGpuOfEachTarget) expect_clean({}, gpu, "family=fa2", instructions);
  expect_clean({.page = 16, .e4m3 = true}, "a100", "", instructions);
  expect_clean({.depth = 256, .page = 16}, "l40s", "", instructions);
  expect_clean({.depth = 64, .page = 1, .mask = Mask::window(127, 0)}, "rtx5090", "", instructions);
  expect_clean({.depth = 72, .dtype = DType::f16, .softcap = 50}, "a100", "",
               {"m16n8k16.row.col.f32.f16", "tanh.approx"});
}

TEST(AttentionCompiles, Fa3ForHopper) {
  const std::vector instructions{"wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg", "ex2.approx.ftz"};
  for (const int depth : {64, 128, 256}) expect_clean({.depth = depth}, "h100", "", instructions);
  expect_clean({.page = 16, .mask = Mask::window(1023, 0)}, "h100", "", instructions);
  expect_clean({.depth = 72, .page = 1, .dtype = DType::f16, .softcap = 50}, "h100", "",
               {"wgmma.mma_async", "cp.async.cg", "tanh.approx"});
}

TEST(AttentionCompiles, E4m3DeepHeadsAndSpans) {
  for (const int depth : {64, 96, 256})
    expect_clean({.depth = depth, .page = 16, .e4m3 = true}, "h100", "",
                 {"wgmma.mma_async", "cvt.rn.f16x2.e4m3x2"});
  expect_clean({.depth = 512, .queries = 1, .page = 16}, "h100", "", {"wgmma.mma_async"});
  expect_clean({.depth = 512, .page = 16}, "l40s", "", {"mma.sync"});
  const Mask images = Mask::window(1023, 0) | Mask::spans(unread(DType::i32, {4, 3, 2}));
  expect_clean({.depth = 256, .page = 16, .mask = images}, "h100", "", {"wgmma.mma_async"});
}

TEST(AttentionCompiles, NaiveAndMergeForEveryTarget) {
  const Tensor values = unread(DType::bf16, {10, 8, 64});
  const Tensor lse = unread(DType::f32, {8, 10});
  const MergeArgs args{values, lse, values, lse, values, lse};
  const auto merge = operation_named("merge_attention").problem(&args);
  for (const char* gpu : kOneGpuOfEachTarget) {
    expect_clean({.depth = 64, .dtype = DType::f32}, gpu, "", {"attention_naive"});
    EXPECT_EQ(compile(*merge, gpu, "").report.flaw(), "") << gpu;
  }
}

TEST(AttentionCompiles, ExampleFunctorsIntoTheFastKernels) {
  for (const Mask& mask : {examples::packed_documents(unread(DType::i32, {4, 4096})),
                           examples::prefix_lm(unread(DType::i32, {4})),
                           examples::speculative_tree(unread(DType::i64, {4, 64}))}) {
    expect_clean({.mask = mask}, "h100", "", {"wgmma.mma_async"});
    expect_clean({.mask = mask}, "a100", "", {"mma.sync"});
  }
}

TEST(AttentionDispatch, AFunctorsStandInSpansTheGapsOfAView) {
  Tensor view = unread(DType::i32, {4, 4096});
  view.strides[0] = 10000;
  const auto problem = erased_problem(args_of({.mask = examples::packed_documents(view)}));
  const Mask& kept = attention::kOperation.typed(*problem).mask;
  EXPECT_EQ(elements(kept.nodes()[1].functor.fields()[0].tensor), 3 * 10000 + 4096);
}

std::string functor_error(std::string_view source) {
  const auto problem =
      erased_problem(args_of({.mask = Mask::custom(Functor("my_mask", source).bind("limit", 5))}));
  return error_of(ErrorKind::compile, [&] { compile(*problem, "h100", ""); });
}

TEST(AttentionCompiles, AFunctorsMistakePointsAtTheUsersLine) {
  EXPECT_THAT(
      functor_error("bool visible(Position at) const {\r\n  // a typo\r\n  return at.key < limt;\r\n}"),
      AllOf(HasSubstr("my_mask(3)"), HasSubstr("\"limt\" is undefined"), HasSubstr("return at.key < limt;"),
            Not(HasSubstr("templates/"))));
  EXPECT_THAT(functor_error("bool visible(Position at) const {\n  return at.key < limit\n}"),
              HasSubstr("my_mask(3)"));
  EXPECT_THAT(functor_error("bool visible(int key) const { return key < limit; }"),
              HasSubstr("bool visible(Position at)"));
  EXPECT_THAT(functor_error("void visible(Position at) const {}"), HasSubstr("bool visible(Position at)"));
  EXPECT_THAT(functor_error("float score(float s) const { return s; }"),
              HasSubstr("float score(Position at, float s)"));
  EXPECT_THAT(
      functor_error(
          "bool visible(Position) const { return true; }\nbool classify(Tile) const { return true; }"),
      HasSubstr("Visible classify(Tile tile)"));
  EXPECT_THAT(functor_error("bool visibel(Position at) const { return true; }"),
              HasSubstr("defines bool visible(Position at)"));
}

}  // namespace
}  // namespace hotforge::testing
