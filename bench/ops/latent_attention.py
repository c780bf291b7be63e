"""Latent attention, dense and sparse: FlashMLA, and FlashAttention-3 with the latent part of Q as q_v."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import hotforge
from bench.batch import Batch, int32, offsets
from bench.checks import AttentionRows, sample
from bench.peers import fa3, flash_mla
from bench.trial import Call, Case, Entry, Trial, checked, copies_for

KEYS = {"id", "op", "heads", "depth", "v_depth", "dtype", "kv_dtype", "batch", "max_keys", "page", "top_k"}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
E4M3 = torch.float8_e4m3fn
DESCALE = 0.5
# An e4m3_656 row: the bytes of its e4m3 values, of their fp32 scales and of its bf16 rotary values.
ROW_656 = (512, 16, 128)
SCALED_TOGETHER = 128
# The depths of the value and of the rotary part that FlashAttention-3 is built for.
FA3_DEPTHS = ((512, 64), (256, 64))
CHECKED_TOKENS = 24


class Problem(Batch):
    """A case's sizes, and random inputs for it."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        dtype = case.get("dtype", "bf16")
        self.dtype, self.kv_dtype = DTYPES[dtype], case.get("kv_dtype", dtype)
        self.heads, self.depth, self.v_depth = case["heads"], case.get("depth", 576), case.get("v_depth", 512)
        row_bytes = {dtype: 2 * self.depth, "e4m3": self.depth}
        if (self.depth, self.v_depth) == (576, 512):
            row_bytes["e4m3_656"] = sum(ROW_656)
        if case.keys() - KEYS or self.kv_dtype not in row_bytes:
            raise ValueError(f"{case} has a key or a kv_dtype that this benchmark cannot build")
        self.row_bytes = row_bytes[self.kv_dtype]
        self.page, self.top_k, self.scale = case.get("page", 64), case.get("top_k", 0), self.depth**-0.5
        self.sequences, self.seen = zip(*self.tokens(causal=True), strict=True)
        self.q_offsets = offsets(self.queries)
        # How many keys each token attends to.
        self.counts = [min(seen, self.top_k or seen) for seen in self.seen]

    def work(self) -> tuple[int, int, int]:
        """FLOPs; bytes of Q, the indices and the most rows that they can name; bytes written."""
        rows = sum(
            min(keys, queries * (self.top_k or keys))
            for queries, keys in zip(self.queries, self.keys, strict=True)
        )
        tokens = len(self.seen)
        read = tokens * (2 * self.heads * self.depth + 4 * self.top_k) + rows * self.row_bytes
        flops = 2 * sum(self.counts) * self.heads * (self.depth + self.v_depth)
        return flops, read, 2 * tokens * self.heads * self.v_depth

    def _cache(self, pages: int) -> Any:
        values = torch.randn(pages, self.page, 1, self.depth, dtype=self.dtype)
        if self.kv_dtype != "e4m3_656":
            return values.to(E4M3) if self.kv_dtype == "e4m3" else values
        scales = 2.0 ** torch.randint(-1, 2, (pages, self.page, 1, self.v_depth // SCALED_TOGETHER))
        parts = (values[..., : self.v_depth].to(E4M3), scales, values[..., self.v_depth :].bfloat16())
        return torch.cat([part.view(torch.uint8) for part in parts], -1)

    def _pool_rows(self, table: Any, sequences: Any, keys: Any) -> Any:
        return (table[sequences, keys // self.page] * self.page + keys % self.page).int()

    def _indices(self, table: Any) -> Any:
        """For each token, distinct keys that it sees, in a random order, and then -1 if they run out."""
        columns = torch.arange(max(self.top_k, *self.keys))
        unseen = columns >= int32(self.seen)[:, None]
        draws, keys = torch.rand(unseen.shape).masked_fill_(unseen, -1).topk(self.top_k)
        rows = self._pool_rows(table, int32(self.sequences)[:, None], keys.masked_fill(draws < 0, 0))
        return rows.masked_fill(draws < 0, -1)

    def inputs(self) -> dict[str, Any]:
        """New tensors: q [tokens, H, depth], a cache [pages, page, 1, row], and what names its rows."""
        table, pages = self.page_table(self.page)
        result = {"q": torch.randn(len(self.seen), self.heads, self.depth, dtype=self.dtype)}
        result["cache"] = self._cache(pages)
        if self.kv_dtype == "e4m3":
            result["descale"] = torch.tensor([DESCALE])
        if self.top_k:
            return {**result, "indices": self._indices(table)}
        return {**result, "page_table": table, "kv_lengths": int32(self.keys)}

    def bounds(self) -> dict[str, Any]:
        """The further keywords of hotforge.latent_attention."""
        if self.top_k:
            # FlashAttention-3 is told the same.
            return {"index_counts": int32(self.counts)} if min(self.counts) < self.top_k else {}
        return {"q_offsets": self.q_offsets, "max_queries": max(self.queries), "max_keys": self.max_keys}

    def rows(self, inputs: dict[str, Any], token: int) -> Any:
        """The fp32 values of the rows that a token attends to."""
        if self.top_k:
            named = inputs["indices"][token, : self.counts[token]]
        else:
            keys = torch.arange(self.seen[token])
            named = self._pool_rows(inputs["page_table"], self.sequences[token], keys)
        rows = inputs["cache"].flatten(0, 2).view(torch.uint8)[named]
        if self.kv_dtype != "e4m3_656":
            return rows.view(inputs["cache"].dtype).float() * inputs.get("descale", 1)
        values, scales, rotary = rows.split(ROW_656, 1)
        latent = values.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(SCALED_TOGETHER, 1)
        return torch.cat([latent, rotary.view(torch.bfloat16).float()], 1)

    def attend(self, q: Any, rows: Any) -> Any:
        """Plain attention in the inputs' dtype."""
        return (q @ rows.T * self.scale).softmax(-1) @ rows[:, : self.v_depth]

    def reference(self, inputs: dict[str, Any]) -> AttentionRows:
        parts = []
        for token in sample(CHECKED_TOKENS, len(self.seen)):
            q, rows = inputs["q"][token][None], self.rows(inputs, token)
            parts.append((int32([token]), self.attend(q.float(), rows), self.attend(q, rows.to(q.dtype))))
        return AttentionRows(parts, self.dtype)


def _fa3(problem: Problem, inputs: dict[str, Any]) -> Call:
    q, cache, split = inputs["q"], inputs["cache"], problem.v_depth
    if problem.top_k:
        # Each token is a sequence of its own, whose indices are a table of one-key pages.
        cache, queries = cache.flatten(0, 1)[:, None], [1] * len(q)
        table, lengths, bound = inputs["indices"], int32(problem.counts), problem.top_k
    else:
        queries = problem.queries
        table, lengths, bound = inputs["page_table"], inputs["kv_lengths"], problem.max_keys
    return fa3.attention(
        q[..., split:],
        cache[..., split:],
        cache[..., :split],
        q_v=q[..., :split],
        cu_seqlens_q=offsets(queries),
        max_seqlen_q=max(queries),
        max_seqlen_k=bound,
        page_table=table,
        seqused_k=lengths,
        softmax_scale=problem.scale,
        causal=True,
    )


def _flash_mla(problem: Problem, inputs: dict[str, Any]) -> Call:
    q, cache, scale = inputs["q"], inputs["cache"], problem.scale
    batched = (-1, problem.queries[0] if problem.same_queries else 1)
    if not problem.top_k:
        table, lengths = inputs["page_table"], inputs["kv_lengths"]
        return flash_mla.dense_decode(q.unflatten(0, batched), cache, table, lengths, scale)
    if problem.kv_dtype == "e4m3_656":
        indices = inputs["indices"].unflatten(0, batched)
        return flash_mla.sparse_decode(q.unflatten(0, batched), cache, indices, scale)
    return flash_mla.sparse_prefill(q, cache.flatten(0, 1), inputs["indices"][:, None], scale)


def _flash_mla_takes(problem: Problem) -> bool:
    if (problem.depth, problem.v_depth) != (flash_mla.DEPTH, flash_mla.V_DEPTH) or problem.kv_dtype == "e4m3":
        return False
    if not problem.top_k:
        return problem.kv_dtype in DTYPES and problem.page == flash_mla.PAGE and problem.same_queries
    whole_tiles = problem.heads in flash_mla.SPARSE_HEADS and problem.top_k % flash_mla.TOP_K_MULTIPLE == 0
    return bool(whole_tiles and problem.dtype == torch.bfloat16)


def build(case: Case) -> Trial:
    problem = Problem(case)
    flops, read, written = problem.work()
    first = problem.inputs()
    copies = [first, *(problem.inputs() for _ in range(copies_for(read, first["cache"].nbytes) - 1))]
    check = problem.reference(first).check

    def ours(**choice: Any) -> Entry:
        options = {"scale": problem.scale, "v_depth": problem.v_depth, **choice}
        calls = [
            functools.partial(hotforge.latent_attention, **each, **problem.bounds(), **options)
            for each in copies
        ]
        plan = hotforge.prepare_latent_attention(**calls[0].keywords)
        poisoned = torch.full(
            (len(problem.seen), problem.heads, problem.v_depth), math.nan, dtype=problem.dtype
        )
        return Entry(calls, {**check(calls[0](out=poisoned)), "config": plan.config, "origin": plan.origin})

    entries: dict[str, Callable[[], Entry]] = {}
    if problem.kv_dtype in DTYPES and (problem.v_depth, problem.depth - problem.v_depth) in FA3_DEPTHS:
        entries["fa3"] = lambda: checked([_fa3(problem, inputs) for inputs in copies], check)
    if _flash_mla_takes(problem):
        entries["flashmla"] = lambda: checked([_flash_mla(problem, inputs) for inputs in copies], check)
    return Trial(flops, read + written, ours, entries)
