"""Repeats each latent attention call that the plugin takes, and each of its prompts, on vLLM's own kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Compare = Callable[[str, Tensor, Tensor, Tensor], None]


def shadow_absorbed(impl: Any, compare: Compare) -> None:
    """The back ends reach their kernels in several ways, so this runs the whole method a second time."""
    forward, attend, took = impl.forward_mqa, impl.attend, []

    def watched(*arguments: Any, **keywords: Any) -> Any:
        result = attend(*arguments, **keywords)
        took.append(result is not None)
        return result

    def both(q: Any, cache: Tensor, batch: Any, layer: Any) -> Any:
        took.clear()
        out, lse = forward(q, cache, batch, layer)
        if any(took):
            # The result may lie in a buffer of vLLM's, which the second run fills again.
            out, kinds, impl.kinds = out.clone(), impl.kinds, {}
            stock, _ = forward(q, cache, batch, layer)
            impl.kinds = kinds
            rows = torch.arange(len(out), device=out.device) < batch.query_start_loc[-1]
            compare("latent", out, stock, rows[:, None, None])
        return out, lse

    impl.attend, impl.forward_mqa = watched, both


def shadow_prompts(prompts: Any, compare: Compare) -> None:
    attend = prompts.attend

    def both(q: Tensor, k: Tensor, v: Tensor, call: dict[str, Any]) -> Any:
        ours = attend(q, k, v, call)
        if ours is None:
            return None
        base: Any = type(prompts).__bases__[-1]
        stock = base._flash_attn_varlen_diff_headdims(prompts, q, k, v, **call | {"out": None})
        # vLLM discards the rows of a sequence that has no keys in this chunk.
        rows = torch.arange(len(q), dtype=torch.int32, device=q.device)
        owners = torch.searchsorted(call["cu_seqlens_q"][1:], rows, right=True)
        valid = (torch.nn.functional.pad(call["cu_seqlens_k"].diff(), (0, 1))[owners] > 0)[:, None, None]
        if call["return_softmax_lse"]:
            ratios = (ours[1] - stock[1]).exp().T[..., None]
            compare("latent/lse", ratios, torch.ones_like(ratios), valid)
        out, stock_out = (each[0] if isinstance(each, tuple) else each for each in (ours, stock))
        compare("latent/prompt", out, stock_out, valid)
        return ours

    prompts.attend = both


def install(compare: Compare) -> None:
    from hotforge.engines.vllm import latent

    initialise = latent.Part.__init__

    def shadowed(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **keywords)
        (shadow_absorbed if isinstance(self, latent.Absorbed) else shadow_prompts)(self, compare)

    setattr(latent.Part, "__init__", shadowed)  # noqa: B010
