"""The one torch operator through which compiled graphs reach every operation.

It returns nothing and writes tensors that the traced code allocated, so it needs no shape rules of its own.
"""

import ctypes
import weakref
from typing import Any

import torch

from hotforge._errors import InvalidArgumentError
from hotforge._libraries import float_name
from hotforge._native import Functor, Mask, Runtime
from hotforge._tracing import NATIVE, Arguments, Results

# The masks, functors and runtimes that graphs refer to, by id. A compiled function is given its own again
# at each call, and compiles anew for another.
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _recall(name: str, address: int, parts: dict[str, list[Any]]) -> object:
    """The object, with the tensors that the graph gives for its own: they may be copies."""
    known = _known.get(address)
    if known is None:
        raise InvalidArgumentError(
            f"the {name} that this graph was traced with is gone; keep a reference to it"
        )
    if isinstance(known, Runtime):
        return known
    return known._with(tuple(parts.get(f"{name}.inputs", ())), tuple(parts.get(f"{name}.outputs", ())))


def _run(
    function: str,
    names: str,
    outputs: list[torch.Tensor],
    inputs: list[torch.Tensor],
    integers: list[int],
    numbers: list[float],
    objects: list[int],
    config: str,
) -> None:
    parts: dict[str, list[Any]] = {}
    for name, value in zip(names.split(), [*outputs, *inputs, *integers, *numbers, *objects], strict=True):
        parts.setdefault(name, []).append(value)
    # A name that comes twice is a pair. One with a dot is a part of an object.
    arguments = {
        name: each[0] if len(each) == 1 else tuple(each) for name, each in parts.items() if "." not in name
    }
    for name, address in zip(reversed(parts), reversed(objects), strict=False):
        arguments[name] = _recall(name, address, parts)
    arguments["config"] = config or None
    NATIVE[function](**arguments)


_library = torch.library.Library("hotforge", "DEF")  # type: ignore[no-untyped-call, unused-ignore]
_library.define(
    "call(str function, str names, Tensor(a!)[] outputs, Tensor[] inputs, SymInt[] integers, "
    "float[] numbers, int[] objects, str config) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("hotforge::call", lambda *arguments: None, lib=_library)


def _remember(address: int) -> int:
    # The tracer cannot pass an object that it does not understand, only its id. The caller keeps it alive.
    _known[address] = ctypes.cast(address, ctypes.py_object).value
    return address


def _float_dtype(dtype: object) -> Any:
    return getattr(torch, float_name(dtype))


# Both run as the graph is traced, and not as part of it.
remember = torch.compiler.assume_constant_result(_remember)
float_dtype = torch.compiler.assume_constant_result(_float_dtype)


def trace(
    function: str, positional: tuple[str, ...], results: Results, args: tuple[Any, ...], keywords: Arguments
) -> Any:
    """Stands for a call of a native function, and sorts its arguments into the operator's lists."""
    given = dict(zip(positional[: len(args)], args[: len(positional)], strict=True))
    if len(args) > len(positional) or any(name in keywords for name in given):
        raise TypeError(f"{function}() takes {', '.join(positional)} once each, and the rest by name")
    arguments = {name: value for name, value in {**given, **keywords}.items() if value is not None}
    outputs, result = results(arguments)
    config = arguments.pop("config", "")
    if isinstance(config, dict):
        config = " ".join([f"{name}={value}" for name, value in config.items()])

    lists: dict[str, list[tuple[str, Any]]] = {
        "outputs": list(outputs.items()),
        "inputs": [],
        "integers": [],
        "numbers": [],
        "objects": [],
    }
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                raise InvalidArgumentError(
                    f"{name} needs a gradient, and hotforge has no backward pass; use torch.no_grad()"
                )
            lists["inputs"].append((name, value))
        elif isinstance(value, (bool, torch.SymBool)):
            lists["integers"].append((name, 1 if value else 0))
        elif isinstance(value, (int, torch.SymInt)):
            lists["integers"].append((name, value))
        elif isinstance(value, (tuple, list)):
            lists["integers"] += [(name, each) for each in value]
        elif isinstance(value, float):
            lists["numbers"].append((name, value))
        elif isinstance(value, (Mask, Functor, Runtime)):
            lists["objects"].append((name, remember(id(value))))
            lists["inputs"] += [(f"{name}.inputs", each) for each in getattr(value, "_inputs", ())]
            lists["outputs"] += [(f"{name}.outputs", each) for each in getattr(value, "_outputs", ())]
            # A CUDA graph that the compiler records serves only the numbers that were bound then.
            lists["integers"].append((f"{name}.numbers", getattr(value, "_numbers", 0)))
        else:
            raise TypeError(f"{name} is a {type(value).__name__}, which a compiled call cannot take")
    names = [name for entries in lists.values() for name, _ in entries]
    values = [[value for _, value in entries] for entries in lists.values()]
    torch.ops.hotforge.call(function, " ".join(names), *values, config)
    return result
