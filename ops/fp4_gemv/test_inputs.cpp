// Test data for fp4_gemv, checked against a kernel that follows the definition in fp64.
#include <algorithm>
#include <cmath>

#include "base/tensor.h"
#include "ops/fp4_gemv/operation.h"

namespace hotforge::gemv {
namespace {

// The results' deviation is about 1, so this is some hundred fp32 roundings.
constexpr float kSummationError = 3e-5F;

const GemvFamily kReference{
    .kernel = {"templates/fp4_gemv/reference/kernel.cuh", "hotforge::gemv::reference", "fp4_gemv_reference"},
    .source =
        [](const GemvProblem&, const Gpu&, const Config&, SourceWriter& writer) {
          writer.entry("fp4_gemv_reversed", "Reversed").entry("fp4_gemv_coarsen", "Coarsen");
        },
};

bool is_float(DType dtype) { return std::ranges::count(kFloats, dtype) != 0; }

// Floating-point inputs are near 1, which suits a divisor too; the rest are zeros, which suit an index.
Functor stand_in(const Functor& functor, TestData& data) {
  Functor result = data.stand_in(functor);
  for (const Functor::Field& field : functor.fields()) {
    if (field.tensor && !field.writable && is_float(field.dtype))
      result.bind(field.name, data.random(field.dtype, shape_of(field.tensor), 0.1F, 1));
  }
  return result;
}

// A tensor of any other type gives its bytes.
std::vector<float> values_of(const Tensor& tensor, const TestData& data) {
  if (is_float(tensor.dtype)) return data.download(tensor);
  std::vector<std::uint8_t> bytes(elements(tensor) * size_of(tensor.dtype));
  driver::download(bytes.data(), tensor.data, bytes.size(), data.setup().stream);
  return {bytes.begin(), bytes.end()};
}

// Compares one of the epilogue's writable fields. The tolerance is for sums gathered with atomics, in any
// order.
Verdict compare(const Functor::Field& field, const std::vector<float>& expected, const TestData& data) {
  const std::vector<float> actual = values_of(field.tensor, data);
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const bool same = actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]));
    if (!same && !(std::abs(actual[i] - expected[i]) <= 1e-3F * (1 + std::abs(expected[i]))))
      return {
          false, kInfinity,
          fmt::format("the epilogue's {}[{}] is {:.6g}, not {:.6g}", field.name, i, actual[i], expected[i])};
  }
  return {.ok = true};
}

void expect_reference_answer(const GemvProblem& problem, const Fp4GemvArgs& args, TestData& data) {
  const TestSetup& setup = data.setup();
  Fp4GemvArgs exact = args;
  exact.out = data.output(DType::f32, {problem.m, problem.variant.n});
  const driver::Module& module =
      setup.load(kOperation.source_of(kReference, kOperation.problem_of(exact), setup.gpu, {}));
  const Params all = params_of(exact);
  const auto run = [&](const char* entry) {
    Params params = all;
    for_each_run(params, 1, kMaxGridZ, [&](unsigned tokens) {
      const auto rows = static_cast<unsigned>(problem.variant.n);
      if (rows != 0) module.kernel(entry).launch({{rows, 1, tokens}, 32}, setup.stream, &params);
    });
  };
  // A user's function may magnify the last bit of a sum, as a quantiser does, so it gets exact sums.
  if (args.epilogue) module.kernel("fp4_gemv_coarsen").launch({{1024, 1, 1}, 256}, setup.stream, &all);
  run(kReference.kernel.entry);
  if (args.out) {
    // Tensor cores truncate, so along one accumulator the error grows with K, not with its root.
    const float summation = kSummationError * std::max(1.0F, static_cast<float>(problem.variant.k) / 4096);
    const float subnormal = args.out.dtype == DType::f16 ? 0x1p-25F : 0;
    data.expect("out", args.out, exact.out, {unit_roundoff(args.out.dtype), 0, summation + subnormal});
  }

  std::vector<std::function<Verdict()>> checks;
  for (const Functor::Field& field : args.epilogue.fields()) {
    if (field.writable)
      checks.emplace_back([&data, field, expected = values_of(field.tensor, data)] {
        return compare(field, expected, data);
      });
  }
  if (checks.empty()) return;
  const auto clear = [epilogue = args.epilogue, stream = setup.stream] {
    for (const Functor::Field& field : epilogue.fields()) {
      if (field.writable)
        driver::fill(field.tensor.data, 0, elements(field.tensor) * size_of(field.dtype), stream);
    }
  };
  // What depends on the order of the elements, as a list that grows by atomics does, has no one right answer.
  clear();
  run("fp4_gemv_reversed");
  data.before_check(clear);
  for (const auto& each : checks) {
    if (each().ok) data.expect(each);
  }
}

}  // namespace

void make_test_inputs(const GemvProblem& problem, Fp4GemvArgs args, TestData& data) {
  const Variant& v = problem.variant;
  // A power of two, so that exact sums stay exact. Codes have a deviation of about 3.
  const float global_scale = std::exp2(-std::round(std::log2(3 * std::sqrt(static_cast<float>(v.k + 1)))));
  args.epilogue = stand_in(problem.epilogue, data);
  args.constant_weights = problem.constant_weights;
  while (data.wants_set(work_of(problem).bytes)) {
    args.a = data.random(v.dtype, {problem.m, v.k});
    args.packed = data.random(DType::u8, {v.n, v.k / 2});
    args.scales = data.random(DType::e4m3, {v.n, v.k / kBlock});
    if (v.out_dtype) args.out = data.output(*v.out_dtype, {problem.m, v.n});
    args.global_scale = data.floats({global_scale}, {1});
    if (v.bias) args.bias = data.random(*v.bias, {v.n});
    if (v.residual) args.residual = data.random(*v.residual, {problem.m, v.n});
    if (data.copies() == 0) expect_reference_answer(problem, args, data);
    data.add_set(args);
  }
}

}  // namespace hotforge::gemv
