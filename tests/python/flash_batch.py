"""Inputs and references for the tests of hotforge.compat.flash_attn."""

import itertools
import math

import torch
from plain import attend

HEADS, KV_HEADS, DEPTH, PAGE, ROOM = 8, 2, 64, 16, 192
E4M3 = torch.float8_e4m3fn
ONE = torch.zeros(1)
ROWS = torch.zeros(1, 1, KV_HEADS, DEPTH, dtype=torch.bfloat16)


class Batch:
    """Sequences of the given lengths, in each of the forms that the calls take. Unused memory is NaN."""

    def __init__(self, device, queries, keys, dtype=torch.bfloat16):
        self.device, self.queries, self.keys = device, queries, keys
        self.q = [torch.randn(n, HEADS, DEPTH, device=device).bfloat16() for n in queries]
        self.k, self.v = (
            [torch.randn(n, KV_HEADS, DEPTH, device=device).to(dtype) for n in keys] for _ in "kv"
        )
        pages = len(keys) * ROOM // PAGE
        self.table = torch.randperm(pages, device=device).int().view(len(keys), -1)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])

    def caches(self, lengths=None, pads=(0, 0, 0)):
        both = torch.full((2, len(self.keys), ROOM, KV_HEADS, DEPTH), math.nan, device=self.device)
        for b, length in enumerate(lengths or self.keys):
            for side, rows in enumerate((self.k[b], self.v[b])):
                both[side, b, pads[b] : pads[b] + length] = rows[:length].float()
        return both.to(self.k[0].dtype)

    def pages(self, lengths=None):
        return self.caches(lengths).view(2, -1, PAGE, KV_HEADS, DEPTH)[:, self.table.flatten().argsort()]

    def check(self, result, **options):
        out, lse = result if isinstance(result, tuple) else (result, None)
        expected = [attend(*each, **options) for each in zip(self.q, self.k, self.v, strict=True)]
        assert out.dtype == torch.bfloat16
        close(out.flatten(0, -3), torch.cat([values for values, _ in expected]))
        if lse is not None:
            join = torch.stack if out.ndim == 4 else lambda parts: torch.cat(parts, 1)
            close(lse, join([sums for _, sums in expected]))


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=0.015, rtol=0.01)
