"""Sends a call to the native module, or to a torch operator while torch traces. It never loads torch."""

import sys
from typing import Any

from hotforge import _native

NATIVE = _native.functions()
# Each function's parameters, in the order in which it takes their values.
PARAMETERS = {name: function.parameters for name, function in NATIVE.items()}
DEFAULTS = {name: {each["name"]: each["default"] for each in PARAMETERS[name]} for name in NATIVE}


def _has_torch() -> bool:
    return "torch" in sys.modules


# What torch.compiler.assume_constant_result does. A trace that read sys.modules would fail when an import
# changed it.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def tracing() -> bool:
    if not _has_torch():
        return False
    import torch

    compiling: bool = torch.compiler.is_compiling()
    return compiling


def trace(name: str, values: tuple[Any, ...], before: Any = None) -> Any:
    from hotforge.torch_ops import trace

    return trace(name, values, before)


def check(name: str, arguments: dict[str, Any], before: Any) -> None:
    """Raises what the call would, and launches nothing. A graph does so before any use of `before`."""
    values = tuple({**DEFAULTS[name], **arguments}.values())
    trace(name, values, before) if tracing() else NATIVE[name].check(values)
