// What a process takes from its environment: its place under a launcher, and a file to record calls in.
#include <gmock/gmock.h>

#include <list>
#include <nlohmann/json.hpp>
#include <thread>

#include "driver/buffer.h"
#include "examples/mask_functors.h"
#include "runtime/deploy/needs.h"
#include "tests/support/host.h"

namespace hotforge {
namespace {

using namespace hotforge::testing;
using ::testing::HasSubstr;

std::string place(const std::map<std::string, const char*>& given) {
  std::list<Variable> variables;
  for (const char* name :
       {"RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_JOB_ID",
        "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "TORCHELASTIC_RUN_ID", "SLURM_PTY_PORT"}) {
    variables.emplace_back(name, given.contains(name) ? given.at(name) : nullptr);
  }
  const Shard shard = Shard::from_environment();
  return fmt::format("{}/{} on {}", shard.index, shard.count, deploy::local_rank());
}

TEST(Launcher, GivesTheShardAndTheLocalGpu) {
  EXPECT_EQ(place({}), "0/1 on 0");
  EXPECT_EQ(
      place({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "11"}, {"WORLD_SIZE", "16"}, {"LOCAL_RANK", "3"}}),
      "11/16 on 3");
  EXPECT_EQ(
      place({{"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "5"}, {"SLURM_NTASKS", "8"}, {"SLURM_LOCALID", "1"}}),
      "5/8 on 1");
  EXPECT_EQ(place({{"SLURM_JOB_ID", "9"},
                   {"SLURM_STEP_ID", "0"},
                   {"SLURM_PROCID", "1"},
                   {"SLURM_NTASKS", "8"},
                   {"SLURM_STEP_NUM_TASKS", "2"}}),
            "1/2 on 0");
}

TEST(Launcher, TorchrunInsideSrunWins) {
  EXPECT_EQ(place({{"TORCHELASTIC_RUN_ID", "none"},
                   {"RANK", "9"},
                   {"WORLD_SIZE", "16"},
                   {"LOCAL_RANK", "1"},
                   {"SLURM_PROCID", "1"},
                   {"SLURM_NTASKS", "2"},
                   {"SLURM_LOCALID", "0"}}),
            "9/16 on 1");
}

TEST(Launcher, ABatchScriptDoesAllTheWork) {
  EXPECT_EQ(place({{"SLURM_JOB_ID", "9"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}), "0/1 on 0");
}

TEST(Launcher, VariablesLeftInAShellChooseNeitherShardNorGpu) {
  EXPECT_EQ(place({{"RANK", "3"}, {"WORLD_SIZE", "8"}, {"LOCAL_RANK", "3"}}), "0/1 on 0");
  EXPECT_EQ(place({{"SLURM_PROCID", "3"}, {"SLURM_NTASKS", "8"}, {"SLURM_LOCALID", "3"}}), "0/1 on 0");
}

TEST(Launcher, RefusesBadValues) {
  EXPECT_THAT(refusal([] {
                place({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "2"}, {"WORLD_SIZE", "2"}});
              }),
              HasSubstr("RANK is 2"));
  EXPECT_THAT(refusal([] {
                place({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "0"}, {"WORLD_SIZE", "2x"}});
              }),
              HasSubstr("WORLD_SIZE is \"2x\""));
  EXPECT_THAT(
      refusal([] {
        place({{"TORCHELASTIC_RUN_ID", "none"}, {"RANK", "0"}, {"WORLD_SIZE", "1"}, {"LOCAL_RANK", "-1"}});
      }),
      HasSubstr("LOCAL_RANK"));
}

// The runtimes are frozen and empty, so each call is recorded and then refused, with nothing to compile.
class Record : public ::testing::Test {
 protected:
  AttentionArgs call(std::int64_t keys, const Mask& mask = {}) const {
    return {.q = {memory_.data(), DType::f32, {1, 2, 2, 8}},
            .k = {memory_.data(), DType::f32, {1, keys, 1, 8}},
            .v = {memory_.data(), DType::f32, {1, keys, 1, 8}},
            .out = {memory_.data() + memory_.size() / 2, DType::f32, {1, 2, 2, 8}},
            .mask = mask};
  }

  void miss(const AttentionArgs& args, Runtime& runtime) const {
    EXPECT_THAT(
        error_of(ErrorKind::not_cached, [&] { flash_attention(args, nullptr, {.runtime = &runtime}); }),
        HasSubstr("frozen"));
  }

  TemporaryFolder folder_;
  std::string file_ = folder_ / "seen.json";
  RuntimeOptions options_{.mode = Mode::frozen, .record = file_};
  driver::ContextScope entered_{driver::Context::current()};
  driver::Buffer memory_{1 << 20};
};

TEST_F(Record, PrewarmingItServesTheSameCallsFunctorsIncluded) {
  const AttentionArgs args = call(5, examples::packed_documents({memory_.data(), DType::i32, {1, 5}}));
  const Variable cache("HOTFORGE_CACHE", folder_ / "kernels.db");
  const Variable mode("HOTFORGE_MODE", "frozen");
  const Variable record("HOTFORGE_RECORD", file_);
  Runtime runtime;
  miss(args, runtime);
  EXPECT_EQ(prewarm(Workload::read(file_), {&runtime}, {.tune = false}).compiled, 1);
  flash_attention(args, nullptr, {.runtime = &runtime});
  EXPECT_EQ(runtime.counters().hits, 1);
}

TEST_F(Record, WritersShareAFileAndEachBucketAppearsOnce) {
  {
    std::vector<std::jthread> writers;
    writers.reserve(4);
    for (int i = 0; i < 4; ++i) {
      writers.emplace_back([&] {
        Runtime runtime(options_);
        for (int keys = 2; keys <= 64; ++keys) miss(call(keys), runtime);
      });
    }
  }
  EXPECT_EQ(Workload::read(file_).size(), 6);
}

TEST_F(Record, AddsToAWorkloadWrittenByHand) {
  write_file(
      file_,
      "\xEF\xBB\xBF{\"cases\": [{\"op\": \"fp4_gemv\", \"n\": 16, \"k\": 16}\r\n],\r\n\"version\": 1}\r\n");
  Runtime runtime(options_);
  miss(call(4), runtime);
  miss(call(8), runtime);
  EXPECT_EQ(Workload::read(file_).size(), 3);
}

TEST_F(Record, AddsToAModelsWorkloadOnlyWhereCasesComeLast) {
  const Workload model =
      Workload::parse(R"({"hidden_size": 512, "num_attention_heads": 8})").only({"append"});
  const auto record_onto = [&](const std::string& text) {
    write_file(file_, text);
    Runtime runtime({.mode = Mode::frozen, .record = file_});
    miss(call(4), runtime);
    return Workload::read(file_);
  };
  const Workload grown = record_onto(model.text());
  EXPECT_EQ(grown.size(), 2);
  EXPECT_EQ(grown.uncovered(), model.uncovered());
  const std::string sorted = nlohmann::json::parse(model.text()).dump(1);
  EXPECT_EQ(record_onto(sorted).size(), 1);
}

TEST_F(Record, LeavesOtherFilesAloneAndNeverFailsACall) {
  const std::string config = R"({"model_type": "llama", "architectures": [{}]})";
  write_file(file_, config);
  for (const std::string& file : {file_, folder_ / "no/such/folder.json", folder_.path()}) {
    Runtime runtime({.mode = Mode::frozen, .record = file});
    ::testing::internal::CaptureStderr();
    miss(call(4), runtime);
    miss(call(8), runtime);
    const std::string warnings = ::testing::internal::GetCapturedStderr();
    EXPECT_THAT(warnings, HasSubstr("HOTFORGE_RECORD: " + file));
    EXPECT_EQ(std::count(warnings.begin(), warnings.end(), '\n'), 1);
  }
  EXPECT_EQ(read_file(file_), config);
}

}  // namespace
}  // namespace hotforge
