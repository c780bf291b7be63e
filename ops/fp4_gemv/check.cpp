// Checks a call's arguments, and turns them into kernel parameters.
#include "base/tensor.h"
#include "ops/fp4_gemv/operation.h"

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

bool is_aligned(const Tensor& tensor) {
  return rows_aligned(tensor, natural_alignment(static_cast<int>(tensor.shape[1]) * size_of(tensor.dtype)));
}

void expect_matrix(std::string_view name, const Tensor& tensor, std::initializer_list<DType> dtypes,
                   std::int64_t rows, std::int64_t columns, std::string_view meaning) {
  expect(name, tensor, dtypes, {rows, columns}, meaning);
  expect_rows(name, tensor);
}

}  // namespace

Call check(const Fp4GemvArgs& args) {
  expect_matrix("a", args.a, {DType::bf16, DType::f16}, kAnySize, kAnySize, "[M, K]");
  const std::int64_t m = args.a.shape[0];
  const std::int64_t k = args.a.shape[1];
  if (k % kBlock != 0) {
    refuse("a is {}, so K is {}; NVFP4 needs a multiple of 16, as so many weights share a scale",
           describe(args.a), k);
  }
  expect_matrix("packed", args.packed, {DType::u8}, kAnySize, k / 2, "[N, K/2]");
  const std::int64_t n = args.packed.shape[0];
  if (m > kMaxM || n > kMaxN || k > kMaxK)
    refuse("M, N and K are {}, {} and {}; the limits are {}, {} and {}", m, n, k, kMaxM, kMaxN, kMaxK);
  expect_matrix("scales", args.scales, {DType::e4m3, DType::u8}, n, k / kBlock, "[N, K/16]");
  if (args.out || !args.epilogue) expect_matrix("out", args.out, kFloats, m, n, "[M, N]");
  if (args.global_scale) {
    expect("global_scale", args.global_scale, {DType::f32}, {args.global_scale.shape[0] == 1 ? 1 : n},
           "[1] or [N]");
  }
  if (args.bias) expect("bias", args.bias, kFloats, {n}, "[N]");
  if (args.residual) expect_matrix("residual", args.residual, kFloats, m, n, "[M, N]");
  return {
      .args = args,
      .variant = {.dtype = args.a.dtype,
                  .out_dtype = dtype_of(args.out),
                  .n = static_cast<int>(n),
                  .k = static_cast<int>(k),
                  .unaligned = !(is_aligned(args.a) && is_aligned(args.packed) && is_aligned(args.scales)),
                  .bias = dtype_of(args.bias),
                  .residual = dtype_of(args.residual),
                  .epilogue = args.epilogue.digest(),
                  .tokens = tokens_for(m)},
      .sizes = sizes_for(m, args.constant_weights),
      .empty = m == 0 || n == 0};
}

Params params_of(const Fp4GemvArgs& args) {
  Params params{.a = matrix_of(args.a),
                .packed = matrix_of(args.packed),
                .scales = matrix_of(args.scales),
                .out = matrix_of(args.out),
                .global_scale = matrix_of(args.global_scale),
                .bias = matrix_of(args.bias),
                .residual = matrix_of(args.residual),
                .multiplier = args.multiplier,
                .end_token = static_cast<int>(args.a.shape[0]),
                .constant_weights = args.constant_weights};
  u64* word = params.functor;
  for (const Functor::Field& field : args.epilogue.fields()) *word++ = field.bits;
  return params;
}

}  // namespace hotforge::gemv
