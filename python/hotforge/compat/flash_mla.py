"""FlashMLA's forward calls for DeepSeek V3 and V3.2, on `latent_attention`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, latent_attention

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


@dataclasses.dataclass
class FlashMLASchedMeta:
    """Callers may set these. They are never read, as hotforge's kernels share out their work as they run."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*hints: object, **named_hints: object) -> tuple[FlashMLASchedMeta, None]:
    """Launches nothing. The result serves calls of any shapes and lengths."""
    return FlashMLASchedMeta(), None


def _shown(value: object) -> str:
    return f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    """FlashMLA's sinks scale the output and stay out of the LSE, unlike hotforge's."""
    out.mul_((lse.mT - sinks).sigmoid().nan_to_num_(0).unsqueeze(-1))


def _check_sinks(sinks: Any, q: Tensor) -> None:
    if sinks is not None and (not isinstance(sinks, Tensor) or sinks.shape != q.shape[-2:-1]):
        raise InvalidArgumentError(
            f"attn_sink is {_shown(sinks)}; pass one value for each of {q.shape[-2]} heads"
        )


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention for q [B, Sq, H, D] over pages [pages, page, 1, D]. Returns out, and lse [B, H, Sq].

    `indices` [B, Sq, k] names rows of the whole pool, in place of `block_table` and `cache_seqlens`, and
    `topk_length` [B] cuts their lists short. With `is_fp8_kvcache`, a row is 656 bytes.
    """
    extras = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
    for name, value in (*extras.items(), ("extra_topk_length", extra_topk_length)):
        if value is not None:
            raise InvalidArgumentError(
                f"{name} is {_shown(value)}, and hotforge does not read DeepSeek V4's second cache; "
                "call FlashMLA"
            )
    if q.ndim != 4:
        raise InvalidArgumentError(f"q is {_shown(q)}; pass [B, Sq, H, D]")
    if is_fp8_kvcache != (k_cache.element_size() == 1):
        raise InvalidArgumentError(
            f"is_fp8_kvcache is {is_fp8_kvcache}, but k_cache is {k_cache.dtype}; pass {not is_fp8_kvcache}"
        )
    _check_sinks(attn_sink, q)
    keys: dict[str, Any]
    if indices is None:
        if topk_length is not None:
            raise InvalidArgumentError("topk_length is given without indices; pass cache_seqlens alone")
        if block_table is None or cache_seqlens is None:
            raise InvalidArgumentError("block_table or cache_seqlens is absent; pass both, or indices")
        keys = {"page_table": block_table, "kv_lengths": cache_seqlens, "causal": causal}
    else:
        if causal:
            raise InvalidArgumentError(
                "causal is True beside indices, which alone say what is seen; pass False"
            )
        if topk_length is not None and topk_length.shape != q.shape[:1]:
            raise InvalidArgumentError(f"topk_length is {_shown(topk_length)}; pass [{len(q)}]")
        counts = None if topk_length is None else topk_length[:, None].expand(q.shape[:2])
        keys = {"indices": indices, "index_counts": counts}
    values, lse = latent_attention(
        q,
        k_cache.view(torch.uint8) if k_cache.dtype == torch.int8 else k_cache,
        q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale,
        out=out,
        v_depth=head_dim_v,
        return_lse=True,
        batch_invariant=enable_batch_invariant,
        **keys,
    )
    if attn_sink is not None:
        _apply_sinks(values, lse, attn_sink)
    return values, lse


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention for q [tokens, H, D] over the rows of kv [rows, 1, D] that indices [tokens, 1, k] names.

    Returns out, and the top score and the LSE, each [tokens, H]. `topk_length` [tokens] cuts the lists short.
    """
    if q.ndim != 3:
        raise InvalidArgumentError(f"q is {_shown(q)}; pass [tokens, H, D]")
    if kv.ndim != 3 or kv.shape[1] != 1:
        raise InvalidArgumentError(f"kv is {_shown(kv)}; pass [rows, 1, D], as all heads share their keys")
    _check_sinks(attn_sink, q)
    # As a batch of single tokens, the statistics come out in FlashMLA's order.
    values, lse, top = latent_attention(
        q[:, None],
        kv,
        sm_scale,
        out=None if out is None else out[:, None],
        v_depth=d_v,
        indices=indices,
        index_counts=None if topk_length is None else topk_length[:, None],
        return_lse=True,
        return_max_scores=True,
    )
    if attn_sink is not None:
        _apply_sinks(values, lse, attn_sink)
    return values[:, 0] if out is None else out, top[..., 0], lse[..., 0]
