// The indexer's arguments, workload cases, choice of kernel, compiles and launches, over the fake driver.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "driver/context.h"
#include "framework/embedded.h"
#include "hotforge/runtime.h"
#include "jit/compiler.h"
#include "ops/fp8_index/tensor_core.h"
#include "runtime/engine.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/fp8_index/harness/instance.h"
#include "tests/support/host.h"
#include "tests/support/problems.h"

namespace hotforge::indexer {
namespace {

using ::testing::HasSubstr;
using testing::IndexCase;
using testing::IndexInstance;
using testing::refusal;
using ::testing::StartsWith;

std::shared_ptr<const Problem> read(const Json& changes) {
  Json object{{"op", "fp8_index"}, {"heads", 64}, {"depth", 128}, {"batch", {{1, 2048, 8192}}}};
  object.update(changes);
  CaseReader reader(object);
  std::shared_ptr<const Problem> problem = read_problem(reader);
  reader.finish();
  return problem;
}

Json decode(int queries, int page = 64) {
  return {{"layout", "paged"}, {"page", page}, {"batch", {{8, queries, 8192}}}};
}

Json with(Json object, const Json& changes) {
  object.update(changes);
  return object;
}

const Json kPrefill = Json::object();

// Gives `args` to the scalar kernel of `planned`. Neither's memory need be a GPU's.
void launch_as(const Fp8IndexArgs& planned, const Fp8IndexArgs& args) {
  Runtime runtime(RuntimeOptions{});
  const driver::ContextScope scope(driver::Context::current());
  runtime.engine()
      .plan(erased_problem(planned), driver::Context::current(), Config("family=scalar"))
      .launcher->launch(&args, nullptr, nullptr);
}

TEST(Fp8IndexArguments, BadOnesAreRefusedByName) {
  const IndexInstance ragged({.queries = {3, 4}, .keys = {20, 9}, .ranges = true});
  const IndexInstance paged({.queries = {2, 2}, .keys = {20, 9}, .page = 16});
  const auto fault = [](const IndexInstance& instance, void (*change)(Fp8IndexArgs&)) {
    Fp8IndexArgs args = instance.args();
    change(args);
    return refusal([&] { (void)kOperation.check(args); });
  };
  using A = Fp8IndexArgs&;
  EXPECT_EQ(fault(ragged, [](A) {}), "no error");
  EXPECT_THAT(fault(ragged, [](A a) { a.q.dtype = DType::f32; }), StartsWith("q is fp32"));
  EXPECT_THAT(fault(ragged, [](A a) { a.q.strides[2] = 2; }), StartsWith("q has a last stride of 2"));
  EXPECT_THAT(fault(ragged, [](A a) { a.q.shape[1] = 0; }), StartsWith("q has 0 heads"));
  EXPECT_THAT(fault(ragged, [](A a) { a.q_s.shape[1] = 63; }), StartsWith("q_s is fp32 [7, 63]"));
  EXPECT_THAT(fault(ragged, [](A a) { a.k.dtype = DType::bf16; }), StartsWith("k is bf16"));
  EXPECT_THAT(fault(ragged, [](A a) { a.k.shape[1] = 2; }), HasSubstr("[N, 1, D]"));
  EXPECT_THAT(fault(ragged, [](A a) { a.k_s = {}; }), StartsWith("k_s is absent"));
  EXPECT_THAT(fault(ragged, [](A a) { a.out.strides[0] = 0; }), StartsWith("out has stride 0"));
  EXPECT_THAT(fault(ragged, [](A a) { a.out.shape[1] = a.out.strides[0] = std::int64_t{1} << 31; }),
              StartsWith("out has 2147483648"));
  EXPECT_THAT(fault(ragged, [](A a) { a.valid_length = {}; }), HasSubstr("pass valid_length"));
  EXPECT_THAT(fault(ragged, [](A a) { a.valid_length.dtype = DType::i64; }),
              StartsWith("valid_length is int64"));
  EXPECT_THAT(fault(ragged, [](A a) { a.cache_row_offsets = {}; }), HasSubstr("pass cache_row_offsets"));
  EXPECT_THAT(fault(ragged, [](A a) { a.cache_row_offsets.shape[0] = 0; }), HasSubstr("has 0 entries"));
  EXPECT_THAT(fault(ragged, [](A a) { a.key_ends.shape[0] = 2; }), StartsWith("key_ends is int32 [2]"));
  EXPECT_THAT(fault(ragged, [](A a) { a.max_num_keys = -1; }), StartsWith("max_num_keys is -1"));
  EXPECT_THAT(fault(ragged,
                    [](A a) {
                      a.q.shape[0] = a.q_s.shape[0] = a.out.shape[0] = a.out.shape[1] = a.out.strides[0] =
                          1 << 20;
                      a.key_starts = a.key_ends = {};
                    }),
              HasSubstr("split the call"));
  EXPECT_THAT(fault(paged, [](A a) { a.key_lengths = {}; }), HasSubstr("without lengths"));
  EXPECT_THAT(fault(paged,
                    [](A a) {
                      a.causal = true;
                      std::swap(a.key_ends, a.key_lengths);
                    }),
              StartsWith("causal is set"));
  EXPECT_THAT(fault(paged, [](A a) { a.k_s = a.q_s; }), HasSubstr("hold their own scales"));
  EXPECT_THAT(fault(paged, [](A a) { a.k.shape[3] = 128; }), HasSubstr("D + 4"));
  EXPECT_THAT(fault(paged, [](A a) { a.k.strides[0] += 2; }), HasSubstr("misaligns their scales"));
  EXPECT_THAT(fault(paged, [](A a) { a.k.strides[1] = 264; }), HasSubstr("make each page contiguous"));
  EXPECT_THAT(fault(paged, [](A a) { a.q.dtype = DType::f16; }), HasSubstr("pass an e4m3 q"));
  EXPECT_THAT(fault(paged, [](A a) { a.cache_row_offsets = a.key_lengths; }), HasSubstr("pass only one"));
  EXPECT_THAT(refusal([&] { launch_as(ragged.args(), paged.args()); }), HasSubstr("prepare another plan"));
}

TEST(Fp8IndexWorkload, ARecordedCallReadsBackAsTheSameProblem) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    const IndexInstance instance(
        testing::random_index_case(seed, 4, seed % 2 == 0 ? 32 : 9, seed % 3 * 16, 99));
    const auto recorded = erased_problem(instance.args());
    Json object;
    recorded->write_case(object);
    EXPECT_EQ(read(object)->variant(), recorded->variant());
    EXPECT_EQ(read(object)->bucket().text(), recorded->bucket().text());
  }
}

TEST(Fp8IndexWorkload, WorkCountsVisiblePairs) {
  EXPECT_EQ(read({{"mask", "causal"}, {"batch", {{2, 3, 5}, {1, 4, 2}}}})->work().flops, 27 * 2 * 64 * 128);
  EXPECT_EQ(read({{"batch", {{2, 3, 5}}}})->work().flops, 30 * 2 * 64 * 128);
}

TEST(Fp8IndexWorkload, BadCasesAreRefusedByName) {
  EXPECT_THAT(refusal([] { read({{"page", 64}}); }), HasSubstr("layout is not paged"));
  EXPECT_THAT(refusal([] { read({{"mask", "chunked"}}); }), HasSubstr("none, causal, range"));
  EXPECT_THAT(refusal([] { read({{"kv_heads", 1}}); }), HasSubstr("unknown key"));
  EXPECT_THAT(refusal([] { read({{"batch", {{1, 1 << 20, 1 << 20}}}}); }), HasSubstr("the limit is"));
}

TEST(Fp8IndexSelection, WhatTensorCoresCannotTakeRunsScalarAndSaysWhy) {
  EXPECT_EQ(read(kPrefill)->select(known_gpu("h100"), {}).candidates.back().word("family"), "wgmma");
  const std::vector<std::tuple<const char*, Json, const char*>> cases{
      {"a100", kPrefill, "SM80"},
      {"rtx5090", kPrefill, "SM120"},
      {"h100", {{"dtype", "bf16"}}, "bf16"},
      {"h100", {{"depth", 96}}, "depth 96"},
      {"h100", {{"heads", 6}}, "6 heads"},
      {"h100", decode(1, 8), "page of 8"},
      {"h100", {{"unaligned", true}}, "16 bytes"}};
  for (const auto& [gpu, changes, reason] : cases) {
    const Selection selection = read(changes)->select(known_gpu(gpu), {});
    EXPECT_EQ(selection.candidates, std::vector{Config("family=scalar")});
    EXPECT_THAT(selection.warning, HasSubstr(reason));
  }
}

TEST(Fp8IndexSelection, Tcgen05IsACandidateButNeverTheDefault) {
  const Gpu& gpu = known_gpu("b200");
  const auto problem = read(kPrefill);
  const Selection selection = problem->select(gpu, {});
  EXPECT_EQ(selection.candidates.front().word("family"), "scalar");
  EXPECT_EQ(selection.candidates.back().word("family"), "tcgen05");
  EXPECT_EQ(selection.rejections.back().family, "tcgen05");
  EXPECT_THAT(selection.warning, HasSubstr("once tuning has checked it"));
  EXPECT_EQ(problem->select(gpu, Config("family=tcgen05")).candidates.front().word("family"), "tcgen05");
  EXPECT_THAT(refusal([&] { (void)problem->select(gpu, Config("stages=2")); }),
              HasSubstr("add family=tcgen05"));
}

TEST(Fp8IndexSelection, ACachedTcgen05KernelRunsOnlyIfPinnedOrTunedHere) {
  const Gpu& gpu = known_gpu("b200");
  const auto problem = read(with(decode(1), {{"heads", 4}}));
  const Config config = problem->select(gpu, {}).candidates.back();
  Runtime runtime(RuntimeOptions{});
  detail::Engine& engine = runtime.engine();
  const std::string binary = engine.kernels().get(problem->source(gpu, config), gpu)->key;
  EXPECT_TRUE(engine.resolve_cached(*problem, gpu, Config("family=tcgen05")));
  EXPECT_FALSE(engine.resolve_cached(*problem, gpu, {}));

  const auto other = read({{"heads", 4}, {"layout", "paged"}, {"batch", {{1, 1, 64}}}});
  engine.cache().store_tuning({engine.tuning_key(*other, gpu), config.text(), 1, 2, binary, "{}"});
  EXPECT_FALSE(engine.resolve_cached(*problem, gpu, {}));
  const auto tuned = engine.resolve(*other, gpu, {});
  EXPECT_EQ(tuned.config, config);
  EXPECT_EQ(tuned.rejections.back().family, "wgmma");
}

TEST(Fp8IndexSelection, PinsAreKeptOrRefused) {
  const auto select = [](const char* pins) {
    return read(kPrefill)->select(known_gpu("h100"), Config(pins));
  };
  for (const char* pins : {"bq=1", "bq=2", "bq=6", "bn=64", "bn=512", "stages=3", "stages=8", "consumers=1",
                           "consumers=3", "tokens=1", "tokens=4"})
    EXPECT_THAT(select(pins).candidates.front().text(), HasSubstr(pins));
  for (const char* pins : {"bq=0", "bq=7", "bn=100", "stages=1", "consumers=9", "tokens=3", "tokens=-4"})
    EXPECT_THAT(refusal([&] { select(pins); }), HasSubstr("change or drop those pins"));
  EXPECT_THAT(refusal([&] { select("bn=512 stages=16"); }), HasSubstr("bytes of shared memory"));
  EXPECT_THAT(refusal([&] { select("tokens=4 consumers=4"); }), HasSubstr("registers"));
}

TEST(Fp8IndexCompile, EachFamilyBuildsWithoutSpillsAndHasItsInstructions) {
  const jit::Compiler compiler = jit::Compiler(embedded_templates());
  const auto expect_builds = [&](const char* target, const char* family, const Json& changes,
                                 const std::vector<const char*>& instructions) {
    const Gpu& gpu = known_gpu(target);
    const auto problem = read(changes);
    const Config config = problem->select(gpu, Config().set("family", family)).candidates.front();
    const jit::Compiled compiled = compiler.compile(problem->source(gpu, config), {gpu.target()});
    EXPECT_EQ(compiled.report.flaw(), "") << changes << config.text();
    for (const char* instruction : instructions)
      EXPECT_NE(compiled.ptx.find(instruction), std::string::npos) << instruction;
    if (std::string_view(family) == "scalar") return;
    // With fewer registers at launch than the layout counts on, consumers would wait for theirs for ever.
    const Layout layout = layout_of(kOperation.typed(*problem).variant, config);
    if (layout.moves_registers()) {
      EXPECT_EQ(compiled.report.kernels[0].registers, layout.launch_registers());
    }
  };
  for (const Json& changes : {kPrefill, Json{{"heads", 32}}, Json{{"heads", 128}, {"depth", 64}}, decode(1),
                              decode(2), with(decode(8, 16), {{"heads", 12}, {"depth", 32}})}) {
    expect_builds("h100", "wgmma", changes, {"wgmma.mma_async", ".e4m3.e4m3", "cp.async.bulk.tensor"});
    expect_builds("b200", "tcgen05", changes,
                  {"tcgen05.mma", "tcgen05.ld", "tcgen05.dealloc", "cp.async.bulk.tensor"});
  }
  for (const char* target : {"a100", "h100", "b200", "rtx5090"})
    expect_builds(target, "scalar", kPrefill, {"fma.rn.f32"});
  expect_builds("l40s", "scalar", {{"dtype", "bf16"}}, {"fma.rn.f32"});
}

TEST(Fp8IndexLaunch, AnOutputOnAnInputIsRefused) {
  const IndexInstance instance({.queries = {2}, .keys = {9}});
  Fp8IndexArgs args = instance.args();
  args.out.data = static_cast<float*>(args.q_s.data) + 1;
  EXPECT_THAT(refusal([&] { launch_as(args, args); }), HasSubstr("shares memory with q_s"));
}

TEST(Fp8IndexLaunch, ALooseBoundIsTunedOnLengthsThatThePoolHolds) {
  const IndexInstance instance({.queries = {1, 1}, .keys = {150, 150}, .page = 64});
  Fp8IndexArgs args = instance.args();
  args.out.strides[0] = args.out.shape[1] = 131072;
  args.page_table.strides[0] = args.page_table.shape[1] = 131072 / 64;
  const auto problem = erased_problem(args);
  Json written;
  problem->write_case(written);
  EXPECT_EQ(written["batch"], (Json{{2, 1, args.k.shape[0] * 64 / 2}}));
  EXPECT_EQ(problem->bucket().text(), "batch=2 queries=1 keys=131072");
  EXPECT_EQ(read(written)->bucket().text(), problem->bucket().text());
}

TEST(Fp8IndexLaunch, EveryCallIsOneLaunchOfOneKernelWithValidMaps) {
  Runtime runtime(RuntimeOptions{});
  for (unsigned seed = 0; seed < 30; ++seed) {
    IndexCase c = testing::random_index_case(seed, 8, 32, seed % 2 * 48, 100);
    if (seed < 2) c = {.queries = {2}, .keys = {0}, .heads = 8, .depth = 32, .page = c.page, .columns = 5};
    IndexInstance instance(c);
    const driver::ContextScope scope(driver::Context::current());
    const testing::Mirror mirror(instance.arena(), nullptr);
    const Fp8IndexArgs args = instance.on_device(mirror);
    fake::reset();
    fp8_index(args, nullptr, {.pins = Config("bq=4"), .runtime = &runtime});
    const fake::Record record = fake::record();
    EXPECT_EQ(record.launches.size(), kOperation.check(args).empty ? 0 : 1) << c.text();
    EXPECT_EQ(record.synchronisations + record.allocations, 0);
  }
  EXPECT_LE(runtime.counters().compiles, 2);
}

}  // namespace
}  // namespace hotforge::indexer
