// The commands on a scripted GPU.
#include <fmt/core.h>

#include <csignal>
#include <thread>

#include "base/hash.h"
#include "hotforge/hotforge.h"
#include "runtime/deploy/needs.h"
#include "tests/cli/program.h"
#include "tests/fake_driver/fake_driver.h"

namespace hotforge::testing {
namespace {

using cache::Trial;

const Gpu& h100() { return known_gpu("h100"); }

class Tuning : public ProgramTest {
 protected:
  // The candidates are compiled once for all of these tests, and reach each as a shipped cache.
  void SetUp() override {
    write_workload(2);
    problem_ = Workload::read(folder_ / "w.json").data().cases[0].problem;
    Runtime shared({.cache = SHARED_CACHE});
    for (const Config& config : problem_->select(h100(), {}).candidates) {
      const auto binary = shared.engine().kernels().get(problem_->source(h100(), config), h100());
      const std::string cubin = hash128(binary->cubin);
      if (std::ranges::count(cubins_, cubin) > 0 || !jit::read_report(binary->log).flaw().empty()) continue;
      candidates_.push_back(config);
      cubins_.push_back(cubin);
      cache::Cache({folder_ / "candidates.db"}).store_binary(*binary);
    }
    ASSERT_GE(candidates_.size(), 4);
    environment_["FAKE_CUDA_GPUS"] = "h100";
    environment_["HOTFORGE_SHIPPED"] = folder_ / "candidates.db";
  }

  /// Has the first candidates do these things.
  [[nodiscard]] Environment script(const std::vector<std::string>& behaviours) const {
    std::string pairs;
    for (std::size_t i = 0; i < behaviours.size(); ++i)
      pairs += fmt::format("{}={} ", cubins_[i], behaviours[i]);
    return {{"FAKE_CUDA_KERNELS", pairs}};
  }

  std::vector<Trial> trials() { return engine().cache().trials(engine().tuning_key(*problem_, h100())); }

  void await_running(std::size_t candidate) {
    const auto running = [&](const Trial& trial) {
      return trial.config == candidates_[candidate].text() && trial.status == Trial::Status::started;
    };
    for (int i = 0; i < 6000; ++i) {
      if (std::ranges::any_of(trials(), running)) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    FAIL() << "the candidate never started";
  }

  detail::Engine& engine() { return runtime_.engine(); }

  Runtime runtime_{{.cache = cache_, .shipped = {folder_ / "candidates.db"}}};
  std::shared_ptr<const Problem> problem_;
  /// Those that run, and that the fake driver can tell apart by the hash of their cubins.
  std::vector<Config> candidates_;
  std::vector<std::string> cubins_;
  std::string input_ = " w.json --case gemv1";
};

TEST_F(Tuning, SurvivesWrongFaultingAndHangingCandidates) {
  const Json first = json("prewarm --hang-after 3s" + input_, script({"wrong", "fault", "hang", "40"}));
  EXPECT_EQ(first["tuned"], 1);
  const Json& search = first["searches"][0];
  EXPECT_EQ(search["config"], candidates_[3].text());
  EXPECT_NEAR(search["time_us"].get<double>(), 40, 1);
  std::map<std::string, std::string> verdicts;
  for (const Json& trial : search["trials"]) verdicts[trial["config"]] = trial.dump();
  EXPECT_THAT(verdicts[candidates_[0].text()], HasSubstr("\"wrong\""));
  EXPECT_THAT(verdicts[candidates_[1].text()], AllOf(HasSubstr("\"failed\""), HasSubstr("ILLEGAL_ADDRESS")));
  EXPECT_THAT(verdicts[candidates_[2].text()], AllOf(HasSubstr("\"failed\""), HasSubstr("it hung")));

  const std::string before = read_file(cache_);
  const Json second = json("prewarm" + input_, without_nvrtc());
  EXPECT_EQ(second["compiled"], 0);
  EXPECT_EQ(second["tuned"], 0);
  EXPECT_EQ(second["searches"][0]["status"], "known");
  EXPECT_TRUE(read_file(cache_) == before);

  const Json shipped = json("cache export shipped.db --for" + input_);
  EXPECT_EQ(shipped["kernels"], 1);
  EXPECT_EQ(shipped["tunings"], 1);
  const std::string alone = input_ + " --cache '' --shipped shipped.db";
  EXPECT_THAT(run("inspect --emit trials" + alone, without_nvrtc()).out,
              AllOf(HasSubstr("(tuned)"), ::testing::ContainsRegex("winner +40.00"), HasSubstr("it hung")));
  EXPECT_THAT(run("inspect --emit trials --svg" + alone, without_nvrtc()).out,
              AllOf(HasSubstr("40.00 us, winner"), HasSubstr("failed: it hung")));
  const Json measured = json("bench" + alone, {{"HOTFORGE_MODE", "frozen"}})["cases"][0];
  EXPECT_EQ(measured["config"], candidates_[3].text());
  EXPECT_EQ(measured["origin"], "tuned");
  EXPECT_NEAR(measured["time_us"].get<double>(), 100, 1);
}

TEST_F(Tuning, StoppingBlamesNoCandidateAndTheNextRunResumes) {
  const Environment stuck = script({"100", "hang"});
  Process interrupted = start("prewarm" + input_, stuck);
  await_running(1);
  interrupted.signal(SIGINT);
  const Output output = interrupted.wait();
  EXPECT_EQ(output.status, -SIGINT);
  EXPECT_THAT(output.err, HasSubstr("resumes"));
  EXPECT_EQ(run("cache covers" + input_).status, 0);

  const Json cut = json("prewarm --budget 1s" + input_, stuck);
  EXPECT_EQ(cut["complete"], false);
  EXPECT_EQ(cut["searches"][0]["status"], "out_of_time");

  // The first candidate keeps its verdict, or it would now lose as wrong.
  const Json search = json("prewarm" + input_, script({"wrong", "40"}))["searches"][0];
  EXPECT_EQ(search["status"], "tuned");
  for (const Json& trial : search["trials"]) {
    if (trial["config"] != candidates_[0].text() && trial["config"] != candidates_[1].text()) continue;
    EXPECT_EQ(trial["status"], "timed") << trial;
  }
}

TEST_F(Tuning, AKilledPrewarmTakesItsHungWorkerWithIt) {
  Process killed = start("prewarm" + input_, script({"100", "hang"}));
  await_running(1);
  killed.signal(SIGKILL);
  killed.wait();
  const std::string key = engine().tuning_key(*problem_, h100()).text();
  EXPECT_TRUE(engine().cache().lock(key, std::chrono::minutes(1)).held());
}

TEST_F(Tuning, NoSignalDuringATrialBansItsCandidate) {
  for (const int signal : {SIGHUP, SIGHUP, SIGKILL}) {
    Process stopped = start("prewarm" + input_, script({"hang"}));
    await_running(0);
    stopped.signal(signal);
    EXPECT_EQ(stopped.wait().status, -signal);
  }
  EXPECT_EQ(json("prewarm" + input_, script({"40"}))["searches"][0]["config"], candidates_[0].text());
}

TEST_F(Tuning, AWorkerThatIsKilledTriesItsCandidateOnceMore) {
  // The script tells of each worker, and lets the second run every candidate.
  write_file(folder_ / "worker.sh", fmt::format(R"(#!/bin/sh
cd '{}'; export LD_LIBRARY_PATH='{}'
if [ ! -e pid ]; then echo $$ >pid; export FAKE_CUDA_KERNELS={}=hang; fi
exec '{}' "$@")",
                                                folder_.path(), FAKE_DRIVER_FOLDER, cubins_[0], PROGRAM));
  std::filesystem::permissions(folder_ / "worker.sh", std::filesystem::perms::owner_all);
  const std::jthread killer([&] {
    await_running(0);
    if (!HasFailure()) kill(std::stoi(read_file(folder_ / "pid")), SIGKILL);
  });
  const PrewarmReport report = prewarm(Workload::read(folder_ / "w.json").only({"gemv1"}),
                                       {.runtime = &runtime_}, {.program = folder_ / "worker.sh"});
  EXPECT_EQ(report.searches.at(0).config, candidates_[0].text());
}

TEST_F(Tuning, RetuneSearchesAfreshAndKeepsTheOldWinnerUntilThereIsANewOne) {
  json("prewarm" + input_, script({"100", "fault", "40"}));
  json("cache export shipped.db");
  environment_["HOTFORGE_SHIPPED"] += ":shipped.db";
  Process interrupted = start("prewarm --retune" + input_, script({"hang"}));
  await_running(0);
  interrupted.signal(SIGINT);
  interrupted.wait();
  EXPECT_EQ(json("cache list kernels.db")["files"][0]["tunings"][0]["config"], candidates_[2].text());

  EXPECT_EQ(json("prewarm --retune" + input_, script({"fault", "30", "40"}))["tuned"], 1);
  EXPECT_EQ(json("prewarm" + input_)["searches"][0]["config"], candidates_[1].text());
}

TEST_F(Tuning, IfNoCandidateIsRightEveryCommandFailsUntilARetunePassesOne) {
  const Environment wrong{
      {"FAKE_CUDA_KERNELS", "fp4_gemv_mma=wrong fp4_gemv_warp=wrong fp4_gemm_wgmma=wrong"}};
  EXPECT_EQ(json("prewarm" + input_, wrong, 1)["searches"][0]["status"], "failed");
  json("cache prune");
  const Output refused = run("cache export all.db");
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, AllOf(HasSubstr("no right kernel"), HasSubstr("--retune")));
  json("cache export all.db --force");
  json("cache merge all.db --cache merged.db");
  for (const std::string files : {"", " --cache '' --shipped all.db", " --cache merged.db"}) {
    for (const std::string command : {"cache covers", "cache export out.db --for", "bench"}) {
      const Output output = run(command + input_ + files);
      EXPECT_EQ(output.status, 1) << command << files;
      EXPECT_THAT(output.err, AllOf(HasSubstr("was written"), HasSubstr("--retune"))) << command << files;
    }
  }
  EXPECT_EQ(run("prewarm --no-tune" + input_).status, 1);
  EXPECT_THAT(run("inspect --emit trials" + input_).out, HasSubstr("was written"));
  EXPECT_EQ(run("cache covers --target h200" + input_).status, 0);

  environment_["HOTFORGE_SHIPPED"] += ":all.db";
  EXPECT_EQ(json("prewarm" + input_, {}, 1)["searches"][0]["status"], "failed");
  EXPECT_EQ(json("prewarm --retune" + input_)["searches"][0]["config"], candidates_[0].text());
  EXPECT_EQ(run("cache covers" + input_).status, 0);
  EXPECT_EQ(run("cache export mended.db").status, 0);
}

TEST_F(Tuning, AKernelThatBenchFindsWrongRunsNoMore) {
  Environment frozen = script({"wrong"});
  frozen["HOTFORGE_MODE"] = "frozen";
  EXPECT_THAT(run("bench" + input_, frozen).out, HasSubstr("FAILED"));
  EXPECT_EQ(json("bench" + input_, script({"wrong"}), 1)["cases"][0]["config"], candidates_[0].text());
  EXPECT_NE(json("bench" + input_, script({"wrong"}))["cases"][0]["config"], candidates_[0].text());
}

TEST_F(Tuning, AFullGpuLeavesTheDefault) {
  EXPECT_EQ(json("prewarm" + input_, {{"FAKE_CUDA_MEMORY", "1000"}})["searches"][0]["status"],
            "out_of_memory");
  EXPECT_EQ(run("cache covers" + input_).status, 0);
}

TEST_F(Tuning, EachRankTunesItsOwnCasesOnItsOwnGpu) {
  const std::string input = " w.json";
  const Environment rank{{"FAKE_CUDA_GPUS", "a100,h200"},
                         {"TORCHELASTIC_RUN_ID", "none"},
                         {"RANK", "1"},
                         {"WORLD_SIZE", "2"},
                         {"LOCAL_RANK", "1"}};
  EXPECT_EQ(json("prewarm --target h100" + input, rank)["searches"].size(), 0);
  EXPECT_EQ(json("prewarm --no-tune" + input, rank)["searches"].size(), 0);
  EXPECT_THAT(run("prewarm --target h200 --device 2" + input, rank).err, HasSubstr("device is 2"));
  const Json report = json("prewarm --target h200" + input, rank);
  EXPECT_EQ(report["tuned"], 1);
  EXPECT_EQ(report["searches"][0]["id"], "gemv2");
  EXPECT_EQ(json("cache list")["files"][0]["tunings"][0]["gpu"], "NVIDIA H200");
}

TEST_F(Tuning, TheLibraryFindsTheProgramAndReportsOnTheCallersThread) {
  const Workload workload = Workload::read(folder_ / "w.json").only({"gemv1"});
  const Deployment deployment{.runtime = &runtime_};
  EXPECT_THAT(
      error_of(ErrorKind::unavailable, [&] { prewarm(workload, deployment, {.program = "/no/hotforge"}); }),
      HasSubstr("/no/hotforge"));
  EXPECT_THAT(prewarm(workload, deployment, {.program = "/bin/false"}).searches.at(0).detail,
              HasSubstr("died"));

  const Variable driver("LD_LIBRARY_PATH", FAKE_DRIVER_FOLDER);
  int finished = 0;
  const auto progress = [&, caller = std::this_thread::get_id()](const PrewarmProgress& step) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    finished += step.finished != nullptr ? 1 : 0;
  };
  EXPECT_EQ(prewarm(workload, deployment, {.progress = progress}).tuned, 1);
  EXPECT_EQ(finished, 1);
}

TEST_F(Tuning, WorkForATargetLeavesTheDriverUnstarted) {
  // A fresh process, whatever tests ran in this one.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto work = [&] {
    const Variable driver("LD_LIBRARY_PATH", FAKE_DRIVER_FOLDER);
    const Workload workload = Workload::read(folder_ / "w.json");
    const Deployment deployment{.runtime = &runtime_, .target = "h100"};
    const bool done = prewarm(workload.only({"gemv1"}), deployment).tuned == 1 &&
                      !inspect(workload, Emit::ptx, deployment).at(1).text.empty() &&
                      coverage(workload, deployment).misses.empty() &&
                      export_cache(folder_ / "out.db", {.workload = workload}, deployment).kernels == 2;
    std::filesystem::remove_all(folder_.path());
    std::cerr << (done ? "done" : "not done") << (fake::record().started ? " with" : " without")
              << " the driver";
    std::_Exit(0);
  };
  EXPECT_EXIT(work(), ::testing::ExitedWithCode(0), "^done without the driver");
}

using Serving = ProgramTest;

TEST_F(Serving, TenThousandRandomBatchesAfterAPrewarmCompileNothing) {
  environment_["FAKE_CUDA_GPUS"] = "h100";
  write_file(folder_ / "config.json",
             R"({"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8})");
  // A decode and a prefill winner that are not the defaults, for the buckets near them to borrow.
  const Runtime runtime({.cache = cache_});
  const Workload workload = Workload::read(folder_.path());
  for (const int index : {0, 1}) {
    const Problem& problem = *workload.data().cases[index].problem;
    const Config winner = problem.select(h100(), {}).candidates.at(1 + index);
    runtime.engine().cache().store_tuning(
        {runtime.engine().tuning_key(problem, h100()), winner.text(), 1, 2});
  }
  json("prewarm . --no-tune");
  EXPECT_EQ(json("cache export shipped.db --for . --no-ptx")["tunings"], 2);

  Environment server{{"HOTFORGE_CACHE", folder_ / "unused.db"}, {"HOTFORGE_SHIPPED", "shipped.db"}};
  // Free to compile, so that a miss shows in the counters rather than running some other cached config.
  const Output free = start("10000 --unchecked", server, BATCHES_PROGRAM).wait();
  ASSERT_EQ(free.status, 0) << free.out << free.err;
  const Json counters = Json::parse(free.out);
  EXPECT_EQ(counters["compiles"], 0);
  EXPECT_EQ(counters["tunings"], 0);
  EXPECT_GE(counters["kernels"], 2);
  EXPECT_EQ(counters["nvrtc_loaded"], false);
  EXPECT_FALSE(std::filesystem::exists(folder_ / "unused.db"));

  server["HOTFORGE_MODE"] = "frozen";
  server.merge(without_nvrtc());
  EXPECT_EQ(start("100 --unchecked", server, BATCHES_PROGRAM).wait().status, 0);
  server.erase("HOTFORGE_SHIPPED");
  EXPECT_THAT(start("1 --unchecked", server, BATCHES_PROGRAM).wait().err, HasSubstr("frozen"));
}

}  // namespace
}  // namespace hotforge::testing
