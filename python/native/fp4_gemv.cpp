#include "hotforge/fp4_gemv.h"

#include <fmt/core.h>

#include "errors.h"
#include "masks.h"
#include "operation.h"

namespace hotforge::python {
namespace {

// The result's shape is derived from these tensors before the library sees them.
Tensor read_matrix(Call& call, std::string_view name, std::string_view meaning) {
  const Tensor matrix = call.tensor(name);
  if (matrix.rank != 2) refuse(fmt::format("{} has {} dimensions; pass {}", name, matrix.rank, meaning));
  return matrix;
}

struct Fp4Gemv {
  using Args = Fp4GemvArgs;
  static constexpr std::array<std::string_view, 3> kRequired{"a", "packed", "scales"};

  static nb::object read(Call& call, Args& args) {
    args.a = read_matrix(call, "a", "[M, K], as a.reshape(-1, K) gives");
    args.packed = read_matrix(call, "packed", "[N, K/2]");
    args.scales = call.tensor("scales");
    if (const nb::handle scale = call.object("global_scale"); scale && !nb::hasattr(scale, "__dlpack__")) {
      args.multiplier = static_cast<float>(convert<double>("global_scale", scale, "a tensor or a number"));
    } else {
      args.global_scale = call.tensor("global_scale");
    }
    args.bias = call.tensor("bias");
    args.silu = call.flag("silu");
    args.residual = call.tensor("residual");
    if (const nb::handle epilogue = call.object("epilogue")) {
      if (!nb::isinstance<HeldFunctor>(epilogue)) refuse_type("epilogue", epilogue, "a hotforge.Functor");
      args.epilogue = current_functor(call, epilogue);
    }
    args.constant_weights = call.flag("constant_weights");

    const nb::handle dtype = call.object("out_dtype");
    const nb::handle out = call.object("out");
    if (dtype && out) refuse("out and out_dtype are both given; drop out_dtype");
    if (out.is(Py_False)) return nb::none();
    const std::array shape{args.a.shape[0], args.packed.shape[0]};
    return call.output("out", args.out, shape, dtype ? dtype : Py_None);
  }
};

}  // namespace

void bind_fp4_gemv(nb::module_& module) {
  bind_call<Fp4Gemv>(module, "fp4_gemv", fp4_gemv,
                     "a [M, K] times NVFP4 weights: packed, uint8 [N, K/2], and scales, e4m3 [N, K/16].\n\n"
                     "Keywords: global_scale; bias, silu, residual, epilogue; constant_weights;\n"
                     "out, out_dtype; stream, config, runtime, workspace.");
  bind_plan<Fp4Gemv>(module, "prepare_fp4_gemv", "Fp4GemvPlan");
}

}  // namespace hotforge::python
