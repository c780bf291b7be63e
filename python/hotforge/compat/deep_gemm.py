"""DeepGEMM's indexer calls. Each is one launch, cleaning included, and none needs a schedule."""

from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, fp8_index

__all__ = ["fp8_mqa_logits", "fp8_paged_mqa_logits", "get_num_sms", "get_paged_mqa_logits_metadata"]

# Rows start on 128-byte lines, so that stores fill whole sectors. DeepGEMM pads its rows too.
_ROW_FLOATS = 32


def _logits(q: Tensor, *operands: Tensor, name: str, columns: int, clean: bool, **options: Any) -> Tensor:
    if columns < 0:
        raise InvalidArgumentError(f"{name} is {columns}; pass the number of columns in the result")
    padded = q.new_empty((q.shape[0], columns + -columns % _ROW_FLOATS), dtype=torch.float32)
    # Cleaning covers the padding too, which a kernel that reads whole rows would meet.
    fp8_index(q, *operands, fill_all=clean, out=padded, **options)
    return padded[:, :columns] if columns % _ROW_FLOATS else padded


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Scores q [M, H, D] against kv = (keys [N, D], scales [N]), each query within its own range of keys.

    The result is [M, N]; with a positive `max_seqlen_k` it is [M, max_seqlen_k], counted from each range's
    start. Other columns are -inf if `clean_logits` is set, and uninitialised if not.
    """
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise InvalidArgumentError(f"kv is a {type(kv).__name__}; pass the pair (keys [N, D], scales [N])")
    keys, scales = kv
    return _logits(
        q,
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
    )


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
) -> Tensor:
    """Scores q [B, n, H, D] against the uint8 pages [pages, page, 1, D + 4], into [B * n, max_context_len].

    `context_lens` is each token's length, [B, n], or that of each sequence's last token, [B].
    `schedule_meta` is not read.
    """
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
    q = q.flatten(0, 1)
    return _logits(
        q,
        weights,
        kv_cache,
        page_table=block_table,
        key_lengths=None if each_token else context_lens.contiguous(),
        key_ends=context_lens.contiguous().view(-1) if each_token else None,
        causal=not each_token,
        name="max_context_len",
        columns=max_context_len,
        clean=clean_logits,
    )


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int) -> Tensor:
    """Has the shape of DeepGEMM's schedule, which engines copy into a buffer. It holds zeros."""
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def get_num_sms() -> int:
    """Of the current device."""
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
