// Real processes on real cache files. A call is right if the driver was given the very cubin that a process
// with an empty cache compiles.
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <deque>
#include <set>

#include "cache/database.h"
#include "cache/maintenance.h"
#include "cache/tables.h"
#include "jit/toolkit.h"
#include "tests/runtime/client.h"

namespace hotforge::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using Access = cache::Database::Access;
using Steps = std::vector<std::string>;

class Processes : public ::testing::Test {
 protected:
  Environment with(Environment variables = {}) const {
    variables.emplace("HOTFORGE_CACHE", file);
    return variables;
  }

  Outcome run(const Steps& steps, const Environment& variables = {}) const {
    return Client(steps, with(variables)).wait();
  }

  static std::vector<std::string> right_calls(const Steps& steps) {
    const TemporaryFolder other;
    const Outcome outcome = Client(steps, {{"HOTFORGE_CACHE", other / "cache.db"}}).wait();
    EXPECT_EQ(outcome.calls.size(), steps.size()) << outcome.end;
    return outcome.calls;
  }

  // Moves what the writable cache holds to a shipped file.
  std::string ship() const {
    std::string shipped = folder / "shipped.db";
    cache::export_file({file}, shipped);
    fs::remove(file);
    fs::remove(file + ".lock");
    return shipped;
  }

  std::map<std::string, std::string> snapshot() const {
    std::map<std::string, std::string> files;
    for (const fs::path& entry : fs::recursive_directory_iterator(folder.path())) {
      files[entry] = fs::is_directory(entry) ? "" : read_file(entry);
    }
    return files;
  }

  void expect_sound() const { EXPECT_THAT(cache::verify(file).faults, IsEmpty()); }

  // The file must be passed over with one warning, and left as it is.
  void expect_left_alone(const std::string& cause) const {
    const auto before = snapshot();
    const Outcome outcome = run({"0:8", "1:8"});
    EXPECT_EQ(outcome.calls, right_calls({"0:8", "1:8"}));
    EXPECT_THAT(outcome.warnings, ElementsAre(AllOf(HasSubstr(file), HasSubstr(cause))));
    EXPECT_TRUE(snapshot() == before);
  }

  const TemporaryFolder folder;
  const std::string file = folder / "cache.db";
  const Environment tune{{"HOTFORGE_MODE", "tune"}, {"FAKE_CUDA_KERNELS", "toy_3=50"}};
};

TEST_F(Processes, ASecondOneCompilesAndTunesNothing) {
  const Outcome first = run({"0:8", "0:5"}, tune);
  EXPECT_THAT(first.calls, ElementsAre(StartsWith("toy_3 tuned"), StartsWith("toy_3 tuned")));
  EXPECT_EQ(first.end, "compiles=4 hits=0 tunings=1");
  EXPECT_THAT(first.warnings, IsEmpty());
  for (const char* mode : {"tune", "compile", "frozen"}) {
    const Outcome later = run({"0:8", "0:5"}, {{"HOTFORGE_MODE", mode}});
    EXPECT_EQ(later.calls, first.calls);
    EXPECT_EQ(later.end, "compiles=0 hits=1 tunings=0");
  }
}

TEST_F(Processes, OnAReadOnlyRootAShippedCacheServesAndAMissWarnsOnce) {
  const Outcome made = run({"0:8"}, tune);
  const std::string shipped = ship();
  const Environment image{{"HOTFORGE_SHIPPED", shipped}, {"XDG_CACHE_HOME", folder / "absent"}};
  // Even where it could, it writes nothing.
  const auto before = snapshot();
  EXPECT_EQ(Client({"0:8"}, image).wait().calls, made.calls);
  EXPECT_TRUE(snapshot() == before);

  chmod(shipped.c_str(), 0444);
  chmod(folder.path().c_str(), 0555);
  const Outcome hit = Client({"confine", "0:8"}, image).wait();
  const Outcome miss = Client({"confine", "1:8", "2:8", "1:100"}, image).wait();
  const Outcome as_writable = run({"confine", "0:8", "1:8"}, {{"HOTFORGE_CACHE", shipped}});
  chmod(folder.path().c_str(), 0700);

  EXPECT_EQ(hit.calls, made.calls);
  EXPECT_EQ(hit.end, "compiles=0 hits=1 tunings=0");
  EXPECT_THAT(hit.warnings, IsEmpty());
  EXPECT_EQ(miss.calls, right_calls({"1:8", "2:8", "1:100"}));
  EXPECT_EQ(miss.end, "compiles=2 hits=0 tunings=0");
  EXPECT_THAT(miss.warnings, ElementsAre(HasSubstr("in memory")));
  EXPECT_EQ(as_writable.end, "compiles=1 hits=1 tunings=0");
  EXPECT_THAT(as_writable.warnings, ElementsAre(HasSubstr("in memory")));
  EXPECT_TRUE(snapshot() == before);
}

TEST_F(Processes, AttentionCompilesWithNoToolsAndShipsWithNoNvrtc) {
  const Outcome cold = run({"attention"}, {{"PATH", folder.path()}});
  ASSERT_THAT(cold.calls, ElementsAre(StartsWith("attention_fa3 default"))) << cold.end;
  EXPECT_EQ(cold.end, "compiles=1 hits=0 tunings=0");

  const Environment bare{{"HOTFORGE_SHIPPED", ship()}, {"HOTFORGE_NVRTC", folder.path()}};
  const Outcome served = run({"attention", "0:8"}, bare);
  EXPECT_EQ(served.calls, cold.calls);
  EXPECT_THAT(served.end, AllOf(StartsWith("error"), HasSubstr("pip install nvidia-cuda-nvrtc")));
}

TEST_F(Processes, WithoutNvrtcAnyCachedConfigBeatsAnError) {
  const Outcome large = run({"0:2000000"});
  ASSERT_THAT(large.calls, ElementsAre(StartsWith("toy_3")));
  EXPECT_EQ(run({"0:8"}, {{"HOTFORGE_NVRTC", folder.path()}}).calls, large.calls);
}

TEST_F(Processes, ADriverOlderThanNvrtcNamesBothVersions) {
  // The NVRTC that is passed over leaks, and once unloaded has no name that a suppression could match.
  EXPECT_THAT(run({"0:8"}, {{"FAKE_CUDA_VERSION", "12000"}, {"ASAN_OPTIONS", "detect_leaks=0"}}).end,
              AllOf(HasSubstr("supports CUDA 12.0"), HasSubstr("NVRTC " + jit::nvrtc_info().version)));
}

TEST_F(Processes, SixteenStartOnAMissingFile) {
  const Steps steps{"0:8", "1:8", "2:8"};
  const std::string deep = folder / "not/yet/made.db";
  std::deque<Client> clients;
  for (int i = 0; i < 16; ++i) clients.emplace_back(steps, Environment{{"HOTFORGE_CACHE", deep}});
  const std::vector<std::string> right = right_calls(steps);
  int compiles = 0;
  for (Client& client : clients) {
    const Outcome outcome = client.wait();
    ASSERT_EQ(outcome.calls, right) << outcome.end;
    EXPECT_THAT(outcome.warnings, IsEmpty());
    compiles += std::stoi(outcome.end.substr(outcome.end.find('=') + 1));
  }
  EXPECT_EQ(compiles, 3);
  const cache::Verification verification = cache::verify(deep);
  EXPECT_THAT(verification.faults, IsEmpty());
  EXPECT_EQ(verification.checked.binaries, 3);
}

TEST_F(Processes, OneKilledMidCompileHoldsUpNoOther) {
  // Opening this NVRTC never ends, so the process stays in its compile with the kernel's lock.
  const std::string pipe = folder / "libnvrtc.so";
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  Client stuck({"0:8"}, with({{"HOTFORGE_NVRTC", pipe}, {"HOTFORGE_LOG", "info"}}));
  ASSERT_TRUE(stuck.await("compiling toy_1"));
  Client next({"1:8", "0:8"}, with({{"HOTFORGE_LOG", "info"}}));
  ASSERT_TRUE(next.await("toy variant=1"));
  EXPECT_TRUE(WIFSIGNALED(stuck.kill().status));
  EXPECT_EQ(next.wait().calls, right_calls({"1:8", "0:8"}));
  expect_sound();
}

TEST_F(Processes, OneKilledMidWriteLosesNoFinishedTuning) {
  const Outcome tuned = run({"0:8"}, tune);
  const std::string intact = read_file(file);
  const std::vector<std::string> right = right_calls({"1:8"});
  // In the journal, among the file's pages, and at its end.
  for (const std::size_t limit : {std::size_t{5000}, intact.size() - 6000, intact.size() + 100}) {
    write_file(file, intact);
    const Outcome killed = run({"die=" + std::to_string(limit), "1:8", "2:8", "3:8", "4:8", "5:8"});
    ASSERT_TRUE(WIFSIGNALED(killed.status)) << limit;
    ASSERT_TRUE(fs::exists(file + "-journal"));
    const Outcome next = run({"0:8", "1:8"});
    EXPECT_THAT(next.calls, ElementsAre(tuned.calls.at(0), right.at(0)));
    EXPECT_THAT(next.warnings, IsEmpty());
    expect_sound();
  }
}

TEST_F(Processes, OneKilledWhileMakingTheFileLeavesNothingInTheWay) {
  ASSERT_TRUE(WIFSIGNALED(run({"die=6000", "0:8"}).status));
  const Outcome next = run({"0:8"});
  EXPECT_EQ(next.end, "compiles=1 hits=0 tunings=0");
  EXPECT_THAT(next.warnings, IsEmpty());
  expect_sound();
}

TEST_F(Processes, AHeldWriteLockIsWaitedForOnlyOnce) {
  run({"0:8"});
  const auto guard = cache::lock_databases();
  cache::Database holder(file, Access::existing);
  holder.run("BEGIN IMMEDIATE");
  const Outcome outcome = run({"0:8", "1:8", "2:8", "3:8"});
  EXPECT_EQ(outcome.calls, right_calls({"0:8", "1:8", "2:8", "3:8"}));
  EXPECT_EQ(outcome.end, "compiles=3 hits=1 tunings=0");
  EXPECT_THAT(outcome.warnings, ElementsAre(HasSubstr("locked by another process")));
}

TEST_F(Processes, AFullDiskGivesOneWarning) {
  run({"0:8"});
  const Outcome outcome = run({"full=2000", "0:8", "1:8", "2:8"});
  EXPECT_EQ(outcome.calls, right_calls({"0:8", "1:8", "2:8"}));
  EXPECT_THAT(outcome.warnings, ElementsAre(HasSubstr("free space")));
  expect_sound();
}

TEST_F(Processes, AFileOrFolderDeletedMidRunIsMadeAgain) {
  const std::string inner = folder / "inner/cache.db";
  const Outcome outcome = run({"0:8", "remove=" + inner, "1:8", "remove=" + folder / "inner", "2:8", "0:100"},
                              {{"HOTFORGE_CACHE", inner}});
  EXPECT_EQ(outcome.calls, right_calls({"0:8", "1:8", "2:8", "0:100"}));
  EXPECT_EQ(outcome.end, "compiles=3 hits=0 tunings=0");
  EXPECT_THAT(outcome.warnings, IsEmpty());
  EXPECT_EQ(cache::list(inner).binaries.size(), 1);
}

TEST_F(Processes, ATruncatedFileIsRepairedOnceAmongManyAndKeepsItsTunings) {
  const Outcome tuned = run({"0:8"}, tune);
  cache::Cache({file}).store_binary({.key = "large", .cubin = read_file(TOY_CLIENT).substr(0, 400'000)});
  fs::resize_file(file, fs::file_size(file) / 2);
  const std::string damaged = read_file(file);
  const Outcome frozen = run({"0:8"}, {{"HOTFORGE_MODE", "frozen"}});
  EXPECT_THAT(frozen.warnings, ElementsAre(HasSubstr("damaged")));
  EXPECT_TRUE(read_file(file) == damaged);

  std::deque<Client> clients;
  for (int i = 0; i < 8; ++i) clients.emplace_back(Steps{"0:8", "1:8"}, with());
  std::vector<std::string> warnings;
  for (Client& client : clients) {
    const Outcome outcome = client.wait();
    EXPECT_EQ(outcome.calls.at(0), tuned.calls.at(0));
    warnings.insert(warnings.end(), outcome.warnings.begin(), outcome.warnings.end());
  }
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("set aside as " + file + ".damaged;")));
  EXPECT_TRUE(read_file(file + ".damaged") == damaged);
  EXPECT_EQ(run({"0:8", "1:8"}).end, "compiles=0 hits=2 tunings=0");
  expect_sound();
}

TEST_F(Processes, ManyMigrateAVersion1FileAtOnceAndOneKilledOrConfinedLeavesItWhole) {
  const std::string old = read_file(TEMPLATES_FOLDER "/../tests/cache/version_1.db");
  write_file(file, old);
  chmod(file.c_str(), 0444);
  EXPECT_THAT(run({"confine", "0:8"}).warnings, ElementsAre(HasSubstr("in memory")));
  chmod(file.c_str(), 0644);
  ASSERT_TRUE(WIFSIGNALED(run({"die=" + std::to_string(old.size() + 100), "0:8"}).status));
  EXPECT_EQ(cache::list(file).trials, 5);

  std::deque<Client> clients;
  for (int i = 0; i < 8; ++i) clients.emplace_back(Steps{std::to_string(i) + ":8"}, with());
  for (Client& client : clients) EXPECT_THAT(client.wait().warnings, IsEmpty());
  expect_sound();
  const cache::Counts rows = cache::verify(file).checked;
  EXPECT_EQ(std::tie(rows.binaries, rows.tunings, rows.trials), std::tuple(2 + 8, 1, 5));
}

TEST_F(Processes, AFlippedCubinByteIsCompiledAgain) {
  const Outcome first = run({"0:8"});
  std::string bytes = read_file(file);
  {
    const auto guard = cache::lock_databases();
    const cache::Database database(file, Access::existing);
    cache::Statement row = database.query("SELECT substr(cubin, 100, 16) FROM binaries");
    ASSERT_TRUE(row.next());
    bytes.at(bytes.find(row.text(0))) ^= 1;
  }
  write_file(file, bytes);
  const Outcome second = run({"0:8"});
  EXPECT_EQ(second.calls, first.calls);
  EXPECT_EQ(second.end, "compiles=1 hits=0 tunings=0");
  EXPECT_THAT(second.warnings, ElementsAre(HasSubstr("damaged kernel")));
  expect_sound();
}

TEST_F(Processes, AFileThatIsNotOursOrIsNewerIsNeverWritten) {
  const auto make = [&](const std::string& change) {
    fs::remove(file);
    const auto guard = cache::lock_databases();
    cache::Database(file, Access::create).run(change);
  };
  make("PRAGMA application_id = 0");
  expect_left_alone("not a hotforge cache");
  make("PRAGMA user_version = 3");
  expect_left_alone("format version 3");
  for (const char* text : {"my notes\n", "S"}) {
    write_file(file, text);
    expect_left_alone("not a hotforge cache");
  }
}

TEST_F(Processes, ATemplateOptionOrTargetChangeMissesAndAMoveHits) {
  const Outcome first = run({"0:8"}, tune);
  const std::string moved = folder / "client";
  fs::copy(TOY_CLIENT, moved);
  fs::copy(TEMPLATES_FOLDER, folder / "templates", fs::copy_options::recursive);
  const Environment on_disk{{"HOTFORGE_TEMPLATES", folder / "templates"}};
  const Outcome elsewhere = Client({"0:8"}, with(on_disk), moved).wait();
  EXPECT_EQ(elsewhere.calls, first.calls);
  EXPECT_EQ(elsewhere.end, "compiles=0 hits=1 tunings=0");

  // Only a header that the kernel reaches makes its tuning stale.
  write_file(folder / "templates/new.cuh", "");
  const Outcome same = run({"0:8"}, {*on_disk.begin(), {"HOTFORGE_MODE", "tune"}});
  EXPECT_EQ(same.calls, first.calls);
  EXPECT_EQ(same.end, "compiles=0 hits=1 tunings=0");

  std::ofstream(folder / "templates/common/portable.cuh", std::ios::app) << "\n";
  for (const Environment& change :
       {on_disk, Environment{{"HOTFORGE_WATCHDOG", "1"}}, Environment{{"FAKE_CUDA_GPUS", "a100"}}}) {
    EXPECT_EQ(run({"0:8"}, change).end, "compiles=1 hits=0 tunings=0") << change.begin()->first;
  }
  EXPECT_THAT(run({"0:8"}, on_disk).calls, ElementsAre(StartsWith("toy_3 stale")));
}

TEST_F(Processes, MakingTheRuntimeStartsNothingAndAForkedChildWorks) {
  const Outcome outcome = run({"fork", "0:8"});
  EXPECT_EQ(outcome.status, 0) << outcome.end;
  EXPECT_EQ(outcome.calls, right_calls({"0:8"}));
}

TEST_F(Processes, TheFastestCandidateLosesIfItIsWrong) {
  const Environment wrong{{"HOTFORGE_MODE", "tune"}, {"FAKE_CUDA_KERNELS", "toy_2=wrong toy_4=50"}};
  EXPECT_THAT(run({"0:8"}, wrong).calls, ElementsAre(StartsWith("toy_4 tuned")));
}

TEST_F(Processes, TheNextSearchGoesOnWithoutACandidateThatFaultedOrHung) {
  const Environment unsafe{{"HOTFORGE_MODE", "tune"},
                           {"HOTFORGE_LOG", "debug"},
                           {"FAKE_CUDA_KERNELS", "toy_2=fault toy_3=hang toy_4=50"}};
  EXPECT_THAT(run({"0:8"}, unsafe).end, AllOf(StartsWith("error"), HasSubstr("tile=2 wide=0 faulted")));
  for (int tries = 0; tries < 2; ++tries) {
    Client hanging({"0:8"}, with(unsafe));
    ASSERT_TRUE(hanging.await("trying family=toy tile=3"));
    hanging.kill();
  }
  EXPECT_THAT(run({"0:8"}, unsafe).calls, ElementsAre(StartsWith("toy_4 tuned")));
}

TEST_F(Processes, AKillDuringTheDefaultsTrialDoesNotBanIt) {
  Client killed(
      {"0:8"},
      with({{"HOTFORGE_MODE", "tune"}, {"HOTFORGE_LOG", "debug"}, {"FAKE_CUDA_KERNELS", "toy_1=hang"}}));
  ASSERT_TRUE(killed.await("trying family=toy tile=1"));
  killed.kill();
  EXPECT_THAT(run({"0:8"}, {{"HOTFORGE_MODE", "tune"}}).calls, ElementsAre(StartsWith("toy_1 tuned")));
}

TEST_F(Processes, RanksThatShareACacheUseOneWinner) {
  std::deque<Client> ranks;
  for (int rank = 1; rank <= 4; ++rank) {
    // Left to itself, each would find another winner.
    const std::string times = "toy_" + std::to_string(rank) + "=50";
    ranks.emplace_back(Steps{"0:8"}, with({{"HOTFORGE_MODE", "tune"}, {"FAKE_CUDA_KERNELS", times}}));
  }
  std::set<std::string> winners;
  int searches = 0;
  for (Client& rank : ranks) {
    const Outcome outcome = rank.wait();
    ASSERT_THAT(outcome.calls, ElementsAre(HasSubstr(" tuned "))) << outcome.end;
    winners.insert(outcome.calls[0]);
    searches += outcome.end.ends_with("tunings=1") ? 1 : 0;
  }
  EXPECT_EQ(winners.size(), 1);
  EXPECT_EQ(searches, 1);
}

TEST_F(Processes, MergedH100AndA100CachesServeBoth) {
  std::map<std::string, Outcome> made;
  for (const auto& [gpu, times] : Environment{{"h100", "toy_2=50"}, {"a100", "toy_4=50"}}) {
    made[gpu] = run({"0:8"}, {{"HOTFORGE_CACHE", folder / gpu},
                              {"HOTFORGE_MODE", "tune"},
                              {"FAKE_CUDA_GPUS", gpu},
                              {"FAKE_CUDA_KERNELS", times}});
  }
  cache::merge(file, {folder / "h100", folder / "a100"});
  for (const auto& [gpu, outcome] : made) {
    const Outcome served = run({"0:8"}, {{"HOTFORGE_MODE", "frozen"}, {"FAKE_CUDA_GPUS", gpu}});
    EXPECT_THAT(served.calls, ElementsAre(StartsWith(gpu == "h100" ? "toy_2 tuned" : "toy_4 tuned")));
    EXPECT_EQ(served.calls, outcome.calls);
  }
}

TEST_F(Processes, OnANearlyFullGpuTheDefaultRunsAndNothingIsStored) {
  Environment full = tune;
  full["FAKE_CUDA_MEMORY"] = "10000000";
  const Outcome outcome = run({"0:8", "0:8"}, full);
  EXPECT_EQ(outcome.calls, right_calls({"0:8", "0:8"}));
  EXPECT_EQ(outcome.end, "compiles=1 hits=0 tunings=0");
  EXPECT_THAT(outcome.warnings, ElementsAre(AllOf(HasSubstr("runs untuned"), HasSubstr("MiB free"))));
  EXPECT_THAT(run({"0:8"}, tune).calls, ElementsAre(StartsWith("toy_3 tuned")));
}

}  // namespace
}  // namespace hotforge::testing
