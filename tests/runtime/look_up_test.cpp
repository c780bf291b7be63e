// The order in which stored configs are preferred. No driver is needed.
#include <gmock/gmock.h>

#include "runtime/engine.h"
#include "tests/runtime/toy/toy.h"
#include "tests/support/host.h"

namespace hotforge::testing {
namespace {

class LookUp : public ::testing::Test {
 protected:
  void store(int size, const std::string& config, const char* gpu = "h100", bool stale = false) {
    cache::TuningKey key = engine.tuning_key(*toy_problem({size}), known_gpu(gpu));
    if (stale) key.digest = "older";
    engine.cache().store_tuning({key, config});
  }

  void store_binary(int tile) {
    const jit::Source source = toy_problem({})->source(h100, Config("wide=0").set("tile", tile));
    engine.cache().store_binary({.key = engine.kernels().key(source, h100), .cubin = "cubin"});
  }

  static std::string text(const detail::Resolution& found) {
    return std::string(found.config.word("tile")) + " " + std::string(to_string(found.origin));
  }

  std::string choice(int size, const char* pins = "") {
    const auto problem = toy_problem({size});
    std::string called = text(engine.resolve(*problem, h100, Config(pins)));
    cache::Snapshot snapshot(engine.cache());
    EXPECT_EQ(text(engine.resolve(*problem, h100, Config(pins), &snapshot)), called)
        << "a pre-warm would compile another kernel than a call runs";
    return called;
  }

  std::string cached_choice(int size) {
    const auto found = engine.resolve_cached(*toy_problem({size}), h100);
    return found ? text(*found) : "none";
  }

  const Gpu& h100 = known_gpu("h100");
  detail::Engine engine{RuntimeOptions()};
};

TEST_F(LookUp, PrefersExactThenStaleThenTheArchitectureThenTheNearestBucket) {
  store(64, "tile=8", "a100");
  EXPECT_EQ(choice(64), "1 default");
  store(4096, "tile=2");
  EXPECT_EQ(choice(64), "2 nearby");
  store(16, "tile=3");
  EXPECT_EQ(choice(64), "3 nearby");
  EXPECT_EQ(choice(1024), "2 nearby");
  store(64, "tile=5", "h200");
  EXPECT_EQ(choice(64), "5 nearby");
  store(64, "tile=6", "h100", true);
  EXPECT_EQ(choice(64), "6 stale");
  store(64, "tile=7");
  EXPECT_EQ(choice(33), "7 tuned");
  EXPECT_EQ(engine.counters().compiles, 0);
}

TEST_F(LookUp, AnotherReleasesTuningIsStaleOnlyIfItsOwnKernelChanged) {
  const auto problem = toy_problem({64});
  cache::TuningKey key = engine.tuning_key(*problem, h100);
  key.digest = "older";
  const std::string binary = engine.kernels().key(problem->source(h100, Config("tile=2 wide=0")), h100);
  engine.cache().store_tuning({key, "tile=2", 1, 2, binary});
  EXPECT_EQ(choice(64), "2 tuned");
  engine.cache().replace_tuning({key, "tile=2", 1, 2, "another binary"});
  EXPECT_EQ(choice(64), "2 stale");
}

TEST_F(LookUp, ACubinThatTheDriverCannotLoadIsAMiss) {
  const auto problem = toy_problem({8});
  const jit::Source source = problem->source(h100, Config("tile=1 wide=0"));
  const std::string key = engine.kernels().key(source, h100);
  Gpu older = h100;
  older.cuda = 12080;
  engine.cache().store_binary({.key = key, .compiler = "13.0"});
  const detail::BinaryPtr held = engine.kernels().find(source, h100);
  EXPECT_FALSE(engine.resolve_cached(*problem, older));
  EXPECT_THAT(error_of(ErrorKind::not_cached, [&] { engine.kernels().refuse_miss(source, older, "toy"); }),
              ::testing::HasSubstr("NVRTC 13.0, which a CUDA 12 driver cannot load"));
  engine.cache().store_binary({.key = key, .compiler = "12.9"});
  EXPECT_EQ(engine.kernels().get(source, older)->compiler, "12.9");
  EXPECT_EQ(engine.kernels().get(source, h100), held);
}

TEST_F(LookUp, AStoredKernelIsKnownForCurrentByItsListing) {
  const jit::Source source{"k",
                           "#include \"generated/b.cuh\"\n// a comment\n#include \"generated/a.cuh\"\n",
                           {{"generated/a.cuh", "#include \"templates/common/portable.cuh\"\n// more\n"},
                            {"generated/b.cuh", ""}}};
  cache::BinaryEntry entry{engine.kernels().key(source, h100), "k", "sm_90a", "13.0", jit::listing(source)};
  EXPECT_TRUE(engine.kernels().is_current(entry));
  EXPECT_FALSE(detail::Engine({.templates = TEMPLATES_FOLDER "/ptx"}).kernels().is_current(entry));
  entry.target = "damaged";
  EXPECT_FALSE(engine.kernels().is_current(entry));
}

TEST_F(LookUp, ASnapshotReadsAVariantOnce) {
  store(16, "tile=3");
  cache::Snapshot snapshot(engine.cache());
  EXPECT_EQ(text(engine.resolve(*toy_problem({16}), h100, {}, &snapshot)), "3 tuned");
  store(64, "tile=2");
  EXPECT_EQ(text(engine.resolve(*toy_problem({64}), h100, {}, &snapshot)), "3 nearby");
  EXPECT_EQ(choice(64), "2 tuned");
}

TEST_F(LookUp, AGuessIsNeverStored) {
  store(16, "tile=3");
  EXPECT_EQ(choice(64), "3 nearby");
  EXPECT_FALSE(engine.cache().find_tuning(engine.tuning_key(*toy_problem({64}), h100)));
}

TEST_F(LookUp, PassesOverStoredConfigsThatNoLongerApply) {
  int size = 1;
  for (const char* config : {"tile=10", "family=gone", "tile=2 dropped=1", "tile=big", "not a config"}) {
    store(size *= 2, config);
    EXPECT_EQ(choice(size), "1 default") << config;
  }
}

TEST_F(LookUp, AnotherBucketsWinnerMustBeACandidateHere) {
  store(kLargeToy / 2, "tile=2");
  EXPECT_EQ(choice(kLargeToy), "3 default");
  store(8, "tile=4");
  EXPECT_EQ(choice(kLargeToy), "4 nearby");
}

TEST_F(LookUp, AStoredConfigMustAgreeWithThePins) {
  store(8, "family=toy tile=3 wide=0");
  EXPECT_EQ(choice(8, "wide=0"), "3 tuned");
  EXPECT_EQ(choice(8, "wide=1"), "1 default");
  EXPECT_EQ(choice(8, "tile=2"), "2 pinned");
}

TEST_F(LookUp, WhenFrozenAnyValidConfigWithABinaryBeatsAnError) {
  store(kLargeToy, "tile=7");
  store(8, "tile=2");
  EXPECT_EQ(cached_choice(kLargeToy), "none");
  store_binary(2);
  EXPECT_EQ(cached_choice(kLargeToy), "2 nearby");
  store_binary(4);
  EXPECT_EQ(cached_choice(kLargeToy), "4 default");
  const auto is_cached = [&](const Problem& problem) {
    return engine.kernels().find(problem.source(h100, engine.resolve(problem, h100).config), h100) != nullptr;
  };
  EXPECT_FALSE(is_cached(*toy_problem({kLargeToy})));
  store_binary(7);
  EXPECT_EQ(cached_choice(kLargeToy), "7 tuned");
  EXPECT_TRUE(is_cached(*toy_problem({kLargeToy})));
}

}  // namespace
}  // namespace hotforge::testing
