// Listing, verifying, pruning and merging.
#include <sys/inotify.h>
#include <unistd.h>

#include "cache/database.h"
#include "tests/cache/records.h"

namespace hotforge::cache {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::read_file;
using Maintenance = FilledCacheTest;

// A later release, in which only these kernels' headers are unchanged.
PruneOptions after_upgrade(const std::set<std::string>& unchanged) {
  return {Templates{"new", [=](const BinaryEntry& entry) { return unchanged.contains(entry.key); }}};
}

TEST_F(Maintenance, ListsAndVerifies) {
  const Listing listing = list(file);
  EXPECT_EQ(listing.file_bytes, fs::file_size(file));
  EXPECT_EQ(listing.tunings.at(0).key.text(), key().text());
  EXPECT_GT(listing.binaries.at(0).bytes, kCubinBytes);
  EXPECT_THAT(fields(verify(file).checked), ElementsAre(3, 1, 2));
  EXPECT_THAT(verify(file).faults, IsEmpty());
  EXPECT_THAT(verify(out).faults, ElementsAre(HasSubstr("does not exist")));
  EXPECT_THAT(failure([&] { list(out); }), HasSubstr("does not exist"));
  fs::resize_file(file, 50'000);
  EXPECT_THAT(verify(file).faults, ElementsAre(HasSubstr("damaged")));
}

TEST_F(Maintenance, PruneKeepsAStaleTuningAndItsKernelUntilItIsSuperseded) {
  const TuningKey upgraded = key("batch=1 keys=64", "h100", "new");
  cache.store_trial(key("batch=2 keys=64"), {"of a search that never ended"});
  cache.store_verdict(wrong("loser"));
  EXPECT_THAT(fields(prune(file, after_upgrade({"plain"}))), ElementsAre(1, 0, 1));
  EXPECT_THAT(keys_in(file), ElementsAre("winner", "plain"));
  EXPECT_EQ(cache.hints(upgraded).at(0).tuning.config, "a=1");

  cache.store_tuning({upgraded, "a=3", 1, 2, "plain"});
  EXPECT_THAT(fields(prune(file, after_upgrade({"plain"}))), ElementsAre(1, 1, 2));
  EXPECT_THAT(keys_in(file), ElementsAre("plain"));
  EXPECT_THAT(barred(Cache({file})), ElementsAre("loser"));
}

TEST_F(Maintenance, PruneChangesNoLookUp) {
  std::vector<TuningKey> keys;
  for (const char* bucket : {"batch=1 keys=64", "batch=2 keys=64", "batch=8 keys=64"}) {
    for (const char* gpu : {"h100", "h200"}) keys.push_back(key(bucket, gpu, "new"));
  }
  const auto choices = [&] {
    std::string all;
    for (const TuningKey& each : keys) {
      for (const Hint& hint : cache.hints(each)) all += hint.tuning.key.text() + hint.tuning.config + "\n";
    }
    return all;
  };
  std::mt19937 random(1);
  std::int64_t dropped = 0;
  for (int round = 0; round < 24; ++round) {
    TuningKey stored = keys[random() % keys.size()];
    stored.digest = std::array{"old", "now", "new"}[random() % 3];
    cache.store_tuning({stored, "a=" + std::to_string(random() % 5)});
    const std::string before = choices();
    dropped += prune(file, after_upgrade({})).tunings;
    ASSERT_EQ(choices(), before) << round;
  }
  EXPECT_GT(dropped, 0);
}

TEST_F(Maintenance, PruneMeetsASizeLosersFirst) {
  const auto shrink = [&] {
    const auto limit = static_cast<std::int64_t>(fs::file_size(file) - kCubinBytes / 2);
    prune(file, {.max_bytes = limit});
    EXPECT_LE(fs::file_size(file), limit);
    return keys_in(file);
  };
  EXPECT_THAT(shrink(), ElementsAre("winner", "plain"));
  EXPECT_THAT(shrink(), ElementsAre("winner"));
  EXPECT_THAT(shrink(), IsEmpty());
  EXPECT_EQ(list(file).tunings.size(), 1);
}

TEST_F(Maintenance, PruneRefusesASizeThatItCannotReachAndDropsNothing) {
  for (int i = 0; i < 60; ++i) cache.store_verdict(wrong(std::to_string(i)));
  for (int i = 0; i < 60; ++i) cache.store_tuning({key("rows=" + std::to_string(i)), "a=1"});
  const std::string before = read_file(file);
  const auto refusal = [&](std::int64_t bytes) {
    PruneOptions options = after_upgrade({});
    options.max_bytes = bytes;
    return testing::refusal([&] { prune(file, options); });
  };
  EXPECT_THAT(refusal(-1), HasSubstr("-1 bytes"));
  const std::string message = refusal(100);
  const std::int64_t least = std::stoll(message.substr(message.find(" takes ") + 7));
  EXPECT_THAT(refusal(least - 1), HasSubstr("nothing was dropped"));
  EXPECT_TRUE(read_file(file) == before);

  EXPECT_EQ(refusal(least), "no error");
  EXPECT_EQ(fs::file_size(file), least);
  EXPECT_EQ(barred(Cache({file})).size(), 60);
}

TEST_F(Maintenance, MergeAddsWhatIsLackingAndKeepsOwnTunings) {
  export_file({file}, out, {.ptx = false, .tunings = std::vector<TuningKey>()});
  Cache target({out});
  target.store_tuning({key(), "a=9"});
  cache.store_tuning({key("batch=1 keys=64", "a100"), "a=4"});
  cache.store_verdict(wrong("loser"));
  EXPECT_THAT(fields(merge(out, {file, out})), ElementsAre(3, 1, 2));
  EXPECT_EQ(target.find_tuning(key()).value().config, "a=9");
  EXPECT_EQ(target.find_binary("plain").value().ptx, "ptx of plain");
  EXPECT_THAT(barred(Cache({out})), ElementsAre("loser"));
  EXPECT_THAT(fields(merge(out, {file})), ElementsAre(0, 0, 0));
}

TEST_F(Maintenance, ASourceThatIsNoCacheStopsAMergeBeforeItWrites) {
  testing::write_file(folder / "notes", "mine");
  EXPECT_THAT(failure([&] { merge(out, {file, folder / "notes"}); }), HasSubstr("nothing was merged"));
  EXPECT_FALSE(fs::exists(out));
}

TEST_F(Maintenance, ReadingCommandsWriteNothingEvenWhereAKilledWriterLeftAJournal) {
  const std::string killed = folder / "killed.db";
  {
    Database writer(file, Database::Access::create);
    // With so little memory, the pages go to the file before the commit.
    writer.run_script(
        "PRAGMA cache_size = 1; BEGIN; DELETE FROM tunings; UPDATE binaries SET cubin = zeroblob(50000)");
    fs::copy(file, killed);
    fs::copy(file + "-journal", killed + "-journal");
  }
  const std::string before = read_file(killed);
  ASSERT_FALSE(before == read_file(file));
  EXPECT_THAT(verify(killed).faults, IsEmpty());
  EXPECT_EQ(list(killed).tunings.size(), 1);
  EXPECT_THAT(fields(merge(folder / "merged.db", {killed})), ElementsAre(3, 1, 2));
  EXPECT_THAT(fields(export_file({"", {killed}}, out)), ElementsAre(3, 1, 2));
  EXPECT_TRUE(read_file(killed) == before);
  EXPECT_THAT(names_in_folder(),
              ElementsAre("cache.db", "killed.db", "killed.db-journal", "merged.db", "out.db"));
}

TEST_F(Maintenance, ReadingCommandsDoNotOpenAFileForWriting) {
  const int watcher = inotify_init1(IN_NONBLOCK);
  ASSERT_GE(inotify_add_watch(watcher, file.c_str(), IN_CLOSE_WRITE), 0);
  inotify_event event{};
  verify(file);
  list(file);
  merge(folder / "merged.db", {file});
  export_file({"", {file}}, out);
  EXPECT_EQ(read(watcher, &event, sizeof event), -1);
  prune(file, {});
  EXPECT_EQ(read(watcher, &event, sizeof event), sizeof event);
  close(watcher);
}

}  // namespace
}  // namespace hotforge::cache
