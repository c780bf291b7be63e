"""What the operations' checks of their outputs share."""

import random
from collections.abc import Iterable
from typing import Any

import torch

from bench.trial import WrongResultError


def sample(count: int, size: int) -> list[int]:
    """Up to `count` places of `size`, with the first and the last among them. Every run draws the same."""
    return sorted({0, size - 1, *random.Random(0).sample(range(size), min(count - 2, size))})


def require_finite(out: Any) -> None:
    if wrong := int((~out.isfinite()).sum()):
        raise WrongResultError(f"{wrong} of {out.numel()} outputs are not finite")


def error_share(shares: Any, what: str) -> dict[str, float]:
    """Takes errors as shares of what each is allowed, and gives the worst as a fact to record."""
    worst = float(shares.max())
    if not worst <= 1:
        raise WrongResultError(f"{what} has {worst:.1f} times the error allowed")
    return {"error_share": round(worst, 3)}


class AttentionRows:
    """fp32 answers for some query tokens.

    Each part is (tokens, their answers [tokens, H, D], and those of plain attention in the output's dtype).
    """

    def __init__(self, parts: Iterable[tuple[Any, Any, Any]], q_dtype: Any) -> None:
        self._tokens, self._exact, plain = map(torch.cat, zip(*parts, strict=True))
        # Row by row, as a long row's values are smaller than a short row's rounding error. The unit is Q's,
        # since a kernel rounds the softmax's weights to that dtype.
        unit = torch.finfo(q_dtype).eps * self._exact.abs().amax((1, 2))
        self._allowed = 2 * (plain - self._exact).abs().amax((1, 2)) + unit

    def check(self, out: Any) -> dict[str, float]:
        require_finite(out)
        shares = (out.flatten(0, -3)[self._tokens] - self._exact).abs().amax((1, 2)) / self._allowed
        return error_share(shares, f"row {int(self._tokens[shares.argmax()])}")
