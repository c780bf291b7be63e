"""DeepSeek's indexer: hotforge's two calls in place of DeepGEMM's, which keeps its other kernels."""

from typing import Any

from vllm import envs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import get_model_cls
from vllm.utils import deep_gemm as stock
from vllm.v1.attention.backends.mla import indexer as backend

from hotforge.compat import deep_gemm
from hotforge.engines.indexer import indexer_cases, is_timed, stand_in
from hotforge.engines.takeover import Kind, Takeover, first_obstacle
from hotforge.engines.vllm.limits import limits_of


def is_indexer(layer: Any) -> bool:
    return isinstance(layer, AttentionLayerBase) and issubclass(
        layer.get_attn_backend(), backend.DeepseekV32IndexerBackend
    )


def _obstacle(heads: int, depth: int) -> str:
    """Why no indexer is taken, or an empty string."""
    stock._lazy_init()
    reasons = {
        "an indexer for which vLLM found no DeepGEMM, whose calls hotforge replaces": (
            stock._fp8_fp4_mqa_logits_impl is None or stock._fp8_fp4_paged_mqa_logits_impl is None
        ),
        # The batch's sizes choose the setting `tokens`, and that decides in which order the heads are summed.
        "an indexer under VLLM_BATCH_INVARIANT, as the batch can change how hotforge rounds": (
            envs.VLLM_BATCH_INVARIANT
        ),
        f"an indexer of {heads} heads of depth {depth}, not timed against DeepGEMM's": (
            not is_timed(heads, depth)
        ),
    }
    return first_obstacle(reasons)


def _can_drop_schedule(config: Any) -> bool:
    # Later releases also ask has_deep_gemm how to lay out drafts. Other models may call DeepGEMM themselves.
    return (
        not hasattr(backend, "native_next_n_supported")
        and get_model_cls(config.model_config).__module__ == "vllm.model_executor.models.deepseek_v2"
    )


def _drop_schedule(kind: Kind) -> None:
    """vLLM makes DeepGEMM's schedule at every step, outside the graph. Only a declined call needs one."""
    paged = stock._fp8_fp4_paged_mqa_logits_impl

    def with_own_schedule(
        q: Any, cache: Any, weights: Any, lengths: Any, table: Any, schedule: Any, *rest: Any, **keywords: Any
    ) -> Any:
        if kind.ready:
            schedule = stock.get_paged_mqa_logits_metadata(lengths, cache.shape[1], len(schedule) - 1)
        return paged(q, cache, weights, lengths, table, schedule, *rest, **keywords)

    stock._fp8_fp4_paged_mqa_logits_impl = with_own_schedule
    backend.has_deep_gemm = lambda: not kind.ready


def offer(takeover: Takeover, config: Any) -> None:
    layers = config.compilation_config.static_forward_context
    names = [name for name, layer in layers.items() if is_indexer(layer) and not takeover.knows(name)]
    model = config.model_config.hf_text_config
    heads, depth = getattr(model, "index_n_heads", 0), getattr(model, "index_head_dim", 0)
    if not names:
        return
    if obstacle := _obstacle(heads, depth):
        for name in names:
            takeover.leave(name, obstacle)
        return

    cases = indexer_cases(heads, depth, limits_of(config), backend.get_max_prefill_buffer_size(config))
    for name in names:
        kind = takeover.offer(name, f"the indexer, {heads} heads of depth {depth}", cases)
    if _can_drop_schedule(config):
        _drop_schedule(kind)
    for function in (deep_gemm.fp8_fp4_mqa_logits, deep_gemm.fp8_fp4_paged_mqa_logits):
        name = f"_{function.__name__}_impl"
        setattr(stock, name, stand_in(function, getattr(stock, name), takeover, kind, (heads, depth)))
