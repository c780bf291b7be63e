"""Attention in plain torch."""

import contextlib
import math

import torch

from hotforge import InvalidArgumentError


@contextlib.contextmanager
def new_tensors_hold_nan():
    """In this mode torch fills what it would leave uninitialised: with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def attend(q, k, v, *, scale=None, causal=False, window=None, chunk=None, softcap=0, sinks=None, **biases):
    """One sequence in fp64: q [Sq, H, D], k and v [Sk, Hkv, D]. Gives the output and the LSE [H, Sq]."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    key = torch.arange(len(k), device=q.device)
    position = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    left, right = (len(q) + len(k) if side < 0 else side for side in window or (-1, -1))
    hidden = (key < position - left) | (key > position + (0 if causal else right))
    if chunk:
        start = biases.pop("chunk_start", 0)
        hidden |= (key - start) // chunk != (position - start) // chunk
    if (slopes := biases.pop("alibi_slopes", None)) is not None:
        scores -= slopes[:, None, None] * (position - key).abs()
    if (mask := biases.pop("mask", None)) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    assert not biases
    scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).nan_to_num(0)
    if sinks is not None:
        weights = weights * (lse - sinks.double()[:, None]).sigmoid()[..., None]
        lse = lse.logaddexp(sinks.double()[:, None])
    return torch.einsum("hij,jhd->ihd", weights, v), lse


def flash_attention(q, k, v, **options):
    """Stands in for the native function, on the CPU."""
    options = {name: value for name, value in options.items() if value is not None}
    names = "q_offsets q_lengths kv_offsets kv_lengths slot_table page_table first_keys chunk_starts"
    indices = [options.pop(name, None) for name in names.split()]
    descales = [options.pop(name, None) for name in ("k_descale", "v_descale")]
    assert all(each is None or each.dtype == torch.int32 for each in indices)
    assert all(each is None or each.ndim == 2 for each in descales)
    if k.dtype not in (q.dtype, torch.float8_e4m3fn):
        raise InvalidArgumentError("k is of another dtype than q")
    if any(each is not None and each.stride(-1) != 1 for each in (q, k, v, *indices)):
        raise InvalidArgumentError("a last stride is not 1")
    q_offsets, q_lengths, kv_offsets, kv_lengths, slots, pages, first, chunk_starts = indices
    for name in ("max_queries", "max_keys", "batch_invariant"):
        options.pop(name, None)

    def output(name, new, filling):
        if options.pop(f"fill_{name}", False) or name not in options:
            return options.pop(name, new).fill_(filling)
        return options.pop(name)

    out = output("out", q.new_empty(*q.shape[:-1], v.shape[-1]), 0)
    lse = output("lse", torch.empty(*q.shape[:-3], q.shape[-2], q.shape[-3]), -math.inf)
    result = (out, lse) if options.pop("return_lse", False) else out
    mask = options.pop("mask", None)

    def sequence(tensor, b, offsets, lengths):
        rows = tensor[b] if offsets is None else tensor[offsets[b] : offsets[b + 1]]
        return rows if lengths is None else rows[: lengths[b]]

    def keys(tensor, b, descale):
        tensor = tensor.double()
        if pages is not None or slots is not None:
            table = (slots[:, None] if pages is None else pages).clamp(0, len(tensor) - 1)
            tensor = tensor[table].flatten(1, 2)
        rows = sequence(tensor, b, kv_offsets, kv_lengths)[0 if first is None else first[b] :]
        return rows if descale is None else rows * descale[b % len(descale), :, None]

    for b in range(len(q) if q_offsets is None else len(q_offsets) - 1):
        own_q, own_out, own_lse = (sequence(x, b, q_offsets, q_lengths) for x in (q, out, lse.mT))
        own_k, own_v = keys(k, b, descales[0]), keys(v, b, descales[1])
        if "chunk" in options:
            # The keys before the first were cut off above.
            start, cut = (0 if each is None else each[b] for each in (chunk_starts, first))
            options["chunk_start"] = start - cut
        values, sums = attend(
            own_q, own_k, own_v, mask=None if mask is None else mask[b % len(mask)], **options
        )
        own_out.copy_(values)
        own_lse.copy_(sums.T)
    return result
