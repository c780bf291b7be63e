"""Importing this defines `torch.ops.hotforge.NAME` for each function that launches a kernel.

An operator returns nothing, and writes tensors that the traced code allocated, so it needs no shape rule.
A mask or a functor takes an argument for each of its parts. Users' own kernels share the operator `custom`.
"""

import functools
from typing import Any

import torch

from hotforge import _native
from hotforge._dispatch import DEFAULTS, NATIVE, PARAMETERS
from hotforge._errors import InvalidArgumentError
from hotforge._libraries import float_name
from hotforge._masks import Functor, Mask, Parts
from hotforge._runtime import Runtime, runtime_named

_SCALARS = {"flag": "bool", "int": "SymInt", "float": "float", "pair": "SymInt[2]"}
_SCALARS |= {"config": "str", "runtime": "str"}
_CLASSES: dict[str, Any] = {"mask": Mask, "functor": Functor, "runtime": Runtime}
_WHOLE = int, torch.SymInt
_PARTS = "", "_numbers", "_inputs", "_outputs"

_library = torch.library.Library("hotforge", "DEF")  # type: ignore[no-untyped-call, unused-ignore]


def _schema(parameter: dict[str, Any], writes: bool) -> list[str]:
    """The operator's arguments for one of the function's."""
    name, kind, default, result = (parameter[key] for key in ("name", "type", "default", "result"))
    tensor = f"Tensor({name}!)" if writes and (parameter["written"] or kind == "functor") else "Tensor"
    if kind in ("mask", "functor"):
        parts = [f"str[]? {name}=None", f"SymInt[]? {name}_numbers=None", f"Tensor[]? {name}_inputs=None"]
        # torch has neither a default nor an optional for a list that is written.
        return [*parts, f"{tensor}[] {name}_outputs"] if kind == "functor" else parts
    if kind != "tensor" and kind not in _SCALARS:
        return []
    spelt = _SCALARS.get(kind, tensor)
    if parameter["required"] or (result and not result["request_keyword"] and not parameter["omissible"]):
        return [f"{spelt} {name}"]
    return [f"{spelt}{'?' * (default is None)} {name}={list(default) if kind == 'pair' else default}"]


def _run(function: str, method: str, names: list[str], *values: Any) -> None:
    """torch passes the values by position, and leaves out the last ones where they are the defaults."""
    given = DEFAULTS[function] | dict(zip(names, values, strict=False))
    for parameter in PARAMETERS[function]:
        name, kind = parameter["name"], parameter["type"]
        if given[name] is None:
            if parameter["omissible"]:
                given[name] = False
        elif kind == "runtime":
            given[name] = runtime_named(given[name])
        elif kind == "mask" and given[name] == ["tensor"]:
            given[name] = given[f"{name}_inputs"][0]
        elif kind in _CLASSES:
            parts = Parts(*[tuple(given.get(name + part) or ()) for part in _PARTS])
            given[name] = object.__new__(_CLASSES[kind])
            given[name]._parts = parts
    getattr(NATIVE[function], method)(tuple([given[name] for name in DEFAULTS[function]]))


def _define(operator: str, function: str, method: str, *extra: str) -> None:
    arguments = [each for parameter in PARAMETERS[function] for each in _schema(parameter, method == "call")]
    arguments = sorted([*arguments, *extra], key=lambda each: "=" in each)
    names = [each.split()[1].partition("=")[0] for each in arguments]
    _library.define(f"{operator}({', '.join(arguments)}) -> ()", tags=(torch.Tag.needs_exact_strides,))
    _library.impl(operator, functools.partial(_run, function, method, names), "CompositeExplicitAutograd")
    torch.library.register_fake(f"hotforge::{operator}", lambda *_: None, lib=_library)


for _name in NATIVE:
    _define(_name, _name, "call")
# A graph keeps an operator, and keeps it first, only if it writes something that the rest needs.
_define("check_flash_attention", "flash_attention", "check", "Tensor(before!) before")
_library.define("touch(Tensor(a!) tensor) -> ()", tags=(torch.Tag.needs_exact_strides,))
_library.impl("touch", lambda tensor: None, "CompositeExplicitAutograd")
torch.library.register_fake("hotforge::touch", lambda tensor: None, lib=_library)


@functools.cache
def _lower_offsets() -> None:
    """Inductor takes a slice's offset for 0 if it depends on a dynamic size. This lowers it as a size is."""
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    def offset(_: object) -> object:
        value = V.graph.current_node.meta["val"]
        return value.node.expr if isinstance(value, torch.SymInt) else value

    register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)(offset)


def _hold_in_place(tensor: torch.Tensor) -> None:
    """Inductor misplaces a written slice, as K and V caches often are, unless it has been "written" before.

    Of several slices of one tensor, it copies all but the first, from the wrong offset. And it may give the
    tensor other strides while it keeps the slices' offsets.
    """
    base = getattr(tensor, "_inference_mode_base", None) if tensor._base is None else tensor._base
    if isinstance(tensor.storage_offset(), torch.SymInt):
        _lower_offsets()
    if base is not None:
        torch.ops.hotforge.touch(base)
    torch.ops.hotforge.touch(tensor)


# It is expanded below Dynamo, which would make a further input of a base from outside the graph.
_library.define("hold_in_place(Tensor(a!) tensor) -> ()")
_library.impl("hold_in_place", _hold_in_place, "CompositeImplicitAutograd")


def _float_dtype(keyword: str, dtype: object) -> Any:
    return getattr(torch, float_name(keyword, dtype))


# It runs as the graph is traced, and not as part of it.
_float_dtype = torch.compiler.assume_constant_result(_float_dtype)


def _shape(shapes: list[list[tuple[str, int, str, int]]], given: dict[str, Any]) -> list[Any]:
    """Follows Result::shapes in framework/interface.h."""

    def applies(name: str) -> bool:
        return name in given and (isinstance(given[name], torch.Tensor) or bool(given[name] > 0))

    def size(name: str, axis: int) -> Any:
        value = given[name] if name else 1
        if not isinstance(value, torch.Tensor):
            return value
        return value.shape[axis] if -value.ndim <= axis < value.ndim else None

    for dims in shapes:
        if all([applies(name) and (not times or applies(times)) for name, _, times, _ in dims]):
            sizes = [(size(name, axis), size(times, times_axis)) for name, axis, times, times_axis in dims]
            return [a * b for a, b in sizes if a is not None and b is not None]
    return []


def _results(function: str, given: dict[str, Any]) -> Any:
    """Allocates the results that the caller did not pass, as an eager call does, and returns them all."""
    first, results = given[PARAMETERS[function][0]["name"]], []
    for parameter in [each for each in PARAMETERS[function] if each["result"]]:
        name, rule = parameter["name"], parameter["result"]
        keyword = rule["dtype_keyword"]
        if name in given and keyword in given:
            raise InvalidArgumentError(f"{name} and {keyword} are both given; drop {keyword}")
        if rule["request_keyword"] and not given.pop(rule["request_keyword"], False):
            continue
        if parameter["omissible"] and given.get(name) is False:
            del given[name]
            continue
        if name not in given:
            dtype = getattr(torch, rule["dtype"]) if rule["dtype"] else first.dtype
            dtype = torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype
            dtype = torch.int32 if given.get(rule["indices_if"], 0) > 0 else dtype
            dtype = _float_dtype(keyword, given.pop(keyword)) if keyword in given else dtype
            given[name] = first.new_empty(_shape(rule["shapes"], given), dtype=dtype)
            if rule["fill_flag"]:
                given[rule["fill_flag"]] = True
        results.append(given[name])
    return tuple(results) if len(results) > 1 else results[0] if results else None


def _is_pair(value: object) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return isinstance(value[0], _WHOLE) and isinstance(value[1], _WHOLE)


def _encode(name: str, kind: str, value: Any) -> dict[str, Any]:
    """The operator's arguments for one of the function's."""
    if kind == "mask" and isinstance(value, torch.Tensor):
        value = Mask.tensor(value)
    if kind == "stream":
        raise TypeError("stream is given to a compiled call; choose it with torch.cuda.stream")
    if kind in _CLASSES and not isinstance(value, _CLASSES[kind]):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a hotforge.{_CLASSES[kind].__name__}")
    parts = value._parts if kind in ("mask", "functor") else None
    for each in (value,) if parts is None else (*parts.inputs, *parts.outputs):
        if isinstance(each, torch.Tensor) and each.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(
                f"{name} needs a gradient, and hotforge has no backward pass; use torch.no_grad()"
            )
    if parts is not None:
        return {name + part: list(each) for part, each in zip(_PARTS, parts, strict=True) if each}
    if kind == "config" and isinstance(value, dict):
        value = " ".join([f"{key}={setting}" for key, setting in value.items()])
    if kind == "float" and not isinstance(value, (*_WHOLE, float, torch.SymFloat)):
        value = float(value)
    if kind == "int" and not isinstance(value, _WHOLE):
        raise TypeError(f"{name} is {value}; pass a whole number")
    if kind == "pair" and not _is_pair(value):
        raise TypeError(f"{name} is {value}; pass two whole numbers")
    return {name: value._name if kind == "runtime" else bool(value) if kind == "flag" else value}


def trace(function: str, values: tuple[Any, ...], before: torch.Tensor | None = None) -> Any:
    """Stands for a call of a native function, or with `before` for its check."""
    given = {name: value for name, value in zip(DEFAULTS[function], values, strict=True) if value is not None}
    written = [given.get(each["name"]) for each in PARAMETERS[function] if each["written"]]
    written += [
        each for value in given.values() if isinstance(value, Functor) for each in value._parts.outputs
    ]
    for tensor in [each for each in written if isinstance(each, torch.Tensor)]:
        torch.ops.hotforge.hold_in_place(tensor)
    result = _results(function, given)
    arguments: dict[str, Any] = {}
    for parameter in PARAMETERS[function]:
        name, factor = parameter["name"], parameter["as_number"]
        if factor and name in given and not isinstance(given[name], torch.Tensor):
            given[factor] = given.get(factor, DEFAULTS[function][factor]) * given.pop(name)
    for parameter in PARAMETERS[function]:
        name, kind = parameter["name"], parameter["type"]
        if kind == "functor":
            arguments[f"{name}_outputs"] = []
        if name in given:
            arguments.update(_encode(name, kind, given[name]))
    if before is None:
        getattr(torch.ops.hotforge, function)(**arguments)
    else:
        getattr(torch.ops.hotforge, f"check_{function}")(**arguments, before=before)
    return result


@functools.cache
def _kernel(text: str) -> _native.Kernel:
    return _native.Kernel(text, None, [])


def _run_kernel(
    kernel: str,
    names: list[str],
    inputs: list[torch.Tensor],
    written: list[torch.Tensor],
    integers: list[int],
    floats: list[float],
    config: str | None = None,
    runtime: str | None = None,
) -> None:
    values: dict[str, Any] = dict(zip(names, [*inputs, *written, *integers, *floats], strict=True))
    _kernel(kernel).call((), values | {"config": config, "runtime": runtime and runtime_named(runtime)})


# `kernel` is the whole of it, as JSON, so a graph runs in any process. `names` are those of the four lists.
_library.define(
    "custom(str kernel, str[] names, Tensor[] inputs, Tensor(a!)[] written, SymInt[] integers,"
    " float[] floats, str? config=None, str? runtime=None) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("custom", _run_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("hotforge::custom", lambda *_: None, lib=_library)

# A name, a kind, a dtype as torch names it or a type variable, a shape, and a default.
KernelParameter = tuple[str, str, str, tuple[int | str, ...], float | None]


def _allocate_outputs(parameters: tuple[KernelParameter, ...], given: dict[str, Any]) -> None:
    """Adds what an eager call would allocate."""
    known: dict[Any, Any] = dict(given)
    tensors = []
    for name, _, dtype, shape, _ in parameters:
        known.update({size: size for size in shape if isinstance(size, int)})
        if shape and not dtype[0].isupper():
            known[dtype] = getattr(torch, dtype)
        if shape and name in given:
            tensors.append(given[name])
            for key, value in zip((dtype, *shape), (given[name].dtype, *given[name].shape), strict=False):
                known.setdefault(key, value)
    for name, kind, dtype, shape, _ in [each for each in parameters if each[0] not in given]:
        if kind not in ("output", "scratch") or not tensors or any([k not in known for k in (dtype, *shape)]):
            raise InvalidArgumentError(f"{name} is absent; pass it")
        given[name] = tensors[0].new_empty([known[size] for size in shape], dtype=known[dtype])


def trace_kernel(
    text: str, parameters: tuple[KernelParameter, ...], values: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Stands for a call of a user's kernel."""
    names, extras = [each[0] for each in parameters], ["stream", "config", "runtime"]
    if len(values) > len(names) or any([name not in names[len(values) :] + extras for name in keywords]):
        raise TypeError(f"the kernel is given other arguments; pass {', '.join(names)}, once each")
    given = {name: default for name, _, _, _, default in parameters if default is not None}
    passed = {**dict(zip(names, values, strict=False)), **keywords}
    given.update({name: value for name, value in passed.items() if value is not None})
    options = {name: _encode(name, name, given[name])[name] for name in extras if name in given}
    for name, kind, _, shape, _ in parameters:
        if shape and name in given and not isinstance(given[name], torch.Tensor):
            raise TypeError(f"{name} is a {type(given[name]).__name__}; pass a tensor")
        if shape and name in given and kind != "input":
            torch.ops.hotforge.hold_in_place(given[name])
    _allocate_outputs(parameters, given)

    groups: dict[str, list[str]] = {"input": [], "written": [], "int": [], "float": []}
    for name, kind, dtype, shape, _ in parameters:
        scalar = "float" if dtype == "float32" else "int"
        group = "input" if kind == "input" else "written" if shape else scalar
        given.update(_encode(name, group, given[name]))
        groups[group].append(name)
    lists = [[given[name] for name in group] for group in groups.values()]
    torch.ops.hotforge.custom(text, [name for group in groups.values() for name in group], *lists, **options)
    results = [given[name] for name, kind, _, _, _ in parameters if kind == "output"]
    return tuple(results) if len(results) > 1 else results[0] if results else None
