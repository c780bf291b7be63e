// Attention's declaration, and the way from its arguments to the kernels' parameters.
#include "ops/attention/operation.h"

#include <algorithm>
#include <cmath>

#include "framework/views.h"
#include "runtime/call.h"
#include "runtime/engine.h"

namespace hotforge::attention {
namespace {

using Args = AttentionArgs;
using P = AttentionProblem;

/// Parts of the mask, as keywords.
struct MaskKeywords : Args {
  bool causal = false;
  Argument::Pair window{Mask::kUnlimited, Mask::kUnlimited};
  std::optional<int> chunk;
  Tensor chunk_starts;
  Tensor first_keys;
  Tensor alibi_slopes;
};

void fold_mask(MaskKeywords& a) {
  // One window is cheaper than its intersection with a causal mask. A bad side is left for Mask to refuse.
  if (a.causal && a.window[1] >= Mask::kUnlimited) a.window[1] = 0;
  Mask mask = Mask::window(a.window[0], a.window[1]);
  if (a.chunk_starts && !a.chunk) refuse("chunk_starts is given without chunk; pass the chunks' size too");
  // The order is compiled in. This one is that of Mask::chunked_causal, and so of pre-warmed kernels.
  if (a.chunk) mask = Mask::chunked(*a.chunk, a.chunk_starts) & mask;
  if (a.first_keys) mask = mask & Mask::key_range(a.first_keys, {});
  if (a.alibi_slopes) mask = mask & Mask::alibi(a.alibi_slopes);
  a.mask = a.mask.nodes().empty() ? std::move(mask) : mask & a.mask;
}

const Result kOut{.shapes = {{{"q", -4}, {"q", -3}, {"q", -2}, {"v", -1}}},
                  .dtype_keyword = "out_dtype",
                  .fill_flag = "fill_out"};
const Result kLse{.shapes = {{{"q", -4}, {"q", -2}, {"q", -3}}},
                  .dtype = DType::f32,
                  .request_keyword = "return_lse",
                  .fill_flag = "fill_lse"};

}  // namespace

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "attention",
    .interface = {
        .functions = {
            {"flash_attention", flash_attention,
             "softmax(scale * q k^T + mask) v, for q [B, Sq, H, D] and k, v [B, Sk, Hkv, D].\n\n"
             "Offsets make q, or k and v, ragged; a slot or page table makes k and v a cache. The last query is\n"
             "aligned with the last key. A model's sliding window of W is window=(W - 1, 0)."},
            {"mha_sm90", mha_sm90, "flash_attention held to Hopper's kernels: where those do not apply, an error."}},
        .prepare = "prepare_attention",
        .plan = "AttentionPlan",
        .positional = 3,
        .arguments = {
            {"q",                   &Args::q,   {.required = true}},
            {"k",                   &Args::k,   {.required = true}},
            {"v",                   &Args::v,   {.required = true}},
            {"out",                 &Args::out, {.written = true, .result = kOut}},
            {"lse",                 &Args::lse, {.written = true, .result = kLse}},
            {"mask",                &Args::mask},
            {"scale",               &Args::scale},
            {"softcap",             &Args::softcap},
            {"sinks",               &Args::sinks},
            {"q_offsets",           &Args::q_offsets},
            {"q_lengths",           &Args::q_lengths},
            {"kv_offsets",          &Args::kv_offsets},
            {"kv_lengths",          &Args::kv_lengths},
            {"slot_table",          &Args::slot_table},
            {"page_table",          &Args::page_table},
            {"lengths_exclude_new", &Args::lengths_exclude_new},
            {"new_key_offsets",     &Args::new_key_offsets},
            {"top_left",            &Args::top_left},
            {"max_queries",         &Args::max_queries},
            {"max_keys",            &Args::max_keys},
            {"k_descale",           &Args::k_descale},
            {"v_descale",           &Args::v_descale},
            {"partitions",          &Args::partitions},
            {"batch_invariant",     &Args::batch_invariant},
            {"fill_out",            &Args::fill_out},
            {"fill_lse",            &Args::fill_lse},
            {"q_descale",           &Args::q_descale}},
        .shorthands = {fold_mask, {
            {"causal",       &MaskKeywords::causal},
            {"window",       &MaskKeywords::window, {.hint = "(left, right); a sliding window of W is (W - 1, 0)"}},
            {"chunk",        &MaskKeywords::chunk},
            {"chunk_starts", &MaskKeywords::chunk_starts},
            {"first_keys",   &MaskKeywords::first_keys},
            {"alibi_slopes", &MaskKeywords::alibi_slopes}}}},
    .variant = {
        // case key         member                     values                  default          text                 trait
        {"dtype",           &Variant::dtype,           "bf16 fp16 fp32",       DType::bf16,     always("{}"),        "Element"},
        {"heads",           &Variant::heads,           {1, kMaxHeads},         kRequired,       always(" heads={}"), "kHeads"},
        {"kv_heads",        &Variant::kv_heads,        {1, kMaxHeads},         like("heads"),   always("/{}"),       "kKvHeads"},
        {"depth",           &Variant::depth,           {1, kMaxDepth},         kRequired,       always(" depth={}"), "kDepth"},
        {"v_depth",         &Variant::value_depth,     {1, kMaxDepth},         like("depth"),   " v_depth={}",       "kValueDepth"},
        {"out_dtype",       &Variant::out_dtype,       "bf16 fp16 fp32",       like("dtype"),   " out={}",           "Output"},
        {"kv_dtype",        &Variant::kv_dtype,        "bf16 fp16 fp32 e4m3",  like("dtype"),   " kv={}",            "KvElement"},
        {"q_dtype",         &Variant::q_dtype,         "bf16 fp16 fp32 e4m3",  like("dtype"),   " q={}",             "QElement"},
        {kNoKey,            &Variant::page,            {},                     0,               " page={}",          "kPage"},
        {kNoKey,            &Variant::softcap,         {},                     false,           " softcap",          "kSoftcap"},
        {"any_scale",       &Variant::any_scale,       {},                     false,           " any_scale",        "kAnyScale",  Serves::lower},
        {"unaligned",       &Variant::unaligned,       {},                     false,           " unaligned",        "kUnaligned", Serves::lower},
        {"batch_invariant", &Variant::batch_invariant, {},                     false,           " batch_invariant",  "kBatchInvariant"},
        {kNoKey,            &Variant::mask}},
    .scenario = {
        {"layout",     &P::operand,    "dense ragged continuous paged", Operand::dense},
        {"sink",       &P::sinks},
        {"lse",        &P::lse},
        {"partitions", &P::partitions, {0, kMaxPartitions}}},
    .axes = {
        {"batch", &Sizes::batch}, {"queries", &Sizes::queries}, {"keys", &Sizes::keys},
        {"total", &Sizes::total_queries}, {"span", &Sizes::span}, {"partitions", &Sizes::partitions, kOmitZero}},
    .limits = batch_limits(),
    .families = {&kFa3, &kFa2, &kDecode, &kNaive},
    .check = check,
    .problem = problem_of,
    .sizes = sizes_of,
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .write = write_case,
    .text = [](const P& problem) { return " mask=" + mask_text(problem.mask); },
    .traits = [](const P& problem, SourceWriter& writer) { write_mask(writer, problem.mask); },
    .reorder = reorder,
    .warning = warning,
    .model = add_cases,
    .samples = R"({
        "dense": {"heads": 6, "depth": 64, "dtype": "fp16", "batch": [[2, 777, 777]]},
        "depth256": {"heads": 4, "kv_heads": 2, "depth": 256, "mask": "causal", "window": 300, "softcap": 30, "layout": "ragged", "batch": [[1, 901, 901], [3, 33, 33]]},
        "mixed": {"heads": 8, "kv_heads": 2, "depth": 128, "mask": "causal", "layout": "paged", "lse": true, "batch": [[1, 515, 1300], [9, 1, 4099], [2, 5, 70]]},
        "mixed-e4m3": {"heads": 8, "kv_heads": 2, "depth": 128, "kv_dtype": "e4m3", "mask": "causal", "layout": "paged", "batch": [[1, 515, 1300], [9, 1, 4099]]},
        "decode": {"heads": 16, "kv_heads": 2, "depth": 64, "mask": "causal", "sink": true, "layout": "paged", "batch": [[1, 1, 9001], [6, 1, 130]]},
        "decode-e4m3": {"heads": 8, "kv_heads": 2, "depth": 128, "kv_dtype": "e4m3", "mask": "causal", "layout": "paged", "page": 1, "batch": [[5, 3, 2049]]},
        "invariant": {"heads": 8, "kv_heads": 2, "depth": 128, "mask": "causal", "layout": "paged", "batch_invariant": true, "batch": [[1, 200, 700], [3, 1, 3001]]}})",
});
// clang-format on

void fill_params(const Call& call, AttentionParams& p) {
  const Args& args = call.args;
  p.q = strided(args.q);
  p.k = strided(args.k);
  p.v = strided(args.v);
  p.out = strided(args.out);
  p.lse = strided_lse(args.lse);
  p.sinks = args.sinks ? args.sinks.data : nullptr;
  p.q_descale = descale_of(args.q_descale);
  p.k_descale = descale_of(args.k_descale);
  p.v_descale = descale_of(args.v_descale);
  p.q_offsets = indices(args.q_offsets);
  p.q_lengths = indices(args.q_lengths);
  p.kv_offsets = indices(args.kv_offsets);
  p.kv_lengths = indices(args.kv_lengths);
  p.new_key_offsets = indices(args.new_key_offsets);
  p.slot_table = indices(args.slot_table);
  p.page_table = indices(args.page_table);
  p.page_table_stride = args.page_table.strides[0];
  p.batch = static_cast<int>(call.sizes.batch);
  p.q_rows = static_cast<int>(from_end(args.q, 3));
  p.kv_slots = args.kv_offsets ? 1 : static_cast<int>(args.k.shape[0]);
  p.kv_rows = static_cast<int>(key_room(args.k, args.page_table, kMaxLength));
  p.fewest_queries = call.fewest_queries;
  p.scale = args.scale ? *args.scale : 1.0F / std::sqrt(static_cast<float>(call.variant.depth));
  p.scale_log2 = p.scale * kLog2E;
  p.softcap = args.softcap;
  p.sinks_are_fp32 = args.sinks.dtype == DType::f32;
  p.lengths_exclude_new = args.lengths_exclude_new;
  p.top_left = args.top_left;
  const bool padded = (args.q_offsets || args.q_lengths) && call.fewest_queries == 0;
  p.fill_out = padded && args.fill_out;
  p.fill_lse = padded && args.fill_lse && args.lse;
  if (is_all_padding(args)) {
    p.q_offsets = p.q_lengths = p.kv_offsets = p.kv_lengths = p.new_key_offsets = p.slot_table = nullptr;
    p.q_descale = p.k_descale = p.v_descale = {};
    p.fewest_queries = kMaxLength + 1;
  }
  fill_mask_words(args.mask, p.mask);
}

}  // namespace hotforge::attention

namespace hotforge {

void flash_attention(const AttentionArgs& args, Stream stream, const CallOptions& options) {
  detail::call(attention::kOperation, &args, stream, options);
}

void mha_sm90(const AttentionArgs& args, Stream stream, const CallOptions& options) {
  using attention::kFa3;
  const attention::Call call = attention::kOperation.check(args);
  const bool pinned = !args.batch_invariant && options.pins.find("family") == kFa3.name;
  const std::string_view family = pinned ? kFa3.name : attention::first_family(call.variant, call.sizes).name;
  const detail::PlanState& plan = detail::find_plan(attention::kOperation, &args, stream, options, family);
  if (const int arch = plan.context->gpu.arch; arch != 90)
    refuse("mha_sm90 needs SM90, and this GPU is SM{}; call flash_attention", arch);
  detail::launch(plan, &args, stream, options.workspace);
}

AttentionPlan prepare(const AttentionArgs& args, const CallOptions& options) {
  return AttentionPlan(detail::prepare(attention::kOperation, &args, options));
}

}  // namespace hotforge
