// append_kv's declaration, and its one family.
#include "ops/append_kv/operation.h"

#include <set>

#include "framework/model.h"
#include "runtime/call.h"

namespace hotforge::append {
namespace {

using Args = AppendKvArgs;
using P = AppendProblem;

Launch<Call> load(const P& problem, const Gpu& gpu, const Config& config, const driver::Module& module);

const Family<P> kAppend{
    .name = "append",
    .kernel = {"templates/append_kv/kernel.cuh", "hotforge::append", "append_kv"},
    .load = load,
};

Launch<Call> load(const P& problem, const Gpu& /*gpu*/, const Config& /*config*/,
                  const driver::Module& module) {
  const driver::Kernel kernel = module.kernel(kAppend.kernel.entry);
  return {[=, v = problem.variant](const Call& call, Stream stream, std::byte* /*workspace*/) {
    const i64 threads = i64{32} * call.params.batch + unit_count(v, call.params);
    const auto blocks = static_cast<u32>(ceil_div<i64>(threads, kThreads));
    kernel.launch({.blocks = {blocks, 1, 1}, .threads = kThreads, .programmatic = true}, stream,
                  &call.params);
  }};
}

P problem_of(const Call& call) {
  const Params& p = call.params;
  return {.sequences = std::max(p.batch, 1),
          .tokens = static_cast<int>(p.keys.total(p.batch)),
          .interleaved = p.interleaved};
}

void read_case(CaseReader& /*reader*/, P& problem) {
  Variant& v = problem.variant;
  if (v.kv_dtype != v.dtype && v.kv_dtype != DType::e4m3)
    refuse("kv_dtype is {}; use e4m3, or the same as dtype, which is {}", to_string(v.kv_dtype),
           to_string(v.dtype));
  if (v.rotary % 2 != 0 || v.rotary > v.depth)
    refuse("rotary is {}; use an even number up to depth, which is {}", v.rotary, v.depth);
  if (v.rotary != 0 && v.rotary_dtype == DType::e4m3)
    refuse("rotary_dtype is missing; add one of bf16, fp16, fp32");
  if (v.rotary == 0) v.rotary_dtype = v.dtype;
  if (v.heads == 0) v.q_dtype = v.dtype;
  v.unaligned |= !v.has_whole_runs();
}

void add_cases(ModelCases& cases) {
  const Model& model = cases.model;
  // Engines keep their own cache update.
  if (model.engine != ServingEngine::none) return;
  std::set<Json> seen;
  for (const Model::Layer& layer : model.layers) {
    Json keys = {{"op", "append_kv"},    {"dtype", model.dtype},     {"kv_heads", layer.kv_heads},
                 {"depth", layer.depth}, {"v_depth", layer.v_depth}, {"sequences", model.max_batch}};
    if (!model.kv_dtype.empty()) keys["kv_dtype"] = model.kv_dtype;
    if (!seen.insert(keys).second) continue;
    keys["id"] = cases.unique("append");
    cases.untuned.push_back(keys);
  }
}

constexpr const char* kDTypes = "bf16 fp16 fp32 e4m3";
const Result kLengths{.shapes = {{{"kv_lengths", 0}}}, .dtype = DType::i32};

}  // namespace

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "append_kv",
    .interface = {
        .functions = {
            {"append_kv", append_kv,
             "Writes new keys and values into a cache, after each sequence's kv_lengths, and returns the new lengths.\n\n"
             "rotary_cos and rotary_sin rotate k on its way, and q into q_out. A token with no place is dropped."}},
        .prepare = "prepare_append_kv",
        .plan = "AppendKvPlan",
        .positional = 5,
        .arguments = {
            {"k",                  &Args::k,             {.required = true}},
            {"v",                  &Args::v,             {.required = true}},
            {"k_cache",            &Args::k_cache,       {.required = true, .written = true}},
            {"v_cache",            &Args::v_cache,       {.required = true, .written = true}},
            {"kv_lengths",         &Args::kv_lengths,    {.required = true}},
            {"out_lengths",        &Args::out_lengths,   {.written = true, .result = kLengths}},
            {"new_key_offsets",    &Args::new_key_offsets},
            {"kv_offsets",         &Args::kv_offsets},
            {"slot_table",         &Args::slot_table},
            {"page_table",         &Args::page_table},
            {"k_descale",          &Args::k_descale},
            {"v_descale",          &Args::v_descale},
            {"rotary_cos",         &Args::rotary_cos},
            {"rotary_sin",         &Args::rotary_sin},
            {"rotary_interleaved", &Args::rotary_interleaved},
            {"rotary_positions",   &Args::rotary_positions},
            {"q",                  &Args::q},
            {"q_offsets",          &Args::q_offsets},
            {"q_out",              &Args::q_out,         {.written = true, .may_be = {"q"}}},
            {"q_same_position",    &Args::q_same_position},
            {"out_q_lengths",      &Args::out_q_lengths, {.written = true}}}},
    .variant = {
        // case key      member                  values            default        text                    trait
        {"dtype",        &Variant::dtype,        kDTypes,          DType::bf16,   always("{}"),           "Element"},
        {"kv_dtype",     &Variant::kv_dtype,     kDTypes,          like("dtype"), " kv={}",               "KvElement"},
        {"kv_heads",     &Variant::kv_heads,     {1, kMaxHeads},   kRequired,     always(" kv_heads={}"), "kKvHeads"},
        {"depth",        &Variant::depth,        {1, kMaxDepth},   kRequired,     always(" depth={}"),    "kDepth"},
        {"v_depth",      &Variant::value_depth,  {1, kMaxDepth},   like("depth"), " v_depth={}",          "kValueDepth"},
        {"rotary",       &Variant::rotary,       {0, kMaxDepth},   0,             " rotary={}",           "kRotary"},
        {"rotary_dtype", &Variant::rotary_dtype, "bf16 fp16 fp32", like("dtype"), " angles={}",           "Angle"},
        {"heads",        &Variant::heads,        {0, kMaxHeads},   0,             " heads={}",            "kHeads"},
        {"q_dtype",      &Variant::q_dtype,      kDTypes,          like("dtype"), " q={}",                "Query"},
        {"unaligned",    &Variant::unaligned,    {},               false,         " unaligned",           "kUnaligned", Serves::lower}},
    .scenario = {
        {"sequences",          &P::sequences, {1, kMaxBatch}, 1},
        {"tokens",             &P::tokens,    {0, kMaxRows},  like("sequences")},
        {"rotary_interleaved", &P::interleaved}},
    .families = {&kAppend},
    .check = check,
    .problem = problem_of,
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .model = add_cases,
    .samples = R"({
        "plain": {"kv_heads": 3, "depth": 72, "sequences": 5, "tokens": 333},
        "rotary-e4m3": {"kv_heads": 2, "heads": 6, "depth": 128, "rotary": 64, "kv_dtype": "e4m3", "sequences": 5, "tokens": 77}})",
});
// clang-format on

std::int64_t unit_count(const Variant& v, const Params& p) {
  const Units units = units_of(v.unaligned, v.rotary);
  return p.keys.total(p.batch) * v.kv_heads * units.of_kv_head(v.depth, v.value_depth) +
         p.queries.total(p.batch) * v.heads * units.rotated(v.depth);
}

Work work_of(const P& problem) {
  const Variant& v = problem.variant;
  const double tokens = problem.tokens;
  return {3 * tokens * (v.kv_heads + v.heads) * v.rotary,
          tokens * (v.kv_heads * (v.depth + v.value_depth) * (size_of(v.dtype) + size_of(v.kv_dtype)) +
                    2 * v.heads * v.depth * size_of(v.q_dtype))};
}

}  // namespace hotforge::append

namespace hotforge {

void append_kv(const AppendKvArgs& args, Stream stream, const CallOptions& options) {
  detail::call(append::kOperation, &args, stream, options);
}

AppendKvPlan prepare(const AppendKvArgs& args, const CallOptions& options) {
  return AppendKvPlan(detail::prepare(append::kOperation, &args, options));
}

}  // namespace hotforge
