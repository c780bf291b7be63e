// Test data for fp4_gemv, and the check of a kernel against the reference.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/tensor.h"
#include "templates/fp4_gemv/problem.h"
#include "templates/rig/rig.h"

namespace hotforge::gemv {
namespace {

// The results' deviation is about 1, so this is some hundred fp32 roundings.
constexpr float kSummationError = 3e-5F;

bool is_float(DType dtype) { return std::find(kFloats.begin(), kFloats.end(), dtype) != kFloats.end(); }

class GemvExercise final : public Exercise {
 public:
  GemvExercise(const GemvProblem& problem, const ExerciseSetup& setup) : rig_(setup), stream_(setup.stream) {
    const Functor epilogue = stand_in(problem.epilogue());
    const int copies = setup.copies_for(static_cast<std::size_t>(problem.work().bytes));
    for (int i = 0; i < copies; ++i) sets_.push_back(make_set(problem, epilogue));
    run_reference(problem, setup);
  }

  [[nodiscard]] int copies() const override { return static_cast<int>(sets_.size()); }

  void launch(const Launcher& launcher, int copy, std::byte* workspace) const override {
    static_cast<const GemvLauncher&>(launcher).launch(sets_[copy], stream_, workspace);
  }

  [[nodiscard]] Verdict check(const Launcher& launcher, std::byte* workspace) const override {
    const Fp4GemvArgs& args = sets_[0];
    if (args.out) rig_.poison(args.out);
    clear_side_outputs();
    launch(launcher, 0, workspace);
    Verdict verdict{.ok = true};
    if (args.out) {
      const float subnormal = args.out.dtype == DType::f16 ? 0x1p-25F : 0;
      verdict = rig_.compare("out", args.out, expected_,
                             {unit_roundoff(args.out.dtype), 0, kSummationError + subnormal});
    }
    for (const SideOutput& side : side_outputs_) verdict = worse(verdict, compare(side));
    return verdict;
  }

 private:
  /// What the reference left in one of the epilogue's writable fields.
  struct SideOutput {
    Functor::Field field;
    std::vector<float> expected;
  };

  // Floating-point inputs are near 1, which suits a divisor too; the rest are zeros, which suit an index.
  Functor stand_in(const Functor& functor) {
    Functor result = rig_.stand_in(functor);
    for (const Functor::Field& field : functor.fields()) {
      if (!field.tensor || field.writable || !is_float(field.dtype)) continue;
      const auto& shape = field.tensor.shape;
      result.bind(field.name,
                  rig_.random(field.dtype, {shape.begin(), shape.begin() + field.tensor.rank}, 0.1F, 1));
    }
    return result;
  }

  Fp4GemvArgs make_set(const GemvProblem& problem, const Functor& epilogue) {
    const Variant& v = problem.compiled();
    const int m = problem.m();
    // A power of two, so that exact sums stay exact. Codes have a deviation of about 3.
    const float global_scale = std::exp2(-std::round(std::log2(3 * std::sqrt(static_cast<float>(v.k + 1)))));
    return {.a = rig_.random(v.dtype, {m, v.k}),
            .packed = rig_.random(DType::u8, {v.n, v.k / 2}),
            .scales = rig_.random(DType::e4m3, {v.n, v.k / kBlock}),
            .out = v.out_dtype ? rig_.output(*v.out_dtype, {m, v.n}) : Tensor(),
            .global_scale = rig_.floats({global_scale}, {1}),
            .bias = v.bias ? rig_.random(*v.bias, {v.n}) : Tensor(),
            .silu = v.silu,
            .residual = v.residual ? rig_.random(*v.residual, {m, v.n}) : Tensor(),
            .epilogue = epilogue,
            .constant_weights = problem.constant_weights()};
  }

  void run_reference(const GemvProblem& problem, const ExerciseSetup& setup) {
    Fp4GemvArgs args = sets_[0];
    args.out = expected_ = rig_.output(DType::f32, {problem.m(), problem.compiled().n});
    const Variant variant = check_call(args);
    const driver::Module& module = setup.load(write_variant("fp4_gemv_reference", variant, args.epilogue)
                                                  .finish("templates/fp4_gemv/reference_kernel.cuh"));
    Params params = params_for(args, variant);
    // A user's function may magnify the last bit of a sum, as a quantiser does, so it gets exact sums.
    if (args.epilogue) module.kernel("fp4_gemv_coarsen").launch({{1024, 1, 1}, 256}, stream_, &params);
    const auto run = [&, all = params](const char* name) {
      const driver::Kernel kernel = module.kernel(name);
      params = all;
      for_each_run(params, 1, kMaxGridZ, [&](unsigned tokens) {
        kernel.launch({{static_cast<unsigned>(variant.n), 1, tokens}, 32}, stream_, &params);
      });
    };
    run("fp4_gemv_reference");
    for (const Functor::Field& field : args.epilogue.fields()) {
      if (field.writable) side_outputs_.push_back({field, values_of(field.tensor)});
    }
    if (side_outputs_.empty()) return;
    // What depends on the order of the elements, as a list that grows by atomics does, has no one right
    // answer.
    clear_side_outputs();
    run("fp4_gemv_reversed");
    std::erase_if(side_outputs_, [&](const SideOutput& side) { return !compare(side).ok; });
  }

  void clear_side_outputs() const {
    for (const Functor::Field& field : sets_[0].epilogue.fields()) {
      if (field.writable)
        driver::fill(field.tensor.data, 0, elements(field.tensor) * size_of(field.dtype), stream_);
    }
  }

  // A tensor of any other type gives its bytes.
  [[nodiscard]] std::vector<float> values_of(const Tensor& tensor) const {
    if (is_float(tensor.dtype)) return rig_.download(tensor);
    std::vector<std::uint8_t> bytes(elements(tensor) * size_of(tensor.dtype));
    driver::download(bytes.data(), tensor.data, bytes.size(), stream_);
    return {bytes.begin(), bytes.end()};
  }

  // The tolerance is for sums that an epilogue gathers with atomics, whose order varies.
  [[nodiscard]] Verdict compare(const SideOutput& side) const {
    const auto& [field, expected] = side;
    const std::vector<float> actual = values_of(field.tensor);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      const bool same = actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]));
      if (!same && !(std::abs(actual[i] - expected[i]) <= 1e-3F * (1 + std::abs(expected[i])))) {
        return {false, kInfinity,
                fmt::format("the epilogue's {}[{}] is {:.6g}, not {:.6g}", field.name, i, actual[i],
                            expected[i])};
      }
    }
    return {.ok = true};
  }

  Rig rig_;
  Stream stream_;
  std::vector<Fp4GemvArgs> sets_;
  Tensor expected_;
  std::vector<SideOutput> side_outputs_;
};

}  // namespace

std::unique_ptr<Exercise> GemvProblem::exercise(const ExerciseSetup& setup) const {
  return std::make_unique<GemvExercise>(*this, setup);
}

}  // namespace hotforge::gemv
