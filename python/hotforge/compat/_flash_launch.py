"""The launches of the FlashAttention calls.

An eager call first goes straight to the native module, which spares it the microseconds of looking at every
stride and of passing keywords. If it is refused, it is made again with strided tensors copied.
"""

from typing import Any

import torch
from torch import Tensor

from hotforge import InvalidArgumentError, append_kv, flash_attention
from hotforge._dispatch import DEFAULTS, NATIVE, check


def _rows(tensor: Any) -> Any:
    """FlashAttention copies a tensor whose last dimension is strided, where hotforge would refuse it."""
    strided = isinstance(tensor, Tensor) and tensor.ndim > 0 and tensor.stride(-1) != 1
    return tensor.contiguous() if strided else tensor


def with_rows(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value if name == "out" else _rows(value) for name, value in options.items()}


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        arguments = {**DEFAULTS["flash_attention"], "q": q, "k": k, "v": v, **options}
        try:
            return NATIVE["flash_attention"].call(tuple(arguments.values()))
        except InvalidArgumentError:
            pass
    return flash_attention(_rows(q), _rows(k), _rows(v), **with_rows(options))


def _connect(q: Tensor, new: dict[str, Any], options: dict[str, Any]) -> None:
    """Makes the tensors that the append writes and attention reads, and passes them to both."""
    new["slot_table"], new["page_table"] = options["slot_table"], options["page_table"]
    new["kv_lengths"], options["q"] = options["kv_lengths"], q
    lengths = torch.empty_like(new["kv_lengths"], dtype=torch.int32)
    new["out_lengths"] = options["kv_lengths"] = lengths
    local = options["causal"] or "window" in options or "chunk" in options
    if local or options["alibi_slopes"] is not None:
        # Queries are placed back from the last key, so one goes with each key that is dropped.
        new["out_q_lengths"] = options["q_lengths"] = torch.empty_like(lengths)
        options["fill_out"] = True
    if "rotary_cos" in new or "out_q_lengths" in new:
        new["q"], new["q_offsets"] = q, options["q_offsets"]
    if "rotary_cos" in new:
        new["q_out"] = options["q"] = torch.empty_like(q, memory_format=torch.contiguous_format)
        new["q_same_position"] = not local


def append_and_attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, new: dict[str, Any], options: dict[str, Any]
) -> Any:
    """`new` is for `append_kv`. Attention's `options` are checked first, so a refused call writes nothing."""
    _connect(q, new, options)
    options["k"], options["v"] = k_cache, v_cache
    if not torch.compiler.is_compiling():
        attention = tuple({**DEFAULTS["flash_attention"], **options}.values())
        append = {**DEFAULTS["append_kv"], "k_cache": k_cache, "v_cache": v_cache, **new}
        try:
            NATIVE["flash_attention"].check(attention)
            NATIVE["append_kv"].call(tuple(append.values()))
        except InvalidArgumentError:
            pass
        else:
            return NATIVE["flash_attention"].call(attention)
    options = with_rows(options)
    check("flash_attention", options, before=new["out_lengths"])
    append_kv(k_cache=k_cache, v_cache=v_cache, **with_rows(new))
    return flash_attention(**options)
