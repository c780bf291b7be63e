"""DeepGEMM's indexer calls, for FP8 operands. Each scores and cleans in one launch, with no schedule."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, fp8_index

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "set_num_sms",
]

# Rows start on 128-byte lines, so that stores fill whole sectors. DeepGEMM pads its rows too.
_ROW_FLOATS = 32

_Queries: TypeAlias = Tensor | tuple[Tensor, Tensor | None]
_num_sms = 0


def _fp8(q: _Queries) -> Tensor:
    """The values of a tensor, or of a pair (values, block scales)."""
    values, scales = (q, None) if isinstance(q, Tensor) else q
    if not values.is_floating_point() or values.dtype == torch.float4_e2m1fn_x2:
        raise InvalidArgumentError(
            f"q is {values.dtype}, and hotforge does not score FP4; pass float8_e4m3fn queries and keys"
        )
    if scales is not None:
        raise InvalidArgumentError(
            f"q has block scales {list(scales.shape)}, and hotforge does not score MXFP8; "
            "pass (values, None), with each head's scale folded into weights"
        )
    return values


def _logits(
    q: Tensor,
    weights: Tensor,
    *keys: Tensor,
    name: str,
    columns: int,
    clean: bool,
    dtype: torch.dtype,
    **options: Any,
) -> Tensor:
    if columns < 0:
        raise InvalidArgumentError(f"{name} is {columns}; pass the number of columns in the result")
    if dtype not in (torch.float32, torch.bfloat16):
        raise InvalidArgumentError(f"logits_dtype is {dtype}; pass torch.float32 or torch.bfloat16")
    weights = weights if weights.dtype == torch.float32 else weights.float()
    padded = q.new_empty((q.shape[0], columns + -columns % _ROW_FLOATS), dtype=torch.float32)
    # Cleaning covers the padding too, which a kernel that reads whole rows would meet.
    fp8_index(q, weights, *keys, fill_all=clean, out=padded, **options)
    padded = padded if dtype == torch.float32 else padded.to(dtype)
    return padded[:, :columns] if columns % _ROW_FLOATS else padded


def fp8_mqa_logits(
    q: _Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """Scores q [M, H, D] against kv = (keys [N, D], scales [N]), each query within its own range of keys.

    The result is [M, N]; with a positive `max_seqlen_k` it is [M, max_seqlen_k], counted from each range's
    start. Other columns are -inf if `clean_logits` is set, and uninitialised if not.
    `schedule_meta` is not read.
    """
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise InvalidArgumentError(f"kv is a {type(kv).__name__}; pass the pair (keys [N, D], scales [N])")
    keys, scales = kv
    return _logits(
        _fp8(q),
        weights,
        keys,
        scales,
        key_starts=cu_seq_len_k_start,
        key_ends=cu_seq_len_k_end,
        relative=max_seqlen_k > 0,
        max_num_keys=max_seqlen_k,
        name="max_seqlen_k",
        columns=max_seqlen_k or keys.shape[0],
        clean=clean_logits,
        dtype=logits_dtype,
    )


def fp8_paged_mqa_logits(
    q: _Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """Scores q [B, n, H, D] against the uint8 pages [pages, page, 1, D + 4], into [B * n, max_context_len].

    `context_lens` is each token's length, [B, n], or that of each sequence's last token, [B].
    `schedule_meta` is not read. Nor is `indices`, which only tells which rows of `block_table` are equal.
    """
    q = _fp8(q)
    if q.ndim != 4 or block_table.shape[:1] != q.shape[:1]:
        raise InvalidArgumentError(
            f"q is {list(q.shape)} and block_table is {list(block_table.shape)}; "
            "pass [B, n, H, D] and [B, max_pages]"
        )
    each_token = context_lens.ndim == 2
    if context_lens.shape != q.shape[: 2 if each_token else 1]:
        raise InvalidArgumentError(
            f"context_lens is {list(context_lens.shape)}; pass [B] or [B, n] = {list(q.shape[:2])}"
        )
    return _logits(
        q.flatten(0, 1),
        weights,
        kv_cache,
        page_table=block_table,
        key_lengths=None if each_token else context_lens.contiguous(),
        key_ends=context_lens.contiguous().view(-1) if each_token else None,
        causal=not each_token,
        name="max_context_len",
        columns=max_context_len,
        clean=clean_logits,
        dtype=logits_dtype,
    )


def _with_clean_logits(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """Later releases of DeepGEMM never clean, and the arguments after that flag have moved into its place."""
    return (False, *rest) if rest and not isinstance(rest[0], bool) else rest


def fp8_fp4_mqa_logits(
    q: _Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """As `fp8_mqa_logits`, but a sixth argument that is not a bool is `max_seqlen_k`."""
    rest = _with_clean_logits(rest)
    return fp8_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, *rest, **options)


def fp8_fp4_paged_mqa_logits(
    q: _Queries,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """As `fp8_paged_mqa_logits`, but an eighth argument that is not a bool is `logits_dtype`."""
    rest = _with_clean_logits(rest)
    return fp8_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, *rest, **options
    )


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Has the shape of DeepGEMM's schedule, which engines copy into a buffer. It holds zeros."""
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """An empty tensor."""
    return cu_seq_len_k_start.new_empty(0)


# SGLang's build of DeepGEMM keeps the earlier order of arguments under these names.
fp8_fp4_mqa_logits_legacy = fp8_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata


def get_num_sms() -> int:
    """The number given to `set_num_sms`, or else the current device's."""
    return _num_sms or torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def set_num_sms(num_sms: int) -> None:
    """Sets what `get_num_sms` returns; 0 restores the device's count. Kernels still use every SM."""
    global _num_sms
    if num_sms < 0:
        raise InvalidArgumentError(f"num_sms is {num_sms}; pass a count, or 0 for all")
    _num_sms = num_sms
