"""FlashAttention-3's calls with `qv`, which add qv . v to each score. That is latent attention."""

from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, latent_attention
from hotforge.compat._flash_launch import with_rows
from hotforge.compat._flash_options import E4M3

# The options of `flash_attention` that latent attention lacks, by FlashAttention's names.
_LACKS = {
    "window": "window_size",
    "chunk": "attention_chunk",
    "softcap": "softcap",
    "alibi_slopes": "alibi_slopes",
    "q_lengths": "seqused_q",
    "first_keys": "cache_leftpad",
    "mask": "dynamic_causal",
}
_SHARED = (
    *("q_offsets", "kv_lengths", "page_table", "max_queries", "max_keys"),
    *("causal", "sinks", "out", "return_lse", "batch_invariant"),
)


def _check(name: str, qv: Tensor, v: Tensor, options: dict[str, Any]) -> None:
    for option, theirs in _LACKS.items():
        if (value := options.get(option)) is not None and (option != "softcap" or value):
            raise InvalidArgumentError(
                f"{theirs} is given beside {name}, and latent attention has none; drop it"
            )
    if v.ndim < 3 or v.shape[-2] != 1 or qv.shape[-1] != v.shape[-1]:
        raise InvalidArgumentError(
            f"{name} is a tensor {list(qv.shape)}, and v is {list(v.shape)}; "
            "give them one depth, and v one head"
        )
    if v.dtype == E4M3:
        raise InvalidArgumentError(
            f"v is {E4M3} beside {name}; call hotforge.latent_attention, with its descale"
        )


def attend_latent(
    name: str, qv: Tensor | None, q: Tensor | None, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Any:
    """`name` is the caller's for qv. With no q, the rows have no rotary part."""
    if qv is None:
        raise InvalidArgumentError("only_qv is True, but there is no qv; pass the queries' latent part")
    _check(name, qv, v, options)
    call = {option: options[option] for option in _SHARED if options.get(option) is not None}
    if (slots := options.get("slot_table")) is not None:
        call["page_table"] = slots[:, None]
    if (offsets := options.get("kv_offsets")) is not None:
        # Ragged keys are pages of one.
        steps = torch.arange(call.get("max_keys", len(v)), dtype=offsets.dtype, device=offsets.device)
        call["page_table"] = offsets[:-1, None] + steps
        call.setdefault("kv_lengths", offsets.diff())
    if q is not None:
        call |= {"q_rotary": q, "cache_rotary": k}
    scale, depth = options["scale"], qv.shape[-1] + (0 if q is None else q.shape[-1])
    call |= {"q": qv, "cache": v, "v_depth": v.shape[-1], "scale": depth**-0.5 if scale is None else scale}
    return latent_attention(**with_rows(call))
