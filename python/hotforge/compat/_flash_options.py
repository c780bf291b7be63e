"""Turns FlashAttention's arguments into those of `flash_attention`, or refuses them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, Mask

E4M3 = torch.float8_e4m3fn
_E4M3_MAX = 448
_MOST_KEYS = 1 << 29

# Keywords of the engines' builds that are refused unless they are None, with what to do instead.
_FIXES = {
    **dict.fromkeys(
        ["mask_mod", "score_mod", "block_sparse_tensors", "rel_bias"],
        "call hotforge.flash_attention with a Mask",
    ),
    **dict.fromkeys(["sfq", "sfk", "sfv"], "pass 16-bit tensors, or e4m3 ones with descales"),
    **dict.fromkeys(["gather_kv_indices", "gather_kv_valid_length"], "pass the keys as a block_table"),
}
# These mean something only beside a refused one.
_UNREAD = {"aux_tensors", "aux_tensor_leading_dims", "rel_bias_prep_cache", "rel_bias_presheared"}


def refuse(**arguments: object) -> None:
    """Raises an error for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            shown = value if isinstance(value, int | float) else f"a {type(value).__name__}"
            shown = f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else shown
            fix = _FIXES.get(name, "leave it out")
            raise InvalidArgumentError(f"{name} is {shown}, and hotforge does not support it; {fix}")


def one_of(name: str, value: Any, alias: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise InvalidArgumentError(f"{name} and {alias} are both given; they mean the same, so drop one")
    return other if value is None else value


def add_further(keywords: dict[str, Any], options: dict[str, Any]) -> None:
    """Takes the rarer keywords. Python matches these slowly, so a signature names any that is usual."""
    for name, value in keywords.items():
        if name in _FIXES:
            refuse(**{name: value})
        elif name == "learnable_sink":
            options["sinks"] = one_of("sinks", options["sinks"], name, value)
        elif name == "return_lse":
            options[name] = options[name] or value
        elif name not in _UNREAD:
            raise TypeError(f"{name} is an unexpected keyword argument; leave it out")


def table_rows(table: Tensor, indices: Tensor) -> Tensor:
    """An index outside the table gives a row that names no page."""
    if table.ndim != 2 or indices.ndim != 1:
        raise InvalidArgumentError(
            f"page_table is {list(table.shape)} and cache_batch_idx is {list(indices.shape)}; "
            "pass [rows, max_pages] and [B]"
        )
    return torch.nn.functional.pad(table, (0, 0, 0, 1), value=-1)[indices.clamp(-1, len(table))]


def descale(tensor: Any) -> Any:
    return tensor.reshape(1, 1) if isinstance(tensor, Tensor) and tensor.shape in ((), (1,)) else tensor


def causal_where(flags: Tensor, batch: int) -> Mask:
    """Causal for the sequences whose flag is set. The others see every key."""
    if not isinstance(flags, Tensor) or flags.ndim != 1 or len(flags) < batch:
        shown = list(flags.shape) if isinstance(flags, Tensor) else flags
        raise InvalidArgumentError(f"dynamic_causal is {shown}; pass a tensor of {batch} flags")
    return Mask.causal() | Mask.key_range(end=flags[:batch].logical_not().int() * _MOST_KEYS)


def narrowed(result: Any, scale: Tensor, out: Tensor | None) -> Any:
    """A call's result, with its output divided by `scale` and rounded to e4m3."""
    if isinstance(result, tuple):
        return narrowed(result[0], scale, out), result[1]
    if not isinstance(scale, Tensor) or scale.numel() != 1:
        shown = list(scale.shape) if isinstance(scale, Tensor) else scale
        raise InvalidArgumentError(f"output_scale is {shown}; pass a tensor of one number")
    if out is not None and (out.dtype != E4M3 or out.shape != result.shape):
        raise InvalidArgumentError(
            f"out is {out.dtype} {list(out.shape)}; with output_scale, pass {E4M3} {list(result.shape)}"
        )
    values = (result.float() / scale.reshape(())).clamp_(-_E4M3_MAX, _E4M3_MAX)
    return values.to(E4M3) if out is None else out.copy_(values)


def translate(
    q: Tensor,
    k: Tensor,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    window_size: Sequence[int | None] | None,
    attention_chunk: int | None,
    num_splits: int,
    options: dict[str, Any],
    appending: bool = False,
) -> Tensor:
    """Adds what the three calls share to `options`, and returns the q to use."""
    if window_size is not None:
        left, right = window_size
        left = -1 if left is None else left
        right = -1 if right is None else right
        if left >= 0 or right >= 0:
            options["window"] = (max(left, -1), max(right, -1))
    if attention_chunk:
        options["chunk"] = attention_chunk
    # This is how vLLM and SGLang ask for it. SGLang's deterministic mode leaves some calls at its wrapper's
    # default of 1, so that default must count too.
    if num_splits == 1:
        options["batch_invariant"] = True
    # As in FlashAttention, a descale belongs to an e4m3 tensor and means nothing beside a 16-bit one.
    if k.dtype == E4M3:
        q_descale, k_descale, options["v_descale"] = [descale(each) for each in descales]
        if q.dtype == E4M3 and not appending:
            options["q_descale"] = q_descale
        elif q.dtype == E4M3:
            # append_kv may rotate the queries, and takes 16-bit ones.
            q = q.to(torch.bfloat16)
            if q_descale is not None:
                k_descale = q_descale if k_descale is None else q_descale * k_descale
        options["k_descale"] = k_descale
    return q
