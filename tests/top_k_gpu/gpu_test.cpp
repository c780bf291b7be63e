// top_k on a GPU, against the definition.
#include <nlohmann/json.hpp>
#include <numeric>

#include "driver/stream.h"
#include "runtime/engine.h"
#include "tests/support/gpu.h"
#include "tests/top_k/harness/instance.h"

namespace hotforge::testing {
namespace {

/// Every config that is offered for this k, at any size.
std::vector<Config> every_candidate(int k) {
  std::vector<Config> configs;
  for (int rows = 1; rows <= 256; rows *= 2) {
    for (int keys = 4096; keys <= 1 << 20; keys *= 2) {
      const auto problem =
          topk::kOperation.erased({.variant = topk::variant_for("k", k), .rows = rows, .keys = keys, .k = k});
      for (const Config& config : problem->select(current_gpu(), {}).candidates) {
        if (std::ranges::count(configs, config) == 0) configs.push_back(config);
      }
    }
  }
  return configs;
}

/// One block, and a cluster where the GPU has them.
std::vector<Config> two_forms() {
  return {Config("threads=1024 cluster=1"),
          Config(current_gpu().arch >= 90 ? "threads=512 cluster=8" : "threads=512")};
}

class TopKTest : public JobsTest {
 protected:
  void on_each(const std::vector<Config>& configs, const TopKSpec& spec, unsigned seeds = 1) {
    for (unsigned i = 0; i < seeds; ++i) {
      jobs_.emplace_back([=, seed = static_cast<unsigned>(jobs_.size())](Stream stream) {
        TopKInstance instance(spec, seed);
        // Jobs start at different configs, so that they compile side by side.
        for (std::size_t turn = 0; turn < configs.size(); ++turn) {
          const Config& config = configs[(seed + turn) % configs.size()];
          instance.run(stream, config);
          if (const std::string complaint = instance.check(); !complaint.empty())
            return complaint + "; with " + config.text();
        }
        return std::string();
      });
    }
  }
};

class TopKSmoke : public TopKTest {};
class TopKCases : public TopKTest {};

TEST_F(TopKSmoke, EveryKindOfScoresAtEveryLength) {
  on_each(two_forms(), {.rows = 30, .longest = 4200, .k = 2048});
  for (const int longest : {16000, 70000})
    on_each(two_forms(), {.shortest = 4200, .longest = longest, .k = 2048});
  on_each(two_forms(), {.shortest = 100000, .longest = 170000, .k = 2000});
}

TEST_F(TopKSmoke, WildRangesAndTablesStayInsideTheirTensors) {
  on_each(two_forms(), {.rows = 12, .longest = 20000, .k = 1500, .wild = true}, 12);
}

TEST_F(TopKCases, EveryCandidateOnEveryKindOfScores) {
  for (const int k : {1, 513, 1024, 1025, 2048, 4095, 4096}) {
    const std::vector<Config> configs = every_candidate(k);
    on_each(configs, {.rows = 45, .shortest = std::max(k - 3, 0), .longest = k + 3, .k = k});
    for (const int longest : {9000, 40000, 300000})
      on_each(configs, {.rows = 30, .longest = longest, .k = k}, 2);
    on_each(configs, {.longest = 70000, .k = k, .wild = true}, 2);
  }
}

TEST_F(TopKCases, EveryCandidateAtTheEdgesOfItsTiles) {
  for (int edge = 4096; edge <= topk::kMaxHeld; edge *= 2)
    on_each(every_candidate(2048), {.shortest = edge - 4, .longest = edge + 1, .k = 2048}, 2);
}

TEST_F(TopKCases, EveryCandidateOnTheLongestRows) {
  for (const int k : {7, 2048, 4096})
    on_each(every_candidate(k), {.shortest = 1 << 20, .longest = 1 << 20, .k = k});
}

TEST_F(TopKCases, ManyRowsAreAllRight) {
  on_each(every_candidate(2048), {.rows = 1500, .longest = 20000, .k = 2048});
}

TEST_F(TopKCases, EverySettingThatCanBePinned) {
  std::vector<Config> configs;
  for (const char* pins :
       {"threads=128 cluster=1", "items=16 cluster=1", "threads=512 items=8 cluster=1 few=32",
        "cluster=1 few=256", "cluster=1 prefetch=0 eager=0", "cluster=4 alone=0",
        "cluster=2 threads=128 alone=64", "cluster=3 threads=128", "cluster=3 threads=1024"}) {
    if (current_gpu().arch >= 90 || Config(pins).number("cluster") == 1) configs.emplace_back(pins);
  }
  for (const int longest : {6000, 90000}) on_each(configs, {.rows = 30, .longest = longest, .k = 2048}, 3);
}

TEST_F(TopKCases, TheTunersOwnCheckPasses) {
  for (const char* keys : {R"({"rows": 4, "keys": 131072, "k": 2048})", R"({"rows": 3, "keys": 0, "k": 5})",
                           R"({"rows": 3000, "keys": 5000, "k": 2048, "causal": true, "page": 64})"}) {
    jobs_.emplace_back([=](Stream stream) {
      const Json object = Json::parse(keys);
      CaseReader reader(object);
      const auto problem = topk::kOperation.read_case(reader);
      detail::Engine& engine = Runtime::global().engine();
      const driver::Context& context = driver::Context::current();
      return problem->test_inputs(engine.test_setup(context, stream, 0))
          ->check(*engine.plan(problem, context).launcher, nullptr)
          .detail;
    });
  }
}

TEST_F(TopKSmoke, AGraphFollowsNewLengths) {
  checks_by_itself_ = true;
  constexpr int kKeys = 150000;
  constexpr int kK = 2048;
  std::vector<float> rising(kKeys);
  std::iota(rising.begin(), rising.end(), 0.0F);
  const driver::OwnedStream stream;
  const driver::Buffer scores(4 * kKeys);
  const driver::Buffer end(4);
  const driver::Buffer out(4 * kK);
  driver::upload(scores.data(), rising.data(), scores.size(), stream.get());
  const TopKArgs args{.scores = Tensor(scores.data(), DType::f32, {1, kKeys}),
                      .k = kK,
                      .out = Tensor(out.data(), DType::i32, {1, kK}),
                      .key_ends = Tensor(end.data(), DType::i32, {1})};
  // The second launch may start before the first has ended.
  const driver::Graph graph(stream.get(), [&] {
    for (int i = 0; i < 2; ++i) top_k(args, stream.get());
  });
  for (const int length : {kKeys, 0, 5000, 100, 70001}) {
    driver::upload(end.data(), &length, 4, stream.get());
    graph.launch(stream.get());
    std::vector<int> actual(kK);
    driver::download(actual.data(), out.data(), out.size(), stream.get());
    std::vector<int> expected(kK, -1);
    std::iota(expected.begin(), expected.begin() + std::min(length, kK), std::max(length - kK, 0));
    EXPECT_EQ(actual, expected) << length;
  }
}

TEST_F(TopKCases, RowsPastTwoBillionScoresAreRight) {
  checks_by_itself_ = true;
  if (driver::free_memory() < std::size_t{10} << 30) GTEST_SKIP() << "the scores take 8.6 GB";
  constexpr std::int64_t kStride = (std::int64_t{1} << 30) + 1;
  const driver::Buffer scores(4 * (2 * kStride + 4));
  const driver::Buffer out(4 * 3);
  for (int row = 0; row < 3; ++row) {
    std::array<float, 4> values{};
    values.at(row + 1) = 1;
    driver::upload(scores.data() + 4 * row * kStride, values.data(), sizeof(values));
  }
  top_k({.scores = Tensor(scores.data(), DType::f32, {3, 4}, {kStride, 1}),
         .k = 1,
         .out = Tensor(out.data(), DType::i32, {3, 1})});
  std::array<int, 3> actual{};
  driver::download(actual.data(), out.data(), out.size());
  EXPECT_EQ(actual, (std::array{1, 2, 3}));
}

}  // namespace
}  // namespace hotforge::testing
