"""Lets torch.compile trace the native functions. Nothing here imports torch until it is compiling."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = dict[str, Any]
# Given a call's arguments by name, less those that are None, takes out the ones that concern results.
# Returns the tensors that the call writes, by name, and what it returns. It runs on torch tensors only.
Results = Callable[[Arguments], tuple[Arguments, Any]]

# What a compiled graph calls, by name.
NATIVE: dict[str, Callable[..., Any]] = {}


def _has_torch() -> bool:
    return "torch" in sys.modules


# What torch.compiler.assume_constant_result does. A trace that read sys.modules would fail when an import
# changed it.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def traceable(native: Function, positional: tuple[str, ...], results: Results) -> Function:
    """Wraps an operation whose positional parameters have the given names."""
    name = native.__name__
    NATIVE[name] = native

    def call(*args: Any, **keywords: Any) -> Any:
        if _has_torch():
            import torch

            if torch.compiler.is_compiling():
                from hotforge._torch_op import trace

                return trace(name, positional, results, args, keywords)
        return NATIVE[name](*args, **keywords)

    call.__name__ = call.__qualname__ = name
    call.__module__, call.__doc__ = "hotforge", native.__doc__
    return cast(Function, call)


def output(arguments: Arguments, name: str, like: Any, shape: Any, dtype: object = None) -> Any:
    """For a Results function: takes out the caller's tensor `name`, or else makes one."""
    if name in arguments:
        return arguments.pop(name)
    from hotforge._torch_op import float_dtype

    return like.new_empty(shape, dtype=like.dtype if dtype is None else float_dtype(dtype))
