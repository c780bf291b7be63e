"""FlashAttention-3's forward interface, with the keywords that vLLM and SGLang add to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, append_kv, flash_attention
from hotforge._dispatch import DEFAULTS, NATIVE, check

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"]

_E4M3 = torch.float8_e4m3fn


def _refuse(**arguments: object) -> None:
    """Raises an error for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            shown = f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else value
            raise InvalidArgumentError(f"{name} is {shown}, and hotforge does not support it; leave it out")


def _rows(tensor: Any) -> Any:
    """FlashAttention copies a tensor whose last dimension is strided, where hotforge would refuse it."""
    strided = isinstance(tensor, Tensor) and tensor.ndim > 0 and tensor.stride(-1) != 1
    return tensor.contiguous() if strided else tensor


def _one_of(name: str, value: Any, alias: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise InvalidArgumentError(f"{name} and {alias} are both given; they mean the same, so drop one")
    return other if value is None else value


def _table_rows(table: Tensor, indices: Tensor) -> Tensor:
    """An index outside the table gives a row that names no page."""
    if table.ndim != 2 or indices.ndim != 1:
        raise InvalidArgumentError(
            f"page_table is {list(table.shape)} and cache_batch_idx is {list(indices.shape)}; "
            "pass [rows, max_pages] and [B]"
        )
    return torch.nn.functional.pad(table, (0, 0, 0, 1), value=-1)[indices.clamp(-1, len(table))]


def _descale(tensor: Any) -> Any:
    return tensor.reshape(1, 1) if isinstance(tensor, Tensor) and tensor.shape in ((), (1,)) else tensor


def _translate(
    q: Tensor,
    k: Tensor,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    window_size: Sequence[int] | None,
    attention_chunk: int,
    num_splits: int,
    options: dict[str, Any],
) -> Tensor:
    """Adds what the three calls share to `options`, and returns the q to use."""
    if window_size is not None:
        left, right = window_size
        if left >= 0 or right >= 0:
            options["window"] = (max(left, -1), max(right, -1))
    if attention_chunk:
        options["chunk"] = attention_chunk
    # This is how vLLM and SGLang ask for it.
    if num_splits == 1:
        options["batch_invariant"] = True
    # As in FlashAttention, a descale belongs to an e4m3 tensor and means nothing beside a 16-bit one.
    if k.dtype == _E4M3:
        q_descale, k_descale, options["v_descale"] = [_descale(each) for each in descales]
        if q.dtype == _E4M3:
            q = q.to(torch.bfloat16)
            if q_descale is not None:
                k_descale = q_descale if k_descale is None else q_descale * k_descale
        options["k_descale"] = k_descale
    return q


def _attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        # This spares the usual call the microseconds of looking at every stride, and of passing keywords.
        arguments = {**DEFAULTS["flash_attention"], "q": q, "k": k, "v": v, **options}
        try:
            return NATIVE["flash_attention"].call(tuple(arguments.values()))
        except InvalidArgumentError:
            pass
    return flash_attention(_rows(q), _rows(k), _rows(v), **_with_rows(options))


def _with_rows(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value if name == "out" else _rows(value) for name, value in options.items()}


def _append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, new: dict[str, Any], options: dict[str, Any]
) -> Tensor:
    """Appends with the arguments `new`, and brings attention's `options` up to date. Returns the q to use."""
    for name in ("k", "v"):
        if new[name] is None:
            raise InvalidArgumentError(f"{name} is absent; to append, pass both k and v")
    new |= {name: options[name] for name in ("kv_lengths", "slot_table", "page_table")}
    q = _rows(q)
    lengths = options["kv_lengths"] = q.new_empty(new["kv_lengths"].shape, dtype=torch.int32)
    local = options["causal"] or "window" in options or "chunk" in options
    if local or options["alibi_slopes"] is not None:
        # Queries are placed back from the last key, so one goes with each key that is dropped.
        new["out_q_lengths"] = options["q_lengths"] = torch.empty_like(lengths)
        options["fill_out"] = True
    if "rotary_cos" in new or "out_q_lengths" in new:
        new["q"], new["q_offsets"] = q, options["q_offsets"]
    if "rotary_cos" in new:
        q = new["q_out"] = torch.empty_like(q)
        new["q_same_position"] = not local
    check("flash_attention", _with_rows({"q": q, "k": k_cache, "v": v_cache, **options}), before=lengths)
    append_kv(k_cache=k_cache, v_cache=v_cache, out_lengths=lengths, **_with_rows(new))
    return q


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
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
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
) -> Any:
    """Attention for q [B, Sq, H, D] and k, v [B, Sk, Hkv, D]. Returns out, or (out, lse [B, H, Sq])."""
    if qv is not None or dropout_p:
        _refuse(qv=qv, dropout_p=dropout_p)
    options = {
        "scale": softmax_scale,
        "causal": causal,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": _one_of("s_aux", s_aux, "sinks", sinks),
        "out": out,
        "return_lse": return_attn_probs or return_softmax_lse,
    }
    q = _translate(q, k, (q_descale, k_descale, v_descale), window_size, attention_chunk, num_splits, options)
    return _attend(q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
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
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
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
    fa_version: int | None = None,
    ver: int | None = None,
) -> Any:
    """Attention for ragged q [total, H, D]. Returns out, or (out, lse [H, total]).

    k and v are ragged with `cu_seqlens_k`, or pages [pages, page, Hkv, D] with `block_table` and `seqused_k`.
    """
    if qv is not None or q_v is not None or dropout_p or cp_world_size != 1:
        _refuse(qv=qv, q_v=q_v, dropout_p=dropout_p or None, cp_world_size=cp_world_size)
    table = _one_of("block_table", block_table, "page_table", page_table)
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
        "sinks": _one_of("s_aux", s_aux, "sinks", sinks),
        "out": out,
        "return_lse": return_attn_probs or return_softmax_lse,
    }
    q = _translate(q, k, (q_descale, k_descale, v_descale), window_size, attention_chunk, num_splits, options)
    return _attend(q, k, v, options)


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
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    fa_version: int | None = None,
    ver: int | None = None,
) -> Any:
    """Attention over a cache, after `k` and `v`, if given, are written into it at `cache_seqlens`.

    The cache is [B, max_len, Hkv, D]; [slots, max_len, Hkv, D] with `cache_batch_idx`; or
    [pages, page, Hkv, D] with `page_table`. `rotary_cos` and `rotary_sin` rotate `k` and a copy of `q`.
    Returns out, or (out, lse).
    """
    if qv is not None:
        _refuse(qv=qv)
    page_table = _one_of("page_table", page_table, "block_table", block_table)
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = _table_rows(page_table, cache_batch_idx), None

    appending, rotating = k is not None or v is not None, rotary_cos is not None or rotary_sin is not None
    if rotating and not appending:
        raise InvalidArgumentError("rotary_cos or rotary_sin is given without k; pass the new k and v too")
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
        "scale": softmax_scale,
        "causal": causal,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": _one_of("s_aux", s_aux, "sinks", sinks),
        "out": out,
        "return_lse": return_softmax_lse,
    }
    if attention_chunk:
        options["chunk_starts"] = cache_leftpad
    descales = (q_descale, k_descale, v_descale)
    q = _translate(q, k_cache, descales, window_size, attention_chunk, num_splits, options)
    if appending:
        added: dict[str, Any] = {"k": k, "v": v, "new_key_offsets": cu_seqlens_k_new}
        if k_cache.dtype == _E4M3 and getattr(k, "dtype", None) != _E4M3:
            added |= {"k_descale": _descale(k_descale), "v_descale": _descale(v_descale)}
        if rotating:
            added |= {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
            added |= {"rotary_interleaved": rotary_interleaved, "rotary_positions": rotary_seqlens}
        q = _append(q, k_cache, v_cache, added, options)
    return _attend(q, k_cache, v_cache, options)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: object,
    **named_hints: object,
) -> Tensor:
    """An empty tensor: hotforge's kernels share out their work as they run."""
    return cache_seqlens.new_empty(0)
