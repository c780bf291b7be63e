// Checks a call's arguments, and turns them into a problem or into kernel parameters.
#include "base/error.h"
#include "base/overlap.h"
#include "base/tensor.h"
#include "templates/fp4_gemv/problem.h"

namespace hotforge::gemv {
namespace {

static_assert(kFunctorWords == Functor::kMaxFields);

std::optional<DType> dtype_of(const Tensor& tensor) {
  return tensor ? std::optional(tensor.dtype) : std::nullopt;
}

// A dimension of size 1 has stride 0, which is what broadcasts a single global scale.
Matrix matrix_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {static_cast<u8*>(tensor.data), tensor.shape[0] > 1 ? tensor.strides[0] * size_of(tensor.dtype) : 0};
}

bool as_aligned_as_contiguous(const Tensor& tensor) {
  return rows_aligned(tensor, natural_alignment(static_cast<int>(tensor.shape[1]) * size_of(tensor.dtype)));
}

void expect_matrix(std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                   std::int64_t rows, std::int64_t columns, std::string_view meaning) {
  expect(name, tensor, dtypes, {rows, columns}, meaning);
  expect_rows(name, tensor);
}

void check_output(const Fp4GemvArgs& args, std::int64_t m, std::int64_t n) {
  if (!args.out && args.epilogue) return;
  expect_matrix("out", args.out, kFloats, m, n, "[M, N]");
  expect_distinct("out", args.out);
}

// An epilogue's tensors are left out: only its code knows which of their elements it touches.
void check_overlap(const Fp4GemvArgs& args) {
  const Written out("out", args.out);
  out.expect_apart("a", args.a);
  out.expect_apart("packed", args.packed);
  out.expect_apart("scales", args.scales);
  out.expect_apart("global_scale", args.global_scale);
  out.expect_apart("bias", args.bias);
  out.expect_apart_or_same("residual", args.residual);
}

}  // namespace

Variant check_call(const Fp4GemvArgs& args) {
  expect_matrix("a", args.a, {DType::bf16, DType::f16}, kAnySize, kAnySize, "[M, K]");
  const std::int64_t m = args.a.shape[0];
  const std::int64_t k = args.a.shape[1];
  if (k % kBlock != 0) {
    refuse("a is {}, so K is {}; NVFP4 needs a multiple of 16, as so many weights share a scale",
           hotforge::describe(args.a), k);
  }
  expect_matrix("packed", args.packed, {DType::u8}, kAnySize, k / 2, "[N, K/2]");
  const std::int64_t n = args.packed.shape[0];
  if (m > kMaxM || n > kMaxN || k > kMaxK)
    refuse("M, N and K are {}, {} and {}; the limits are {}, {} and {}", m, n, k, kMaxM, kMaxN, kMaxK);
  expect_matrix("scales", args.scales, {DType::e4m3, DType::u8}, n, k / kBlock, "[N, K/16]");
  check_output(args, m, n);
  if (args.global_scale) {
    expect("global_scale", args.global_scale, {DType::f32}, {args.global_scale.shape[0] == 1 ? 1 : n},
           "[1] or [N]");
  }
  if (args.bias) expect("bias", args.bias, kFloats, {n}, "[N]");
  if (args.residual) expect_matrix("residual", args.residual, kFloats, m, n, "[M, N]");
  return {.dtype = args.a.dtype,
          .out_dtype = dtype_of(args.out),
          .n = static_cast<int>(n),
          .k = static_cast<int>(k),
          .aligned = as_aligned_as_contiguous(args.a) && as_aligned_as_contiguous(args.packed) &&
                     as_aligned_as_contiguous(args.scales),
          .bias = dtype_of(args.bias),
          .silu = args.silu,
          .residual = dtype_of(args.residual),
          .epilogue = args.epilogue.digest()};
}

Params params_for(const Fp4GemvArgs& args, const Variant& planned) {
  Variant given = check_call(args);
  // A kernel for unaligned rows takes aligned ones too.
  given.aligned &= planned.aligned;
  if (given != planned) {
    refuse("the call is \"{}\" but the plan is for \"{}\"; prepare another plan", describe(given),
           describe(planned));
  }
  check_overlap(args);
  Params params{.a = matrix_of(args.a),
                .packed = matrix_of(args.packed),
                .scales = matrix_of(args.scales),
                .out = matrix_of(args.out),
                .global_scale = matrix_of(args.global_scale),
                .bias = matrix_of(args.bias),
                .residual = matrix_of(args.residual),
                .multiplier = args.multiplier,
                .end_token = planned.n == 0 ? 0 : static_cast<int>(args.a.shape[0]),
                .constant_weights = args.constant_weights};
  u64* word = params.functor;
  for (const Functor::Field& field : args.epilogue.fields()) *word++ = field.bits;
  return params;
}

}  // namespace hotforge::gemv

namespace hotforge {

template <>
Signature Operation<Fp4GemvArgs>::signature(const Fp4GemvArgs& args) {
  const gemv::Variant v = gemv::check_call(args);
  const auto code = [](std::optional<DType> dtype) { return dtype ? std::int64_t(*dtype) : -1; };
  return {code(v.dtype),
          code(v.out_dtype),
          v.n,
          v.k,
          std::int64_t{v.aligned},
          code(v.bias),
          std::int64_t{v.silu},
          code(v.residual),
          static_cast<std::int64_t>(v.epilogue),
          gemv::tokens_for(args.a.shape[0]),
          std::int64_t{args.constant_weights}};
}

template <>
std::shared_ptr<const Problem> Operation<Fp4GemvArgs>::problem(const Fp4GemvArgs& args) {
  return std::make_shared<gemv::GemvProblem>(gemv::check_call(args), static_cast<int>(args.a.shape[0]),
                                             args.epilogue, args.constant_weights);
}

template <>
void Operation<Fp4GemvArgs>::visit_tensors(const Fp4GemvArgs& args, void* state, TensorVisitor visit) {
  const auto present = [&](std::string_view name, const Tensor& tensor) {
    if (tensor) visit(state, name, tensor);
  };
  present("a", args.a);
  present("packed", args.packed);
  present("scales", args.scales);
  present("out", args.out);
  present("global_scale", args.global_scale);
  present("bias", args.bias);
  present("residual", args.residual);
  for (const Functor::Field& field : args.epilogue.fields()) present(field.name, field.tensor);
}

}  // namespace hotforge
