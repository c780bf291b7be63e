// The cache as kernel calls use it. tests/runtime puts it through faults among processes.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "cache/tables.h"
#include "tests/cache/records.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::Variable;

std::vector<std::string> configs_of(const std::vector<Hint>& hints) {
  std::vector<std::string> configs(hints.size());
  std::transform(hints.begin(), hints.end(), configs.begin(), [](const Hint& h) { return h.tuning.config; });
  return configs;
}

// The exit status of a forked child that runs `work`.
int in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) std::_Exit(work() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST_F(CacheTest, LookingCreatesNothing) {
  EXPECT_EQ(warnings_of([&] {
              EXPECT_FALSE(cache.find_binary("a"));
              EXPECT_FALSE(cache.find_tuning(key()));
              EXPECT_THAT(cache.hints(key()), IsEmpty());
              EXPECT_THAT(cache.trials(key()), IsEmpty());
            }),
            "");
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

RC_GTEST_PROP(CacheText, AnyBytesComeBackAsTheyWent, (const std::array<std::string, 8>& t)) {
  Cache memory({});
  const Binary stored{t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]};
  memory.store_binary(stored);
  RC_ASSERT(fields(memory.find_binary(t[0]).value()) == fields(stored));
  RC_ASSERT(!memory.find_binary(t[0] + "' OR '1'='1"));

  const TuningKey name{t[0], t[1], t[2], {t[3]}, t[4]};
  memory.store_tuning({name, t[5], 1.5, 2.5, t[6], t[7]});
  const Tuning found = memory.find_tuning(name).value();
  RC_ASSERT(std::tie(found.config, found.binary, found.case_json) == std::tie(t[5], t[6], t[7]));
  RC_ASSERT(found.key.text() == name.text());
}

TEST_F(CacheTest, EveryPartOfAKeyCounts) {
  cache.store_tuning({key(), "a=1"});
  cache.store_trial(key(), {"a=1"});
  std::vector<TuningKey> others(7, key());
  others[0].op += "x";
  others[1].variant += "x";
  others[2].bucket += "0";
  others[3].gpu.model += "x";
  others[4].gpu.arch += 1;
  others[5].gpu.sms += 1;
  others[6].digest += "x";
  for (const TuningKey& other : others) {
    EXPECT_NE(other.text(), key().text());
    EXPECT_FALSE(cache.find_tuning(other)) << other.text();
    EXPECT_THAT(cache.trials(other), IsEmpty()) << other.text();
  }
}

TEST_F(CacheTest, OddPathsAreOnlyPaths) {
  for (const char* name : {"a b?mode=ro#%41.db", "file:x", ":memory:", "it's \"\xFF\""}) {
    Cache({folder / name}).store_binary(binary("a"));
    EXPECT_TRUE(fs::is_regular_file(folder / name)) << name;
    EXPECT_TRUE(Cache({"", {folder / name}}).find_binary("a")) << name;
  }
}

TEST_F(CacheTest, APathKeepsItsMeaningWhenTheDirectoryChanges) {
  const fs::path before = fs::current_path();
  fs::current_path(folder.path());
  Cache relative({"cache.db"});
  fs::current_path(before);
  relative.store_binary(binary("a"));
  EXPECT_TRUE(cache.find_binary("a"));
}

TEST_F(CacheTest, TheFirstTuningOfAKeyWinsUntilItIsReplaced) {
  EXPECT_EQ(cache.store_tuning({key(), "a=1", 9}).config, "a=1");
  EXPECT_EQ(Cache({file}).store_tuning({key(), "a=2", 1}).config, "a=1");
  cache.store_trial(key(), {"a=1"});
  cache.forget_trials(key());
  EXPECT_THAT(cache.trials(key()), IsEmpty());
  EXPECT_EQ(cache.find_tuning(key()).value().config, "a=1");
  cache.replace_tuning({key(), "a=2"});
  EXPECT_EQ(cache.find_tuning(key()).value().config, "a=2");
}

TEST_F(CacheTest, EachDriverGetsTheNewestCubinThatItLoads) {
  const auto compiler_for = [&](int cuda) {
    return cache.find_binary("a", cuda).value_or(Binary()).compiler;
  };
  cache.store_binary(binary("a", 500, "13.5"));
  EXPECT_EQ(compiler_for(12040), "");
  EXPECT_EQ(cache
                .find_or_make(
                    "a", [] { return binary("a", 500, "12.9"); }, 12040)
                .compiler,
            "12.9");
  cache.store_binary(binary("a", 500, "12.10"));
  EXPECT_EQ(cache.find_binary("a", 12040).value().cubin, binary("a", 500, "12.10").cubin);
  EXPECT_EQ(compiler_for(13000), "13.5");
  EXPECT_EQ(compiler_for(0), "13.5");
  EXPECT_EQ(export_file({file}, folder / "out.db", {.binaries = std::vector<std::string>{"a"}}).binaries, 3);
  EXPECT_EQ(merge(folder / "merged.db", {file}).binaries, 3);
}

TEST_F(CacheTest, TheLaterVerdictOnACheckHoldsInAnyFile) {
  const std::string shipped = folder / "shipped.db";
  Cache({shipped}).store_verdict(wrong("a"));
  {
    // As a machine whose clock is far ahead would write it.
    Database database(shipped, Database::Access::create);
    Verdict ahead = wrong("a");
    ahead.time = std::int64_t{1} << 52;
    write_verdict(database, ahead);
  }
  const Files both{file, {shipped}};
  EXPECT_THAT(barred(Cache(both)), ElementsAre("a"));
  EXPECT_THAT(barred(Cache(both), "h200"), IsEmpty());

  Verdict pass = wrong("a");
  pass.wrong = false;
  pass.bucket = "keys=128";
  Cache(both).store_verdict(pass);
  EXPECT_THAT(barred(Cache(both)), ElementsAre("a"));
  pass.bucket = wrong("a").bucket;
  Cache(both).store_verdict(pass);
  EXPECT_THAT(barred(Cache(both)), IsEmpty());
  merge(file, {shipped});
  EXPECT_THAT(barred(Cache({file})), IsEmpty());
  cache.store_verdict(wrong("a"));
  EXPECT_THAT(barred(Cache(both)), ElementsAre("a"));
}

TEST_F(CacheTest, AVerdictThatWasSeenOutlastsItsFile) {
  Cache({file}).store_verdict(wrong("a"));
  EXPECT_EQ(cache.wrong_on(known_gpu("h100").model).size(), 1);
  fs::remove(file);
  EXPECT_EQ(cache.wrong_on(known_gpu("h100").model).size(), 1);
}

TEST_F(CacheTest, ATrialIsReplacedInPlace) {
  for (const char* config : {"b", "a"}) cache.store_trial(key(), {config});
  cache.store_trial(key(), {"b", Trial::Status::timed, 2.5, "finalist", "k"});
  const std::vector<Trial> trials = cache.trials(key());
  ASSERT_EQ(trials.size(), 2);
  EXPECT_EQ(
      std::tie(trials[0].config, trials[0].status, trials[0].time_us, trials[0].detail, trials[0].binary),
      std::tuple("b", Trial::Status::timed, 2.5, "finalist", "k"));
  EXPECT_EQ(trials[1].status, Trial::Status::started);
}

TEST_F(CacheTest, HintsComeBestFirstFromAllLayers) {
  Cache shipped({folder / "shipped.db"});
  shipped.store_tuning({key(), "shipped exact"});
  shipped.store_tuning({key("batch=1 keys=128"), "near"});
  cache.store_tuning({key("batch=64 keys=1"), "the same product"});
  cache.store_tuning({key("batch=1 keys=128", "h200"), "near on an h200"});
  cache.store_tuning({key("batch=1 keys=64", "h200"), "h200"});
  cache.store_tuning({key("batch=1 keys=64", "h100", "old"), "superseded"});
  Cache({folder / "older.db"}).store_tuning({key("batch=1 keys=64", "h100", "old"), "stale"});
  cache.store_tuning({key("batch=2 keys=64"), "stale"});
  cache.store_tuning({key("batch=1 keys=64", "a100"), "another architecture"});
  cache.store_tuning({key("rows=1"), "other axes"});
  cache.store_tuning({key(), "own exact"});
  Cache both({file, {folder / "older.db", folder / "shipped.db"}});
  EXPECT_THAT(configs_of(both.hints(key())), ElementsAre("own exact", "shipped exact", "stale", "h200",
                                                         "near", "near on an h200", "the same product"));
  EXPECT_EQ(both.find_tuning(key()).value().config, "own exact");
}

TEST_F(CacheTest, ThreadsThatMissTogetherMakeOnce) {
  std::atomic<int> made = 0;
  const auto make = [&] {
    ++made;
    std::this_thread::sleep_for(20ms);
    return binary("a");
  };
  EXPECT_THROW(cache.find_or_make("a", []() -> Binary { throw std::logic_error(""); }), std::logic_error);
  std::array<std::jthread, 8> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] { EXPECT_EQ(cache.find_or_make("a", make).cubin, binary("a").cubin); });
  }
  threads = {};
  EXPECT_EQ(made, 1);
}

TEST_F(CacheTest, AKeyThatStaysLockedIsMadeAnyway) {
  KeyLock holder = cache.lock("a", 0ms);
  ASSERT_TRUE(holder.held());
  EXPECT_TRUE(cache.lock("a", 5ms).timed_out());
  EXPECT_TRUE(cache.lock("b", 0ms).held());
  EXPECT_EQ(Cache({file}, {.key = 5ms}).find_or_make("a", [] { return binary("a"); }).key, "a");
  holder = {};
  EXPECT_TRUE(cache.lock("a", 0ms).held());
}

TEST_F(CacheTest, AForkedChildHoldsNoLockOfItsParentsAndCanWrite) {
  const KeyLock holder = cache.lock("a", 0ms);
  const std::jthread writer([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(2ms)) cache.store_trial(key(), {"busy"});
  });
  for (const char* name : {"b", "c", "d", "e", "f"}) {
    EXPECT_EQ(in_child([&] {
                cache.store_binary(binary(name));
                return !holder.held() && cache.lock("a", 0ms).timed_out();
              }),
              0);
  }
  EXPECT_EQ(list(file).binaries.size(), 5);
  EXPECT_THAT(verify(file).faults, IsEmpty());
}

TEST_F(CacheTest, ALockedFileIsPassedOverAndTriedAgainLater) {
  Cache impatient({file}, {.busy = 5ms, .retry = 0ms});
  impatient.store_binary(binary("before"));
  {
    Database holder(file, Database::Access::existing);
    holder.run("BEGIN EXCLUSIVE");
    const std::string warnings = warnings_of([&] {
      EXPECT_FALSE(impatient.find_binary("before"));
      impatient.store_binary(binary("during"));
      impatient.store_trial(key(), {"a"});
      EXPECT_TRUE(impatient.find_binary("during"));
    });
    EXPECT_THAT(warnings, HasSubstr("locked"));
    EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
  }
  EXPECT_TRUE(impatient.find_binary("before"));
  // What memory took must not hide what the file takes later.
  impatient.store_trial(key(), {"a", Trial::Status::timed});
  EXPECT_EQ(impatient.trials(key()).at(0).status, Trial::Status::timed);
}

TEST_F(CacheTest, ABadShippedFileWarnsAndTheNextServes) {
  cache.store_binary(binary("a"));
  fs::copy(file, folder / "flipped.db");
  flip_byte_of(folder / "flipped.db", binary("a"));
  testing::write_file(folder / "empty.db", "");
  for (const auto& [name, cause] : std::map<std::string, std::string>{{"flipped.db", "damaged kernel"},
                                                                      {"empty.db", "is empty"},
                                                                      {"absent.db", "does not exist"},
                                                                      {"", "not a regular file"}}) {
    Cache layers({"", {folder / name, file}});
    EXPECT_THAT(warnings_of([&] { EXPECT_EQ(layers.find_binary("a").value().cubin, binary("a").cubin); }),
                HasSubstr(cause));
  }
}

TEST_F(CacheTest, TheDefaultFolderIsPrivate) {
  const Variable home("HOME", folder.path());
  const Variable relative("XDG_CACHE_HOME", "relative");
  const std::string path = default_path();
  ASSERT_EQ(path, folder / ".cache/hotforge/kernels.db");
  Cache({path}).store_binary(binary("a"));
  EXPECT_EQ(fs::status(folder / ".cache/hotforge").permissions(), fs::perms::owner_all);

  fs::permissions(folder / ".cache/hotforge", fs::perms::all);
  EXPECT_THAT(warnings_of([] { EXPECT_EQ(default_path(), ""); }), HasSubstr("another user can write"));
  const Variable root("XDG_CACHE_HOME", folder / "x");
  EXPECT_EQ(default_path(), folder / "x/hotforge/kernels.db");
}

TEST(DefaultPath, NeedsNoHomeVariable) {
  const Variable home("HOME", nullptr);
  const Variable root("XDG_CACHE_HOME", nullptr);
  EXPECT_THAT(default_path(), ::testing::MatchesRegex("/(.*/)?.cache/hotforge/kernels.db"));
}

}  // namespace
}  // namespace hotforge::cache
