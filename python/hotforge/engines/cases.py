"""An engine's kinds of call, as workload cases."""

from dataclasses import dataclass
from typing import Any

import torch

Case = dict[str, Any]
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}

# (sequences, keys) of decoding, and (sequences, queries, keys) of prompts. Tuning takes them in turns, so the
# costliest come first. Other sizes borrow the nearest one's config.
_DECODES = ((32, 4096), (128, 1024), (8, 4096), (1, 4096), (256, 2048), (64, 2048), (16, 4096), (2, 8192))
_PROMPTS = (
    (1, 2048, 2048),
    (1, 8192, 8192),
    (4, 2048, 2048),
    (1, 512, 512),
    (1, 2048, 16384),
    (16, 128, 128),
)
_ROWS = (32, 2048, 1, 128, 8192, 16, 64, 512, 4, 256, 8, 1024, 2)


@dataclass(frozen=True)
class Limits:
    """The most that one call can hold."""

    sequences: int
    tokens: int
    keys: int
    # The queries of a decoding sequence: its own token, and the draft's.
    step: int = 1


def _case(name: str, variant: Case, limits: Limits, sequences: int, queries: int, keys: int) -> Case:
    keys = min(keys, limits.keys)
    queries = min(queries, keys, limits.tokens)
    sequences = min(sequences, limits.sequences, limits.tokens // queries)
    return {"id": f"{name}/{sequences}x{queries}x{keys}", **variant, "batch": [[sequences, queries, keys]]}


def batch_cases(name: str, variant: Case, limits: Limits, *, decodes: bool, prompts: bool) -> list[Case]:
    """A spread of batches to tune. The first has limits, and so stands for every other batch too."""
    ranked = []
    for rank, (sequences, keys) in enumerate(_DECODES if decodes else ()):
        # Engines decode in graphs, whose bound is the whole context.
        case = _case(name, variant, limits, sequences, limits.step, keys) | {"max_keys": limits.keys}
        ranked.append((rank, case))
    ranked += enumerate(_case(name, variant, limits, *sizes) for sizes in _PROMPTS if prompts)
    cases = list({case["id"]: case for _, case in sorted(ranked, key=lambda each: each[0])}.values())
    cases[0]["limits"] = {"sequences": limits.sequences, "tokens": limits.tokens, "keys": limits.keys}
    return cases


def linear_cases(name: str, variant: Case, tokens: int) -> list[Case]:
    """The same for a linear layer. An image encoder's may get more rows than the engine's tokens."""
    rows = dict.fromkeys(min(each, tokens) for each in _ROWS)
    cases = [{"id": f"{name}/m{m}", **variant, "m": m} for m in rows]
    cases[0]["limits"] = {"m": 1 << 20}
    return cases


def mask_keys(causal: bool, window: tuple[int, int]) -> Case:
    """For flash_attention's keywords of the same names."""
    left, right = window
    if causal:
        return {"mask": "causal", "window": left + 1 if left >= 0 else None}
    return {"mask": {"kind": "window", "left": left, "right": right}}
