"""Repeats each top-k that the plugin takes on vLLM's own kernel, and compares the scores that they select."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Compare = Callable[[str, Tensor, Tensor, Tensor], None]


def selected_scores(scores: Tensor, starts: Tensor | None, indices: Tensor) -> Tensor:
    """Each row's, best first, with -inf for its padding. The kernels may then break ties as they like."""
    columns = indices.long() + (0 if starts is None else starts[:, None])
    chosen = scores.gather(1, columns.clamp(0, scores.shape[1] - 1))
    return chosen.masked_fill(indices < 0, -torch.inf).sort(descending=True).values


def compare_rows(
    compare: Compare, scores: Tensor, starts: Tensor | None, ours: Tensor, stock: Tensor
) -> None:
    """A worse score, other padding or a repeat is an infinite error. A better score counts by its size."""
    mine, theirs = (selected_scores(scores, starts, each) for each in (ours, stock))
    repeats = ((ours[:, 1:] <= ours[:, :-1]) & (ours[:, 1:] >= 0)).any(1)
    wrong = (repeats | (mine < theirs).any(1) | ((ours < 0).sum(1) != (stock < 0).sum(1)))[:, None]
    compare("top-k", mine.masked_fill(wrong, torch.inf), theirs, theirs.isfinite() | wrong)


def install(compare: Compare) -> None:
    from hotforge.engines.vllm import top_k

    stand_in = top_k.stand_in

    def shadowed(original: Callable[..., None], read: Callable[..., Any], *rest: Any) -> Callable[..., None]:
        declined = []

        def fall_back(*arguments: Any) -> None:
            declined.append(True)
            original(*arguments)

        ours = stand_in(fall_back, read, *rest)

        def both(*arguments: Any) -> None:
            declined.clear()
            ours(*arguments)
            if declined:
                return
            scores, starts, _, out, _ = read(*arguments)
            copies = [each.clone() if _holds(each, out) else each for each in arguments]
            stock = read(*copies).out.fill_(-1)
            original(*copies)
            compare_rows(compare, scores, starts, out, stock)

        both.__dict__.update(ours.__dict__)
        return both

    setattr(top_k, "stand_in", shadowed)  # noqa: B010


def _holds(argument: Any, out: Tensor) -> bool:
    return isinstance(argument, Tensor) and argument.data_ptr() == out.data_ptr()
