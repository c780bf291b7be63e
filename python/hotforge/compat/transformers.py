"""An attention implementation for Hugging Face transformers: `attn_implementation="hotforge"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from hotforge import InvalidArgumentError, flash_attention
from hotforge.compat._model_batching import batch_as_flash_attention_does, paged_attention
from hotforge.compat._model_check import check_models_on_load, refuse_unsupported
from hotforge.compat._model_mask import LazyMask, make_mask

__all__ = ["register"]


def _chosen(indices: Tensor, keys: int) -> Tensor:
    """The boolean [B, 1, Sq, Sk] mask of a sparse model's choice of keys, [B, Sq, count]."""
    hidden = indices.new_zeros((*indices.shape[:2], keys), dtype=torch.bool)
    return hidden.scatter(2, indices.long(), True)[:, None]


def _same_sequence(query: Tensor, key: Tensor, causal: bool, others: dict[str, Any]) -> Tensor:
    """The boolean [B, 1, Sq, Sk] mask of sequences that are packed by offsets, as for FlashAttention."""
    if others.get("cu_seq_lens_k") is None or (causal and query.shape[2] != key.shape[2]):
        raise InvalidArgumentError(
            f"cu_seq_lens_q is given for {query.shape[2]} queries and {key.shape[2]} keys; "
            "pass cu_seq_lens_k too, and no earlier keys"
        )

    def sequences(tensor: Tensor, offsets: Tensor) -> Tensor:
        tokens = torch.arange(tensor.shape[0] * tensor.shape[2], device=tensor.device)
        return torch.bucketize(tokens, offsets.to(tokens), right=True).view(tensor.shape[0], 1, -1)

    rows, columns = sequences(query, others["cu_seq_lens_q"]), sequences(key, others["cu_seq_lens_k"])
    return rows[..., None] == columns[..., None, :]


def _joined(a: Tensor | None, b: Tensor) -> Tensor:
    """Two masks as one. Each shows keys if it is boolean, and is added to the scores if not."""
    if a is None:
        return b
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -torch.inf)
    return torch.where(b, a, torch.finfo(a.dtype).min) if b.dtype == torch.bool else a + b


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] tensors, and returns [B, Sq, H, Dv] and no weights."""
    refuse_unsupported(dropout, others)
    # As in eager attention, a mask says everything. A layer's own flag and window may disagree with it.
    mask, causal, window, keys = attention_mask, False, None, key.shape[2]
    if mask is None:
        causal = bool(is_causal)
        window = (sliding_window - 1, sliding_window - 1) if sliding_window else None
    elif (
        isinstance(mask, LazyMask)
        and mask.pattern.values is None
        and mask.shape[2:] == (query.shape[2], keys)
    ):
        pattern = mask.pattern
        mask, causal = pattern.padding, pattern.causal
        window = (pattern.window - 1, 0) if pattern.window else None
    else:
        mask = mask[(None,) * (4 - mask.ndim)][..., :keys]
    # The queries of padding tokens may see no key.
    some_blind = mask is not None and query.shape[2] > 1 and (causal or mask.shape[2] > 1)
    if position_bias is not None:
        mask = _joined(mask, position_bias)
    if indices is not None:
        mask = _joined(mask, _chosen(indices, keys))
    if others.get("cu_seq_lens_q") is not None:
        mask = _joined(mask, _same_sequence(query, key, causal, others))

    # Under autocast, norms and rotations leave some of the three in fp32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    q, k, v = [each.to(dtype).transpose(1, 2) for each in (query, key, value)]
    q, k, v = [each if each.stride(3) == 1 else each.contiguous() for each in (q, k, v)]
    sinks = s_aux if s_aux is None or s_aux.dtype == dtype else s_aux.float()
    options: dict[str, Any] = {"causal": causal, "window": window, "scale": scaling, "softcap": softcap}
    if not some_blind:
        return flash_attention(q, k, v, mask=mask, sinks=sinks, **options), None
    # Eager attention gives those the mean of all values, and a recurrent layer carries it into real tokens.
    out, lse = flash_attention(q, k, v, mask=mask, sinks=sinks, return_lse=True, **options)
    mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
    return torch.where(lse.isneginf().mT.contiguous()[..., None], mean, out), None


def register(name: str = "hotforge") -> None:
    """Makes `attn_implementation=name` work, in `generate_batch` too.

    A model that it cannot serve is refused as it loads.
    """
    paged = f"paged|{name}"
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, make_mask)
    AttentionInterface.register(paged, paged_attention)
    check_models_on_load(name, paged)
    batch_as_flash_attention_does(name, paged)
