"""Writes new keys and values into a cache, with torch operations that never wait for the GPU."""

import torch
from torch import Tensor

from hotforge import InvalidArgumentError


def _expect(name: str, tensor: Tensor | None, like: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """-1 in `shape` is any size. Indexing would broadcast or convert what this refuses."""
    if (
        tensor is None
        or (tensor.dtype, tensor.device, tensor.ndim) != (dtype, like.device, len(shape))
        or any(wanted != -1 and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True))
    ):
        found = "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        sizes = ", ".join(["any" if size == -1 else str(size) for size in shape])
        raise InvalidArgumentError(f"{name} is {found}; to append, pass {dtype} [{sizes}] on {like.device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidArgumentError(
            f"{name} needs a gradient, and hotforge has no backward pass; use torch.no_grad()"
        )
    return tensor


def check_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    lengths: Tensor,
    offsets: Tensor | None,
    slots: Tensor | None,
    pages: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Checks the arguments of `append`, and returns k and v."""
    batch = len(_expect("cache_seqlens", lengths, k_cache, torch.int32, [-1]))
    outer = batch if slots is None and pages is None else -1
    _expect("k_cache", k_cache, k_cache, k_cache.dtype, [outer, -1, -1, -1])
    _expect("v_cache", v_cache, k_cache, k_cache.dtype, [*k_cache.shape[:3], -1])
    tokens = [batch, -1] if offsets is None else [-1]
    k = _expect("k", k, k_cache, k_cache.dtype, [*tokens, *k_cache.shape[2:]])
    v = _expect("v", v, k_cache, k_cache.dtype, [*k.shape[:-1], v_cache.shape[3]])
    if offsets is not None:
        _expect("cu_seqlens_k_new", offsets, k_cache, torch.int32, [batch + 1])
    if slots is not None:
        _expect("cache_batch_idx", slots, k_cache, torch.int32, [batch])
    if pages is not None:
        _expect("page_table", pages, k_cache, torch.int32, [batch, -1])
    return k, v


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    offsets: Tensor | None,
    slots: Tensor | None,
    pages: Tensor | None,
) -> Tensor:
    """Returns the new lengths. k and v are [B, S, Hkv, D], or [total, Hkv, D] with `offsets`.

    A row whose sequence has no place for it in the cache is dropped, and not counted.
    """
    page = k_cache.shape[1]
    room = page if pages is None else page * pages.shape[1]
    if k.numel() == 0 or k_cache.numel() == 0 or len(lengths) == 0 or room == 0:
        return lengths
    row = torch.arange(len(k) * k.shape[1] if offsets is None else len(k), device=k.device)
    if offsets is None:
        sequence, step = row // k.shape[1], row % k.shape[1]
    else:
        sequence = torch.bucketize(row, offsets[1:-1].contiguous(), right=True)
        step = row - offsets[sequence]
    wanted = lengths[sequence] + step
    position = wanted.clamp(0, room - 1)
    if pages is not None:
        slot = pages[sequence, position // page]
    else:
        slot = sequence if slots is None else slots[sequence]
    kept = (position == wanted) & (slot >= 0) & (slot < len(k_cache))
    if offsets is not None:
        kept = kept & (step >= 0) & (row < offsets[-1])

    # Leaving rows out would wait for the GPU. So a dropped row repeats a kept one's write, and if none is
    # kept, each writes a row of the cache with itself.
    any_kept, row = kept.any(), torch.where(kept, row, (row * kept).max())
    place = slot[row] * any_kept, position[row] % page
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache[place] = torch.where(any_kept, new.flatten(0, -3)[row], cache[place])
    return lengths.index_add(0, sequence, kept.int())
