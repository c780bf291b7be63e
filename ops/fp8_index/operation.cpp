// fp8_index's declaration.
#include "ops/fp8_index/operation.h"

#include "framework/model.h"
#include "ops/top_k/operation.h"
#include "runtime/call.h"

namespace hotforge::indexer {
namespace {

using Args = Fp8IndexArgs;
using P = IndexProblem;

// DeepSeek's engines keep the indexer's keys in pages of this size, whatever the attention's are.
constexpr int kUsualPage = 64;
// The room in vLLM's buffer for the keys of a step's prompts.
constexpr int kJoinedContexts = 40;

P problem_of(const Call& call) {
  const IndexParams& p = call.params;
  const BatchGroup group{std::max(p.batch, 1), static_cast<int>(call.sizes.queries),
                         static_cast<int>(call.sizes.keys)};
  // Each token's row of scores is as long as the longest sequence.
  const KeyRoom room{.keys = std::int64_t{p.pages} * p.page,
                     .bytes_each = p.depth * size_of(call.variant.dtype) + 4 + 4 * call.sizes.queries,
                     .padded = true};
  const bool ranged = p.key_starts != nullptr || p.key_ends != nullptr;
  return {.batch = {likely_lengths({group}, room), group.keys},
          .mask = ranged     ? MaskKind::range
                  : p.causal ? MaskKind::causal
                             : MaskKind::none,
          .fill = p.fill,
          .top_k = call.top.k,
          .pool_rows = call.top.pool_rows};
}

Sizes sizes_of(const P& problem) {
  const Batch& batch = problem.batch;
  return {batch.sequences(), ceil_div(batch.tokens(), batch.sequences()), batch.key_bound()};
}

Work work_of(const P& problem) {
  const Variant& v = problem.variant;
  const auto columns = static_cast<double>(problem.batch.longest(&BatchGroup::keys));
  const double row_bytes = v.depth * size_of(v.dtype) + 4;
  Work work;
  for (const auto& [count, queries, keys] : problem.batch.groups) {
    const double seeing = std::min(queries, keys);
    const double pairs = problem.mask == MaskKind::none ? static_cast<double>(queries) * keys
                                                        : seeing * (keys - (seeing - 1) / 2);
    const double rows = static_cast<double>(queries) * v.heads + (queries > 0 ? keys : 0);
    work.flops += 2 * pairs * count * v.heads * v.depth;
    work.bytes += count * (rows * row_bytes + 4 * (problem.top_k != 0 ? 1.0 * queries * problem.top_k
                                                   : problem.fill     ? queries * columns
                                                                      : pairs));
  }
  return work;
}

void read_case(CaseReader& reader, P& problem) {
  Variant& v = problem.variant;
  v.unaligned |= v.depth * size_of(v.dtype) % 16 != 0;
  // Dense keys are ragged ones of equal lengths.
  v.page =
      read_page(reader, reader.choice("layout", {"ragged", "paged", "dense"}) == 1, kMaxKeys, kUsualPage);
  problem.batch = read_batch(reader, kMaxBatch, kMaxKeys);
  if (problem.top_k != 0) v.room = topk::variant_for("top_k", problem.top_k).room;
  if (problem.pool_rows && (problem.top_k == 0 || v.page == 0))
    refuse("pool_rows is true; that needs top_k and \"layout\": \"paged\"");
  const std::int64_t tokens = problem.batch.tokens();
  if (tokens > kMaxTokens) refuse("batch has {} query tokens; the limit is {}", tokens, kMaxTokens);
  if (const std::int64_t scores = tokens * problem.batch.longest(&BatchGroup::keys); scores > kMaxPairs)
    refuse("batch has {} scores; the limit is {}", scores, kMaxPairs);
}

void write_case(const P& problem, Json& object) {
  object["layout"] = problem.variant.page != 0 ? "paged" : "ragged";
  if (problem.variant.page != 0) object["page"] = problem.variant.page;
  write_batch(problem.batch, object);
}

std::string warning(const P& problem, const Config& pins, const Selection& selection) {
  if (pins.find("family") || selection.candidates.front().word("family") != kScalar.name) return {};
  return fmt::format("fp8_index ({}) runs the slow scalar kernel, as {}", kOperation.variant_of(problem),
                     selection.rejections.back().reason);
}

void add_cases(ModelCases& cases) {
  const Model& model = cases.model;
  if (model.index_heads == 0) return;
  // Engines make DeepGEMM's calls, which give each query its range of keys, and ask for no fill.
  const bool ranged = model.engine != ServingEngine::none;
  Json keys = {{"op", "fp8_index"},
               {"heads", model.index_heads},
               {"depth", model.index_depth},
               {"mask", ranged ? "range" : "causal"},
               {"layout", "ragged"}};
  // They join a step's prompts into one sequence, whose keys may be those of many contexts.
  const std::int64_t joined = std::int64_t{std::min(model.max_batch, kJoinedContexts)} * model.context;
  const Json limits{{"sequences", 1}, {"keys", std::min<std::int64_t>(joined, kMaxKeys)}};
  cases.add_batches("index/prefill", keys, ModelCases::Steps::prefill, ranged ? limits : Json::object());
  keys["layout"] = "paged";
  keys["page"] = kUsualPage;
  cases.add_batches("index/decode", keys, ModelCases::Steps::decode);
}

const Result kOut{.shapes = {{{"q", 0}, {"top_k"}},
                             {{"q", 0}, {"max_num_keys"}},
                             {{"q", 0}, {"page_table", 1, "k", 1}},
                             {{"q", 0}, {"k", 0}}},
                  .dtype = DType::f32,
                  .fill_flag = "fill_all",
                  .indices_if = "top_k"};

}  // namespace

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "fp8_index",
    .interface = {
        .functions = {
            {"fp8_index", fp8_index,
             "out[t, j] = k_s[j] * sum_h q_s[t, h] * max(dot(q[t, h], k[j]), 0), over each token's own sequence.\n\n"
             "A new result has max_num_keys columns, or as many as a sequence could have keys, and -inf wherever\n"
             "it gets no score. In your own out, such places stay unwritten unless fill or fill_all is set.\n\n"
             "With top_k, out is int32 [T, top_k], and names each token's best keys as top_k does."}},
        .prepare = "prepare_fp8_index",
        .plan = "Fp8IndexPlan",
        .positional = 6,
        .arguments = {
            {"q",                 &Args::q,   {.required = true}},
            {"q_s",               &Args::q_s, {.required = true}},
            {"k",                 &Args::k,   {.required = true}},
            {"k_s",               &Args::k_s},
            {"valid_length",      &Args::valid_length},
            {"cache_row_offsets", &Args::cache_row_offsets},
            {"out",               &Args::out, {.written = true, .result = kOut}},
            {"page_table",        &Args::page_table},
            {"key_lengths",       &Args::key_lengths},
            {"causal",            &Args::causal},
            {"key_starts",        &Args::key_starts},
            {"key_ends",          &Args::key_ends},
            {"relative",          &Args::relative},
            {"fill",              &Args::fill},
            {"fill_all",          &Args::fill_all},
            {"max_seq_len",       &Args::max_seq_len},
            {"max_num_keys",      &Args::max_num_keys},
            {"top_k",             &Args::top_k},
            {"pool_rows",         &Args::pool_rows}}},
    .variant = {
        // case key   member               values            default      text                 trait
        {"dtype",     &Variant::dtype,     "e4m3 bf16 fp16", DType::e4m3, always("{}"),        "Element"},
        {"heads",     &Variant::heads,     {1, kMaxHeads},   kRequired,   always(" heads={}"), "kHeads"},
        {"depth",     &Variant::depth,     {1, kMaxDepth},   kRequired,   always(" depth={}"), "kDepth"},
        {kNoKey,      &Variant::page,      {},               0,           always(" page={}"),  "kPage"},
        {"unaligned", &Variant::unaligned, {},               false,       " unaligned",        "kUnaligned", Serves::lower},
        {kNoKey,      &Variant::room,      {},               0,           " top_k<={}"}},
    .scenario = {
        {"mask",      &P::mask,  "none causal range", MaskKind::none},
        {"fill",      &P::fill},
        {"top_k",     &P::top_k, {1, topk::kMaxK},    0},
        {"pool_rows", &P::pool_rows}},
    .axes = {{"batch", &Sizes::batch}, {"queries", &Sizes::queries}, {"keys", &Sizes::keys}},
    .limits = batch_limits(),
    .families = {&kWgmma, &kTcgen05, &kScalar},
    .check = check,
    .problem = problem_of,
    .sizes = sizes_of,
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .write = write_case,
    .warning = warning,
    .model = add_cases,
    .samples = R"({
        "prompt": {"heads": 64, "depth": 128, "mask": "causal", "batch": [[1, 130, 1500], [1, 7, 7]]},
        "top-k": {"heads": 32, "depth": 128, "mask": "causal", "layout": "paged", "top_k": 512, "batch": [[3, 1, 5003], [1, 2, 100]]}})",
});
// clang-format on

}  // namespace hotforge::indexer

namespace hotforge {

void fp8_index(const Fp8IndexArgs& args, Stream stream, const CallOptions& options) {
  detail::call(indexer::kOperation, &args, stream, options);
}

Fp8IndexPlan prepare(const Fp8IndexArgs& args, const CallOptions& options) {
  return Fp8IndexPlan(detail::prepare(indexer::kOperation, &args, options));
}

}  // namespace hotforge
