"""DeepSeek's indexer: hotforge's two calls in place of DeepGEMM's, which keeps its other kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils import deep_gemm as stock
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend, get_max_prefill_buffer_size

from hotforge.compat import deep_gemm
from hotforge.engines.cases import batch_cases
from hotforge.engines.takeover import REFUSALS, Kind, Takeover
from hotforge.engines.vllm.limits import limits_of

_PAGE = 64


def is_indexer(layer: Any) -> bool:
    return isinstance(layer, AttentionLayerBase) and issubclass(
        layer.get_attn_backend(), DeepseekV32IndexerBackend
    )


def offer(takeover: Takeover, config: Any) -> None:
    layers = config.compilation_config.static_forward_context
    names = [name for name, layer in layers.items() if is_indexer(layer) and not takeover.knows(name)]
    model = config.model_config.hf_text_config
    heads, depth = getattr(model, "index_n_heads", None), getattr(model, "index_head_dim", None)
    if not names:
        return
    stock._lazy_init()
    if heads not in (32, 64) or depth != 128 or stock._fp8_fp4_mqa_logits_impl is None:
        for name in names:
            takeover.leave(
                name, f"an indexer of {heads} heads of depth {depth}, not timed against DeepGEMM's"
            )
        return

    limits = limits_of(config)
    variant = {"op": "fp8_index", "heads": heads, "depth": depth, "mask": "range"}
    # A prompt's call joins the keys of several sequences, and a draft token may become a sequence of its own.
    joined = dataclasses.replace(limits, sequences=1, keys=get_max_prefill_buffer_size(config))
    flat = dataclasses.replace(limits, sequences=limits.sequences * limits.step)
    cases = batch_cases("index/prefill", variant, joined, decodes=False, prompts=True)
    cases += batch_cases(
        "index/decode", variant | {"layout": "paged", "page": _PAGE}, flat, decodes=True, prompts=False
    )
    for name in names:
        kind = takeover.offer(name, f"the indexer, {heads} heads of depth {depth}", cases)
    for function in (deep_gemm.fp8_fp4_mqa_logits, deep_gemm.fp8_fp4_paged_mqa_logits):
        _replace(function, takeover, kind, (heads, depth))


def _replace(function: Callable[..., Any], takeover: Takeover, kind: Kind, shape: tuple[int, int]) -> None:
    name = f"_{function.__name__}_impl"
    original = getattr(stock, name)

    @functools.wraps(original)
    def call(q: tuple[torch.Tensor, Any], keys: Any, *arguments: Any, **keywords: Any) -> Any:
        page = keys.shape[1] if isinstance(keys, torch.Tensor) else _PAGE
        if kind.ready and (q[0].shape[-2:] != shape or page != _PAGE):
            takeover.decline(f"an indexer call with queries {list(q[0].shape)} and pages of {page}")
        elif kind.ready:
            try:
                return function(q, keys, *arguments, **keywords)
            except REFUSALS as error:
                takeover.decline(error)
        return original(q, keys, *arguments, **keywords)

    setattr(stock, name, call)
