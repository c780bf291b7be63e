"""Masks and functors. They are plain data, so that a torch graph can carry them to another process."""

from __future__ import annotations

from typing import Any, NamedTuple

from hotforge import _native
from hotforge._dispatch import tracing
from hotforge._libraries import Tensor

__all__ = ["Functor", "Mask"]


class Parts(NamedTuple):
    """The words are what is compiled in, in prefix order. They take the other values in turn."""

    words: tuple[str, ...]
    numbers: tuple[int, ...] = ()
    inputs: tuple[Any, ...] = ()
    outputs: tuple[Any, ...] = ()


class Functor:
    """CUDA C++ member functions, with named pointers and scalars that they can read as fields."""

    def __init__(self, name: str, source: str) -> None:
        self._parts = Parts((name, _native.check_functor(Parts((name, source, ";"))), ";"))
        self._fields: dict[str, tuple[str, Any]] = {}

    @property
    def name(self) -> str:
        return self._parts.words[0]

    @property
    def source(self) -> str:
        return self._parts.words[1]

    def bind(self, name: str, value: Tensor | float) -> Functor:
        """Declares a field, or gives it a new value. Returns the functor."""
        is_tensor = hasattr(value, "__dlpack__")
        return self._store(name, ("input", value) if is_tensor else _native.number_field(name, value))

    def bind_output(self, name: str, value: Tensor) -> Functor:
        """The same for a tensor that the functor writes."""
        return self._store(name, ("output", value))

    def _store(self, name: str, field: tuple[str, Any]) -> Functor:
        fields = {**self._fields, name: field}
        words = [self.name, self.source]
        values: dict[str, list[Any]] = {"number": [], "input": [], "output": []}
        for key, (kind, value) in fields.items():
            words += kind, key
            values.get(kind, values["number"]).append(value)
        parts = Parts((*words, ";"), *map(tuple, values.values()))
        _native.check_functor(parts)
        self._parts, self._fields = parts, fields
        return self


class Mask:
    """Which keys j a query at position p sees. Mask() shows them all; `&` and `|` join masks."""

    def __init__(self) -> None:
        self._parts = Parts(("all",))

    @staticmethod
    def causal() -> Mask:
        """j <= p."""
        return _mask(("causal",))

    @staticmethod
    def window(left: int, right: int) -> Mask:
        """p - left <= j <= p + right; -1 is unlimited."""
        return _mask(("window",), numbers=(left, right))

    @staticmethod
    def chunked(size: int) -> Mask:
        """j // size == p // size."""
        return _mask(("chunked",), numbers=(size,))

    @staticmethod
    def chunked_causal(size: int) -> Mask:
        return Mask.chunked(size) & Mask.causal()

    @staticmethod
    def key_range(first: Tensor | None = None, end: Tensor | None = None) -> Mask:
        """first[b] <= j < end[b], for padding."""
        words = "key_range", "-" if first is None else "first", "-" if end is None else "end"
        return _mask(words, inputs=tuple([each for each in (first, end) if each is not None]))

    @staticmethod
    def spans(bounds: Tensor) -> Mask:
        """j == p, or both lie in one span. `bounds` is int32 [B, spans, 2], each a first key and an end."""
        return _mask(("spans",), inputs=(bounds,))

    @staticmethod
    def tensor(values: Tensor) -> Mask:
        """Adds a float tensor to the scores, or shows the keys where a boolean one is true."""
        return _mask(("tensor",), inputs=(values,))

    @staticmethod
    def alibi(slopes: Tensor) -> Mask:
        """Adds -slopes[h] * abs(p - j)."""
        return _mask(("alibi",), inputs=(slopes,))

    @staticmethod
    def custom(functor: Functor) -> Mask:
        """A copy of the functor, with its fields as they are bound now."""
        if not isinstance(functor, Functor):
            raise TypeError(f"functor is a {type(functor).__name__}; pass a hotforge.Functor")
        return _mask(("custom", *functor._parts.words), *functor._parts[1:])

    def __and__(self, other: Mask) -> Mask:
        return self._join("&", other) if isinstance(other, Mask) else NotImplemented

    def __or__(self, other: Mask) -> Mask:
        return self._join("|", other) if isinstance(other, Mask) else NotImplemented

    def _join(self, word: str, other: Mask) -> Mask:
        a, b = self._parts, other._parts
        return _mask((word, *a.words, *b.words), a.numbers + b.numbers, a.inputs + b.inputs)


def _mask(*parts: Any, **named_parts: Any) -> Mask:
    mask = Mask()
    mask._parts = Parts(*parts, **named_parts)
    # Refuses a bad mask here, rather than at a call.
    if not tracing():
        _native.check_mask(mask._parts)
    return mask
