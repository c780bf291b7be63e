"""FlashMLA's three kernels for latent attention."""

import functools
from typing import Any

from bench.peers import bind
from bench.trial import Call

DEPTH, V_DEPTH, PAGE = 576, 512, 64
SPARSE_HEADS = (64, 128)
TOP_K_MULTIPLE = 128


def _with_schedule(decode: functools.partial[Any]) -> Call:
    """A call that is given no schedule makes one, and returns it for later calls."""
    _, _, schedule, splits = decode()
    return lambda: decode(tile_scheduler_metadata=schedule, num_splits=splits)[0]


def dense_decode(q: Any, cache: Any, page_table: Any, lengths: Any, scale: float) -> Call:
    """Causal, for q [B, n, H, 576] and a cache [pages, 64, 1, 576]."""
    decode = bind(
        "_flashmla_C",
        "dense_decode_fwd",
        q=q,
        kcache=cache,
        head_size_v=V_DEPTH,
        seqlens_k=lengths,
        block_table=page_table,
        softmax_scale=scale,
        is_causal=True,
    )
    return _with_schedule(decode)


def sparse_decode(q: Any, cache: Any, indices: Any, scale: float) -> Call:
    """For q [B, n, H, 576], a cache of bytes [pages, page, 1, 656] and indices [B, n, k]."""
    return _with_schedule(
        bind("_flashmla_C", "sparse_decode_fwd", q=q, kv=cache, indices=indices, d_v=V_DEPTH, sm_scale=scale)
    )


def sparse_prefill(q: Any, rows: Any, indices: Any, scale: float) -> Call:
    """For q [tokens, H, 576], bf16 rows [N, 1, 576] and indices [tokens, 1, k]."""
    prefill = bind(
        "_flashmla_C", "sparse_prefill_fwd", q=q, kv=rows, indices=indices, d_v=V_DEPTH, sm_scale=scale
    )
    return lambda: prefill()[0]
