// top_k's declaration.
#include "ops/top_k/operation.h"

#include "framework/model.h"
#include "runtime/call.h"

namespace hotforge::topk {
namespace {

using Args = TopKArgs;
using P = TopKProblem;

// 1 GiB is far above any L2 cache, so that more scores would only make the same timing longer.
constexpr int kMostTunedScores = 1 << 28;

P problem_of(const Call& call) {
  const int rows = std::max(call.params.rows, 1);
  const auto bound = static_cast<int>(call.sizes.keys);
  const int keys = std::min(bound, kMostTunedScores / rows);
  return {.rows = rows,
          .keys = keys,
          .k = call.params.k,
          .max_keys = keys < bound ? bound : 0,
          .page = call.params.page};
}

Sizes sizes_of(const P& problem) { return {problem.rows, std::max(problem.keys, problem.max_keys)}; }

Work work_of(const P& problem) {
  const double seeing = std::min(problem.rows, problem.keys);
  const double scores =
      problem.causal ? seeing * (problem.keys - (seeing - 1) / 2) : 1.0 * problem.rows * problem.keys;
  return {0, 4 * (scores + 1.0 * problem.rows * problem.k)};
}

void read_case(CaseReader& /*reader*/, P& problem) {
  problem.variant = variant_for("k", problem.k);
  if (problem.max_keys != 0 && problem.max_keys < problem.keys)
    refuse("max_keys is {}, but keys is {}; raise it, or drop it", problem.max_keys, problem.keys);
}

void expand(Json& object, const Limits::Values& limits, const std::function<void()>& visit) {
  const auto sizes = [&](const std::string& key, int own) {
    return limits.contains(key) ? ladder(1, limits.at(key)) : std::vector{own};
  };
  const std::vector<int> rows = sizes("rows", object["rows"]);
  const std::vector<int> keys = sizes("keys", object.value("max_keys", object["keys"].get<int>()));
  object.erase("max_keys");
  for (const int row_count : rows) {
    for (const int key_count : keys) {
      object["rows"] = row_count;
      object["keys"] = key_count;
      visit();
    }
  }
}

struct Step {
  int rows;
  int keys;
  bool prompt;
};

// By the share of a server's time that such steps take.
constexpr Step kSteps[] = {{32, 4096, false},   {2048, 16384, true}, {8, 16384, false},  {8192, 8192, true},
                           {128, 4096, false},  {1, 16384, false},   {512, 65536, true}, {64, 16384, false},
                           {4096, 32768, true}, {256, 4096, false},  {4, 65536, false},  {2048, 4096, true},
                           {16, 32768, false},  {128, 8192, true}};

void add_cases(ModelCases& cases) {
  const Model& model = cases.model;
  if (model.index_top_k == 0) return;
  std::vector<Json> found;
  for (const auto [count, length, prompt] : kSteps) {
    const int keys = std::min(length, model.context);
    const int rows =
        std::min(model.max_tokens,
                 prompt ? std::min(count, keys) : std::min(count, model.max_batch) * (model.draft + 1));
    const std::string id = fmt::format("top_k/{}/{}x{}", prompt ? "prefill" : "decode", rows, keys);
    if (std::ranges::any_of(found, [&](const Json& item) { return item["id"] == id; })) continue;
    Json& item = found.emplace_back(
        Json{{"id", id}, {"op", "top_k"}, {"rows", rows}, {"keys", keys}, {"k", model.index_top_k}});
    if (prompt) item["causal"] = true;
    // Engines replay decode steps from a captured graph, whose bound must hold for any lengths.
    if (!prompt && model.engine != ServingEngine::none && keys < model.context)
      item["max_keys"] = model.context;
  }
  cases.add(std::move(found), {{"rows", model.max_tokens}, {"keys", std::min(model.context, kMaxKeys)}});
}

const Result kOut{.shapes = {{{"scores", 0}, {"k"}}}, .dtype = DType::i32};

}  // namespace

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "top_k",
    .interface = {
        .functions = {
            {"top_k", top_k,
             "The indices of the k largest of each row's scores from key_starts to key_ends, counted from key_starts.\n\n"
             "They rise, and -1 pads a short row. Ties go to the lower index, and NaN ranks lowest. With page_table and\n"
             "page_size, they become rows of the pool."}},
        .prepare = "prepare_top_k",
        .plan = "TopKPlan",
        .positional = 2,
        .arguments = {
            {"scores",        &Args::scores, {.required = true}},
            {"k",             &Args::k,      {.required = true}},
            {"out",           &Args::out,    {.written = true, .result = kOut}},
            {"key_starts",    &Args::key_starts},
            {"key_ends",      &Args::key_ends},
            {"page_table",    &Args::page_table},
            {"page_size",     &Args::page_size},
            {"row_sequences", &Args::row_sequences},
            {"max_num_keys",  &Args::max_num_keys}}},
    .variant = {{kNoKey, &Variant::room, {}, 0, always("k<={}"), "kRoom", Serves::lower}},
    .scenario = {
        {"rows",     &P::rows,     {1, kMaxRows}, kRequired},
        {"keys",     &P::keys,     {0, kMaxKeys}, kRequired},
        {"k",        &P::k,        {1, kMaxK},    kRequired},
        {"max_keys", &P::max_keys, {1, kMaxKeys}, 0},
        {"causal",   &P::causal},
        {"page",     &P::page,     {1, kMaxKeys}, 0}},
    .axes = {{"rows", &Sizes::rows}, {"keys", &Sizes::keys}},
    .limits = {{{"rows", kMaxRows}, {"keys", kMaxKeys}}, expand},
    .families = {&kHistogram},
    .check = check,
    .problem = problem_of,
    .sizes = sizes_of,
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .model = add_cases,
    .samples = R"({
        "long-rows": {"rows": 3, "keys": 100003, "k": 2048},
        "many-rows": {"rows": 700, "keys": 3001, "k": 100, "causal": true}})",
});
// clang-format on

}  // namespace hotforge::topk

namespace hotforge {

void top_k(const TopKArgs& args, Stream stream, const CallOptions& options) {
  detail::call(topk::kOperation, &args, stream, options);
}

TopKPlan prepare(const TopKArgs& args, const CallOptions& options) {
  return TopKPlan(detail::prepare(topk::kOperation, &args, options));
}

}  // namespace hotforge
