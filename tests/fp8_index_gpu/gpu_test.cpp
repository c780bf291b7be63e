// Every indexer kernel that this GPU can run, against fp64.
#include <fmt/core.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/tensor.h"
#include "driver/stream.h"
#include "examples/fp8_index.h"
#include "ops/fp8_index/operation.h"
#include "runtime/engine.h"
#include "tests/fp8_index/harness/instance.h"
#include "tests/support/gpu.h"
#include "tuner/workspace.h"

namespace hotforge::testing {
namespace {

constexpr double kTolerance = 0.005;
constexpr float kHidden = -kInfinity;

/// As the manual has it. The families are not asked, or one that refused too much would just be left out.
bool should_take(std::string_view family, const indexer::Variant& v) {
  return family == "scalar" ||
         (current_gpu().arch == (family == "wgmma" ? 90 : 100) && v.dtype == DType::e4m3 && !v.unaligned &&
          v.heads % 4 == 0 && v.heads <= 128 && (v.depth == 32 || v.depth == 64 || v.depth == 128) &&
          v.page % 16 == 0);
}

/// Every candidate of every family that should take the arguments, for sequences of so many tokens.
std::vector<Config> configs_for(const Fp8IndexArgs& args, const std::vector<int>& queries) {
  std::vector<Config> configs;
  for (const indexer::IndexFamily* family : {&indexer::kWgmma, &indexer::kScalar, &indexer::kTcgen05}) {
    for (const int count : queries) {
      const indexer::Variant variant = indexer::kOperation.check(args).variant;
      const auto problem = indexer::kOperation.erased({.variant = variant, .batch = {{{1, count, 4096}}}});
      if (!should_take(family->name, variant)) continue;
      for (Config& config : problem->select(current_gpu(), Config().set("family", family->name)).candidates) {
        if (std::find(configs.begin(), configs.end(), config) == configs.end()) configs.push_back(config);
      }
    }
  }
  return configs;
}

std::string run_and_check(IndexInstance& instance, const Config& config, Stream stream) {
  instance.run(config, stream);
  const std::string complaint = instance.check(config.find("family") == "scalar" ? 1e-4 : kTolerance);
  return complaint.empty() ? complaint : complaint + "; with " + config.text();
}

class IndexGpuTest : public JobsTest {
 protected:
  /// Queues work that runs, in parallel, when the test's body ends. `queries` are the buckets whose
  /// candidates run; by default, the case's own.
  void on_each_candidate(const IndexCase& c, std::vector<int> queries = {}) {
    jobs_.emplace_back([=](Stream stream) mutable {
      IndexInstance instance(c);
      if (queries.empty())
        queries = {static_cast<int>(indexer::kOperation.check(instance.args()).sizes.queries)};
      for (const Config& config : configs_for(instance.args(), queries)) {
        if (std::string complaint = run_and_check(instance, config, stream); !complaint.empty())
          return complaint;
      }
      return std::string();
    });
  }

  /// Queues a test of each candidate on a fresh instance.
  void for_each_candidate(const IndexCase& c, const std::vector<int>& queries,
                          void (*test)(IndexInstance&, const Config&, Stream)) {
    for (const Config& config : configs_for(IndexInstance(c).args(), queries)) {
      jobs_.emplace_back([=](Stream stream) {
        SCOPED_TRACE(config.text());
        IndexInstance instance(c);
        test(instance, config, stream);
        return std::string();
      });
    }
  }
};

class Fp8IndexSmoke : public IndexGpuTest {};
class Fp8IndexShapes : public IndexGpuTest {};
class Fp8IndexCases : public IndexGpuTest {};

// Items of many tiles and of none, many items for each block, and tokens that see no key.
IndexCase uneven(IndexCase c) {
  c.queries = {50, 1, 0, 9, 3};
  c.keys = {1333, 9000, 5, 4, 0};
  c.queries.insert(c.queries.end(), 700, 2);
  c.keys.insert(c.keys.end(), 700, 7);
  return c;
}

TEST_F(Fp8IndexSmoke, PrefillAndDecode) {
  on_each_candidate(uneven({.causal = true, .fill = true}), {16});
  on_each_candidate(uneven({.heads = 32, .ranges = true, .relative = true, .columns = 300, .gaps = true}),
                    {16});
  on_each_candidate(uneven({.page = 64, .causal = true}), {1});
  on_each_candidate(uneven({.heads = 12, .depth = 64, .page = 48, .ranges = true, .fill = true}), {2});
  on_each_candidate(
      {.queries = {5, 2}, .keys = {130, 77}, .heads = 70, .depth = 50, .dtype = DType::bf16, .page = 5});
}

TEST_F(Fp8IndexSmoke, TheExampleIsRight) {
  checks_by_itself_ = true;
  for (const int page : {0, 64}) {
    IndexInstance instance({.queries = {page == 0 ? 50 : 2, 2},
                            .keys = {50, 700},
                            .page = page,
                            .causal = true,
                            .fill = page == 0});
    const Mirror mirror(instance.arena(), nullptr);
    const Fp8IndexArgs a = instance.on_device(mirror);
    page == 0 ? example::score_prompts({a.q, a.q_s}, a.valid_length, a.k, a.k_s, a.cache_row_offsets, a.out,
                                       nullptr)
              : example::score_decodes({a.q, a.q_s}, a.k, a.page_table, a.key_lengths, a.out, nullptr);
    mirror.download(instance.args().out);
    EXPECT_EQ(instance.check(kTolerance), "");
  }
}

TEST_F(Fp8IndexShapes, ThoseOfMaxAtEachDepth) {
  for (const auto [batch, queries, keys] :
       {std::array{4, 723, 723}, {3, 9, 8300}, {1, 501, 501}, {2, 32, 32}, {3, 5, 33}, {1, 1, 64}}) {
    for (const int heads : {128, 64, 32, 8, 4}) {
      for (const int depth : {128, 64, 32})
        on_each_candidate({std::vector(batch, queries), std::vector(batch, keys), heads, depth});
    }
  }
}

TEST_F(Fp8IndexShapes, RandomBatchesAndOptions) {
  unsigned seed = 0;
  for (int round = 0; round < 8; ++round) {
    for (const auto [heads, depth, page] :
         {std::array{64, 128, 0}, {64, 128, 64}, {20, 64, 16}, {68, 32, 256}}) {
      for (const int queries : {1, 2, 4, 16})
        on_each_candidate(random_index_case(++seed, heads, depth, page, 1500), {queries});
    }
  }
}

TEST_F(Fp8IndexShapes, EverySettingThatCanBePinned) {
  if (current_gpu().arch != 90) GTEST_SKIP() << "wgmma needs SM90";
  for (const char* pins :
       {"bq=8 tokens=4 consumers=2", "bq=6 consumers=3", "bq=3 consumers=3", "bq=2 consumers=1",
        "bq=4 tokens=1", "bq=8 bn=64", "bq=1 bn=512", "bq=2 stages=2", "bq=1 consumers=1 bn=64 stages=16"}) {
    jobs_.emplace_back([=](Stream stream) {
      IndexInstance instance(uneven({.page = 16, .causal = true}));
      return run_and_check(instance, Config(pins), stream);
    });
  }
}

TEST_F(Fp8IndexCases, TheSchedulerStaysInsideTheBatch) {
  on_each_candidate(
      {std::vector(32, 1), std::vector(32, 0), 64, 128, DType::e4m3, 64, true, false, false, true, 70});
  for (int queries = 1; queries <= 5; ++queries)
    on_each_candidate({.queries = {queries}, .keys = {257}, .page = 64, .causal = true});
}

TEST_F(Fp8IndexCases, NothingOutsideTheRangeGetsAScore) {
  const auto test = [](IndexInstance& instance, const Config& config, Stream stream) {
    const Fp8IndexArgs& args = instance.args();
    write(args.key_starts, 0, 2);
    write(args.key_ends, 0, 5);
    for (int i = 0; i < 64 * 128; ++i) write(args.q, i, 1);
    for (int key = 0; key < 8; ++key) {
      const double value = key % 2 == 0 ? 1 : -1;
      for (int i = 0; i < 128; ++i) write(args.k, 128 * key + i, key < 2 || key >= 5 ? NAN : value);
      write(args.k_s, key, 0.5);
    }
    for (const float score : {64.0F, -64.0F}) {
      for (int head = 0; head < 64; ++head) write(args.q_s, head, score / 4096);
      instance.run(config, stream);
      std::vector<float> row(8);
      for (int key = 0; key < 8; ++key) row[key] = instance.out(0, key);
      EXPECT_EQ(row, (std::vector{kHidden, kHidden, score, 0.0F, score, kHidden, kHidden, kHidden}));
    }
  };
  for_each_candidate({.queries = {1}, .keys = {8}, .ranges = true, .fill = true}, {1, 2, 4, 16}, test);
}

TEST_F(Fp8IndexCases, ANanKeyScoresNan) {
  const auto test = [](IndexInstance& instance, const Config& config, Stream stream) {
    const Tensor& k = instance.args().k;
    write(k, 70 * k.strides[0] + 5, NAN);
    instance.run(config, stream);
    for (int score = 0; score < 3 * 200; ++score)
      EXPECT_EQ(std::isnan(instance.out(score / 200, score % 200)), score % 200 == 70) << score;
  };
  for (const int heads : {64, 20})
    for_each_candidate({.queries = {3}, .keys = {200}, .heads = heads}, {1, 2, 16}, test);
}

TEST_F(Fp8IndexSmoke, AllOfTheOutputCanBeFilled) {
  for (const int page : {0, 64}) {
    on_each_candidate(uneven({.page = page, .causal = true, .gaps = true, .fill_all = true}), {1, 16});
    on_each_candidate({.page = page, .columns = 70, .gaps = true, .fill_all = true}, {1});
  }
}

void expect_top_of_its_scores(IndexInstance& instance, const Config& config, Stream stream) {
  instance.run(config, stream);
  for (const bool pool_rows : {false, true}) {
    if (pool_rows && !instance.args().page_table) continue;
    EXPECT_TRUE(instance.top(2048, pool_rows, config, stream) == instance.top_of_scores(2048, pool_rows))
        << pool_rows;
  }
}

TEST_F(Fp8IndexSmoke, TheTopKIsThatOfTheScoresThroughSeveralTurns) {
  for_each_candidate(
      {.queries = {150, 1, 0, 100}, .keys = {3000, 20000, 5, 90}, .page = 64, .causal = true, .gaps = true},
      {16}, expect_top_of_its_scores);
}

TEST_F(Fp8IndexCases, TheTopKFollowsRangesAndEveryLayout) {
  for (const int page : {0, 64}) {
    for (const bool relative : {false, true}) {
      for_each_candidate({.queries = {200, 3, 90},
                          .keys = {9000, 40, 5000},
                          .heads = 32,
                          .page = page,
                          .ranges = true,
                          .relative = relative},
                         {1, 16}, expect_top_of_its_scores);
    }
    for_each_candidate({.queries = {2, 2}, .keys = {0, 0}, .heads = 32, .page = page, .columns = 5}, {1},
                       expect_top_of_its_scores);
  }
}

TEST_F(Fp8IndexCases, TheTunersOwnCheckOfTheTopKPasses) {
  for (const char* keys : {R"("layout": "paged", "pool_rows": true, "batch": [[8, 2, 40000], [3, 2, 100]])",
                           R"("batch": [[1, 1100, 131072]])"}) {
    jobs_.emplace_back([=](Stream stream) {
      const Json object = Json::parse(
          fmt::format(R"({{"heads": 32, "depth": 128, "mask": "causal", "top_k": 2048, {}}})", keys));
      CaseReader reader(object);
      const auto problem = indexer::kOperation.read_case(reader);
      detail::Engine& engine = Runtime::global().engine();
      const driver::Context& context = driver::Context::current();
      const Launcher& launcher = *engine.plan(problem, context).launcher;
      const tuner::TestWorkspace workspace(launcher.workspace_bytes(), stream);
      return workspace.check(*problem->test_inputs(engine.test_setup(context, stream, 0)), launcher).detail;
    });
  }
}

TEST_F(Fp8IndexCases, TheLastRowOfMoreThanTwoBillionScoresIsRight) {
  checks_by_itself_ = true;
  constexpr int kTokens = 8193;
  constexpr int kKeys = 262144;
  if (driver::free_memory() < std::size_t{10} << 30) GTEST_SKIP() << "the scores take 8.6 GB";
  IndexInstance instance(
      {.queries = {1}, .keys = {kKeys}, .heads = 8, .depth = 32, .fill = true, .columns = kKeys + 1});
  const Mirror mirror(instance.arena(), nullptr);
  constexpr std::size_t kRowBytes = 4 * (kKeys + 1);
  const driver::Buffer scores(kRowBytes * kTokens);
  std::byte* const last_row = scores.data() + scores.size() - kRowBytes;
  // Every token is the same one.
  Fp8IndexArgs args = instance.on_device(mirror);
  args.q.shape[0] = args.q_s.shape[0] = kTokens;
  args.q.strides[0] = args.q_s.strides[0] = 0;
  args.out = Tensor(scores.data(), DType::f32, {kTokens, kKeys + 1});
  for (const Config& config : configs_for(args, {kTokens})) {
    driver::fill(last_row, 0xFF, kRowBytes);
    fp8_index(args, nullptr, {.pins = config});
    driver::download(instance.args().out.data, last_row, kRowBytes);
    EXPECT_EQ(instance.check(kTolerance), "") << config.text();
  }
}

TEST_F(Fp8IndexCases, AGraphFollowsNewLengthsAndRepeatsBitForBit) {
  checks_by_itself_ = true;
  const IndexCase c{
      .queries = {2, 2, 2, 2}, .keys = {2048, 17, 0, 300}, .page = 64, .causal = true, .fill = true};
  const driver::OwnedStream stream;
  for (const Config& config : configs_for(IndexInstance(c).args(), {2})) {
    IndexInstance instance(c);
    const Fp8IndexArgs& host = instance.args();
    const Mirror mirror(instance.arena(), stream.get());
    const Fp8IndexArgs args = instance.on_device(mirror);
    driver::fill(args.key_lengths.data, 0, 16, stream.get());
    // The second launch may start before the first has ended.
    const driver::Graph graph(stream.get(), [&] {
      for (int i = 0; i < 2; ++i) fp8_index(args, stream.get(), {.pins = config});
    });
    graph.launch(stream.get());
    mirror.upload(host.key_lengths);
    graph.launch(stream.get());
    mirror.download(host.out);
    EXPECT_EQ(instance.check(kTolerance), "") << config.text();
    const std::string replayed(static_cast<const char*>(host.out.data), 4 * elements(host.out));
    instance.run(config, stream.get());
    EXPECT_EQ(std::memcmp(replayed.data(), host.out.data, replayed.size()), 0) << config.text();
  }
}

}  // namespace
}  // namespace hotforge::testing
