"""A case's sequences, and the index tensors that describe them."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from bench.trial import Case


def int32(values: Iterable[int]) -> Any:
    return torch.tensor(list(values), dtype=torch.int32)


def offsets(lengths: Iterable[int]) -> Any:
    return int32(itertools.accumulate(lengths, initial=0))


class Batch:
    def __init__(self, case: Case) -> None:
        self.queries: list[int] = [queries for count, queries, _ in case["batch"] for _ in range(count)]
        self.keys: list[int] = [keys for count, _, keys in case["batch"] for _ in range(count)]
        self.same_queries = len(set(self.queries)) == 1
        # The bound that calls pass.
        self.max_keys: int = case.get("max_keys", max(self.keys))
        if self.max_keys < max(self.keys):
            raise ValueError(f"max_keys is {self.max_keys}, and a sequence has {max(self.keys)} keys")

    def tokens(self, causal: bool) -> list[tuple[int, int]]:
        """Each query token's sequence, and how many of its keys the token sees."""
        return [
            (sequence, max(keys - later, 0) if causal else keys)
            for sequence, (queries, keys) in enumerate(zip(self.queries, self.keys, strict=True))
            for later in reversed(range(queries))
        ]

    def page_table(self, page: int) -> tuple[Any, int]:
        """A new table of shuffled pages with room for `max_keys`, and the number of pages in the pool."""
        pages = [math.ceil(keys / page) for keys in self.keys]
        table = torch.zeros(len(pages), math.ceil(self.max_keys / page), dtype=torch.int32)
        table[torch.arange(table.shape[1]) < int32(pages)[:, None]] = torch.randperm(sum(pages)).int()
        return table, sum(pages)
