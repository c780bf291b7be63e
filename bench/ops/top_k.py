"""The indices of each row's largest scores: vLLM's kernels, and torch.topk."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from bench.peers import top_k
from bench.trial import Case, Entry, Trial, UnavailableError, WrongResultError, checked, copies_for

KEYS = {"id", "op", "rows", "keys", "k"}


def check_indices(scores: Any, indices: Any) -> dict[str, float]:
    """Every row must name its largest scores, once each, in any order, with -1 in any places left over."""
    (rows, keys), k = scores.shape, indices.shape[1]
    if outside := int(((indices < -1) | (indices >= keys)).sum()):
        raise WrongResultError(f"{outside} of {indices.numel()} indices are outside their row")
    # The first column takes the padding.
    chosen = torch.zeros(rows, 1 + keys, dtype=torch.bool).scatter_(1, indices.long() + 1, True)[:, 1:]
    miscounted = (chosen.sum(1) != min(k, keys)) | ((indices >= 0).sum(1) != min(k, keys))
    beaten = scores.masked_fill(~chosen, math.inf).amin(1) < scores.masked_fill(chosen, -math.inf).amax(1)
    if wrong := int((miscounted | beaten).sum()):
        raise WrongResultError(f"{wrong} of {rows} rows do not name their {k} largest scores")
    return {}


def _torch_top_k(scores: Any, k: int) -> Any:
    return scores.topk(k, sorted=False).indices


def build(case: Case, config: str | None) -> Trial:
    if case.keys() - KEYS:
        raise ValueError(f"{case} has a key that this benchmark cannot build")
    rows, keys, k = case["rows"], case["keys"], case["k"]
    copies = [torch.randn(rows, keys) for _ in range(copies_for(4 * rows * keys))]
    lengths = torch.full((rows,), keys, dtype=torch.int32)
    check = functools.partial(check_indices, copies[0])

    def ours() -> Entry:
        raise UnavailableError("hotforge has no top_k kernel")

    def vllm() -> Entry:
        out = torch.full((rows, k), keys, dtype=torch.int32)
        return checked([top_k.select(scores, lengths, out) for scores in copies], check)

    def plain() -> Entry:
        return checked([functools.partial(_torch_top_k, scores, k) for scores in copies], check)

    entries: dict[str, Callable[[], Entry]] = {"hotforge": ours, "vllm_topk": vllm}
    if k <= keys:
        entries["torch_topk"] = plain
    return Trial(0, 4 * rows * (keys + k), entries)
