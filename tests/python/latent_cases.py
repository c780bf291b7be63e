"""Latent attention's inputs, with NaN wherever a kernel must not read, and its answers in fp64."""

import dataclasses
import itertools
import math

import torch

E4M3 = torch.float8_e4m3fn


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@dataclasses.dataclass
class Case:
    # (queries, keys) of each sequence.
    batch: list
    heads: int = 16
    depth: int = 576
    v_depth: int = 512
    dtype: torch.dtype = torch.bfloat16
    cache: str = "wide"
    page: int = 64
    top_k: int = 0
    counts: bool = False
    causal: bool = True
    sinks: bool = False
    apart: bool = False
    # Tokens before and after the batch.
    padding: tuple = (0, 0)
    scale: float = 0.07


def stored(case, values):
    """The cache that holds such values, and what it then holds."""
    if case.cache == "wide":
        return values.to(case.dtype), values.to(case.dtype).double()
    if case.cache == "e4m3":
        return values.to(E4M3), values.to(E4M3).double() * 0.75
    scales = torch.rand(*values.shape[:2], 4, device="cuda") * 0.02 + 0.005
    latent, rotary = (64 * values[..., :512]).clamp(-448, 448).to(E4M3), values[..., 512:].bfloat16()
    held = torch.cat([latent.double() * scales.repeat_interleave(128, -1), rotary.double()], -1)
    return torch.cat([each.view(torch.uint8) for each in (latent, scales, rotary)], -1), held


class Instance:
    def __init__(self, case):
        self.case = case
        queries, keys = zip(*case.batch, strict=True)
        pages = [math.ceil(each / case.page) for each in keys]
        order = torch.randperm(sum(pages) + 1, device="cuda").int().split([*pages, 1])
        table = torch.full((len(pages), max(pages) + 1), 1 << 30, dtype=torch.int32, device="cuda")
        cache, held = stored(case, torch.randn(sum(pages) + 1, case.page, case.depth, device="cuda"))
        self.pool = held.flatten(0, 1)
        # The rows of the pool that each token sees.
        self.seen = [int32([])] * case.padding[0]
        for sequence, (count, length) in enumerate(case.batch):
            table[sequence, : pages[sequence]] = order[sequence]
            places = torch.arange(length, device="cuda")
            rows = (table[sequence, places // case.page] * case.page + places % case.page).int()
            self.seen += [rows[: max(length - later * case.causal, 0)] for later in reversed(range(count))]
        self.seen += [int32([])] * case.padding[1]
        self.q = torch.randn(len(self.seen), case.heads, case.depth, device="cuda").to(case.dtype)
        self.keywords = {"scale": case.scale, "v_depth": case.v_depth}
        if case.top_k:
            self._choose_keys()
        else:
            offsets = int32(list(itertools.accumulate(queries, initial=case.padding[0])))
            self.keywords |= {"page_table": table, "kv_lengths": int32(keys), "causal": case.causal}
            self.keywords |= {"q_offsets": offsets, "max_queries": max(queries)}
        unread = torch.ones(len(self.pool), dtype=torch.bool, device="cuda")
        unread[torch.cat(self.seen)] = False
        cache.view(torch.uint8).flatten(0, 1)[unread] = 255
        self.keywords |= {"q": self.q, "cache": cache}
        if case.apart:
            for name, whole in (("q", self.q), ("cache", cache)):
                parts = (whole[..., : case.v_depth].clone(), whole[..., case.v_depth :].clone())
                self.keywords[name], self.keywords[f"{name}_rotary"] = parts
        if case.cache == "e4m3":
            self.keywords["descale"] = torch.tensor([0.75], device="cuda")
        if case.sinks:
            self.keywords["sinks"] = torch.randn(case.heads, device="cuda") * 3 + 2

    def _choose_keys(self):
        """With repeats, and with indices outside the pool among them."""
        k = self.case.top_k
        wild = int32([-1, -(1 << 31), len(self.pool), (1 << 31) - 1])
        indices, counts = wild[torch.randint(4, (len(self.seen), k))], []
        for token, rows in enumerate(self.seen):
            counts.append(int(torch.randint(k + 1, ())) if self.case.counts else k)
            taken = torch.rand(k, device="cuda") < (0.8 if token % 2 else 1) * bool(len(rows))
            indices[token, taken] = rows[torch.randint(max(len(rows), 1), (int(taken.sum()),))]
            self.seen[token] = indices[token, : counts[-1]][taken[: counts[-1]]]
        self.keywords |= {"indices": indices} | ({"index_counts": int32(counts)} if self.case.counts else {})

    def answers(self, dtype):
        """The output, LSE and top scores of plain attention in that dtype."""
        results = []
        for q, rows in zip(self.q.to(dtype), self.seen, strict=True):
            keys = self.pool[rows].to(dtype)
            scores = torch.nn.functional.pad(q @ keys.T * self.case.scale, (0, 1), value=-math.inf)
            top = scores.amax(1)
            if self.case.sinks:
                scores[:, -1] = self.keywords["sinks"]
            weights = scores.softmax(1)[:, :-1]
            results.append((weights @ keys[:, : self.case.v_depth], scores.double().logsumexp(1), top))
        out, lse, top = (torch.stack(each).double() for each in zip(*results, strict=True))
        return out, lse.T, top.T

    def check(self, out, lse=None, top=None):
        if not hasattr(self, "exact"):
            self.exact = self.answers(torch.float64)
            self.plain_error = float((self.answers(self.case.dtype)[0] - self.exact[0]).abs().max())
        allowed = 2 * self.plain_error + torch.finfo(self.case.dtype).eps / 8
        assert float((out.flatten(0, -3) - self.exact[0]).abs().max()) <= allowed, self.case
        # Scaled keys are rounded to the dtype.
        share = 8 * torch.finfo(self.case.dtype).eps if self.case.cache == "e4m3_656" else 1e-3
        near = {"atol": share * max(abs(self.case.scale) / 0.07, 1), "rtol": 0, "check_dtype": False}
        for ours, exact in zip((lse, top), self.exact[1:], strict=True):
            if ours is not None:
                torch.testing.assert_close(ours, exact, **near)
