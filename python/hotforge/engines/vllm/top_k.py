"""The top-k after an indexer: hotforge's one kernel in place of vLLM's four."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hotforge
from hotforge.engines.cases import Case, Limits
from hotforge.engines.takeover import REFUSALS, Kind, Takeover
from hotforge.engines.vllm.indexer import is_indexer
from hotforge.engines.vllm.limits import limits_of

_MOST_K = 4096
# (rows, keys) to tune, the costliest first. Other sizes borrow the nearest one's config.
_DECODES = ((32, 4096), (8, 16384), (128, 4096), (1, 16384), (64, 16384), (256, 4096), (4, 65536))
_PROMPTS = ((2048, 16384), (8192, 8192), (512, 65536), (4096, 32768), (2048, 4096))


class Selection(NamedTuple):
    scores: Tensor
    starts: Tensor | None
    ends: Tensor
    out: Tensor
    k: int


def _prompt(scores: Tensor, starts: Tensor, ends: Tensor, out: Tensor, *sizes: int) -> Selection:
    rows, _, _, k = sizes
    if rows == len(scores) == len(starts) == len(ends) == len(out):
        return Selection(scores, starts, ends, out, k)
    return Selection(scores[:rows], starts[:rows], ends[:rows], out[:rows], k)


def _decode(scores: Tensor, lengths: Tensor, out: Tensor, workspace: Tensor, k: int, bound: int) -> Selection:
    return Selection(scores, None, lengths.reshape(-1), out, k)


def _decode_per_row(scores: Tensor, step: int, lengths: Tensor, out: Tensor, *sizes: int) -> Selection:
    # Where a sequence's draft tokens share one length, hotforge refuses the lengths as too few.
    rows, _, _, k = sizes
    return Selection(scores[:rows], None, lengths.reshape(-1)[:rows], out[:rows], k)


# vLLM's operators, and how to read the arguments that it passes them.
OPERATORS: dict[str, Callable[..., Selection]] = {
    "top_k_per_row_prefill": _prompt,
    "top_k_per_row_decode": _decode_per_row,
    "cooperative_topk": _decode,
    "persistent_topk": _decode,
}


def _cases(k: int, limits: Limits) -> list[Case]:
    """A spread of calls to tune. The first has limits, and so stands for every other call too."""
    cases: dict[str, Case] = {}
    decodes = [(min(rows, limits.sequences) * limits.step, keys, True) for rows, keys in _DECODES]
    prompts = [(min(rows, limits.keys), keys, False) for rows, keys in _PROMPTS]
    for count, length, decoding in (*decodes, *prompts):
        rows, keys = min(count, limits.tokens), min(length, limits.keys)
        name = f"top_k/{'decode' if decoding else 'prefill'}/{rows}x{keys}"
        # A decode's rows of scores are as wide as the whole context.
        more = {"max_keys": limits.keys} if decoding else {"causal": True}
        cases[name] = {"id": name, "op": "top_k", "rows": rows, "keys": keys, "k": k, **more}
    first, *rest = cases.values()
    return [first | {"limits": {"rows": limits.tokens, "keys": limits.keys}}, *rest]


def offer(takeover: Takeover, config: Any) -> None:
    layers = config.compilation_config.static_forward_context
    names = [f"{name}/top-k" for name, layer in layers.items() if is_indexer(layer)]
    names = [name for name in names if not takeover.knows(name)]
    k = getattr(config.model_config.hf_text_config, "index_topk", None)
    if not names or not k:
        return
    chosen = getattr(config.kernel_config, "sparse_indexer_topk_backend", "auto")
    if k > _MOST_K or chosen != "auto":
        reason = f"{k} is over {_MOST_K}" if k > _MOST_K else f"sparse_indexer_topk_backend is {chosen}"
        for name in names:
            takeover.leave(name, f"an indexer's top-k, as {reason}")
        return

    limits = limits_of(config)
    # Short prompts that are run as decodes are padded to the longest of them.
    limits = dataclasses.replace(limits, tokens=max(limits.tokens, limits.sequences * limits.step))
    for name in names:
        kind = takeover.offer(name, f"the indexer's top {k}", _cases(k, limits))
    for name, read in OPERATORS.items():
        # A build may lack a kernel, and a draft model's layers come in a second offer.
        original = getattr(torch.ops._C, name, None)
        if original is not None and not hasattr(original, "stands_in"):
            setattr(torch.ops._C, name, stand_in(original, read, takeover, kind, k, limits.keys))


def stand_in(
    original: Callable[..., None],
    read: Callable[..., Selection],
    takeover: Takeover,
    kind: Kind,
    k: int,
    context: int,
) -> Callable[..., None]:
    def call(*arguments: Any, **keywords: Any) -> None:
        if kind.ready and not keywords:
            scores, starts, ends, out, wanted = read(*arguments)
            if wanted != k:
                takeover.decline(f"a top-k of {wanted}, where the model's is {k}")
            else:
                try:
                    hotforge.top_k(scores, k, out=out, key_starts=starts, key_ends=ends, max_num_keys=context)
                    return
                except REFUSALS as error:
                    takeover.decline(error)
        original(*arguments, **keywords)

    setattr(call, "stands_in", True)  # noqa: B010
    return call
