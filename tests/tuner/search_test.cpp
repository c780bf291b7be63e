// The search and the timer, over the fake driver's clock.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <map>

#include "base/error.h"
#include "driver/buffer.h"
#include "driver/context.h"
#include "jit/compiler.h"
#include "tests/fake_driver/fake_driver.h"
#include "tests/support/host.h"
#include "tuner/search.h"

namespace hotforge::tuner {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::Variable;
using Stage = Progress::Stage;
using Status = SearchResult::Status;

constexpr std::size_t kInputBytes = 1 << 20;

// Entry point `k`, which does what the fake driver makes of `script`.
class Scripted final : public Launcher {
 public:
  explicit Scripted(const std::string& script) : module_(cubin()), dirty_(script == "dirty") {
    const Variable kernels("FAKE_CUDA_KERNELS", "k=" + script);
    kernel_ = module_.kernel("k", script == "huge" ? 1 << 20 : 0);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override { return kCounterBytes; }

  void launch(const void* copy, Stream stream, std::byte* workspace) const override {
    kernel_.launch({}, stream, copy);
    if (dirty_) driver::fill(workspace + 5, 1, 1, stream);
  }

 private:
  static const std::string& cubin() {
    static const std::string image = jit::Compiler(std::vector<jit::Header>())
                                         .compile({"k", "extern \"C\" __global__ void k(int) {}"}, {"sm_90a"})
                                         .cubin;
    return image;
  }

  driver::Module module_;
  driver::Kernel kernel_;
  bool dirty_;
};

class GuardedByte final : public TestInputs {
 public:
  explicit GuardedByte(Stream stream) : stream_(stream) {}
  [[nodiscard]] int copies() const override { return 2; }

  void launch(const Launcher& launcher, int copy, std::byte* workspace) const override {
    launcher.launch(&copy, stream_, workspace);
  }

  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override {
    driver::fill(memory_.data(), 0, 1, stream_);
    launch(launcher, 0, workspace);
    char guard = 0;
    driver::download(&guard, memory_.data(), 1, stream_);
    return {guard == 0, 0, guard == 0 ? "" : "the guard was written"};
  }

 private:
  Stream stream_;
  driver::Buffer memory_{kInputBytes};
};

// Config "n=I" runs scripts[I]. Besides the fake driver's, a script may be "broken" (it does not compile),
// "huge" (it does not load), "dirty" (it leaves a counter set), or a time and then " spills".
struct Field final : Candidates {
  explicit Field(std::vector<std::string> each) : scripts(std::move(each)) { fake::reset(); }

  std::vector<Built> build(std::span<const Config> configs) override {
    std::vector<Built> built;
    for (const Config& config : configs) {
      const std::string& script = scripts.at(config.number("n"));
      built.push_back(script == "broken"
                          ? Built{"", "it does not compile"}
                          : Built{"binary " + script, script.ends_with("spills") ? "spills" : ""});
    }
    return built;
  }

  std::unique_ptr<Launcher> load(const Config& config) override {
    const std::string& script = scripts.at(config.number("n"));
    return std::make_unique<Scripted>(script.substr(0, script.find(' ')));
  }

  std::unique_ptr<TestInputs> test_inputs(Stream stream) override {
    return std::make_unique<GuardedByte>(stream);
  }

  std::vector<Trial> recorded() override {
    std::vector<Trial> trials;
    trials.reserve(kept.size());
    for (const auto& [config, trial] : kept) trials.push_back(trial);
    return trials;
  }

  void record(const Trial& trial) override {
    kept[trial.config] = trial;
    if (trial.status == Trial::Status::started) started.push_back(trial.config);
  }

  std::string objection(const std::string& binary) override {
    const bool wrong = std::ranges::any_of(kept, [&](const auto& each) {
      return each.second.binary == binary && each.second.status == Trial::Status::wrong;
    });
    return wrong ? "it was wrong before" : "";
  }

  SearchResult run(SearchOptions options = {}) {
    std::vector<Config> configs(scripts.size());
    for (std::size_t i = 0; i < configs.size(); ++i) configs[i].set("n", static_cast<int>(i));
    options.timer.pause = {};
    started.clear();
    const driver::ContextScope scope(driver::Context::current());
    return search(configs, *this, options);
  }

  std::vector<std::string> scripts;
  std::map<std::string, Trial> kept;
  /// In the last search.
  std::vector<std::string> started;
};

std::vector<std::string_view> statuses(const SearchResult& result) {
  std::vector<std::string_view> all;
  all.reserve(result.trials.size());
  for (const Trial& trial : result.trials) all.push_back(to_string(trial.status));
  return all;
}

RC_GTEST_PROP(Search, TheFastestWinsUnlessTheDefaultIsWithinTheNoise, ()) {
  const auto times = *rc::gen::nonEmpty(rc::gen::resize(
      8, rc::gen::container<std::vector<int>>(rc::gen::resize(100, rc::gen::inRange(1001, 1090)))));
  std::vector<std::string> scripts(times.size());
  std::transform(times.begin(), times.end(), scripts.begin(), [](int time) { return std::to_string(time); });
  const SearchResult result = Field(scripts).run();
  const int best = *std::min_element(times.begin(), times.end());
  RC_ASSERT(times.at(Config(result.winner.config).number("n")) ==
            (best >= 0.99 * times[0] ? times[0] : best));
  RC_ASSERT(std::abs(result.default_us - times[0]) < 0.01);
}

TEST(Search, FastCandidatesWithAFlawLose) {
  const SearchResult result = Field({"100", "wrong", "dirty", "1 spills", "broken", "huge", "80"}).run();
  EXPECT_THAT(statuses(result),
              ElementsAre("timed", "wrong", "wrong", "rejected", "rejected", "failed", "timed"));
  EXPECT_THAT(result.trials.at(2).detail, HasSubstr("byte 5"));
  EXPECT_THAT(result.trials.at(5).detail, HasSubstr("shared memory"));
  EXPECT_EQ(result.winner.config, "n=6");
  EXPECT_EQ(result.winner.binary, "binary 80");
  EXPECT_NEAR(result.winner.time_us, 80, 0.01);
}

TEST(Search, WithABudgetItCompilesOnlyWhatItTriesAndAlwaysTheDefault) {
  Field field(std::vector<std::string>(300, "broken"));
  field.scripts[0] = "100";
  field.scripts[150] = "50";
  const SearchResult hurried = field.run({.budget_seconds = 1e-9});
  EXPECT_EQ(hurried.winner.config, "n=0");
  EXPECT_EQ(field.kept.size(), 1);
  EXPECT_FALSE(hurried.provisional);
  const SearchResult whole = field.run({.budget_seconds = 1e5});
  EXPECT_EQ(whole.winner.config, "n=150");
  EXPECT_EQ(whole.trials.size(), 300);
  EXPECT_THAT(field.started, ElementsAre("n=150"));
}

TEST(Search, ADeadlineBeforeTheBudgetsEndGivesAWinnerForNow) {
  Field field({"100", "50"});
  field.run({.budget_seconds = 1e-9});
  const SearchResult cut = field.run({.deadline = std::chrono::steady_clock::now(), .budget_seconds = 1e5});
  EXPECT_TRUE(cut.provisional);
  EXPECT_EQ(cut.winner.detail, kBestSoFar);
  const SearchResult resumed = field.run({.budget_seconds = 1e5});
  EXPECT_FALSE(resumed.provisional);
  EXPECT_EQ(resumed.winner.config, "n=1");
}

TEST(Search, TheDefaultMaySpillButMustBeRight) {
  EXPECT_EQ(Field({"50 spills", "80"}).run().winner.config, "n=0");
  const SearchResult wrong = Field({"wrong", "90", "80"}).run();
  EXPECT_EQ(wrong.winner.config, "n=2");
  EXPECT_EQ(wrong.default_us, 0);
  const SearchResult none = Field({"wrong", "broken"}).run();
  EXPECT_EQ(none.status, Status::no_winner);
  EXPECT_THAT(none.detail, HasSubstr("the guard was written"));
}

TEST(Search, AFaultIsRecordedAndTheNextSearchGoesOn) {
  Field field({"100", "fault", "80"});
  EXPECT_THAT(testing::error_of(ErrorKind::cuda, [&] { field.run(); }), HasSubstr("n=1 faulted"));
  fake::reset();
  const SearchResult result = field.run();
  EXPECT_THAT(field.started, ElementsAre("n=2"));
  EXPECT_THAT(statuses(result), ElementsAre("timed", "failed", "timed"));
  EXPECT_EQ(result.winner.config, "n=2");
}

TEST(Search, ATrialThatNeverEndedIsTriedOnceMore) {
  Field field({"100", "50"});
  field.kept["n=1"] = {"n=1", Trial::Status::started, 0, "", "binary 50"};
  EXPECT_EQ(field.run().winner.config, "n=1");
  field.kept["n=1"] = {"n=1", Trial::Status::started, 0, std::string(kSecondTry), "binary 50"};
  EXPECT_THAT(statuses(field.run()), ElementsAre("timed", "failed"));
  EXPECT_THAT(field.started, IsEmpty());
}

TEST(Search, ABinaryThatWasWrongElsewhereRunsOnlyInARetuneAndCannotWin) {
  for (const bool retune : {false, true}) {
    Field field({"50", "100"});
    field.kept["another"] = {"another", Trial::Status::wrong, 0, "", "binary 50"};
    const SearchResult result = field.run({.retune = retune});
    EXPECT_THAT(statuses(result), ElementsAre("rejected", "timed"));
    EXPECT_EQ(result.winner.config, "n=1");
    EXPECT_EQ(field.started.size(), retune ? 2 : 1);
  }
}

TEST(Search, StoppedAtAnyStepItResumesAndRepeatsNoTrial) {
  for (int stop = 0;; ++stop) {
    Field field({"100", "81", "wrong", "80"});
    int step = 0;
    try {
      field.run({.progress = [&](const Progress&) { step++ == stop ? throw std::logic_error("") : void(); }});
      EXPECT_GT(stop, 8);
      return;
    } catch (const std::logic_error&) {
      const std::size_t first = field.started.size();
      EXPECT_EQ(field.run().winner.config, "n=3") << stop;
      EXPECT_EQ(first + field.started.size(), 4) << stop;
    }
  }
}

TEST(Search, AVerdictOnAnotherBinaryDoesNotCount) {
  Field field({"100", "50"});
  field.run();
  field.scripts[1] = "wrong";
  EXPECT_EQ(field.run().winner.config, "n=0");
  EXPECT_THAT(field.started, ElementsAre("n=1"));
}

TEST(Search, NoCandidateStartsAfterTheDeadline) {
  Field field({"100", "50"});
  EXPECT_EQ(field.run({.deadline = std::chrono::steady_clock::now()}).status, Status::out_of_time);
  EXPECT_THAT(fake::record().launches, IsEmpty());
}

TEST(Search, GivesUpCleanlyWhereverMemoryRunsOut) {
  Field field({"100", "50"});
  const std::size_t in_use = fake::record().bytes_in_use;
  for (const std::size_t room : {kInputBytes - 1, kInputBytes + 1}) {
    const Variable memory("FAKE_CUDA_MEMORY", std::to_string(in_use + room));
    EXPECT_EQ(field.run().status, Status::out_of_memory);
    EXPECT_EQ(fake::record().bytes_in_use, in_use);
  }
  EXPECT_EQ(field.run().winner.config, "n=1");
}

TEST(Search, OnlyCloseCandidatesAreTimedAgain) {
  std::vector<std::pair<Stage, int>> steps;
  const auto note = [&](const Progress& progress) {
    if (progress.trial == nullptr) steps.emplace_back(progress.stage, progress.total);
  };
  Field({"200", "100", "103", "106", "115", "130"}).run({.progress = note});
  EXPECT_THAT(steps, ElementsAre(std::pair(Stage::compiling, 6), std::pair(Stage::screening, 4),
                                 std::pair(Stage::screening, 3), std::pair(Stage::finals, 3)));
}

TEST(Timer, AReplayIsLongEnoughAndTakesWholeTurnsOverTheInputs) {
  fake::reset();
  const driver::ContextScope scope(driver::Context::current());
  const driver::OwnedStream stream;
  const Scripted kernel("7");
  const Subject subject{3, [&](int copy) { kernel.launch(&copy, stream.get(), nullptr); }};
  const Replay replay(stream.get(), subject, 2000);
  EXPECT_GE(replay.busy_us(), 2 * 2000);
  EXPECT_LE(replay.busy_us(), 2 * 2200);
  const std::vector<fake::Launch> launches = fake::record().launches;
  EXPECT_EQ(launches.size() % 3, 0);
  for (std::size_t i = 0; i < launches.size(); ++i) ASSERT_EQ(launches[i].params_as<int>(), i % 3);

  EXPECT_NEAR(time_carefully(stream.get(), subject, {.pause = {}}).median_us, 7, 0.001);
  EXPECT_EQ(time_carefully(stream.get(), {1, [](int) {}}, {.pause = {}}).median_us, 0);
  EXPECT_THAT(testing::refusal([&] { time_carefully(stream.get(), subject, {.samples = 0}); }),
              HasSubstr("samples is 0"));
}

}  // namespace
}  // namespace hotforge::tuner
