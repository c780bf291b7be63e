// Exporting: what the new file holds, and what it may replace.
#include "tests/cache/records.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using testing::read_file;
using testing::write_file;
using Export = FilledCacheTest;

TEST_F(Export, JoinsLayersAndTakesWhatIsAskedForWithEveryVerdict) {
  Cache shipped({folder / "shipped.db"});
  shipped.store_binary(binary("shipped"));
  shipped.store_tuning({key(), "a=3"});
  shipped.store_tuning({key("batch=1 keys=256"), "a=4"});
  EXPECT_THAT(fields(export_file({file, {folder / "shipped.db"}}, out)), ElementsAre(4, 2, 2));
  Cache exported({"", {out}});
  EXPECT_EQ(exported.find_tuning(key()).value().config, "a=1");
  EXPECT_EQ(exported.hints(key("batch=1 keys=128")).at(0).tuning.config, "a=1");
  EXPECT_EQ(fields(exported.find_binary("shipped").value()), fields(binary("shipped")));

  cache.store_verdict(wrong("loser"));
  const ExportOptions some{false, std::vector<std::string>{"winner"}, std::vector{key("batch=2 keys=2")},
                           true};
  EXPECT_THAT(fields(export_file({file}, out, some)), ElementsAre(1, 0, 0));
  EXPECT_EQ(exported.find_binary("winner").value().ptx, "");
  EXPECT_THAT(barred(Cache({"", {out}})), ElementsAre("loser"));
}

TEST_F(Export, AFailureLeavesEverythingAsItWas) {
  export_file({file}, out);
  const std::string before = read_file(out);
  EXPECT_THAT(failure([&] { export_file({file}, out, {.binaries = std::vector<std::string>{"absent"}}); }),
              HasSubstr("key absent"));
  EXPECT_THAT(failure([&] { export_file({folder / "none.db"}, folder / "new/out.db"); }),
              HasSubstr("nothing to export"));
  write_file(folder / "notes", "mine");
  EXPECT_THAT(failure([&] { export_file({file}, folder / "notes", {.force = true}); }),
              HasSubstr("not a hotforge cache"));

  EXPECT_TRUE(read_file(out) == before);
  EXPECT_EQ(read_file(folder / "notes"), "mine");
  EXPECT_THAT(names_in_folder(), ElementsAre("cache.db", "notes", "out.db"));
}

TEST_F(Export, NeverReplacesAnInputByAnyName) {
  fs::create_symlink("cache.db", folder / "soft");
  fs::create_hard_link(file, folder / "hard");
  const auto refusal = [](const Files& from, const std::string& name) {
    return testing::refusal([&] { export_file(from, name, {.force = true}); });
  };
  for (const char* name : {"./cache.db", "soft", "hard"}) {
    EXPECT_THAT(refusal({file}, folder / name), HasSubstr("itself"));
    EXPECT_THAT(refusal({"", {file}}, folder / name), HasSubstr("an input"));
  }
  EXPECT_THAT(refusal({out, {file}}, out), HasSubstr("itself"));
}

TEST_F(Export, ReplacesACacheOnlyIfNothingMeasuredIsLostOrByForce) {
  const auto onto = [&](const std::function<void(Cache&)>& fill) {
    fs::remove(out);
    Cache old({out});
    fill(old);
    const std::string before = read_file(out);
    const std::string error = failure([&] { export_file({file}, out, {.digest = "now"}); });
    EXPECT_EQ(read_file(out) == before, error != "no error");
    EXPECT_EQ(export_file({file}, out, {.force = true}).binaries, 3);
    return error;
  };
  const auto onto_tuning = [&](const TuningKey& name, const char* config) {
    return onto([&](Cache& old) { old.store_tuning({name, config}); });
  };
  EXPECT_EQ(onto([](Cache& old) { old.store_binary(binary("another")); }), "no error");
  EXPECT_EQ(onto_tuning(key(), "a=1"), "no error");
  EXPECT_EQ(onto_tuning(key("batch=1 keys=64", "h100", "old"), "superseded"), "no error");
  EXPECT_THAT(onto_tuning(key(), "a=2"), HasSubstr("1 of its tunings"));
  EXPECT_THAT(onto_tuning(key("batch=1 keys=64", "a100", "old"), "a=1"), HasSubstr("1 of its tunings"));
  EXPECT_THAT(onto([](Cache& old) { old.store_verdict(wrong("plain")); }), HasSubstr("wrong kernels"));
}

TEST_F(Export, KeepsLinksAndModes) {
  fs::create_directory(folder / "image");
  const std::string target = folder / "image/v1.db";
  fs::create_symlink("image/v1.db", folder / "current");
  fs::create_symlink("current", out);
  export_file({file}, out);
  for (const fs::perms mode : {fs::perms{0600}, fs::perms{0444}}) {
    fs::permissions(target, mode);
    cache.store_binary(binary(std::to_string(static_cast<int>(mode))));
    export_file({file}, out);
    EXPECT_EQ(fs::status(target).permissions(), mode);
    EXPECT_EQ(keys_in(target), keys_in(file));
  }
  EXPECT_EQ(fs::read_symlink(out), "current");
}

TEST_F(Export, ClearsWhatKilledExportsLeftButNotARunningOnes) {
  for (const char* name : {"out.db.0123abcd.partial", "out.db.0123abcd.partial-journal",
                           "out.db.my-notes.partial", "put.db.0123abcd.partial"}) {
    write_file(folder / name, "x");
  }
  const KeyLock running(folder / "out.db.ffffffff.partial", ".partial", {});
  export_file({file}, out);
  EXPECT_THAT(names_in_folder(), ElementsAre("cache.db", "out.db", "out.db.ffffffff.partial",
                                             "out.db.my-notes.partial", "put.db.0123abcd.partial"));
}

}  // namespace
}  // namespace hotforge::cache
