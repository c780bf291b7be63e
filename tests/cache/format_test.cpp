// The files that each format's release wrote. Never write one again: add one for each new format.
#include "cache/database.h"
#include "tests/cache/records.h"

namespace hotforge::cache {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::read_file;
using testing::write_file;

constexpr const char* kBinary = "0123456789abcdef0123456789abcdef";

void expect_whole(Cache&& cache) {
  EXPECT_THAT(fields(cache.find_binary(kBinary).value()),
              ElementsAre(kBinary, "attention_fa3", "sm_90a", "13.0", std::string("\177ELF\0\xFF cubin", 12),
                          "ptx", "source", "log"));
  EXPECT_EQ(cache.find_binary("without ptx").value().ptx, "");

  const TuningKey name{"attention",
                       "bf16 heads=32/8 depth=128 mask=causal",
                       "batch=4 queries=4096 keys=4096 total=16384 span=0",
                       {"NVIDIA H100 80GB HBM3", 90, 132},
                       "digest"};
  TuningKey upgraded = name;
  upgraded.digest = "a later release's";
  const Hint hint = cache.same_bucket(upgraded).hints(upgraded).at(0);
  const Tuning& tuning = hint.tuning;
  EXPECT_EQ(hint.match, Hint::Match::stale);
  EXPECT_EQ(std::tie(tuning.config, tuning.time_us, tuning.default_us, tuning.binary, tuning.case_json),
            std::tuple("family=fa3 bn=128", 1.5, 2.25, kBinary, R"({"op":"attention"})"));
  const std::vector<Trial> trials = cache.trials(name);
  std::vector<std::string> statuses;
  statuses.reserve(trials.size());
  for (const Trial& trial : trials) statuses.emplace_back(to_string(trial.status));
  ASSERT_THAT(statuses, ElementsAre("started", "timed", "rejected", "wrong", "failed"));
  EXPECT_EQ(std::tie(trials[1].config, trials[1].time_us, trials[1].detail, trials[1].binary),
            std::tuple("family=fa3 bn=128", 1.5, "finalist", kBinary));
  const Verdict verdict = cache.wrong_on(name.gpu.model).at(0);
  EXPECT_EQ(std::tie(verdict.config, verdict.detail), std::tuple("family=fa3 bn=32", "out[0] is nan"));
}

class Format : public CacheTest, public ::testing::WithParamInterface<int> {
 protected:
  Format() { write_file(file, bytes); }

  const std::string bytes = read_file(FIXTURES "/version_" + std::to_string(GetParam()) + ".db");
};

TEST_P(Format, IsReadWholeWithNoWrite) {
  ASSERT_EQ(Database(file, Database::Access::shipped).version(), GetParam());
  expect_whole(Cache({"", {file}}));
  expect_whole(Cache({file}));
  EXPECT_THAT(verify(file).faults, IsEmpty());
  EXPECT_THAT(keys_in(file), ElementsAre(kBinary, "without ptx"));
  EXPECT_THAT(fields(merge(folder / "merged.db", {file})), ElementsAre(2, 1, 5));
  expect_whole(Cache({folder / "merged.db"}));
  export_file({"", {file}}, folder / "out.db");
  expect_whole(Cache({"", {folder / "out.db"}}));
  EXPECT_TRUE(read_file(file) == bytes);
}

TEST_P(Format, GrowsInTheCurrentFormat) {
  cache.store_binary(binary("new"));
  EXPECT_EQ(Database(file, Database::Access::shipped).version(), 2);
  expect_whole(Cache({file}));
  EXPECT_THAT(verify(file).faults, IsEmpty());
  EXPECT_THAT(fields(verify(file).checked), ElementsAre(3, 1, 5));
}

TEST_P(Format, IsRepairedWhole) {
  // The header then counts a page that the file lacks.
  std::string damaged = bytes;
  ++damaged[31];
  write_file(file, damaged);
  EXPECT_THAT(warnings_of([&] { expect_whole(Cache({file})); }), HasSubstr("set aside"));
}

INSTANTIATE_TEST_SUITE_P(Version, Format, ::testing::Values(1, 2), ::testing::PrintToStringParamName());

TEST_F(CacheTest, MigrationDoesNotPassADamagedKernelForSound) {
  std::string bytes = read_file(FIXTURES "/version_1.db");
  bytes.at(bytes.find("\xFF cubin")) ^= 1;
  write_file(file, bytes);
  cache.store_binary(binary("new"));
  EXPECT_THAT(verify(file).faults, ElementsAre(HasSubstr("damaged kernel")));
}

}  // namespace
}  // namespace hotforge::cache
