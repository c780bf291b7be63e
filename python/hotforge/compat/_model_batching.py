"""Attention for transformers' continuous batching, which calls it `paged|NAME`."""

import sys
from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError
from hotforge.compat._model_check import refuse_unsupported
from hotforge.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

_names: set[str] = set()


def _decode(q: Tensor, k: Tensor, v: Tensor, cache: Any, layer: int, table: Tensor, **options: Any) -> Tensor:
    """One token of each sequence, [B, 1, heads, D], against the cache's own pages."""
    group, index = cache.layer_index_to_group_indices[layer]
    k_pages = cache.key_cache[index].unflatten(0, (-1, cache.block_size))
    v_pages = cache.value_cache[index].unflatten(0, (-1, cache.block_size))
    return flash_attn_with_kvcache(q, k_pages, v_pages, k, v, page_table=table[group], **options)[:, 0]


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cache: Any = None,
    **batch: Any,
) -> tuple[Tensor, None]:
    """Takes a batch's tokens as [1, H, total, D], and returns [1, total, H, Dv] and no weights."""
    if cache is None:
        raise InvalidArgumentError(
            "cache is absent: this is not continuous batching, or the model's layers do not pass it on; "
            'drop "paged|" from attn_implementation, and call generate()'
        )
    batch["attention_mask"] = attention_mask
    refuse_unsupported(dropout, batch, "attention_mask", "position_bias", "indices")
    # The cache has dropped keys by its own window, so that one counts. It is 1 for none.
    layer = module.layer_idx
    window = cache.sliding_windows[layer]
    offsets, max_keys = batch["cu_seq_lens_k"], batch["max_seqlen_k"]
    if isinstance(offsets, dict):
        kind = "sliding_attention" if window > 1 else "full_attention"
        offsets, max_keys = offsets[kind], max_keys[kind]
    options: dict[str, Any] = {
        "causal": True,
        "window_size": (window - 1, 0) if window > 1 else None,
        "softmax_scale": scaling,
        "softcap": softcap,
        "sinks": s_aux if s_aux is None or s_aux.dtype == query.dtype else s_aux.float(),
    }
    # The cache gives values the depth of keys.
    depth = value.shape[3]
    if depth < key.shape[3]:
        value = torch.nn.functional.pad(value, (0, key.shape[3] - depth))

    if (table := batch.get("block_table")) is None:
        k, v = cache.update(key, value, layer, batch["read_index"], batch["write_index"])
        bounds = batch["cu_seq_lens_q"], offsets, batch["max_seqlen_q"], max_keys
        out = flash_attn_varlen_func(query[0].transpose(0, 1), k, v, *bounds, **options)
    else:
        # The offsets count the new key. A padding sequence has none, and its length of -1 writes nothing.
        q, k, v = [each.permute(2, 0, 1, 3) for each in (query, key, value)]
        out = _decode(q, k, v, cache, layer, table, cache_seqlens=offsets.diff() - 1, **options)
    return out[None, ..., :depth].contiguous(), None


def _count_as_flash(module: Any) -> None:
    asks = module.is_flash_attention_requested

    def is_flash(config: Any = None, requested_attention_implementation: Any = None, **others: Any) -> Any:
        name = requested_attention_implementation if config is None else config._attn_implementation
        return name in _names or asks(config, requested_attention_implementation, **others)

    module.is_flash_attention_requested = is_flash


def _keep_block_tables(module: Any) -> None:
    """The library's check would go on to import FlashAttention."""
    checks = module.ensure_decode_fast_path_is_available

    def check(config: Any, *others: Any, **keywords: Any) -> None:
        if config._attn_implementation not in _names:
            checks(config, *others, **keywords)

    module.ensure_decode_fast_path_is_available = check


def _wait_after(buffers: Any, method: str) -> None:
    """Graphs turn on asynchronous batching, whose streams do not wait for its buffers to be cleared."""
    clears = getattr(buffers, method)

    def clear(self: Any, *arguments: Any, **keywords: Any) -> None:
        clears(self, *arguments, **keywords)
        torch.cuda.current_stream(self.compute_stream.device).synchronize()

    setattr(buffers, method, clear)


def batch_as_flash_attention_does(*names: str) -> None:
    """Continuous batching goes by "flash" in a name, so its modules' checks are wrapped.

    Otherwise it would swap in any FlashAttention that is installed, reserve memory for masks, and use neither
    block tables nor CUDA graphs. Models still see the real name.
    """
    if not _names:
        for path, module in list(sys.modules.items()):
            if path.startswith("transformers.generation.continuous_batching."):
                if hasattr(module, "is_flash_attention_requested"):
                    _count_as_flash(module)
                if hasattr(module, "ensure_decode_fast_path_is_available"):
                    _keep_block_tables(module)
                if path.endswith(".input_outputs"):
                    _wait_after(module.ContinuousBatchingAsyncIOs, "__init__")
                    _wait_after(module.ContinuousBatchingAsyncIOs, "reset")
    _names.update(names)
