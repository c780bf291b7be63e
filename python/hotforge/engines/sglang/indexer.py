"""DeepSeek's indexer: hotforge's two calls in place of DeepGEMM's, which keeps its other kernels."""

import dataclasses
import importlib
from typing import Any

import torch

from hotforge.compat import deep_gemm
from hotforge.engines.cases import Limits
from hotforge.engines.indexer import indexer_cases, is_timed, stand_in
from hotforge.engines.sglang.limits import limits_of
from hotforge.engines.takeover import Kind, Takeover

INDEXER = "sglang.srt.layers.attention.dsa.dsa_indexer.Indexer"

# Sequences that share a prefix each bring a copy of its keys to a prompt's call, so the cache is no bound.
_JOINED_KEYS = 1 << 24
_UNCLEANED = {"clean_logits": False}


class Indexers:
    """The indexers of a scheduler's models. The first one's sizes are those that are prepared."""

    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover
        self._kind: Kind | None = None
        self._shape = (0, 0)
        self._limits = Limits(0, 0, 0)

    def offer(self, name: str, layer: Any, runner: Any) -> None:
        if f"{type(layer).__module__}.{type(layer).__name__}" != INDEXER:
            self._takeover.leave(name, f"an indexer of another design, {type(layer).__name__}")
            return
        heads, depth = shape = layer.n_heads, layer.head_dim
        if not is_timed(heads, depth):
            self._takeover.leave(
                name, f"an indexer of {heads} heads of depth {depth}, not timed against DeepGEMM's"
            )
            return
        if self._kind is None:
            # A decoding call scores as many keys as its table could hold.
            room = runner.req_to_token_pool.req_to_token.shape[1]
            self._limits = dataclasses.replace(limits_of(runner), keys=room + -room % runner.page_size)
            self._shape = shape
        elif shape != self._shape:
            self._takeover.leave(name, f"an indexer of {heads} heads, unlike the model's first")
            return
        cases = indexer_cases(heads, depth, self._limits, _JOINED_KEYS)
        self._kind = self._takeover.offer(name, f"the indexer, {heads} heads of depth {depth}", cases)

    def install(self) -> None:
        """SGLang first looks these up in DeepGEMM's module when it runs the model."""
        if self._kind is None or not self._kind.ready:
            return
        stock = importlib.import_module("deep_gemm")
        for function, obstacle in (
            (deep_gemm.fp8_mqa_logits, self._prompt_obstacle),
            (deep_gemm.fp8_paged_mqa_logits, self._decode_obstacle),
        ):
            original = getattr(stock, function.__name__)
            call = stand_in(function, original, self._takeover, self._kind, self._shape, obstacle)
            setattr(stock, function.__name__, call)

    def _prompt_obstacle(self, q: Any, keys: Any, *rest: Any, **options: Any) -> str:
        if len(rest) != 3 or options != _UNCLEANED or not _is_e4m3(q):
            return "an indexer call with other arguments than the usual ones"
        if len(q) > self._limits.tokens or len(keys[0]) > _JOINED_KEYS:
            return f"an indexer call of {len(q)} tokens and {len(keys[0])} keys, more than were prepared"
        return ""

    def _decode_obstacle(self, q: Any, pages: Any, *rest: Any, **options: Any) -> str:
        if len(rest) != 5 or options != _UNCLEANED or not _is_e4m3(q) or rest[1].ndim != 2:
            return "an indexer call with other arguments than the usual ones"
        limits, (_, lengths, _, _, keys) = self._limits, rest
        if len(q) > limits.sequences * limits.step or lengths.numel() > limits.tokens or keys > limits.keys:
            return f"an indexer call of {lengths.numel()} tokens and {keys} keys, more than were prepared"
        return ""


def _is_e4m3(q: Any) -> bool:
    return isinstance(q, torch.Tensor) and q.dtype == torch.float8_e4m3fn
