"""The indices of each row's largest scores: hotforge, vLLM's kernels, and torch.topk."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import hotforge
from bench.peers import top_k
from bench.trial import Case, Entry, Trial, WrongResultError, checked, copies_for

KEYS = {"id", "op", "rows", "keys", "k", "max_keys", "causal", "scores"}


def _indexer_scores(rows: int, keys: int) -> Any:
    """Sums over a few heads of positive weights times a ReLU: skewed, with some exact zeros."""
    total = torch.zeros(rows, keys)
    for _ in range(6):
        total += torch.rand(rows, 1) * torch.randn(rows, keys).relu_()
    return total.mul_(40 + 4 * torch.randn(keys))


# What a case's `scores` may name. Only this benchmark knows that key.
SCORES: dict[str, Callable[[int, int], Any]] = {
    "normal": torch.randn,
    "indexer": _indexer_scores,
    "narrow": lambda rows, keys: torch.randn(rows, keys).add_(100),
    "bf16": lambda rows, keys: torch.randn(rows, keys).bfloat16().float(),
    "levels": lambda rows, keys: torch.randn(rows, keys).mul_(4).round_(),
}


def check_indices(scores: Any, indices: Any, lengths: Any = None) -> dict[str, float]:
    """Every row must name its largest scores, once each, in any order, with -1 in any places left over."""
    (rows, keys), k = scores.shape, indices.shape[1]
    ends = torch.full((rows, 1), keys) if lengths is None else lengths[:, None]
    if outside := int(((indices < -1) | (indices >= ends)).sum()):
        raise WrongResultError(f"{outside} of {indices.numel()} indices are outside their row")
    # The first column takes the padding.
    chosen = torch.zeros(rows, 1 + keys, dtype=torch.bool).scatter_(1, indices.long() + 1, True)[:, 1:]
    wanted = ends[:, 0].clamp(max=k)
    miscounted = (chosen.sum(1) != wanted) | ((indices >= 0).sum(1) != wanted)
    rivals = scores.masked_fill(chosen | (torch.arange(keys) >= ends), -math.inf)
    beaten = scores.masked_fill(~chosen, math.inf).amin(1) < rivals.amax(1)
    if wrong := int((miscounted | beaten).sum()):
        raise WrongResultError(f"{wrong} of {rows} rows do not name their {k} largest scores")
    return {}


def _torch_top_k(scores: Any, k: int) -> Any:
    return scores.topk(k, sorted=False).indices


def build(case: Case) -> Trial:
    if case.keys() - KEYS or case.get("scores", "normal") not in SCORES:
        raise ValueError(f"{case} has a key or scores that this benchmark cannot build")
    rows, keys, k = case["rows"], case["keys"], case["k"]
    columns, draw = case.get("max_keys", keys), SCORES[case.get("scores", "normal")]
    lengths = torch.full((rows,), keys, dtype=torch.int32)
    if case.get("causal"):
        lengths = (lengths - torch.arange(rows - 1, -1, -1, dtype=torch.int32)).clamp(min=0)
    read = 4 * int(lengths.sum())
    copies = [torch.empty(rows, columns) for _ in range(copies_for(max(read, 1), 4 * rows * columns))]
    for scores in copies:
        scores[:, :keys] = draw(rows, keys)
    check = functools.partial(check_indices, copies[0][:, :keys], lengths=lengths)

    def ours(**choice: Any) -> Entry:
        keywords: dict[str, Any] = {"out": torch.full((rows, k), keys, dtype=torch.int32), **choice}
        plan = hotforge.prepare_top_k(copies[0], k, key_ends=lengths, **keywords)
        calls = [functools.partial(hotforge.top_k, each, k, key_ends=lengths, **keywords) for each in copies]
        return checked(calls, lambda out: {**check(out), "config": plan.config, "origin": plan.origin})

    def vllm() -> Entry:
        out = torch.full((rows, k), keys, dtype=torch.int32)
        return checked([top_k.select(scores, lengths, out) for scores in copies], check)

    def plain() -> Entry:
        return checked([functools.partial(_torch_top_k, scores[:, :keys], k) for scores in copies], check)

    entries: dict[str, Callable[[], Entry]] = {"vllm_topk": vllm}
    if k <= keys and not case.get("causal"):
        entries["torch_topk"] = plain
    return Trial(0, read + 4 * rows * k, ours, entries)
