"""Runtimes, and the names by which torch graphs refer to them."""

from __future__ import annotations

import itertools
import os
import weakref
from typing import Any, Literal, TypeAlias

from hotforge import _native
from hotforge._native import Counters, Plan

__all__ = ["Counters", "Plan", "Runtime", "counters"]

Path: TypeAlias = str | os.PathLike[str]
Config: TypeAlias = str | dict[str, Any]

_alive: weakref.WeakValueDictionary[str, Runtime] = weakref.WeakValueDictionary()
_made_for_graphs: list[Runtime] = []


class Runtime(_native.Runtime):
    """A mode and caches of its own. What is not given comes from the environment."""

    def __init__(
        self,
        *,
        mode: Literal["compile", "tune", "frozen"] | None = None,
        cache: Path | None = None,
        shipped: list[Any] | tuple[Path, ...] | None = None,
        templates: Path | None = None,
    ) -> None:
        super().__init__(mode, cache, shipped, templates)
        options = {"mode": mode, "cache": cache, "shipped": shipped, "templates": templates}
        given = {name: _as_text(value) for name, value in options.items() if value is not None}
        # Its options, and the first number that tells it from others with the same ones.
        names = (repr((given, number)) for number in itertools.count())
        self._name = next(name for name in names if _alive.setdefault(name, self) is self)


def _as_text(value: Any) -> object:
    return [os.fsdecode(each) for each in value] if isinstance(value, list | tuple) else os.fsdecode(value)


def runtime_named(name: str) -> Runtime:
    """A graph may outlive its runtime, or come from another process. It then gets one like it."""
    if (runtime := _alive.get(name)) is None:
        import ast

        runtime = _alive[name] = Runtime(**ast.literal_eval(name)[0])
        _made_for_graphs.append(runtime)
    return runtime


def counters() -> Counters:
    """The default runtime's counters."""
    return _native.counters()
