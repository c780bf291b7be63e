"""FlashAttention-3's forward interface, with the keywords that vLLM and SGLang add to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError
from hotforge.compat._flash_latent import attend_latent
from hotforge.compat._flash_launch import append_and_attend, attend
from hotforge.compat._flash_options import (
    E4M3,
    add_further,
    causal_where,
    descale,
    narrowed,
    one_of,
    refuse,
    table_rows,
    translate,
)
from hotforge.compat._flash_setup import (
    FA2_AVAILABLE,
    FA3_AVAILABLE,
    _is_fa3_supported,
    compile_flash_attn_varlen_func_from_specs,
    fa_version_unsupported_reason,
    get_scheduler_metadata,
    is_fa_version_supported,
)

__all__ = [
    "FA2_AVAILABLE",
    "FA3_AVAILABLE",
    "_is_fa3_supported",
    "compile_flash_attn_varlen_func_from_specs",
    "fa_version_unsupported_reason",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int | None] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    fa_version: int | None = None,
    **further: Any,
) -> Any:
    """Attention for q [B, Sq, H, D] and k, v [B, Sk, Hkv, D]. Returns out, or (out, lse [B, H, Sq])."""
    if dropout_p:
        refuse(dropout_p=dropout_p)
    options = {
        "scale": softmax_scale,
        "causal": causal,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": one_of("s_aux", s_aux, "sinks", sinks),
        "out": out,
        "return_lse": return_attn_probs or return_softmax_lse,
    }
    if further:
        add_further(further, options)
    q = translate(q, k, (q_descale, k_descale, v_descale), window_size, attention_chunk, num_splits, options)
    return attend(q, k, v, options) if qv is None else attend_latent("qv", qv, q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int | None] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    q_v: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    dynamic_causal: Tensor | None = None,
    output_scale: Tensor | None = None,
    mask_mod: object = None,
    aux_tensors: object = None,
    only_qv: bool = False,
    fa_version: int | None = None,
    ver: int | None = None,
    **further: Any,
) -> Any:
    """Attention for ragged q [total, H, D]. Returns out, or (out, lse [H, total]).

    k and v are ragged with `cu_seqlens_k`, or pages [pages, page, Hkv, D] with `block_table` and `seqused_k`.
    `dynamic_causal` [B] replaces `causal` with a flag for each sequence. With `output_scale`, out is e4m3.
    """
    if mask_mod is not None or dropout_p or cp_world_size != 1:
        refuse(mask_mod=mask_mod, dropout_p=dropout_p or None, cp_world_size=cp_world_size)
    table = one_of("block_table", block_table, "page_table", page_table)
    if table is not None and cu_seqlens_k is not None:
        # FlashAttention-2 gives a paged cache's lengths this way.
        seqused_k, cu_seqlens_k = cu_seqlens_k.diff() if seqused_k is None else seqused_k, None
    options = {
        "q_offsets": cu_seqlens_q,
        "kv_offsets": cu_seqlens_k,
        "q_lengths": seqused_q,
        "kv_lengths": seqused_k,
        "page_table": table,
        "max_queries": max_seqlen_q,
        "max_keys": max_seqlen_k,
        "scale": softmax_scale,
        "causal": causal,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": one_of("s_aux", s_aux, "sinks", sinks),
        "out": out,
        "return_lse": return_attn_probs or return_softmax_lse,
    }
    if further:
        add_further(further, options)
    if dynamic_causal is not None:
        batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        options |= {"causal": False, "mask": causal_where(dynamic_causal, batch)}
    descales = (q_descale, k_descale, v_descale)
    if qv is not None or q_v is not None or only_qv:
        refuse(output_scale=output_scale)
        translate(q, v, descales, window_size, attention_chunk, num_splits, options)
        name, latent = "qv" if q_v is None else "q_v", one_of("qv", qv, "q_v", q_v)
        return attend_latent(name, latent, None if only_qv else q, k, v, options)
    q = translate(q, k, descales, window_size, attention_chunk, num_splits, options)
    if output_scale is not None:
        return narrowed(attend(q, k, v, options | {"out": None}), output_scale, out)
    return attend(q, k, v, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    only_qv: bool = False,
    max_seqlen_k: int | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    fa_version: int | None = None,
    ver: int | None = None,
    **further: Any,
) -> Any:
    """Attention over a cache, after `k` and `v`, if given, are written into it at `cache_seqlens`.

    The cache is [B, max_len, Hkv, D]; [slots, max_len, Hkv, D] with `cache_batch_idx`; or
    [pages, page, Hkv, D] with `page_table`. `rotary_cos` and `rotary_sin` rotate `k` and a copy of `q`.
    Returns out, or (out, lse).
    """
    if qv is not None:
        if k is not None or v is not None:
            raise InvalidArgumentError("k or v is given beside qv; write the new rows into the cache first")
        # These give the sizes. With only_qv, callers may have no rotary part to pass.
        q, k_cache = (qv, v_cache) if only_qv else (q, k_cache)
    page_table = one_of("page_table", page_table, "block_table", block_table)
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = table_rows(page_table, cache_batch_idx), None

    appending, rotating = k is not None or v is not None, rotary_cos is not None or rotary_sin is not None
    if rotating and not appending:
        raise InvalidArgumentError("rotary_cos or rotary_sin is given without k; pass the new k and v too")
    if appending and (k is None or v is None):
        raise InvalidArgumentError(f"{'k' if k is None else 'v'} is absent; to append, pass both k and v")
    if appending and cache_seqlens is None:
        raise InvalidArgumentError("cache_seqlens is absent; pass it, as k and v are written there")
    if not isinstance(cache_seqlens, Tensor):
        room = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
        length = room if cache_seqlens is None else cache_seqlens
        new = k.shape[1] if k is not None and cu_seqlens_k_new is None else 0
        if not 0 <= length <= room - new:
            raise InvalidArgumentError(
                f"cache_seqlens is {length}, with {new} new keys; the cache holds 0 to {room} a sequence"
            )
        batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)

    options = {
        "q_offsets": cu_seqlens_q,
        "kv_lengths": cache_seqlens,
        "slot_table": cache_batch_idx,
        "page_table": page_table,
        "first_keys": cache_leftpad,
        "max_queries": None if cu_seqlens_q is None else max_seqlen_q,
        "max_keys": max_seqlen_k,
        "scale": softmax_scale,
        "causal": causal,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": one_of("s_aux", s_aux, "sinks", sinks),
        "out": out,
        "return_lse": return_softmax_lse,
    }
    if further:
        add_further(further, options)
    if attention_chunk:
        options["chunk_starts"] = cache_leftpad
    descales = (q_descale, k_descale, v_descale)
    q = translate(q, k_cache, descales, window_size, attention_chunk, num_splits, options, appending)
    if qv is not None or only_qv:
        return attend_latent("qv", qv, None if only_qv else q, k_cache, v_cache, options)
    if not appending:
        return attend(q, k_cache, v_cache, options)
    added: dict[str, Any] = {"k": k, "v": v, "new_key_offsets": cu_seqlens_k_new}
    if k_cache.dtype == E4M3 and getattr(k, "dtype", None) != E4M3:
        added |= {"k_descale": descale(k_descale), "v_descale": descale(v_descale)}
    if rotating:
        added |= {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
        added |= {"rotary_interleaved": rotary_interleaved, "rotary_positions": rotary_seqlens}
    return append_and_attend(q, k_cache, v_cache, added, options)
