"""NVFP4 linear layers, where vLLM would run Marlin. The weights stay as the checkpoint has them."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.kernels.linear import MarlinNvFp4LinearKernel, NvFp4LinearKernel

from hotforge import fp4_gemv
from hotforge.engines.cases import DTYPES, linear_cases
from hotforge.engines.takeover import Takeover
from hotforge.engines.vllm.limits import limits_of

_stock_process = MarlinNvFp4LinearKernel.process_weights_after_loading
_stock_apply = MarlinNvFp4LinearKernel.apply_weights
_takeover: Takeover


def kernel_of(layer: Any) -> Any:
    """A linear layer's NVFP4 kernel, or None."""
    holders = (getattr(layer, name, None) for name in ("quant_method", "scheme"))
    kernels = (getattr(each, "kernel", None) for each in holders)
    return next((each for each in kernels if isinstance(each, NvFp4LinearKernel)), None)


def name_of(layer: Any) -> str:
    """Not every linear layer knows its own name."""
    return f"nvfp4 {id(layer)}"


def register(takeover: Takeover, config: Any) -> None:
    """vLLM names Marlin's class outright for weight-only layers, so no registered kernel could outrank it."""
    global _takeover
    _takeover = takeover

    def process_weights_after_loading(kernel: Any, layer: Any) -> None:
        # Once the weights are repacked, or left as they are, only one of the two kernels can read them.
        layer.runs_on_hotforge = _take(takeover, config, layer)
        if not layer.runs_on_hotforge:
            _stock_process(kernel, layer)

    MarlinNvFp4LinearKernel.process_weights_after_loading = process_weights_after_loading
    MarlinNvFp4LinearKernel.apply_weights = _apply_weights


def _take(takeover: Takeover, config: Any, layer: Any) -> bool:
    n, k = layer.output_size_per_partition, layer.input_size_per_partition
    if envs.VLLM_BATCH_INVARIANT:
        takeover.leave(name_of(layer), "NVFP4 under VLLM_BATCH_INVARIANT, as its sums depend on the rows")
        return False
    if layer.weight.shape != (n, k // 2) or layer.weight_scale.shape != (n, k // 16):
        takeover.leave(name_of(layer), "NVFP4 weights that are padded or swizzled")
        return False
    if layer.params_dtype not in DTYPES or not isinstance(config.additional_config, dict):
        takeover.leave(
            name_of(layer), f"NVFP4 with {layer.params_dtype}, or an additional_config that is no dict"
        )
        return False
    variant = {
        "op": "fp4_gemv",
        "dtype": DTYPES[layer.params_dtype],
        "n": n,
        "k": k,
        "constant_weights": True,
    }
    tokens = limits_of(config).tokens
    cases = linear_cases(f"gemv/{n}x{k}", variant, tokens)
    # A layer may hand its bias to the kernel, or keep it for later.
    if getattr(layer, "bias", None) is not None:
        cases += linear_cases(f"gemv/{n}x{k}-bias", variant | {"bias": DTYPES[layer.bias.dtype]}, tokens)
    kind = takeover.offer(name_of(layer), f"NVFP4 linear, {n} x {k}", cases)
    takeover.load()
    if not kind.ready:
        return False
    # vLLM keys its compiled graphs by its config, and Marlin's graph would misread these weights.
    config.additional_config[f"hotforge {kind.description}"] = True
    for name in ("weight", "weight_scale", "weight_global_scale"):
        setattr(layer, name, torch.nn.Parameter(getattr(layer, name).data.contiguous(), requires_grad=False))
    return True


def _multiply(x: Tensor, packed: Tensor, scales: Tensor, global_scale: Tensor, bias: Tensor | None) -> Tensor:
    if x.stride(1) != 1 or x.stride(0) % 8 or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    workspace = _takeover.stream_workspace()
    out: Tensor = fp4_gemv(
        x, packed, scales, global_scale, bias=bias, constant_weights=True, workspace=workspace
    )
    return out


# An operator of its own, so that a compiled graph chooses the workspace as it runs.
_library = torch.library.Library("hotforge", "FRAGMENT")
_library.define(
    "vllm_nvfp4(Tensor x, Tensor packed, Tensor scales, Tensor global_scale, Tensor? bias) -> Tensor"
)
_library.impl("vllm_nvfp4", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake(
    "hotforge::vllm_nvfp4", lambda x, packed, *_: x.new_empty(x.shape[0], packed.shape[0]), lib=_library
)


def _apply_weights(kernel: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    if not getattr(layer, "runs_on_hotforge", False):
        return _stock_apply(kernel, layer, x, bias)
    multiply = torch.ops.hotforge.vllm_nvfp4 if torch.compiler.is_compiling() else _multiply
    out = multiply(
        x.reshape(-1, x.shape[-1]), layer.weight, layer.weight_scale, layer.weight_global_scale, bias
    )
    return out.view(*x.shape[:-1], out.shape[1])
