// Declarations, and their JSON.
#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "ops/custom/spec_json.h"
#include "runtime/deploy/needs.h"
#include "tests/custom/fixture.h"

namespace hotforge::testing {
namespace {

using Spec = Kernel::Spec;
using Edit = std::function<void(Spec&)>;

std::vector<int> first_numbers(int count) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

std::shared_ptr<const Problem> problem_of(const Spec& spec, const Kernel::Case& item = scale_case()) {
  return Kernel(spec).workload({item}).data().cases.at(0).problem;
}

// Each makes another valid kernel, in a way of its own.
const std::vector<Edit> kEdits{
    [](Spec& s) { s.source += "// more\n"; },
    [](Spec& s) { s.file = "other.cu"; },
    [](Spec& s) { s.source += "#include \"a.h\"\n", s.headers["a.h"] = "int a;"; },
    [](Spec& s) { s.arguments[0].align = 32; },
    [](Spec& s) { s.arguments[0].fill = {.kind = Kernel::Fill::Kind::uniform, .low = 0.5, .high = "rows"}; },
    [](Spec& s) {
      s.arguments[0].tma = {{"THREADS / 8", 64}, 128};
    },
    [](Spec& s) { s.arguments[1].rtol = 0.125; },
    [](Spec& s) { s.arguments[1].atol = 0; },
    [](Spec& s) { s.arguments[1].kind = Kind::inout; },
    [](Spec& s) { s.arguments[3].default_value = 1e-6; },
    [](Spec& s) {
      s.arguments.push_back({.name = "ld", .kind = Kind::stride, .dtype = "int64", .of = "out"});
    },
    [](Spec& s) {
      s.arguments.push_back({.name = "q", .dtype = "fp16", .shape = {"rows", 8, "N"}, .q_tma = {{64}}});
    },
    [](Spec& s) { s.constants.emplace_back("factor"); },
    [](Spec& s) { s.sizes = {"rows"}; },
    [](Spec& s) { s.settings["THREADS"].push_back(512); },
    [](Spec& s) {
      s.settings["unroll"] = {1, -2};
    },
    [](Spec& s) {
      s.launch.grid.push_back({"sms", 1, "2 * THREADS"});
    },
    [](Spec& s) { s.launch.grid.push_back({.times = 3}); },
    [](Spec& s) { s.launch.cluster = {2}; },
    [](Spec& s) { s.launch.shared_bytes = "010"; },
    [](Spec& s) {
      s.reference = {"slow<T>", {{"rows"}}, {1}};
    },
    [](Spec& s) {
      s.setup = {"sort", {{}}, {32, 2}};
    },
};

Spec edited(const std::vector<bool>& chosen) {
  Spec spec = scale_spec();
  for (std::size_t i = 0; i < kEdits.size(); ++i) {
    if (chosen[i]) kEdits[i](spec);
  }
  return spec;
}

std::vector<bool> some_edits() {
  return *rc::gen::container<std::vector<bool>>(kEdits.size(), rc::gen::arbitrary<bool>());
}

RC_GTEST_PROP(Spec, SurvivesAWorkloadUnchanged, ()) {
  const Kernel kernel(edited(some_edits()));
  const Workload workload = kernel.workload({scale_case(*rc::gen::inRange(1, 1 << 20))});
  const Workload again = Workload::parse(workload.text());
  RC_ASSERT(again.text() == workload.text());
  RC_ASSERT(custom::spec_text(Kernel(again, "scale")) == custom::spec_text(kernel));
}

RC_GTEST_PROP(Spec, EachEditIsAnotherVariantButABudgetOrASpellingIsNot, ()) {
  std::vector<bool> chosen = some_edits();
  Spec spec = edited(chosen);
  const std::string variant = problem_of(spec)->variant();
  spec.budget_seconds = 5;
  spec.arguments[3].dtype = "float32";
  RC_ASSERT(problem_of(spec)->variant() == variant);
  chosen[*rc::gen::inRange<std::size_t>(0, chosen.size())].flip();
  RC_ASSERT(problem_of(edited(chosen))->variant() != variant);
}

RC_GTEST_PROP(Spec, AnyValueAnywhereInACaseIsReadOrRefused, ()) {
  Json file = Json::parse(Kernel(edited(some_edits())).workload({scale_case()}).text());
  const Json leaves = file["cases"][0].flatten();
  Json::json_pointer place(std::next(leaves.begin(), *rc::gen::inRange<int>(0, leaves.size())).key());
  while (*rc::gen::arbitrary<bool>() && !place.parent_pointer().empty()) place.pop_back();
  const Json values =
      Json::parse(R"([null, true, -1, 0, 1.5, 1e300, 18446744073709551615, "", "x", "T", "rows", "sms",
                                      "int64", "stride", "a\nb", [], [[]], [0], ["rows", 0], {}, {"a": 1}])");
  file["cases"][0][place] = values[*rc::gen::inRange<std::size_t>(0, values.size())];
  std::string text;
  try {
    text = Workload::parse(file.dump()).text();
  } catch (const Error& error) {
    RC_ASSERT(error.kind() == ErrorKind::invalid_argument);
    RC_SUCCEED("refused");
  }
  RC_ASSERT(Workload::parse(text).text() == text);
}

TEST(Spec, TheTextsThatCachesHoldDoNotChange) {
  const auto problem = problem_of(scale_spec());
  EXPECT_EQ(problem->variant(), "scale 747955b653c7f521 T=bf16 N=64");
  EXPECT_EQ(problem->bucket().text(), "rows=16");
  EXPECT_EQ(problem->select(known_gpu("h100"), {}).candidates.front().text(), "family=scale threads=128");
}

TEST(Spec, AMistakeIsRefusedByName) {
  const std::vector<std::pair<Edit, std::string>> mistakes{
      {[](Spec& s) { s.name = "a b"; }, "name is \"a b\""},
      {[](Spec& s) { s.source.clear(); }, "give source or file"},
      {[](Spec& s) { s.budget_seconds = 0; }, "budget is 0"},
      {[](Spec& s) { s.arguments[0].dtype = "bf17"; }, "argument x: dtype is \"bf17\""},
      {[](Spec& s) { s.arguments[0].name = "x;int y"; }, "name is \"x;int y\""},
      {[](Spec& s) { s.arguments[0].name = "N"; }, "N is used for two things"},
      {[](Spec& s) { s.arguments[0].name = "stream"; }, "stream is reserved"},
      {[](Spec& s) { s.arguments[0].shape[0] = "rows + 1"; }, "shape has \"rows + 1\""},
      {[](Spec& s) { s.arguments[0].shape.assign(6, 1); }, "shape has 6 dimensions"},
      {[](Spec& s) { s.arguments[0].align = 24; }, "align is 24"},
      {[](Spec& s) { s.arguments[0].rtol = 1; }, "drop rtol"},
      {[](Spec& s) { s.arguments[0].fill = {.high = "columns"}; }, "high is \"columns\""},
      {[](Spec& s) { s.arguments[0].tma = {{8}}; }, "box has 1 sizes for 2 dimensions"},
      {[](Spec& s) { s.arguments[0].q_tma.emplace(); }, "q_tma takes [rows, H, D]"},
      {[](Spec& s) { s.arguments[1].atol = -1; }, "atol is -1"},
      {[](Spec& s) { s.arguments[1].fill.emplace(); }, "make it an inout"},
      {[](Spec& s) { s.arguments[1].kind = Kind::input; }, "no argument is an output"},
      {[](Spec& s) { s.arguments[2].dtype = "fp32"; }, "argument rows: dtype is fp32"},
      {[](Spec& s) { s.arguments[2].default_value = 3; }, "drop its default"},
      {[](Spec& s) { s.arguments[3].default_value = HUGE_VAL; }, "default is inf"},
      {[](Spec& s) { s.arguments[3].dtype = "bf16"; }, "argument factor: dtype is bf16"},
      {[](Spec& s) { s.arguments.push_back(s.arguments[2]); }, "rows is used for two things"},
      {[](Spec& s) { s.arguments.resize(33); }, "33 arguments; the limit is 32"},
      {[](Spec& s) {
         s.arguments.push_back({.name = "ld", .kind = Kind::stride, .dtype = "int64", .of = "y"});
       },
       "of is \"y\""},
      {[](Spec& s) { s.constants = {"K"}; }, "constants has \"K\""},
      {[](Spec& s) { s.sizes = {"N"}; }, "sizes has N, which is a constant"},
      {[](Spec& s) { s.settings["threads"] = {1}; }, "ignores letter case"},
      {[](Spec& s) {
         s.settings["THREADS"] = {64, 64};
       },
       "THREADS is [64,64]"},
      {[](Spec& s) { s.settings["THREADS"] = {}; }, "THREADS is []"},
      {[](Spec& s) { s.launch.grid = {{"factor"}}; }, "a size in the grid is \"factor\""},
      {[](Spec& s) { s.launch.block.clear(); }, "block has 0 axes"},
      {[](Spec& s) { s.launch.block = {"1}; int x = {1"}; }, "block[0] is \"1}; int x = {1\""},
      {[](Spec& s) { s.launch.shared_bytes = "1), (2"; }, "shared_bytes is \"1), (2\""},
      {[](Spec& s) { s.launch.entry = "scale /*"; }, "entry is \"scale /*\""},
      {[](Spec& s) {
         s.reference = {"", {{}}, {1}};
       },
       "reference: entry is \"\""},
  };
  for (const auto& [edit, words] : mistakes) {
    Spec spec = scale_spec();
    edit(spec);
    EXPECT_THAT(refusal([&] { const Kernel kernel(spec); }), HasSubstr(words));
  }
}

TEST(Spec, ASpaceHasUpToTenThousandConfigs) {
  Spec spec = scale_spec();
  spec.settings = {{"THREADS", first_numbers(100)}, {"A", first_numbers(20)}, {"b", {5, 4, 3, 2, 1}}};
  const auto problem = problem_of(spec);
  const auto select = [&](const char* pins) {
    return problem->select(known_gpu("h100"), Config(pins)).candidates;
  };
  std::set<std::string> texts;
  for (const Config& config : select("")) texts.insert(config.text());
  EXPECT_EQ(texts.size(), 10'000);
  EXPECT_EQ(select("").front().text(), "family=scale a=1 b=5 threads=1");
  EXPECT_EQ(select("A=7").size(), 500);
  EXPECT_THAT(select("a=7 b=2 threads=9"), ElementsAre(Config("family=scale a=7 b=2 threads=9")));
  EXPECT_THAT(refusal([&] { select("b=6"); }), HasSubstr("b is 6; use one of 5, 4, 3, 2, 1"));
  EXPECT_THAT(refusal([&] { select("c=1"); }), HasSubstr("pins c=1"));
  EXPECT_THAT(refusal([&] { select("family=fa3"); }), HasSubstr("pins family=fa3"));

  spec.settings = {{"THREADS", first_numbers(10'001)}};
  EXPECT_THAT(refusal([&] { const Kernel kernel(spec); }), HasSubstr("10001 configs; the limit is 10000"));
  for (int i = 0; i < 30; ++i) spec.settings["S" + std::to_string(i)] = first_numbers(256);
  EXPECT_THAT(refusal([&] { const Kernel kernel(spec); }), HasSubstr("the limit is 10000"));
}

TEST(Spec, ACaseNeedsEachSizeAndItsLimitsReachEachBucket) {
  Spec spec = scale_spec();
  const auto refused = [&](const Kernel::Case& item) { return refusal([&] { problem_of(spec, item); }); };
  EXPECT_THAT(refused({{}, {{"rows", 1}, {"N", 8}}}), HasSubstr("call: T is missing"));
  EXPECT_THAT(refused({{{"T", DType::f32}}, {{"rows", 1}}}), HasSubstr("call: N is missing"));
  EXPECT_THAT(refused(scale_case(0)), HasSubstr("nothing would run"));
  Kernel::Case item = scale_case();
  item.limits = {{"N", 4096}};
  EXPECT_THAT(refused(item), HasSubstr("unknown key \"N\""));

  spec.constants.clear();
  item.limits = {{"rows", 100}, {"N", 4}};
  const Workload workload = Kernel(spec).workload({item});
  EXPECT_EQ(deploy::buckets_of(workload).size(), 1 + 8 * 3);
}

TEST(Spec, AWorkloadGivesAKernelByNameUnlessItHasTwo) {
  Json file = Json::parse(Kernel(scale_spec()).workload({scale_case(), scale_case(100)}).text());
  EXPECT_THAT(refusal([&] { Kernel(Workload::parse(file.dump()), "shift"); }),
              HasSubstr("name is \"shift\""));
  file["cases"][1]["kernel"]["constants"] = Json::array();
  EXPECT_THAT(refusal([&] { Kernel(Workload::parse(file.dump()), "scale"); }),
              HasSubstr("case scale/2 has another"));
}

}  // namespace
}  // namespace hotforge::testing
