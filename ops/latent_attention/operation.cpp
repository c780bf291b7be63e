// Latent attention's declaration.
#include "ops/latent_attention/operation.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "framework/views.h"
#include "runtime/call.h"

namespace hotforge::latent {
namespace {

using Args = LatentAttentionArgs;
using P = LatentProblem;

/// A result's depth, where nothing else gives it.
struct Keywords : Args {
  int v_depth = 512;
};

P problem_of(const Call& call) {
  const Args& args = call.args;
  const auto count = std::max(static_cast<int>(call.sizes.batch), 1);
  const auto queries = static_cast<int>(call.sizes.queries);
  const auto keys = static_cast<int>(call.sizes.keys);
  const std::int64_t pool = std::int64_t{call.params.pages} * call.params.page.value;
  P problem{.page = static_cast<int>(std::min<u32>(call.params.page.value, kMaxKeys)),
            .sinks = bool(args.sinks),
            .lse = bool(args.lse)};
  if (call.variant.sparse) {
    // Few tokens are taken to decode, each with keys of its own, and many to be one prompt's.
    problem.top_k = std::max(keys, 1);
    const int context =
        static_cast<int>(std::clamp<std::int64_t>(4 * std::int64_t{problem.top_k}, 1, 1 << 20));
    problem.page = std::min(problem.page, context);
    problem.batch.groups = {count > kMostDecoding ? BatchGroup{1, count, count + context}
                                                  : BatchGroup{count, 1, context}};
    return problem;
  }
  problem.batch = {{{count, queries, keys}}, keys};
  if (count > 1 && call.tokens < std::int64_t{count} * queries)
    problem.batch.groups = {
        {1, queries, keys},
        {count - 1, std::max(static_cast<int>(call.tokens - queries) / (count - 1), 1), keys}};
  problem.batch.groups =
      likely_lengths(problem.batch.groups, {.keys = pool, .bytes_each = call.variant.row_bytes()});
  return problem;
}

Sizes sizes_of(const P& problem) {
  const Batch& batch = problem.batch;
  if (problem.variant.sparse) return {batch.tokens(), 1, problem.top_k};
  return {batch.sequences(), batch.longest(&BatchGroup::queries), batch.key_bound()};
}

void read_case(CaseReader& reader, P& problem) {
  Variant& v = problem.variant;
  check_depths(v.depth, v.value_depth);
  if (v.out_dtype != v.dtype && v.out_dtype != DType::f32)
    refuse("out_dtype is \"{}\"; use {} or fp32", to_string(v.out_dtype), to_string(v.dtype));
  v.kv_dtype = std::array{v.dtype, DType::e4m3, DType::u8}.at(
      reader.choice("kv_dtype", {to_string(v.dtype), "e4m3", "e4m3_656"}));
  if (v.scaled() && (v.depth != 576 || v.value_depth != 512))
    refuse("depth is {} and v_depth {}; e4m3_656 rows need 576 and 512", v.depth, v.value_depth);
  v.sparse = problem.top_k != 0;
  problem.batch = read_batch(reader, kMaxSequences, kMaxKeys);
  if (const std::int64_t rows = problem.batch.tokens() * v.heads; rows > kMaxRows)
    refuse("batch has {} query rows over all heads; the limit is {}", rows, kMaxRows);
  if (v.sparse && problem.batch.tokens() > kMaxSequences)
    refuse("batch has {} tokens; with top_k, the limit is {}", problem.batch.tokens(), kMaxSequences);
}

void write_case(const P& problem, Json& object) {
  const Variant& v = problem.variant;
  if (v.kv_dtype != v.dtype) object["kv_dtype"] = v.scaled() ? "e4m3_656" : "e4m3";
  write_batch(problem.batch, object);
}

// A prompt's rows come from L2, so their speed turns on the power that padding to 64 rows wastes.
void reorder(const P& problem, std::vector<const LatentFamily*>& families) {
  const Variant& v = problem.variant;
  if (v.sparse && v.heads <= 16 && problem.sizes.batch > 128 && !v.batch_invariant)
    std::swap(families[0], families[1]);
}

const Result kOut{.shapes = {{{"q_rotary", -4}, {"q_rotary", -3}, {"q_rotary", -2}, {"q", -1}},
                             {{"q", -4}, {"q", -3}, {"q", -2}, {"v_depth"}}},
                  .dtype_keyword = "out_dtype"};

Result statistic(std::string_view keyword) {
  return {.shapes = {{{"q", -4}, {"q", -2}, {"q", -3}}}, .dtype = DType::f32, .request_keyword = keyword};
}

}  // namespace

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "latent_attention",
    .interface = {
        .functions = {
            {"latent_attention", latent_attention,
             "softmax(scale * q c^T) c[:, :v_depth], for q [B, Sq, H, D] and a cache c [pages, page, D] that all heads share.\n\n"
             "A page table and lengths give each sequence its keys, or indices give each token its own."}},
        .prepare = "prepare_latent_attention",
        .plan = "LatentAttentionPlan",
        .positional = 3,
        .arguments = {
            {"q",               &Args::q,          {.required = true}},
            {"cache",           &Args::cache,      {.required = true}},
            {"scale",           &Args::scale},
            {"out",             &Args::out,        {.written = true, .result = kOut}},
            {"lse",             &Args::lse,        {.written = true, .result = statistic("return_lse")}},
            {"max_scores",      &Args::max_scores, {.written = true, .result = statistic("return_max_scores")}},
            {"q_rotary",        &Args::q_rotary},
            {"cache_rotary",    &Args::cache_rotary},
            {"descale",         &Args::descale},
            {"page_table",      &Args::page_table},
            {"kv_lengths",      &Args::kv_lengths},
            {"q_offsets",       &Args::q_offsets},
            {"causal",          &Args::causal},
            {"max_queries",     &Args::max_queries},
            {"max_keys",        &Args::max_keys},
            {"indices",         &Args::indices},
            {"index_counts",    &Args::index_counts},
            {"sinks",           &Args::sinks},
            {"batch_invariant", &Args::batch_invariant}},
        .shorthands = {+[](Keywords&) {}, {{"v_depth", &Keywords::v_depth}}}},
    .variant = {
        // case key         member                     values            default        text                   trait
        {"dtype",           &Variant::dtype,           "bf16 fp16",      DType::bf16,   always("{}"),          "Element"},
        {"heads",           &Variant::heads,           {1, kMaxHeads},   kRequired,     always(" heads={}"),   "kHeads"},
        {"depth",           &Variant::depth,           {1, 4096},        576,           always(" depth={}"),   "kDepth"},
        {"v_depth",         &Variant::value_depth,     {1, 4096},        512,           always(" v_depth={}"), "kValueDepth"},
        {"out_dtype",       &Variant::out_dtype,       "bf16 fp16 fp32", like("dtype"), " out={}",             "Output"},
        {kNoKey,            &Variant::kv_dtype,        {},               like("dtype"), " kv={}",              "KvElement"},
        {kNoKey,            &Variant::sparse,          {},               false,         " sparse",             "kSparse"},
        {"batch_invariant", &Variant::batch_invariant, {},               false,         " batch_invariant",    "kBatchInvariant"}},
    .scenario = {
        {"page",  &P::page,  {1, kMaxKeys}, 64},
        {"top_k", &P::top_k, {1, kMaxKeys}},
        {"sink",  &P::sinks},
        {"lse",   &P::lse}},
    .axes = {{"batch", &Sizes::batch}, {"queries", &Sizes::queries}, {"keys", &Sizes::keys}},
    .limits = batch_limits(),
    .families = {&kWgmma, &kMma, &kNaive},
    .check = check,
    .problem = problem_of,
    .sizes = sizes_of,
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .write = write_case,
    .reorder = reorder,
    .model = add_cases,
    .samples = R"({
        "dense": {"heads": 16, "lse": true, "batch": [[1, 1, 5003], [3, 2, 130]]},
        "sparse": {"heads": 64, "top_k": 512, "kv_dtype": "e4m3_656", "batch": [[3, 1, 3001], [1, 2, 100]]}})",
});
// clang-format on

Work work_of(const P& problem) {
  const Variant& v = problem.variant;
  double pairs = 0;
  double rows = 0;
  for (const BatchGroup& group : problem.batch.groups) {
    double own = 0;
    for (int seen = std::max(group.keys - group.queries, 0) + 1; seen <= group.keys; ++seen)
      own += v.sparse ? std::min(seen, problem.top_k) : seen;
    pairs += own * group.count;
    rows += std::min<double>(own, group.keys) * group.count;
  }
  const double token_bytes =
      v.heads * (2.0 * v.depth + v.value_depth * size_of(v.out_dtype)) + 4.0 * problem.top_k;
  return {2 * pairs * v.heads * (v.depth + v.value_depth),
          rows * v.row_bytes() + static_cast<double>(problem.batch.tokens()) * token_bytes};
}

}  // namespace hotforge::latent

namespace hotforge {

void latent_attention(const LatentAttentionArgs& args, Stream stream, const CallOptions& options) {
  detail::call(latent::kOperation, &args, stream, options);
}

LatentAttentionPlan prepare(const LatentAttentionArgs& args, const CallOptions& options) {
  return LatentAttentionPlan(detail::prepare(latent::kOperation, &args, options));
}

}  // namespace hotforge
