"""The masks that transformers' models are given.

A model may do anything with its mask, so each has the values that eager attention's would have.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

# What models and torch.compile ask of a tensor without reading its values.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad is_cuda is_leaf is_mkldnn is_nested"
_METHODS = "size dim numel stride storage_offset untyped_storage is_conj is_neg _is_view"
_METADATA = {
    *[getattr(Tensor, name).__get__ for name in [*_PROPERTIES.split(), "is_quantized", "is_sparse", "_base"]],
    *[getattr(Tensor, name) for name in _METHODS.split()],
}


@dataclass
class Pattern:
    """A mask that kernels follow without a tensor. The queries are the last keys, if it is causal."""

    causal: bool
    window: int | None
    # Boolean [B, 1, 1, Sk].
    padding: Tensor | None
    # The mask's values, from the time that a model first reads or edits them.
    values: Tensor | None = None


class LazyMask(Tensor):  # type: ignore[misc, unused-ignore]
    """An additive [B, 1, Sq, Sk] mask that takes no memory until an operation needs its values."""

    pattern: Pattern

    def written_out(self) -> Tensor:
        pattern = self.pattern
        if pattern.values is None:
            queries, keys = self.shape[2:]
            key = torch.arange(keys, device=self.device)
            position = torch.arange(keys - queries, keys, device=self.device)[:, None]
            values = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            lowest = torch.finfo(self.dtype).min
            if pattern.causal:
                values.masked_fill_(key > position, lowest)
            if pattern.window:
                values.masked_fill_(key <= position - pattern.window, lowest)
            if pattern.padding is not None:
                values.masked_fill_(~pattern.padding, lowest)
            pattern.values = values
        return pattern.values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.to and isinstance(args[0], LazyMask) and args[0].pattern.values is None:
            # A model that is spread over several GPUs moves its mask to each.
            mask, old = args[0], args[0].pattern
            like = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **(kwargs or {}))
            if like.dtype == mask.dtype:
                padding = None if old.padding is None else old.padding.to(like.device)
                moved = _lazy(Pattern(old.causal, old.window, padding), mask.shape, like.dtype, like.device)
                return mask if like.device == mask.device else moved
        args, kwargs = tree_map_only(LazyMask, LazyMask.written_out, (args, kwargs or {}))
        return func(*args, **kwargs)


def _lazy(pattern: Pattern, shape: Any, dtype: torch.dtype, device: Any) -> LazyMask:
    mask: LazyMask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.pattern = pattern
    return mask


def _padding(mask: Tensor | None, keys: int, key_offset: int) -> Tensor | None:
    """The keys' part of a [B, tokens] mask, or None if it hides nothing."""
    if mask is None:
        return None
    # A negative amount cuts.
    mask = torch.nn.functional.pad(mask, (-key_offset, key_offset + keys - mask.shape[1]))
    # Reading the mask waits for the GPU, once for all layers.
    readable = not torch.compiler.is_compiling() and not (
        mask.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    return None if readable and mask.all() else mask[:, None, None].bool()


def _pattern(arguments: dict[str, Any]) -> Pattern | None:
    function, given = arguments.get("mask_function"), arguments.get("attention_mask")
    keys, key_offset = arguments["kv_length"], arguments.get("kv_offset", 0)
    if given is not None and given.ndim != 2:
        return None
    if function is masking_utils.bidirectional_mask_function:
        return Pattern(False, None, _padding(given, keys, key_offset))

    # A static cache has empty slots after the last query, and may keep their place on the GPU.
    start = arguments.get("q_offset")
    aligned = isinstance(start, int) and start + arguments["q_length"] == key_offset + keys
    # The library forbids the skip wherever it has laid something over a plain mask.
    if not aligned or not arguments.get("allow_is_causal_skip"):
        return None
    if function is masking_utils.causal_mask_function:
        return Pattern(True, None, _padding(given, keys, key_offset))
    size, config = arguments.get("local_size"), arguments.get("config")
    chunked = size == getattr(config, "attention_chunk_size", None)
    if size and size == getattr(config, "sliding_window", None) and not chunked:
        return Pattern(True, size if keys > size else None, _padding(given, keys, key_offset))
    return None


def make_mask(**arguments: Any) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, and stands for its result."""
    pattern = _pattern(arguments)
    if pattern is None:
        mask: Tensor | None = masking_utils.eager_mask(**arguments)
        return mask
    if not pattern.causal and pattern.padding is None and arguments.get("allow_is_bidirectional_skip"):
        return None
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    return _lazy(pattern, shape, arguments.get("dtype", torch.float32), arguments.get("device", "cpu"))
