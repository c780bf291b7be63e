// Joins two attention results. Only the dtype is compiled in, and there is one config, so one bucket serves
// all sizes.
#include <cmath>

#include "framework/declaration.h"
#include "framework/views.h"
#include "hotforge/attention.h"
#include "runtime/call.h"
#include "templates/merge_attention/params.cuh"

namespace hotforge::merge {
namespace {

using Args = MergeArgs;

constexpr int kMaxDepth = 4096;
/// Over all heads.
constexpr int kMaxRows = 1 << 30;

struct Variant {
  DType dtype = DType::bf16;

  friend bool operator==(const Variant&, const Variant&) = default;
};

struct Sizes {};

struct Call {
  Variant variant;
  Sizes sizes;
  bool empty = false;
  Params params;
};

struct MergeProblem {
  using Args = MergeArgs;
  using Call = merge::Call;

  Variant variant;
  Sizes sizes;
  int rows = 0;
  int heads = 0;
  int depth = 0;
};

using P = MergeProblem;

Call check(const Args& args) {
  const auto& s = args.a.shape;
  const bool ragged = args.a.rank == 3;
  if (!ragged) expect("a", args.a, kFloats, {kAnySize, kAnySize, kAnySize, kAnySize}, "[B, S, H, Dv]");
  const auto values = [&](std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes) {
    ragged ? expect(name, tensor, dtypes, {s[0], s[1], s[2]}, "[total, H, Dv]")
           : expect(name, tensor, dtypes, {s[0], s[1], s[2], s[3]}, "[B, S, H, Dv]");
    expect_rows(name, tensor);
    return strided(tensor);
  };
  const auto lse = [&](std::string_view name, const Tensor& tensor) {
    ragged ? expect(name, tensor, {DType::f32}, {s[1], s[0]}, "[H, total]")
           : expect(name, tensor, {DType::f32}, {s[0], s[2], s[1]}, "[B, H, S]");
    return strided_lse(tensor);
  };
  const Params params{values("a", args.a, kFloats),
                      lse("a_lse", args.a_lse),
                      values("b", args.b, {args.a.dtype}),
                      lse("b_lse", args.b_lse),
                      values("out", args.out, {args.a.dtype}),
                      args.out_lse ? lse("out_lse", args.out_lse) : Strided{},
                      ragged ? 1 : static_cast<int>(s[0]),
                      static_cast<int>(from_end(args.a, 3)),
                      static_cast<int>(from_end(args.a, 2)),
                      static_cast<int>(from_end(args.a, 1))};
  expect_at_most("a", args.a, "columns", from_end(args.a, 1), kMaxDepth);
  expect_at_most("a", args.a, "rows over all heads", elements(args.a_lse), kMaxRows);
  return {.variant = {args.a.dtype}, .empty = elements(args.a_lse) == 0, .params = params};
}

P problem_of(const Call& call) {
  const Params& p = call.params;
  return {.rows = p.batch * p.rows, .heads = std::max(p.heads, 1), .depth = std::max(p.depth, 1)};
}

void read_case(CaseReader& /*reader*/, P& problem) {
  if (problem.rows > kMaxRows / problem.heads)
    refuse("rows is {}; with {} heads, use at most {}", problem.rows, problem.heads,
           kMaxRows / problem.heads);
}

Work work_of(const P& problem) {
  const double rows = static_cast<double>(problem.rows) * problem.heads;
  return {3 * rows * problem.depth, 3 * rows * (problem.depth * size_of(problem.variant.dtype) + 4)};
}

// The reference is computed on the host.
void make_test_inputs(const P& problem, Args args, TestData& data) {
  const DType dtype = problem.variant.dtype;
  const Shape values{problem.rows, problem.heads, problem.depth};
  const Shape lse{problem.heads, problem.rows};
  const auto make_set = [&] {
    return Args{data.random(dtype, values),   data.random(DType::f32, lse), data.random(dtype, values),
                data.random(DType::f32, lse), data.output(dtype, values),   data.output(DType::f32, lse)};
  };
  data.add_set(args = make_set());
  while (data.wants_set(work_of(problem).bytes)) data.add_set(make_set());

  std::vector<float> a = data.download(args.a);
  std::vector<float> a_lse = data.download(args.a_lse);
  const std::vector<float> b = data.download(args.b);
  const std::vector<float> b_lse = data.download(args.b_lse);
  for (std::size_t i = 0; i < a_lse.size(); ++i) {
    const double total = std::exp(double{a_lse[i]}) + std::exp(double{b_lse[i]});
    const double share = std::exp(double{a_lse[i]}) / total;
    const std::size_t first = (i % problem.rows * problem.heads + i / problem.rows) * problem.depth;
    for (std::size_t j = first; j < first + problem.depth; ++j)
      a[j] = static_cast<float>(share * a[j] + (1 - share) * b[j]);
    a_lse[i] = static_cast<float>(std::log(total));
  }
  data.expect("out", args.out, data.floats(a, values), {unit_roundoff(dtype), 0, 1e-5F});
  data.expect("out_lse", args.out_lse, data.floats(a_lse, lse), {0, 0, 1e-5F});
}

constexpr KernelName kKernel{"templates/merge_attention/kernel.cuh", "hotforge::merge", "attention_merge"};

Launch<Call> load(const P& /*problem*/, const Gpu& /*gpu*/, const Config& /*config*/,
                  const driver::Module& module) {
  return {[kernel = module.kernel(kKernel.entry)](const Call& call, Stream stream, std::byte* /*workspace*/) {
    const Params& p = call.params;
    const auto blocks = ceil_div<u32>(p.batch * p.rows * p.heads, kThreads / 32);
    kernel.launch({.blocks = {blocks, 1, 1}, .threads = kThreads, .programmatic = true}, stream, &p);
  }};
}

const Family<P> kMerge{.name = "merge", .kernel = kKernel, .load = load};

const Result kOut{.shapes = {{{"a", -4}, {"a", -3}, {"a", -2}, {"a", -1}}}};
const Result kLse{
    .shapes = {{{"a", -4}, {"a", -2}, {"a", -3}}}, .dtype = DType::f32, .request_keyword = "return_lse"};

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "merge_attention",
    .interface = {
        .functions = {{"merge_attention", merge_attention, "Joins two attention results over disjoint keys."}},
        .prepare = "prepare_merge",
        .plan = "MergePlan",
        .positional = 4,
        .arguments = {
            {"a",       &Args::a,       {.required = true}},
            {"a_lse",   &Args::a_lse,   {.required = true}},
            {"b",       &Args::b,       {.required = true}},
            {"b_lse",   &Args::b_lse,   {.required = true}},
            {"out",     &Args::out,     {.written = true, .may_be = {"a", "b"}, .result = kOut}},
            {"out_lse", &Args::out_lse, {.written = true, .may_be = {"a_lse", "b_lse"}, .result = kLse}}}},
    .variant = {{"dtype", &Variant::dtype, "bf16 fp16 fp32", DType::bf16, always("{}"), "Element"}},
    .scenario = {
        {"rows",  &P::rows,  {0, kMaxRows},  kRequired},
        {"heads", &P::heads, {1, kMaxRows},  kRequired},
        {"depth", &P::depth, {1, kMaxDepth}, kRequired}},
    // It changes nothing, but workloads of version 1 may have it.
    .limits = limit_on("m", 1 << 20),
    .families = {&kMerge},
    .check = check,
    .problem = problem_of,
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .samples = R"({
        "plain": {"rows": 333, "heads": 5, "depth": 72}})",
});
// clang-format on

}  // namespace
}  // namespace hotforge::merge

namespace hotforge {

void merge_attention(const MergeArgs& args, Stream stream, const CallOptions& options) {
  detail::call(merge::kOperation, &args, stream, options);
}

MergePlan prepare(const MergeArgs& args, const CallOptions& options) {
  return MergePlan(detail::prepare(merge::kOperation, &args, options));
}

}  // namespace hotforge
