"""The FP8 indexer: hotforge and DeepGEMM."""

import functools
import math
from typing import Any

import torch

import hotforge
from bench.batch import Batch, int32, offsets
from bench.checks import error_share, sample
from bench.peers import deep_gemm
from bench.trial import Call, Case, Entry, Trial, WrongResultError, checked, copies_for

KEYS = {"id", "op", "heads", "depth", "batch", "max_keys", "layout", "page", "mask"}
E4M3 = torch.float8_e4m3fn
CHECKED_TOKENS = 26
# Of the RMS score.
TOLERANCE = 0.005


class Problem(Batch):
    """A case's sizes, and random inputs for it."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        layout, mask = case.get("layout", "ragged"), case.get("mask", "none")
        if case.keys() - KEYS or layout not in ("ragged", "paged") or mask not in ("none", "causal"):
            raise ValueError(f"{case} has a key, layout or mask that this benchmark cannot build")
        self.heads, self.depth, self.causal = case["heads"], case["depth"], mask == "causal"
        self.page = case.get("page", 64) if layout == "paged" else 0
        self.sequences, self.seen = zip(*self.tokens(self.causal), strict=True)

    def work(self) -> tuple[int, int]:
        """FLOPs of the visible pairs, and bytes of the queries, the keys and the scores."""
        pairs = sum(self.seen)
        rows = len(self.seen) * self.heads + sum(self.keys)
        return 2 * pairs * self.heads * self.depth, rows * (self.depth + 4) + 4 * pairs

    def _keys(self, rows: int) -> tuple[Any, Any]:
        return torch.randn(rows, self.depth).to(E4M3), 1 + 0.1 * torch.randn(rows)

    def inputs(self) -> dict[str, Any]:
        """New tensors, as the keywords of hotforge.fp8_index."""
        result = {
            "q": torch.randn(len(self.seen), self.heads, self.depth).to(E4M3),
            "q_s": torch.randn(len(self.seen), self.heads),
            "max_num_keys": self.max_keys,
            "causal": self.causal,
        }
        if not self.page or not self.same_queries:
            result["valid_length"] = offsets(self.queries)
        if not self.page:
            k, k_s = self._keys(sum(self.keys))
            return {**result, "k": k, "k_s": k_s, "cache_row_offsets": offsets(self.keys)}
        table, pages = self.page_table(self.page)
        packed = torch.cat(
            [each.view(torch.uint8).view(pages, -1) for each in self._keys(pages * self.page)], 1
        )
        cache = packed.view(-1, self.page, 1, self.depth + 4)
        return {**result, "k": cache, "page_table": table, "key_lengths": int32(self.keys)}

    def exact_row(self, inputs: dict[str, Any], token: int) -> Any:
        sequence, seen = self.sequences[token], self.seen[token]
        if self.page:
            pages = inputs["k"][inputs["page_table"][sequence]].flatten(1)
            k = pages[:, : self.page * self.depth].view(E4M3).double().reshape(-1, self.depth)
            k_s = pages[:, self.page * self.depth :].view(torch.float32).flatten()
        else:
            k, k_s = (inputs[name][sum(self.keys[:sequence]) :] for name in ("k", "k_s"))
        dots = k[:seen].double() @ inputs["q"][token].double().T
        return dots.relu() @ inputs["q_s"][token].double() * k_s[:seen]

    def visible(self) -> Any:
        return torch.arange(self.max_keys) < int32(self.seen)[:, None]

    def check(self, inputs: dict[str, Any], out: Any) -> dict[str, float]:
        visible = self.visible()
        if wrong := int((out.isfinite() != visible).sum()):
            raise WrongResultError(f"{wrong} of {out.numel()} scores are missing, or are outside the mask")
        rows = sample(CHECKED_TOKENS, len(self.seen))
        exact = torch.cat([self.exact_row(inputs, token) for token in rows])
        allowed = TOLERANCE * exact.square().mean().sqrt()
        return error_share((out[rows][visible[rows]] - exact).abs() / allowed, "a score")


def _deep_gemm(problem: Problem, inputs: dict[str, Any]) -> Call:
    q, weights, k, seen = inputs["q"], inputs["q_s"], inputs["k"], int32(problem.seen)
    if problem.page:
        q, seen = (each.unflatten(0, (len(problem.keys), -1)) for each in (q, seen))
        return deep_gemm.paged(q, weights, k, inputs["page_table"], seen, problem.max_keys)
    starts = inputs["cache_row_offsets"][int32(problem.sequences)]
    return deep_gemm.ragged(q, weights, k, inputs["k_s"], starts, starts + seen)


def _as_hotforge_lays_out(problem: Problem, scores: Any) -> Any:
    """DeepGEMM's scores, counted from each sequence's first key, with -inf outside the mask."""
    if not problem.page:
        blocks = [rows.split(problem.keys, 1)[at] for at, rows in enumerate(scores.split(problem.queries))]
        pad = torch.nn.functional.pad
        scores = torch.cat([pad(block, (0, problem.max_keys - block.shape[1])) for block in blocks])
    return scores.masked_fill(~problem.visible(), -math.inf)


def _deep_gemm_takes(problem: Problem) -> bool:
    decoding = problem.same_queries and problem.queries[0] in deep_gemm.PAGED_QUERIES
    layout = not problem.page or (problem.page == deep_gemm.PAGE and decoding)
    return layout and problem.heads in deep_gemm.HEADS and problem.depth == deep_gemm.DEPTH


def build(case: Case) -> Trial:
    problem = Problem(case)
    first = problem.inputs()
    size = sum(first[name].nbytes for name in ("q", "k"))
    copies = [first, *(problem.inputs() for _ in range(copies_for(size) - 1))]

    def ours(**choice: Any) -> Entry:
        plan = hotforge.prepare_fp8_index(**first, **choice)
        poisoned = torch.full((len(problem.seen), problem.max_keys), math.nan)
        facts = problem.check(first, hotforge.fp8_index(**first, **choice, out=poisoned))
        # Each call allocates its result, as DeepGEMM's do.
        calls = [functools.partial(hotforge.fp8_index, **inputs, **choice) for inputs in copies]
        return Entry(calls, {**facts, "config": plan.config, "origin": plan.origin})

    def peer() -> Entry:
        calls = [_deep_gemm(problem, inputs) for inputs in copies]
        return checked(calls, lambda scores: problem.check(first, _as_hotforge_lays_out(problem, scores)))

    return Trial(*problem.work(), ours, {"deepgemm": peer} if _deep_gemm_takes(problem) else {})
