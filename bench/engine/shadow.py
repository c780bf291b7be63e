"""Repeats each call that the plugin takes on vLLM's own kernel, and compares. It works inside graphs too."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.engine import shadow_latent, shadow_top_k

VARIABLE = "BENCH_ENGINE_SHADOW"
_NAMES = (
    *("attention", "e4m3", "cascade", "latent", "latent/prompt", "latent/lse"),
    *("indexer/prompt", "indexer/decode", "top-k"),
)

# For each kind of call: how many there were, and the worst error as a share of its row's largest value.
_tallies: dict[str, Tensor] = {}


def _compare(name: str, ours: Tensor, stock: Tensor, valid: Tensor) -> None:
    ours, stock = (torch.where(valid, each.float(), 0) for each in (ours, stock))
    errors = (ours - stock).abs().amax(-1) / stock.abs().amax(-1).clamp(min=1e-20)
    tally = _tallies[name]
    tally[0] += 1
    tally[1] = torch.maximum(tally[1], errors.nan_to_num(torch.inf).max())


def take() -> dict[str, list[float]]:
    """The tallies since last time."""
    taken = {name: tally.tolist() for name, tally in _tallies.items()}
    for tally in _tallies.values():
        tally.zero_()
    return {name: tally for name, tally in taken.items() if tally[0]}


def _shadow_attention(impl_class: Any) -> None:
    attend = impl_class.attend

    def both(self: Any, layer: Any, *arguments: Any) -> None:
        attend(self, layer, *arguments)
        *inputs, batch, out = arguments
        stock = super(impl_class, self).forward(layer, *inputs, batch, torch.zeros_like(out))
        rows = torch.arange(len(out), device=out.device) < batch.query_start_loc[-1]
        name = "e4m3" if self.e4m3 else "cascade" if getattr(batch, "use_cascade", False) else "attention"
        _compare(name, out, stock, rows[:, None, None])

    impl_class.attend = both


def _shadow_indexer(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    from vllm.utils import deep_gemm

    @functools.wraps(function)
    def both(*arguments: Any, **keywords: Any) -> Tensor:
        ours = function(*arguments, **keywords)
        stock = inspect.unwrap(getattr(deep_gemm, f"_{function.__name__}_impl"))(*arguments, **keywords)
        starts, ends = (
            (0, arguments[3]) if "paged" in function.__name__ else (arguments[3][:, None], arguments[4])
        )
        columns = torch.arange(ours.shape[1], device=ours.device)
        _compare(name, ours, stock, (columns >= starts) & (columns < ends.reshape(-1, 1)))
        return ours

    return both


def install() -> None:
    from hotforge.compat import deep_gemm
    from hotforge.engines.takeover import Takeover
    from hotforge.engines.vllm.attention import Attends

    _shadow_attention(Attends)
    for name, function in {"prompt": "fp8_fp4_mqa_logits", "decode": "fp8_fp4_paged_mqa_logits"}.items():
        setattr(deep_gemm, function, _shadow_indexer(getattr(deep_gemm, function), f"indexer/{name}"))
    shadow_latent.install(_compare)
    shadow_top_k.install(_compare)
    initialise = Takeover.__init__

    # By then the worker has its device, and is in no graph's pool.
    def with_tallies(self: Any, *arguments: Any) -> None:
        initialise(self, *arguments)
        for name in _NAMES:
            _tallies[name] = torch.zeros(2, device=self.device)

    setattr(Takeover, "__init__", with_tallies)  # noqa: B010
