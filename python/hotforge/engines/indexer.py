"""DeepSeek's indexer in any engine: hotforge's two calls in place of DeepGEMM's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from hotforge.engines.cases import Case, Limits, batch_cases
from hotforge.engines.takeover import REFUSALS, Kind, Takeover

_PAGE = 64


def is_timed(heads: int, depth: int) -> bool:
    """Whether hotforge is known to be no slower than DeepGEMM."""
    return heads in (32, 64) and depth == 128


def indexer_cases(heads: int, depth: int, limits: Limits, joined_keys: int) -> list[Case]:
    variant = {"op": "fp8_index", "heads": heads, "depth": depth, "mask": "range"}
    # A prompt's call joins the keys of several sequences, and a draft token may become a sequence of its own.
    joined = dataclasses.replace(limits, sequences=1, keys=joined_keys)
    flat = dataclasses.replace(limits, sequences=limits.sequences * limits.step)
    paged = variant | {"layout": "paged", "page": _PAGE}
    return [
        *batch_cases("index/prefill", variant, joined, decodes=False, prompts=True),
        *batch_cases("index/decode", paged, flat, decodes=True, prompts=False),
    ]


def stand_in(
    function: Callable[..., Any],
    original: Callable[..., Any],
    takeover: Takeover,
    kind: Kind,
    shape: tuple[int, int],
    obstacle: Callable[..., str] = lambda *arguments, **keywords: "",
) -> Callable[..., Any]:
    """`function` for the calls that were prepared, and `original` for the rest.

    `shape` is the heads and their depth. `obstacle` may find in a call's arguments a reason to leave it.
    """

    @functools.wraps(original)
    def call(q: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if kind.ready:
            sizes = (q if isinstance(q, torch.Tensor) else q[0]).shape
            page = keys.shape[1] if isinstance(keys, torch.Tensor) else _PAGE
            if sizes[-2:] != shape or page != _PAGE:
                takeover.decline(f"an indexer call with queries {list(sizes)} and pages of {page}")
            elif reason := obstacle(q, keys, *arguments, **keywords):
                takeover.decline(reason)
            else:
                try:
                    return function(q, keys, *arguments, **keywords)
                except REFUSALS as error:
                    takeover.decline(error)
        return original(q, keys, *arguments, **keywords)

    return call
