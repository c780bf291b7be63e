// fp4_gemv's declaration.
#include "ops/fp4_gemv/operation.h"

#include "framework/functor_case.h"
#include "framework/model.h"
#include "runtime/call.h"

namespace hotforge::gemv {
namespace {

using Args = Fp4GemvArgs;
using P = GemvProblem;

constexpr int kMostLimit = 1 << 20;

P problem_of(const Call& call) {
  return {.m = static_cast<int>(call.args.a.shape[0]),
          .constant_weights = call.args.constant_weights,
          .epilogue = without_memory(call.args.epilogue)};
}

void read_case(CaseReader& reader, P& problem) {
  Variant& v = problem.variant;
  if (v.k % kBlock != 0)
    refuse("k is {}; NVFP4 needs a multiple of 16, as so many weights share a scale", v.k);
  v.unaligned = !reader.flag("aligned", true);
  v.tokens = tokens_for(problem.m);
  if (reader.has("epilogue")) problem.epilogue = read_functor(reader.value("epilogue"));
  v.epilogue = problem.epilogue.digest();
  if (reader.flag("out", true)) return;
  if (!problem.epilogue || reader.has("out_dtype"))
    refuse("out is false; that needs an epilogue that defines store, and no out_dtype");
  v.out_dtype.reset();
}

void write_case(const P& problem, Json& object) {
  if (!problem.variant.out_dtype) object["out"] = false;
  if (problem.variant.unaligned) object["aligned"] = false;
  if (problem.epilogue) object["epilogue"] = write_functor(problem.epilogue);
}

void write_epilogue(const P& problem, SourceWriter& writer) {
  const Variant& v = problem.variant;
  writer.include("templates/fp4_gemv/common/epilogue.cuh");
  std::string chain(v.out_dtype ? device_type(*v.out_dtype) : "void");
  if (v.bias) chain += fmt::format(", Bias<{}>", device_type(*v.bias));
  if (v.silu) chain += ", Silu";
  if (v.residual) chain += fmt::format(", Residual<{}>", device_type(*v.residual));
  if (problem.epilogue) {
    writer.functor("hotforge::gemv", "Functor", problem.epilogue);
    chain += ", Custom<Functor>";
  }
  writer.type("Epilogue", fmt::format("Chain<{}>", chain));
}

void reorder(const P& problem, std::vector<const GemvFamily*>& families) {
  if (problem.sizes.rows > 0) families = {&kWgmma, &kTiled, &kMma, &kWarp};
}

std::string warning(const P& problem, const Config& /*pins*/, const Selection& /*selection*/) {
  if (!problem.variant.unaligned) return {};
  return "fp4_gemv reads a byte at a time, as the rows of a, packed or scales are not aligned; start each "
         "tensor and its rows on 16 bytes, or make it contiguous";
}

void add_cases(ModelCases& cases) {
  for (const Model::Matrix& matrix : cases.model.matrices) {
    const std::string name = cases.unique("gemv/" + matrix.name);
    std::vector<Json> list;
    for (const int rows : {1, 2048, kMaxTokens, 64, 4, 256, 32, 128, 512, 8192, 1024}) {
      if (rows > cases.model.max_tokens) continue;
      list.push_back({{"id", fmt::format("{}/m{}", name, rows)},
                      {"op", "fp4_gemv"},
                      {"dtype", cases.model.dtype},
                      {"m", rows},
                      {"n", matrix.n},
                      {"k", matrix.k}});
      if (cases.model.engine == ServingEngine::vllm) list.back()["constant_weights"] = true;
    }
    cases.add(std::move(list), {{"m", std::min(kMostLimit, cases.model.max_tokens)}});
  }
}

const Result kOut{.shapes = {{{"a", 0}, {"packed", 0}}}, .dtype_keyword = "out_dtype", .omissible = true};

}  // namespace

// clang-format off
const Declared<P>& kOperation = declare<P>({
    .name = "fp4_gemv",
    .interface = {
        .functions = {{"fp4_gemv", fp4_gemv,
                       "a [M, K] times NVFP4 weights: packed, uint8 [N, K/2], and scales, e4m3 [N, K/16]."}},
        .prepare = "prepare_fp4_gemv",
        .plan = "Fp4GemvPlan",
        .positional = 5,
        .arguments = {
            {"a",                &Args::a,            {.required = true}},
            {"packed",           &Args::packed,       {.required = true}},
            {"scales",           &Args::scales,       {.required = true}},
            {"global_scale",     &Args::global_scale, {.as_number = "multiplier"}},
            {"out",              &Args::out,          {.written = true, .may_be = {"residual"}, .result = kOut}},
            {"multiplier",       &Args::multiplier},
            {"bias",             &Args::bias},
            {"silu",             &Args::silu},
            {"residual",         &Args::residual},
            {"epilogue",         &Args::epilogue},
            {"constant_weights", &Args::constant_weights}}},
    .variant = {
        // case key   member               values            default        text                 trait
        {"dtype",     &Variant::dtype,     "bf16 fp16",      DType::bf16,   always("{}"),        "Element"},
        {"out_dtype", &Variant::out_dtype, "bf16 fp16 fp32", like("dtype"), always(" out={}")},
        {"n",         &Variant::n,         {0, kMaxN},       kRequired,     always(" n={}"),     "kN"},
        {"k",         &Variant::k,         {0, kMaxK},       kRequired,     always(" k={}"),     "kK"},
        {kNoKey,      &Variant::unaligned, {},               false,         " unaligned",        "kUnaligned", Serves::lower},
        {"bias",      &Variant::bias,      "bf16 fp16 fp32", std::nullopt,  " bias={}"},
        {"silu",      &Variant::silu,      {},               false,         " silu"},
        {"residual",  &Variant::residual,  "bf16 fp16 fp32", std::nullopt,  " residual={}"},
        {kNoKey,      &Variant::epilogue,  {},               0,             " epilogue={:016x}"},
        {kNoKey,      &Variant::tokens,    {},               1,             always(" m={}"),     "kTokens",    Serves::any}},
    .scenario = {{"m", &P::m, {0, kMaxM}, 1}, {"constant_weights", &P::constant_weights}},
    .axes = {{"constant_weights", &Sizes::constant_weights}, {"rows", &Sizes::rows, kOmitZero}},
    .limits = limit_on("m", kMostLimit),
    .families = {&kMma, &kWarp, &kWgmma, &kTiled},
    .check = check,
    .problem = problem_of,
    .sizes = [](const P& problem) { return sizes_for(problem.m, problem.constant_weights); },
    .work = work_of,
    .test_inputs = make_test_inputs,
    .read = read_case,
    .write = write_case,
    .traits = write_epilogue,
    .reorder = reorder,
    .warning = warning,
    .model = add_cases,
    .samples = R"({
        "one-row": {"m": 1, "n": 1001, "k": 2064, "bias": "bf16"},
        "few-rows": {"m": 13, "n": 1536, "k": 4096, "dtype": "fp16"},
        "many-rows": {"m": 333, "n": 1544, "k": 2048, "silu": true}})",
});
// clang-format on

Work work_of(const P& problem) {
  const Variant& v = problem.variant;
  const double m = problem.m;
  const double n = v.n;
  const double k = v.k;
  const auto bytes = [](std::optional<DType> dtype) { return dtype ? size_of(*dtype) : 0; };
  return {2 * m * n * k, n * (k / 2 + k / kBlock + bytes(v.bias)) +
                             m * (2 * k + n * (bytes(v.out_dtype) + bytes(v.residual)))};
}

}  // namespace hotforge::gemv

namespace hotforge {

void fp4_gemv(const Fp4GemvArgs& args, Stream stream, const CallOptions& options) {
  detail::call(gemv::kOperation, &args, stream, options);
}

Fp4GemvPlan prepare(const Fp4GemvArgs& args, const CallOptions& options) {
  return Fp4GemvPlan(detail::prepare(gemv::kOperation, &args, options));
}

}  // namespace hotforge
