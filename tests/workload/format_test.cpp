#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <nlohmann/json.hpp>
#include <set>

#include "runtime/deploy/needs.h"
#include "tests/support/host.h"

namespace hotforge {
namespace {

using namespace hotforge::testing;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr const char* kFixture = SOURCE_FOLDER "/tests/workload/version1.json";
constexpr const char* kConfig = R"({"model_type": "qwen3_moe", "hidden_size": 1024, "num_attention_heads": 8,
  "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 2048, "moe_intermediate_size": 512,
  "n_shared_experts": 1, "first_k_dense_replace": 1, "max_position_embeddings": 4096, "sliding_window": 128,
  "attention_chunk_size": 64, "attn_logit_softcapping": 50.0, "index_n_heads": 4, "index_head_dim": 64,
  "layer_types": ["sliding_attention", "chunked_attention"], "torch_dtype": "bfloat16",
  "quantization_config": {"quant_algo": "NVFP4"}})";

std::string file_of(const std::string& cases) { return R"({"version": 1, "cases": [)" + cases + "]}"; }

std::string attention(const std::string& keys) {
  return file_of(R"({"id": "mine", "op": "attention", "heads": 8, "depth": 64, )" + keys + "}");
}

std::string refusal_of(const std::string& text) {
  return refusal([&] { Workload::parse(text); });
}

// A later release may write more keys than the file has, but must keep the meaning of these.
TEST(WorkloadFormat, VersionOneKeepsItsMeaning) {
  const Json given = Json::parse(read_file(kFixture))["cases"];
  const Json read = Json::parse(Workload::read(kFixture).text())["cases"];
  ASSERT_EQ(read.size(), given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    for (const auto& [key, value] : given[i].items()) {
      EXPECT_EQ(nlohmann::json(read[i].value(key, Json())), nlohmann::json(value))
          << key << " of case " << i + 1;
    }
  }
  EXPECT_EQ(read[0]["id"], "attention/1");
  EXPECT_EQ(read[0]["dtype"], "bf16");
  EXPECT_EQ(read[0]["kv_heads"], 8);
  EXPECT_EQ(read[0]["mask"], "none");
  EXPECT_EQ(read[0]["layout"], "dense");
}

TEST(WorkloadFormat, ReadsTheBenchmarksAndTheManual) {
  EXPECT_GT(Workload::read(SOURCE_FOLDER "/bench/workloads.json").size(), 40);
  const std::string manual = read_file(SOURCE_FOLDER "/docs/workloads.md");
  const std::string fence = "```json\n";
  int examples = 0;
  for (std::size_t at = 0; (at = manual.find(fence, at)) != std::string::npos; ++examples) {
    at += fence.size();
    EXPECT_EQ(refusal_of(manual.substr(at, manual.find("```", at) - at)), "no error");
  }
  EXPECT_GT(examples, 0);
}

TEST(WorkloadFormat, ReadsFilesAsEditorsSaveThem) {
  const std::string clean = Workload::parse(attention(R"("mask": "causal", "batch": [[1, 8, 1000]])")).text();
  const std::string saved = attention(
      "\r\n\t"
      R"("mask": "Causal", "window": null, "batch": [[1.0, 8, 1e3]])");
  EXPECT_EQ(Workload::parse("\xEF\xBB\xBF" + saved + "\r\n").text(), clean);
}

TEST(WorkloadFormat, NamesTheCauseOfBadText) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "empty"},
      {"\xEF\xBB\xBF \r\n", "empty"},
      {"{\"version\": 1,\n \"cases\": [}", "line 2"},
      {std::string("\xFF\xFE{\0}\0", 6), "UTF-16"},
      {"{\"version\": \"\xE9\"}", "UTF-8"},
      {"version https://git-lfs.github.com/spec/v1", "not valid JSON"},
      {std::string(1'000'000, '['), "nested more than 32"},
      {std::string((16 << 20) + 1, ' '), "16 MiB"},
      {"[]", "a workload is"},
      {"{}", "version is missing"},
      {R"({"peft_type": "LORA"})", "a model's config.json has"},
      {R"({"version": 2, "cases": [], "more": 1})", "upgrade"},
      {R"({"version": 1, "version": 1})", "twice"},
      {R"({"version": 1e999})", "overflow"},
      {R"({"version": 1, "Cases": []})", "lower case"},
      {R"({"version": 1, "cases": [{}], "notes": ""})", "unknown key \"notes\""},
      {file_of(""), "one case or more"},
      {file_of("7"), "case 1: found 7"},
      {file_of(R"({"op": "matmul"})"), "matmul"},
      {file_of(R"({"id": "a\nb", "op": "fp4_gemv", "n": 16, "k": 16})"), "one line"},
  };
  for (const auto& [text, cause] : cases)
    EXPECT_THAT(refusal_of(text), HasSubstr(cause)) << text.substr(0, 80);
}

TEST(WorkloadFormat, NamesTheFileTheCaseAndTheCause) {
  const TemporaryFolder folder;
  const std::pair<const char*, const char*> cases[] = {
      {R"("batch": [[1, 1, 1]], "haeds": 8)", "unknown key \"haeds\""},
      {R"("batch": [[1, 1, 1]], "kv_heads": 3)", "kv_heads is 3"},
      {R"("batch": [[0, 1, 1]])", "count 0"},
      {R"("batch": [[1, 1.5, 2]])", "1.5"},
      {R"("batch": [[1, 1, Infinity]])", "keys \"Infinity\""},
      {R"("batch": [[1, 1, 1]], "mask": "\"NaN")", R"(mask is "\"NaN";)"},
      {R"("batch": [[2000000000, 2000000000, 1]])", "batch"},
      {R"("batch": [[1, 1, 1]], "limits": {"m": 4})", "limits: sequences is missing"},
  };
  for (const auto& [keys, cause] : cases) {
    write_file(folder / "w.json", attention(keys));
    EXPECT_THAT(refusal([&] { Workload::read(folder / "w.json"); }),
                AllOf(HasSubstr(folder / "w.json"), HasSubstr("case 1 (\"mine\")"), HasSubstr(cause)));
  }
  EXPECT_THAT(refusal([&] { Workload::read(folder.path()); }),
              HasSubstr("config.json: cannot be read: No such file"));
  EXPECT_THAT(refusal([&] { Workload::read("/dev/zero"); }), HasSubstr("16 MiB"));
  EXPECT_THAT(refusal([&] { Workload::read(kFixture, {.tp = 2}); }), HasSubstr("--tp"));
}

TEST(WorkloadFormat, SelectsCasesByPrefix) {
  const Workload all = Workload::read(kFixture);
  EXPECT_EQ(all.only({}).size(), all.size());
  EXPECT_EQ(all.only({"pag", "paged", "gemv"}).size(), 2);
  EXPECT_THAT(refusal([&] { std::ignore = all.only({"gemv", "aged"}); }), HasSubstr("\"aged\""));
}

int pick(int least, int most) { return *rc::gen::resize(100, rc::gen::inRange(least, most + 1)); }

// Small sizes as often as large ones.
int pick_size(int most) { return pick(1, std::min(most, 1 << pick(0, 20))); }

std::set<std::string> identities(const Workload& workload) {
  std::set<std::string> all;
  for (const deploy::Reached& bucket : deploy::buckets_of(workload))
    all.insert(workload::identity(*bucket.problem));
  return all;
}

std::string identity_of(Json object) {
  object.erase("limits");
  return workload::identity(*workload::read_case(object, 0).problem);
}

TEST(WorkloadLimits, ReachEveryBatchWithinThem) {
  EXPECT_TRUE(rc::check([] {
    const int sequences = pick_size(20);
    const int tokens = pick_size(70);
    const int keys = pick_size(150);
    Json object{{"op", *rc::gen::element<std::string>("attention", "fp8_index")},
                {"heads", 8},
                {"depth", 64},
                {"layout", "paged"},
                {"batch", {{1, 1, 1}}},
                {"limits", {{"sequences", sequences}, {"tokens", tokens}, {"keys", keys}}}};
    const std::set<std::string> reached = identities(Workload::parse(file_of(object.dump())));
    for (int trial = 0; trial < 10; ++trial) {
      object["batch"].clear();
      for (int left = tokens, count = pick(1, sequences); count > 0; --count) {
        const int queries = left == 0 ? 0 : pick_size(left);
        object["batch"].push_back({1, queries, pick_size(keys)});
        left -= queries;
      }
      RC_ASSERT(reached.contains(identity_of(object)));
    }
  }));
}

TEST(WorkloadLimits, ReachTheCasesOwnBoundOnKeys) {
  Json object = Json::parse(R"({"op": "attention", "heads": 8, "depth": 64, "batch": [[1, 1, 150]],
      "max_keys": 131072, "limits": {"sequences": 1, "tokens": 8, "keys": 512}})");
  const std::set<std::string> reached = identities(Workload::parse(file_of(object.dump())));
  object["batch"][0][1] = 8;
  EXPECT_TRUE(reached.contains(identity_of(object)));
}

TEST(WorkloadLimits, ReachEveryCountOfRows) {
  Json object{{"op", "fp4_gemv"}, {"n", 256}, {"k", 512}, {"limits", {{"m", 100}}}};
  const std::set<std::string> reached = identities(Workload::parse(file_of(object.dump())));
  for (int m = 1; m <= 100; ++m) {
    object["m"] = m;
    EXPECT_TRUE(reached.contains(identity_of(object))) << m;
  }
}

// Any text is either refused, or is a workload that reads back the same and whose cases can choose a kernel.
void check_any_text(const std::string& text) {
  std::optional<Workload> read;
  const std::string message = refusal([&] { read = Workload::parse(text); });
  RC_ASSERT(message != "another kind of error");
  RC_ASSERT(message.size() < 1000U);
  if (!read) return;
  RC_ASSERT(Workload::parse(read->text()).text() == read->text());
  const Problem& problem = *read->data().cases[pick(0, static_cast<int>(read->size()) - 1)].problem;
  const Gpu& gpu = known_gpu("h100");
  RC_ASSERT(refusal([&] { std::ignore = problem.source(gpu, problem.select(gpu, {}).candidates.at(0)); }) !=
            "another kind of error");
}

void gather(Json& value, std::vector<Json*>& places) {
  places.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) gather(inner, places);
}

class WorkloadFuzz : public ::testing::TestWithParam<bool> {
 protected:
  std::string seed_ = GetParam() ? kConfig : read_file(kFixture);
};

TEST_P(WorkloadFuzz, ChangedValues) {
  const Json odd = Json::parse(
      R"([null, true, false, 0, -1, 1, 3, 16, 0.5, 1e-60, 4096, 16777216, 1073741824, 2147483647, 2147483648,
    -9223372036854775808, 18446744073709551615, 1e308, "", "e4m3", "paged", "gemma2", "\u0000", "é\"\\", [], [[]], [0], {}, {"kind": 1}])");
  EXPECT_TRUE(rc::check([&] {
    Json file = Json::parse(seed_);
    for (int changes = pick(1, 3); changes > 0; --changes) {
      std::vector<Json*> places;
      gather(file, places);
      const auto any_place = [&] { return places[pick(0, static_cast<int>(places.size()) - 1)]; };
      Json value = pick(0, 4) == 0 ? *any_place() : odd[pick(0, static_cast<int>(odd.size()) - 1)];
      *any_place() = std::move(value);
    }
    check_any_text(file.dump());
  }));
}

TEST_P(WorkloadFuzz, ChangedBytes) {
  EXPECT_TRUE(rc::check([&] {
    std::string text = seed_;
    for (int changes = pick(1, 2); changes > 0; --changes) {
      const int at = pick(0, static_cast<int>(text.size()) - 1);
      text.replace(at, pick(0, 3),
                   pick(0, 1) == 0 ? std::string(1, static_cast<char>(pick(0, 255)))
                                   : text.substr(pick(0, at), pick(0, 9)));
    }
    check_any_text(text);
  }));
}

INSTANTIATE_TEST_SUITE_P(, WorkloadFuzz, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "config" : "workload"; });

}  // namespace
}  // namespace hotforge
