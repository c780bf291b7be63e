// The commands on a machine with no GPU.
#include <fmt/core.h>

#include <set>

#include "runtime/deploy/needs.h"
#include "tests/cli/program.h"

namespace hotforge::testing {
namespace {

namespace fs = std::filesystem;
using Commands = ProgramTest;
using ::testing::EndsWith;
using ::testing::StartsWith;

std::set<std::string> names_in(const std::string& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    names.insert(entry.path().filename());
  return names;
}

TEST_F(Commands, InfoSaysWhatIsMissingAndMakesNothing) {
  const Json bare = json("info --shipped absent.db", without_nvrtc());
  EXPECT_EQ(bare["missing"].size(), 2);
  EXPECT_THAT(bare["missing"].dump(), HasSubstr("NVRTC"));
  EXPECT_TRUE(bare["shipped"][0].contains("fault"));
  const Output full = run("--cache other.db info", {{"FAKE_CUDA_GPUS", "h100,a100"}});
  EXPECT_THAT(full.out, AllOf(HasSubstr("sm_90a, 132 SMs"), HasSubstr("A100"), HasSubstr("other.db"),
                              Not(HasSubstr("missing"))));
  EXPECT_EQ(json("cache list")["files"].size(), 0);
  EXPECT_THAT(names_in(folder_.path()), ::testing::IsEmpty());
}

TEST_F(Commands, FailuresHaveACodeAndACauseAndNoOutput) {
  write_workload();
  write_file(folder_ / "bad.json",
             R"({"version": 1, "cases": [{"id": "mine", "op": "fp4_gemv", "n": 8, "k": 7}]})");
  write_file(folder_ / "capital.json", R"({"version": 1, "cases": [{"Op": "fp4_gemv", "n": 8, "k": 16}]})");
  write_file(folder_ / "notes.txt", "Not a cache, and longer than nothing.");
  const std::tuple<const char*, int, const char*> cases[] = {
      {"", 2, "prewarm"},
      {"cache", 2, "export"},
      {"warm", 2, "warm"},
      {"prewarm", 2, "INPUT"},
      {"prewarm absent.json", 2, "absent.json"},
      {"prewarm bad.json --target h100", 2, "bad.json: case 1 (\"mine\"): k is 7"},
      {"prewarm w.json --target h1000", 2, "rtx5090"},
      {"prewarm w.json --shard 3/2", 2, "--shard is \"3/2\""},
      {"prewarm w.json --budget soon", 2, "--budget is \"soon\""},
      {"prewarm w.json --budget 10d", 2, "--budget is \"10d\""},
      {"prewarm w.json --budget 0", 2, "--budget is \"0\""},
      {"prewarm w.json --case none", 2, "\"none\""},
      {"prewarm w.json --target h100 --config colour=red", 2, "case gemv1"},
      {"prewarm w.json --target h100 --cache ''", 2, "no writable cache"},
      {"prewarm w.json --target h100 --retune --no-tune", 2, "tuning is off"},
      {"prewarm w.json --target h100 --retune", 1, "retuning needs the NVIDIA H100"},
      {"inspect w.json --emit llvm", 2, "llvm"},
      {"cache prune --max-size big", 2, "--max-size is \"big\""},
      {"cache export out.db --case gemv", 2, "--for"},
      {"cache export out.db --tp 2", 2, "--for"},
      {"cache export out.db --for ''", 2, "path is \"\""},
      {"cache prune --cache ''", 2, "no writable cache"},
      {"cache verify --cache ''", 2, "no writable cache"},
      {"workload capital.json", 2, "\"Op\" in lower case"},
      {"prewarm w.json --target h100 --cache folder/", 1, "name a file"},
      {"cache export folder/", 1, "name a file"},
      {"prewarm w.json", 1, "--target"},
      {"bench w.json", 1, "needs a GPU"},
      {"prewarm w.json --target h100 --cache notes.txt", 1, "notes.txt"},
      {"prewarm w.json --target h100 --cache notes.txt/kernels.db", 1, "notes.txt"},
      {"cache merge notes.txt", 1, "nothing was merged"},
      {"cache export out.db --for w.json --target h100", 1, "pre-warm"},
      {"workload w.json >/dev/full", 1, "No space"},
  };
  for (const auto& [arguments, status, cause] : cases) {
    const Output output = run(arguments);
    EXPECT_EQ(output.status, status) << arguments;
    EXPECT_THAT(output.err, HasSubstr(cause)) << arguments;
    EXPECT_EQ(output.out, "") << arguments;
  }
  EXPECT_THAT(names_in(folder_.path()),
              ::testing::ElementsAre("bad.json", "capital.json", "notes.txt", "w.json"));
  EXPECT_EQ(run("info", {{"HOTFORGE_MODE", "fast"}}).status, 2);
  EXPECT_EQ(run("cache verify").status, 1);
}

TEST_F(Commands, CoversSaysWhatAPrintedWorkloadLeavesOut) {
  write_file(folder_ / "config.json",
             R"({"model_type": "novel", "hidden_size": 512, "num_attention_heads": 8})");
  write_file(folder_ / "model.json", run("workload . --case append").out);
  EXPECT_EQ(run("prewarm model.json --target h100").status, 0);
  const Output lenient = run("cache covers model.json --target h100");
  EXPECT_EQ(lenient.status, 0);
  EXPECT_THAT(lenient.out, AllOf(StartsWith("partly covered: 1 of 1"), HasSubstr("\"novel\"")));
  const Json strict = json("cache covers model.json --target h100 --strict", {}, 1);
  EXPECT_EQ(strict["covered"], false);
  EXPECT_EQ(strict["misses"].size(), 0);
  EXPECT_EQ(strict["uncovered"].size(), 1);
}

TEST_F(Commands, AFlagOverridesTheEngineEvenAtItsUsualValue) {
  write_file(folder_ / "config.json", R"({"model_type": "llama"})");
  EXPECT_EQ(json("workload . --engine sglang")["cases"][0]["page"], 1);
  EXPECT_EQ(json("workload . --engine sglang --page 16")["cases"][0]["page"], 16);
}

TEST_F(Commands, APartlyCoveredModelSucceedsWithAWarning) {
  write_file(
      folder_ / "config.json",
      R"({"hidden_size": 512, "num_attention_heads": 8, "quantization_config": {"quant_method": "awq"}})");
  const Output output = run("workload . --tp 2 --page 64 --max-context 100");
  EXPECT_EQ(output.status, 0);
  EXPECT_THAT(output.err, AllOf(HasSubstr("warning"), HasSubstr("awq")));
  const Json first = Json::parse(output.out)["cases"][0];
  EXPECT_EQ(first["heads"], 4);
  EXPECT_EQ(first["page"], 64);
  EXPECT_EQ(first["limits"]["keys"], 100);
}

TEST_F(Commands, PrewarmCompilesOnceWhateverTheMode) {
  write_workload(2);
  EXPECT_EQ(json("cache covers w.json --target h100", {}, 1)["misses"].size(), 2);
  EXPECT_EQ(json("prewarm w.json --target h100 --budget 0.001ms")["complete"], false);
  EXPECT_EQ(json("prewarm w.json --target H100 --case gemv2", {{"HOTFORGE_MODE", "frozen"}})["compiled"], 1);
  EXPECT_EQ(json("cache covers w.json --target h100", {}, 1)["misses"][0]["id"], "gemv1");

  const Json rest = json("prewarm w.json --target h100");
  EXPECT_EQ(rest["compiled"], 1);
  EXPECT_EQ(rest["cached"], 1);
  EXPECT_EQ(rest["tuned"], 0);
  const std::string before = read_file(cache_);
  const Json again = json("prewarm w.json --target h100", without_nvrtc());
  EXPECT_EQ(again["compiled"], 0);
  EXPECT_EQ(again["cached"], 2);
  EXPECT_TRUE(read_file(cache_) == before);
  EXPECT_EQ(json("cache covers w.json --target h100")["covered"], true);
  EXPECT_EQ(json("cache covers w.json --target a100", {}, 1)["covered"], false);
  const Output mistyped = run("cache covers w.json --target h100 --shipped absent.db");
  EXPECT_EQ(mistyped.status, 1);
  EXPECT_THAT(mistyped.err, HasSubstr("absent.db does not exist"));
}

TEST_F(Commands, CoversAndExportLeaveADamagedCacheAsItIs) {
  write_workload(4);
  json("prewarm w.json --target h100");
  fs::resize_file(cache_, fs::file_size(cache_) / 2);
  const std::string before = read_file(cache_);
  EXPECT_EQ(run("cache covers w.json --target h100").status, 1);
  EXPECT_EQ(run("cache export out.db --for w.json --target h100").status, 1);
  EXPECT_TRUE(read_file(cache_) == before);
}

TEST_F(Commands, PrewarmFailsIfTheDiskDoesNotTakeItsKernels) {
  write_workload(2);
  json("prewarm w.json --target h100 --case gemv1");
  const std::string limited =
      fmt::format(R"(-c 'trap "" XFSZ; ulimit -f {}; exec "{}" prewarm w.json --target h100')",
                  fs::file_size(cache_) / 512, PROGRAM);
  const Output output = start(limited, {}, "/bin/sh").wait();
  EXPECT_EQ(output.status, 1);
  EXPECT_THAT(output.err, HasSubstr("did not take the results"));
  EXPECT_EQ(json("cache verify")["ok"], true);
}

TEST_F(Commands, ShardsSplitTheWorkEvenlyAndMergeToTheWhole) {
  write_workload(4);
  const std::string command = "prewarm w.json --target h100 --json --cache ";
  Process by_flag = start(command + "0.db --shard 3/3",
                          {{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "1"}, {"WORLD_SIZE", "2"}});
  Process by_torchrun =
      start(command + "1.db",
            {{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "1"}, {"WORLD_SIZE", "3"}, {"LOCAL_RANK", "1"}});
  Process by_slurm =
      start(command + "2.db",
            {{"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "2"}, {"SLURM_NTASKS", "3"}, {"SLURM_LOCALID", "2"}});
  EXPECT_EQ(Json::parse(by_flag.wait().out)["compiled"], 2);
  EXPECT_EQ(Json::parse(by_torchrun.wait().out)["compiled"], 1);
  EXPECT_EQ(Json::parse(by_slurm.wait().out)["compiled"], 1);

  EXPECT_EQ(json("cache merge 0.db 1.db")["kernels"], 3);
  EXPECT_THAT(run("cache covers w.json --target h100").out,
              HasSubstr("not covered: 1 of 4 kernels for 4 buckets missing from"));
  EXPECT_EQ(json("cache merge 1.db 2.db")["kernels"], 1);
  EXPECT_THAT(run("cache covers w.json --target h100").out, StartsWith("covered: 4 of 4 kernels"));
  EXPECT_THAT(run("prewarm w.json --target h100 --shard 1/3").out,
              EndsWith("2 more shards are left to other processes; --shard 0/1 does them all\n"));
}

TEST_F(Commands, OnlyALaunchersOwnTaskIsAShard) {
  write_workload();
  const Environment step{
      {"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_PTY_PORT", "40000"}};
  // The shell in `script` stands for srun's task.
  const auto shards = [&](const std::string& script, const Environment& environment) {
    write_file(
        folder_ / "task.sh",
        fmt::format("export SLURM_TASK_PID=$$\n$1 '{}' prewarm w.json --target h100 --json\nexit", PROGRAM));
    return Json::parse(start("-c '" + script + "'", environment, "/bin/sh").wait().out)["shard"]["count"];
  };
  EXPECT_EQ(shards("sh task.sh", {{"RANK", "0"}, {"WORLD_SIZE", "8"}}), 1);
  EXPECT_EQ(shards("sh task.sh </dev/null", step), 1) << "typed at the shell of srun --pty";
  EXPECT_EQ(shards("sh task.sh exec </dev/null", step), 8) << "srun --pty hotforge";
  EXPECT_EQ(shards(": | sh task.sh", step), 8) << "srun sh -c, typed at that shell";
}

TEST_F(Commands, APathThatStartsWithATildeIsRefusedByName) {
  write_workload();
  for (const std::string name :
       {"HOTFORGE_CACHE", "HOTFORGE_SHIPPED", "HOTFORGE_RECORD", "HOTFORGE_TEMPLATES"}) {
    const Output output = run("prewarm w.json --target h100", {{name, "~/k"}});
    EXPECT_EQ(output.status, 2);
    EXPECT_THAT(output.err, HasSubstr(name + " is \"~/k\""));
  }
  EXPECT_EQ(run("info", {{"HOTFORGE_SHIPPED", "a.db:~/k"}}).status, 2);
  for (const std::string command : {"info --cache", "info --shipped", "workload", "cache list",
                                    "cache verify", "cache merge", "cache export"}) {
    const Output output = run(command + " '~/k'");
    EXPECT_EQ(output.status, 2) << command;
    EXPECT_THAT(output.err, HasSubstr("\"~/k\", and only a shell expands ~")) << command;
  }
  EXPECT_THAT(names_in(folder_.path()), ::testing::ElementsAre("w.json"));
}

TEST_F(Commands, TextFromOutsideIsEscaped) {
  const std::string reverse{'\xE2', '\x80', '\xAE'};
  const std::string odd = "\x1B[2J" + reverse;
  const auto write_case = [&](const std::string& file, const Json& more) {
    Json item{{"id", "a" + reverse}, {"op", "fp4_gemv"}, {"n", 256}, {"k", 1024}};
    item.update(more);
    write_file(folder_ / file, Json{{"version", 1}, {"cases", Json::array({item})}}.dump());
  };
  write_case("id.json", Json::object());
  write_case("name.json", {{"epilogue", {{"name", odd}, {"source", ""}}}});
  write_case("source.json", {{"id", "a"}, {"epilogue", {{"name", "f"}, {"source", "error; // " + odd}}}});
  cache::Cache({cache_}).store_tuning({{odd, odd, odd, known_gpu("h100"), odd}, odd, 10, 15});
  for (const std::string& command : std::vector<std::string>{
           "workload id.json", "workload name.json", "inspect id.json --target h100",
           "cache covers id.json --target h100", "cache covers id.json --target h100 --json",
           "inspect source.json --target h100", "prewarm source.json --target h100", "cache list",
           "cache list --json", "cache verify '" + odd + "'", "info --cache '" + odd + "'", "'" + odd + "'",
           "inspect id.json --target h100 --config 'family=" + odd + "'"}) {
    const Output output = run(command);
    EXPECT_THAT(output.out + output.err,
                AllOf(HasSubstr("\\u202e"), Not(HasSubstr(reverse)), Not(HasSubstr("\x1B"))))
        << detail::printable(command);
  }
  EXPECT_EQ(json("workload id.json")["cases"][0]["id"], "a" + reverse);
}

TEST_F(Commands, AnExportServesAloneWithNoNvrtcAndNoWrite) {
  write_workload(2);
  json("prewarm w.json --target h100");
  fs::create_directory(folder_ / "image");
  EXPECT_THAT(run("cache export image/all.db --target a100").err, HasSubstr("without --for"));
  EXPECT_EQ(json("cache export image/all.db")["kernels"], 2);
  EXPECT_EQ(json("cache export image/one.db --for w.json --case gemv2 --target h100 --no-ptx")["kernels"], 1);
  EXPECT_THAT(run("cache list image/one.db").out, AllOf(HasSubstr("1 kernel,"), HasSubstr("sm_90a")));
  const std::string bytes = read_file(folder_ / "image/one.db");

  environment_["HOTFORGE_CACHE"] = folder_ / "image/unused.db";
  environment_["HOTFORGE_MODE"] = "frozen";
  environment_.merge(without_nvrtc());
  const std::string inspect = "inspect w.json --target h100 --case gemv2 --shipped image/one.db --emit ";
  EXPECT_EQ(run("cache covers w.json --target h100 --case gemv2 --shipped image/one.db").status, 0);
  EXPECT_EQ(run("cache covers w.json --target h100 --shipped image/one.db").status, 1);
  EXPECT_THAT(run(inspect + "source").out, HasSubstr("#include \"templates/fp4_gemv/"));
  EXPECT_GT(json(inspect + "resources")["cases"][0]["resources"][0]["registers"], 0);
  EXPECT_THAT(run(inspect + "ptx").err, HasSubstr("without PTX"));
  EXPECT_THAT(run("inspect w.json --target h100 --emit PTX", {{"HOTFORGE_SHIPPED", "image/all.db"}}).out,
              HasSubstr(".target sm_90a"));
  EXPECT_THAT(run(inspect + "sass", {{"PATH", "/nowhere"}, {"CUDA_HOME", "/nowhere"}}).err,
              HasSubstr("nvdisasm"));
  EXPECT_THAT(names_in(folder_ / "image"), ::testing::ElementsAre("all.db", "one.db"));
  EXPECT_TRUE(read_file(folder_ / "image/one.db") == bytes);
}

TEST_F(Commands, InspectShowsSass) {
  write_workload();
  if (const char* home = std::getenv("CUDA_HOME")) environment_["CUDA_HOME"] = home;
  const std::string look = R"(-c 'PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin; command -v nvdisasm')";
  if (start(look, {}, "/bin/sh").wait().out.empty()) GTEST_SKIP() << "there is no nvdisasm";
  const Output output = run("inspect w.json --target a100 --emit sass");
  EXPECT_EQ(output.status, 0) << output.err;
  EXPECT_THAT(output.out, AllOf(HasSubstr("sm_80"), HasSubstr("EXIT")));
}

TEST_F(Commands, ListVerifyAndPrune) {
  write_workload();
  json("prewarm w.json --target h100");
  cache::Cache({cache_}).store_tuning(
      {{"attention", "a variant", "keys=8", known_gpu("h100"), "an older digest"}, "family=fa3", 10, 15});
  EXPECT_THAT(run("cache list").out, ::testing::ContainsRegex("keys=8 +10.00 +1.50x +stale +family=fa3"));
  EXPECT_EQ(json("cache prune --keep-stale")["tunings"], 0);
  EXPECT_EQ(json("cache prune")["tunings"], 0);
  EXPECT_EQ(json("cache verify")["files"][0]["kernels"], 1);

  write_file(folder_ / "cut.db", read_file(cache_).substr(0, fs::file_size(cache_) / 2));
  EXPECT_THAT(json("cache verify --shipped cut.db", {}, 1)["files"][1]["faults"].dump(), HasSubstr("cut.db"));
  EXPECT_EQ(json("cache prune --max-size 1GiB")["kernels"], 0);
  const Output unreachable = run("cache prune --max-size 100");
  EXPECT_EQ(unreachable.status, 2);
  EXPECT_THAT(unreachable.err, HasSubstr("nothing was dropped"));
  EXPECT_EQ(json(fmt::format("cache prune --max-size {}", fs::file_size(cache_) - 1))["kernels"], 1);
}

TEST_F(Commands, AnUpgradeMakesStaleOnlyTheKernelsThatItChangesAndPruneKeepsEveryTuning) {
  write_file(folder_ / "w.json", R"({"version": 1, "cases": [
      {"op": "fp4_gemv", "m": 16, "n": 256, "k": 1024},
      {"op": "attention", "heads": 8, "depth": 64, "batch": [[1, 512, 512]]}]})");
  json("prewarm w.json --target h100");
  const Runtime runtime({.cache = cache_});
  detail::Engine& engine = runtime.engine();
  const Gpu& gpu = known_gpu("h100");
  const Workload workload = Workload::read(folder_ / "w.json");
  for (const workload::Case& item : workload.data().cases) {
    const Config config = engine.resolve(*item.problem, gpu).config;
    engine.cache().store_tuning({engine.tuning_key(*item.problem, gpu), config.text(), 1, 2,
                                 engine.kernels().key(item.problem->source(gpu, config), gpu)});
  }
  fs::copy(SOURCE_FOLDER "/templates", folder_ / "upgraded", fs::copy_options::recursive);
  std::ofstream(folder_ / "upgraded/fp4_gemv/common/params.cuh", std::ios::app) << "// A comment.\n";
  environment_["HOTFORGE_TEMPLATES"] = "upgraded";

  const Json listed = json("cache list")["files"][0]["tunings"];
  EXPECT_EQ(listed[0]["stale"], true);
  EXPECT_EQ(listed[1]["stale"], false);
  EXPECT_EQ(json("prewarm w.json --target h100")["compiled"], 1);
  EXPECT_THAT(run("cache prune").out, HasSubstr("removed 0 kernels, 0 tunings"));
  const Json chosen = json("inspect w.json --target h100")["cases"];
  EXPECT_EQ(chosen[0]["origin"], "stale");
  EXPECT_EQ(chosen[1]["origin"], "tuned");
  EXPECT_EQ(json("cache prune", {{"HOTFORGE_TEMPLATES", ""}})["kernels"], 1);
}

TEST_F(Commands, APrewarmThatAShippedFileServesAfterAnUpgradeMakesNoCache) {
  write_workload();
  json("prewarm w.json --target h100 --cache shipped.db");
  fs::copy(SOURCE_FOLDER "/templates", folder_ / "upgraded", fs::copy_options::recursive);
  write_file(folder_ / "upgraded/added.cuh", "#pragma once\n");
  EXPECT_EQ(json("prewarm w.json --target h100 --shipped shipped.db",
                 {{"HOTFORGE_TEMPLATES", "upgraded"}})["cached"],
            1);
  EXPECT_FALSE(fs::exists(cache_));
}

TEST_F(Commands, ExportReplacesACacheWithOtherTuningsOnlyByForce) {
  cache::Cache({cache_}).store_binary({.key = "a"});
  cache::Cache({folder_ / "other.db"}).store_tuning({{"attention", "a variant"}, "family=fa3"});
  const Output refused = run("cache export other.db");
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, AllOf(HasSubstr("1 of its tunings"), HasSubstr("--force")));
  EXPECT_EQ(run("cache export other.db --shipped other.db --force").status, 2);
  EXPECT_EQ(json("cache export other.db --force")["tunings"], 0);
}

TEST_F(Commands, TheDemoNeedsNoGpu) {
  const Output output = start(PROGRAM, {}, SOURCE_FOLDER "/scripts/demo.sh").wait();
  EXPECT_EQ(output.status, 0) << output.err;
  EXPECT_THAT(output.out, AllOf(HasSubstr("1 kernel compiled"), HasSubstr("wgmma.mma_async"),
                                HasSubstr("0 kernels compiled, 1 already cached"), HasSubstr("need a GPU")));
}

}  // namespace
}  // namespace hotforge::testing
