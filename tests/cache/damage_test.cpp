// Flipped bits and files cut short: none is trusted, and what is sound is kept.
#include <fmt/format.h>

#include "cache/tables.h"
#include "tests/cache/records.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::IsSubsetOf;
using testing::read_file;
using testing::write_file;

class Damage : public FilledCacheTest {
 protected:
  // A line for each record that look-ups give.
  static std::vector<std::string> served(Cache&& from) {
    std::vector<std::string> lines;
    for (const char* name : {"winner", "plain", "loser"}) {
      if (const auto found = from.find_binary(name))
        lines.push_back(fmt::to_string(fmt::join(fields(*found), "|")));
    }
    for (const Hint& hint : from.hints(key())) {
      const Tuning& t = hint.tuning;
      lines.push_back(fmt::format("{}|{}|{}|{}|{}|{}", t.key.text(), t.config, t.time_us, t.default_us,
                                  t.binary, t.case_json));
    }
    for (const Trial& t : from.trials(key()))
      lines.push_back(
          fmt::format("{}|{}|{}|{}|{}", t.config, to_string(t.status), t.time_us, t.detail, t.binary));
    return lines;
  }

  // Changes the first of these bytes, wherever they are.
  void flip(std::string_view text) const {
    std::string bytes = read_file(file);
    for (std::size_t at = 0; (at = bytes.find(text, at)) != std::string::npos;) bytes[at] ^= 1;
    write_file(file, bytes);
  }
};

TEST_F(Damage, AnyFlippedBitIsHarmlessOrIsFoundAndIsNeverServed) {
  for (const char* name : {"winner", "plain", "loser"}) cache.store_binary(binary(name, 20));
  cache.store_verdict(wrong("loser"));
  prune(file, {});
  const std::string sound = read_file(file);
  const std::vector<std::string> truth = served(Cache({file}));
  std::mt19937 random(1);
  int found = 0;
  warnings_of([&] {
    for (int round = 0; round < 600; ++round) {
      std::size_t at = 0;
      // Most of a page is unused, and zero.
      do {
        at = random() % sound.size();
      } while (sound[at] == 0 && random() % 256 != 0);
      std::string bytes = sound;
      bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8);
      write_file(out, bytes);
      const std::vector<std::string> lines = served(Cache({"", {out}}));
      EXPECT_THAT(lines, IsSubsetOf(truth)) << at;
      if (verify(out).faults.empty()) {
        EXPECT_EQ(lines, truth) << at;
        EXPECT_THAT(barred(Cache({"", {out}})), ElementsAre("loser")) << at;
      } else if (++found % 8 == 0 && at >= 100) {
        prune(out, {});
        EXPECT_THAT(verify(out).faults, IsEmpty()) << at;
        EXPECT_THAT(served(Cache({out})), IsSubsetOf(truth)) << at;
      }
    }
  });
  EXPECT_GT(found, 300);
}

TEST_F(Damage, ADamagedTuningOrTrialIsPassedOverAndCanBeStoredAgain) {
  cache.replace_tuning({key(), "a=1", 1, 2, "winner", "the case"});
  cache.store_trial(key(), {"a=2", Trial::Status::timed, 2, "the detail"});
  flip("the case");
  flip("the detail");
  EXPECT_THAT(verify(file).faults, ElementsAre(HasSubstr("damaged tuning"), HasSubstr("damaged trial")));
  EXPECT_THAT(warnings_of([&] { EXPECT_THAT(cache.hints(key()), IsEmpty()); }), HasSubstr("damaged tuning"));
  EXPECT_EQ(cache.trials(key()).size(), 1);
  EXPECT_EQ(cache.store_tuning({key(), "a=3"}).config, "a=3");
  cache.store_trial(key(), {"a=2"});
  EXPECT_THAT(verify(file).faults, IsEmpty());
}

TEST_F(Damage, ADamagedVerdictStillBarsItsBinary) {
  Verdict verdict = wrong("loser");
  verdict.detail = "the detail";
  cache.store_verdict(verdict);
  flip("the detail");
  EXPECT_THAT(verify(file).faults, ElementsAre(HasSubstr("damaged verdict")));
  warnings_of([&] {
    EXPECT_THAT(barred(Cache({file})), ElementsAre("loser"));
    prune(file, {});
  });
  EXPECT_THAT(barred(Cache({file})), ElementsAre("loser"));
}

TEST_F(Damage, MergeExportAndPruneLoseOnlyTheDamagedKernel) {
  flip_byte_of(file, binary("plain"));
  const std::string damaged = read_file(file);
  EXPECT_THAT(verify(file).faults, ElementsAre(HasSubstr("key plain")));
  EXPECT_THAT(
      warnings_of([&] { EXPECT_THAT(fields(merge(folder / "merged.db", {file})), ElementsAre(2, 1, 2)); }),
      HasSubstr("key plain"));
  EXPECT_THAT(warnings_of([&] { EXPECT_THAT(fields(export_file({file}, out)), ElementsAre(2, 1, 2)); }),
              HasSubstr("key plain"));
  EXPECT_THAT(warnings_of([&] { EXPECT_THAT(fields(prune(file, {})), ElementsAre(1, 0, 0)); }),
              HasSubstr("set aside"));
  EXPECT_TRUE(read_file(file + ".damaged") == damaged);
  for (const std::string& each : {file, out, folder / "merged.db"})
    EXPECT_THAT(verify(each).faults, IsEmpty());
}

TEST_F(Damage, AFileCutAnywhereIsSetAsideKeepsWhatWasBeforeTheCutAndWorksAgain) {
  const std::string sound = read_file(file);
  const std::vector<std::string> truth = served(Cache({file}));
  fs::permissions(file, fs::perms{0600});
  fs::create_symlink(file, out);
  std::size_t kept = 0;
  int cuts = 0;
  for (std::size_t size = 100; size < sound.size() - 4096; size += 14'001) {
    write_file(file, sound.substr(0, size));
    std::vector<std::string> lines;
    EXPECT_THAT(warnings_of([&] { lines = served(Cache({out})); }), HasSubstr("set aside")) << size;
    EXPECT_THAT(lines, IsSubsetOf(truth)) << size;
    EXPECT_GE(lines.size(), std::exchange(kept, lines.size())) << size;
    const std::string aside = ++cuts == 1 ? out + ".damaged" : fmt::format("{}.damaged.{}", out, cuts);
    EXPECT_TRUE(read_file(aside) == sound.substr(0, size)) << size;
    cache.store_binary(binary("new"));
    EXPECT_THAT(keys_in(file), ::testing::Contains("new")) << size;
    EXPECT_THAT(verify(file).faults, IsEmpty()) << size;
  }
  EXPECT_EQ(kept, truth.size() - 1);
  EXPECT_EQ(fs::status(file).permissions(), fs::perms{0600});
  EXPECT_TRUE(fs::is_symlink(out));
}

TEST_F(Damage, RowsBeyondALostPageAreKept) {
  constexpr int kTunings = 300;
  {
    Database database(file, Database::Access::create);
    database.transaction([&] {
      for (int i = 1; i < kTunings; ++i)
        add_tuning(database, {key(fmt::format("rows={}", i)), fmt::format("n={}.", i)});
    });
  }
  prune(file, {});
  std::string bytes = read_file(file);
  bytes.replace(bytes.find("n=150.") / 4096 * 4096, 4096, 4096, '\0');
  write_file(file, bytes);
  Counts added;
  EXPECT_THAT(warnings_of([&] { added = merge(out, {file}); }), HasSubstr("tunings that cannot be read"));
  EXPECT_THAT(added.tunings, ::testing::AllOf(::testing::Gt(kTunings - 40), ::testing::Lt(kTunings)));
  EXPECT_TRUE(read_file(file) == bytes);
}

TEST_F(Damage, AMergeRepairsItsDestination) {
  fs::copy(file, out);
  fs::resize_file(out, fs::file_size(out) / 2);
  EXPECT_THAT(warnings_of([&] { merge(out, {file}); }), HasSubstr("set aside"));
  EXPECT_EQ(served(Cache({out})), served(Cache({file})));
}

TEST_F(Damage, AShippedFileOrAnotherProgramsIsNeverRepaired) {
  fs::copy(file, out);
  Database(out, Database::Access::create).run("PRAGMA application_id = 7");
  for (const std::string& each : {file, out}) fs::resize_file(each, 50'000);
  const std::string before = read_file(file) + read_file(out);
  EXPECT_THAT(warnings_of([&] {
                Cache({out, {file}}).find_or_make("a", [] { return binary("a"); });
              }),
              ::testing::AllOf(HasSubstr("is damaged"), HasSubstr("not a hotforge cache")));
  EXPECT_TRUE(read_file(file) + read_file(out) == before);
  EXPECT_THAT(names_in_folder(), ElementsAre("cache.db", "out.db"));
}

}  // namespace
}  // namespace hotforge::cache
