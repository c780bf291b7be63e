// Decode's arguments, dispatch, compiles and launches, on the fake driver.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "driver/context.h"
#include "framework/embedded.h"
#include "hotforge/hotforge.h"
#include "jit/compiler.h"
#include "templates/attention/decode/layout.cuh"
#include "tests/attention/harness/instance.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"

namespace hotforge::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::shared_ptr<const Problem> read(const Json& object) {
  CaseReader reader(object);
  auto problem = read_problem(reader);
  reader.finish();
  return problem;
}

// Eight sequences of a Llama-like model, with some keys changed.
std::shared_ptr<const Problem> problem_with(const char* changes) {
  Json object = Json::parse(R"({"op": "attention", "heads": 32, "kv_heads": 8, "depth": 128, "mask": "causal",
                                "layout": "paged", "batch": [[8, 1, 4096]]})");
  object.update(Json::parse(changes));
  return read(object);
}

Config default_for(const char* changes, const char* gpu = "h100", const char* pins = "") {
  return problem_with(changes)->select(known_gpu(gpu), Config(pins)).candidates.front();
}

TEST(DecodeDispatch, FewQueriesDecodeOnEveryGpu) {
  for (const NamedGpu& named : known_gpus()) {
    const std::string gpu(named.name);
    for (const char* changes : {"{}", R"({"batch": [[2, 4, 100]]})", R"({"depth": 256})",
                                R"({"heads": 15, "kv_heads": 1, "page": 1})",
                                R"({"kv_dtype": "e4m3", "depth": 256, "batch": [[2, 4, 99]]})",
                                R"({"depth": 8, "v_depth": 256})"}) {
      EXPECT_EQ(default_for(changes, gpu.c_str()).word("family"), "decode") << gpu << changes;
      EXPECT_LE(problem_with(changes)->select(named.gpu, Config("family=decode")).candidates.size(), 8);
    }
    EXPECT_NE(default_for(R"({"batch": [[1, 17, 100]]})", gpu.c_str()).word("family"), "decode");
    for (const char* changes : {R"({"batch": [[2, 8, 100]]})", R"({"heads": 64, "batch": [[4, 16, 999]]})"})
      EXPECT_EQ(default_for(changes, gpu.c_str()).word("family"), named.gpu.arch == 90 ? "fa3" : "decode");
    EXPECT_EQ(default_for(R"({"dtype": "fp32"})", gpu.c_str()).word("family"), "naive");
    EXPECT_EQ(default_for("{}", gpu.c_str(), "warp_split_k=0").word("family"), "decode");
  }
}

TEST(DecodeDispatch, ManyRowsStayBalancedWhereOneSequenceMayBeLong) {
  for (const char* changes :
       {R"({"heads": 128, "batch": [[1, 5, 131072], [63, 5, 512]]})",
        R"({"heads": 128, "batch": [[1, 5, 131072]]})", R"({"heads": 71, "kv_heads": 1, "page": 1})",
        R"({"batch": [[1, 8, 131072]]})"}) {
    const Config config = default_for(changes);
    EXPECT_EQ(config.word("scheduler"), "balanced") << changes;
    EXPECT_EQ(config.number("split"), 1) << changes;
  }
}

TEST(DecodeDispatch, TooFewRegistersCostKeysAndNotWarps) {
  const Config config = default_for(R"({"heads": 64, "kv_dtype": "e4m3", "batch": [[32, 3, 4096]]})", "h100",
                                    "family=decode bm=32");
  EXPECT_EQ(config.number("bn"), 16);
  EXPECT_EQ(config.number("warps"), 8);
}

TEST(DecodeDispatch, APinThatSendsAPromptToDecodeWarns) {
  const auto warning = [](const char* changes, const char* pins) {
    return problem_with(changes)->select(known_gpu("h100"), Config(pins)).warning;
  };
  EXPECT_THAT(warning(R"({"batch": [[1, 99, 99]]})", "warp_split_k=0"), HasSubstr("slow decode kernel"));
  EXPECT_EQ(warning(R"({"batch": [[1, 99, 99]]})", "family=decode"), "");
  EXPECT_EQ(warning(R"({"heads": 64, "batch": [[4, 16, 99]]})", "warp_split_k=0"), "");
}

TEST(DecodeDispatch, BadPinsAreRefusedByName) {
  const auto refused = [](const char* gpu, const char* pins) {
    return refusal([&] { default_for("{}", gpu, pins); });
  };
  EXPECT_THAT(refused("a100", "family=decode cluster=2"), HasSubstr("clusters need SM90"));
  EXPECT_THAT(refused("h100", "family=decode cluster=2 balance=1"), HasSubstr("a cluster needs balance=0"));
  EXPECT_THAT(refused("h100", "family=decode stages=8 warps=8"), HasSubstr("shared memory"));
  EXPECT_THAT(refused("h100", "family=decode balance=0 partitions=2"), HasSubstr("needs balance=1"));
  EXPECT_THAT(refused("h100", "family=decode heads=4 warps=6"), HasSubstr("heads is 4"));
  EXPECT_THAT(refused("h100", "family=decode bn=0"), HasSubstr("bn is 0"));
  EXPECT_THAT(refused("h100", "family=decode warps=0"), HasSubstr("warps is 0"));
}

TEST(DecodeDispatch, GivenPartitionsLeaveOnlyConfigsThatHonourThem) {
  for (const Config& config : problem_with(R"({"batch": [[1, 1, 1024]], "partitions": 2})")
                                  ->select(known_gpu("h100"), {})
                                  .candidates) {
    EXPECT_TRUE(config.word("family") != "decode" || config.number("balance") == 1) << config.text();
  }
}

TEST(DecodeDispatch, ShortSequencesAreDealtOutWholeOnlyWhileEachHasABlock) {
  const auto balance = [](int batch, int window) {
    const Json changes{{"batch", {{batch, 1, 6000}}}, {"window", window}};
    return default_for(changes.dump().c_str()).number("balance");
  };
  EXPECT_EQ(balance(96, 128), 0);
  EXPECT_EQ(balance(200, 128), 1);
  EXPECT_EQ(balance(96, 1024), 1);
}

TEST(DecodeDispatch, AnInvariantKernelDoesNotDependOnTheBatch) {
  for (const char* name : {"h100", "a100"}) {
    const Gpu& gpu = known_gpu(name);
    std::set<std::string> sources;
    for (const char* batch :
         {"[[1, 1, 9]]", "[[300, 4, 9000]]", "[[63, 1, 4096], [1, 2048, 4096]]", "[[1, 30, 100000]]"}) {
      const auto problem =
          problem_with((std::string(R"({"batch_invariant": true, "batch": )") + batch + "}").c_str());
      const std::vector<Config> candidates = problem->select(gpu, {}).candidates;
      ASSERT_EQ(candidates, std::vector{Config("family=invariant")});
      sources.insert(jit::listing(problem->source(gpu, candidates[0])));
    }
    EXPECT_EQ(sources.size(), 1);
  }
  EXPECT_THAT(refusal([] { default_for(R"({"batch_invariant": true})", "h100", "family=fa3"); }),
              HasSubstr("invariant, naive"));
}

TEST(DecodeWorkload, NewKeysSurviveARoundTripAndTellProblemsApart) {
  std::set<std::string> keys;
  for (const char* changes :
       {"{}", R"({"kv_dtype": "e4m3"})", R"({"partitions": 4})", R"({"batch_invariant": true})"}) {
    const auto problem = problem_with(changes);
    Json written{{"op", "attention"}};
    problem->write_case(written);
    const auto again = read(written);
    EXPECT_EQ(again->variant() + again->bucket().text(), problem->variant() + problem->bucket().text());
    keys.insert(problem->variant() + problem->bucket().text());
  }
  EXPECT_EQ(keys.size(), 4);
  EXPECT_LT(problem_with(R"({"kv_dtype": "e4m3"})")->work().bytes, 0.51 * problem_with("{}")->work().bytes);
  EXPECT_THAT(refusal([] { problem_with(R"({"partitions": 2, "batch_invariant": true})"); }),
              HasSubstr("fixes the cuts"));
  EXPECT_THAT(refusal([] { problem_with(R"({"kv_dtype": "fp16"})"); }), HasSubstr("kv_dtype"));
}

TEST(DecodeArguments, BadOnesAreRefusedByName) {
  const Instance instance({.queries = {1, 1, 1}, .keys = {5, 5, 5}, .e4m3_kv = true, .k_descales = {1, 2}});
  const auto refused = [&](const std::function<void(AttentionArgs&)>& change) {
    AttentionArgs args = instance.args();
    change(args);
    return refusal([&] { (void)attention::kOperation.check(args); });
  };
  EXPECT_EQ(refused([](AttentionArgs& a) { a.k_descale.shape[0] = a.k_descale.shape[1] = 1; }), "no error");
  EXPECT_THAT(refused([](AttentionArgs& a) { a.k_descale.shape[0] = 2; }),
              AllOf(HasSubstr("k_descale"), HasSubstr("[B, Hkv]")));
  EXPECT_THAT(refused([](AttentionArgs& a) { a.k_descale.dtype = DType::bf16; }), HasSubstr("k_descale"));
  EXPECT_THAT(refused([](AttentionArgs& a) { a.k.dtype = a.v.dtype = DType::f16; }), HasSubstr("not e4m3"));
  EXPECT_THAT(refused([](AttentionArgs& a) { a.v.dtype = DType::f16; }), HasSubstr("v is fp16"));
  EXPECT_THAT(refused([](AttentionArgs& a) { a.partitions = -1; }), HasSubstr("partitions is -1"));
  EXPECT_THAT(refused([](AttentionArgs& a) { a.batch_invariant = (a.partitions = 2) != 0; }),
              HasSubstr("fixes the cuts"));
}

TEST(DecodeCompile, DefaultsFitTheirRegistersAndUseTheIntendedInstructions) {
  const auto compiler = jit::Compiler(embedded_templates());
  struct Expectation {
    const char* gpu;
    const char* changes;
    const char* instruction;
  };
  for (const Expectation& each :
       {Expectation{"h100", R"({"batch": [[1, 1, 1024]]})", "st.async"},
        {"h100", R"({"kv_dtype": "e4m3"})", "cvt.rn.f16x2.e4m3x2"},
        {"h100", R"({"heads": 64, "kv_dtype": "e4m3", "batch": [[8, 3, 4096]]})", "cvt.rn.f16x2.e4m3x2"},
        {"l40s", R"({"heads": 64, "kv_dtype": "e4m3", "batch": [[32, 3, 4096]]})", "cvt.rn.f16x2.e4m3x2"},
        {"h100", R"({"depth": 256, "heads": 16})", "griddepcontrol.wait"},
        {"a100", R"({"kv_dtype": "e4m3", "page": 1, "softcap": 30})", "set.eq.u32.f16x2"},
        {"a100", R"({"batch_invariant": true, "depth": 64})", "ldmatrix"},
        {"l40s", R"({"kv_dtype": "e4m3"})", "cvt.rn.f16x2.e4m3x2"},
        {"b200", "{}", "griddepcontrol.wait"},
        {"rtx5090", R"({"depth": 64, "batch": [[8, 8, 4096]], "window": 128})", "red.release"}}) {
    const Gpu& gpu = known_gpu(each.gpu);
    const jit::Compiled compiled = compiler.compile(
        problem_with(each.changes)->source(gpu, default_for(each.changes, each.gpu)), {gpu.target()});
    EXPECT_EQ(compiled.report.flaw(), "") << each.gpu << each.changes;
    for (const char* instruction : {"mma.sync", "cp.async", each.instruction})
      EXPECT_NE(compiled.ptx.find(instruction), std::string::npos)
          << instruction << " in " << each.gpu << each.changes;
  }
}

class DecodeLaunch : public ::testing::Test {
 protected:
  // The launches of one call.
  template <class Call>
  std::vector<fake::Launch> launches_of(Case c, Call call) {
    c.depth = 32;
    Instance instance(c);
    const Mirror mirror(instance.arena(), nullptr);
    fake::reset();
    call(instance.args(mirror), nullptr, CallOptions{.runtime = &runtime_});
    EXPECT_EQ(fake::record().synchronisations, 0);
    return fake::record().launches;
  }

  const driver::ContextScope scope_{driver::Context::for_device(0)};
  Runtime runtime_{RuntimeOptions()};
};

TEST_F(DecodeLaunch, OneLaunchWhoseGridIgnoresTheLengths) {
  const auto few = launches_of({.queries = {1, 1}, .keys = {3, 1}, .partitions = 7}, flash_attention);
  const auto many = launches_of({.queries = {1, 1}, .keys = {3, 2000}, .partitions = 5}, mha_sm90);
  ASSERT_EQ(few.size(), 1);
  ASSERT_EQ(many.size(), 1);
  EXPECT_EQ(many[0].name, "attention_decode");
  EXPECT_EQ(few[0].grid.blocks, many[0].grid.blocks);
  EXPECT_EQ(few[0].params_as<attention::decode::Params>().partitions, 7);
  EXPECT_EQ(many[0].params_as<attention::decode::Params>().partitions, 5);
}

TEST_F(DecodeLaunch, APlanThatCannotCutRefusesPartitions) {
  const auto run = [](AttentionArgs args, Stream stream, CallOptions options) {
    options.pins = Config("family=decode balance=0");
    const AttentionPlan plan = prepare(args, options);
    args.partitions = 2;
    plan.run(args, stream);
  };
  EXPECT_THAT(refusal([&] { launches_of({.queries = {1}, .keys = {30}}, run); }),
              HasSubstr("partitions is 2"));
}

TEST_F(DecodeLaunch, InvariantCallsGiveEachSequenceToOneKernel) {
  EXPECT_EQ(
      launches_of({.queries = {1, 16}, .keys = {30, 30}, .batch_invariant = true}, flash_attention).size(),
      1);
  const auto mixed = launches_of({.queries = {1, 17}, .keys = {30, 30}, .batch_invariant = true}, mha_sm90);
  ASSERT_EQ(mixed.size(), 2);
  EXPECT_EQ(mixed[0].params_as<attention::decode::Params>().most_queries, 16);
  EXPECT_EQ(mixed[0].params_as<attention::decode::Params>().attention.fewest_queries, 0);
  EXPECT_EQ(mixed[1].name, "attention_fa3");
}

TEST_F(DecodeLaunch, InvariantTeamsAreAsWideAsTheUsualSequence) {
  const auto row_tiles = [&](const std::vector<int>& queries) {
    Case c{.queries = queries, .keys = std::vector(queries.size(), 40), .batch_invariant = true};
    c.heads = 16;
    c.kv_heads = 1;
    c.operand = Operand::paged;
    c.ragged_queries = true;
    return launches_of(c, flash_attention)[0].params_as<attention::decode::Params>().row_tiles;
  };
  EXPECT_EQ(row_tiles({4, 4, 4}), 4);
  EXPECT_EQ(row_tiles({1, 1, 1, 1, 1, 8}), 3);
  EXPECT_EQ(row_tiles({1, 1, 40}), 1);
}

}  // namespace
}  // namespace hotforge::testing
