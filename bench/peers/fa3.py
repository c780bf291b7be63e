"""vLLM's build of FlashAttention-3, which takes ragged queries only."""

from typing import Any

from bench.peers import bind
from bench.trial import Call

MAX_DEPTH = 256


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    cu_seqlens_q: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
    page_table: Any = None,
    seqused_k: Any = None,
    **tensors: Any,
) -> Call:
    """Takes the keywords of flash_attn_varlen_func. `tensors` are cu_seqlens_k, q_v and the descales."""
    shared = {
        "cu_seqlens_q": cu_seqlens_q,
        "seqused_k": seqused_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "is_causal": causal,
        "window_size_left": window_size[0],
        "window_size_right": window_size[1],
        "num_splits": 0,
        "sm_margin": 0,
    }
    schedule = None
    if page_table is not None:
        schedule = bind(
            "_vllm_fa3_C",
            "get_scheduler_metadata",
            batch_size=len(page_table),
            num_heads=q.shape[1],
            num_heads_k=k.shape[2],
            headdim=q.shape[2],
            headdim_v=v.shape[3],
            qkv_dtype=q.dtype,
            page_size=k.shape[1],
            max_seqlen_k_new=0,
            has_softcap=False,
            **shared,
        )()
    forward = bind(
        "_vllm_fa3_C",
        "fwd",
        q=q,
        k=k,
        v=v,
        page_table=page_table,
        softmax_scale=softmax_scale,
        scheduler_metadata=schedule,
        softcap=0.0,
        is_rotary_interleaved=True,
        cp_world_size=1,
        cp_rank=0,
        **shared,
        **tensors,
    )
    return lambda: forward()[0]
