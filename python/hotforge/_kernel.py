"""Users' own kernels. A declaration is the JSON of a workload's `kernel`, which the library checks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from hotforge import _native
from hotforge._dispatch import tracing
from hotforge._runtime import Path
from hotforge._tools import Workload

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Kernel", "KernelPlan"]

Term: TypeAlias = int | str
Blocks: TypeAlias = Term | Sequence[Term]
Part: TypeAlias = dict[str, Any]

# One more than a space may hold, so that an endless list of values is refused as quickly as a long one.
_MOST_VALUES = 10_001


class TensorOptions(TypedDict, total=False):
    align: int
    fill: Part
    rtol: float
    atol: float
    tma: Part
    q_tma: Part


def _plain(value: Any) -> object:
    """For what JSON lacks: ranges, NumPy's numbers and arrays, and any library's dtypes."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(itertools.islice(value, _MOST_VALUES))
    if isinstance(value, type):
        return value.__name__
    return value.item() if hasattr(value, "item") else str(value).removeprefix("torch.")


def _json(value: object) -> str:
    import json

    return json.dumps(value, default=_plain)


def _tensor(kind: str, name: str, dtype: object, shape: Sequence[Term], options: TensorOptions) -> Part:
    return {"name": name, "kind": kind, "dtype": dtype, "shape": shape, **options}


class KernelPlan(_native.KernelPlan):
    """What Kernel.prepare returns."""

    def run(self, *values: Any, **keywords: Any) -> Any:
        """Launches as the kernel's call does, with no look-up. It takes no config and no runtime."""
        return self._run(values, keywords)


class Kernel:
    """A CUDA kernel that is specialised, tuned and cached at run time (docs/custom_kernels.md).

    Making one reads its files. It needs no GPU, and compiles nothing.
    """

    def __init__(
        self,
        name: str,
        *,
        source: str | None = None,
        file: Path | None = None,
        arguments: Sequence[Part],
        grid: Sequence[Blocks],
        block: Sequence[Term],
        constants: Sequence[str] = (),
        settings: Mapping[str, Iterable[int]] | None = None,
        sizes: Sequence[str] = (),
        entry: str | None = None,
        cluster: Sequence[Term] = (),
        shared_bytes: Term = 0,
        reference: Part | None = None,
        setup: Part | None = None,
        headers: Mapping[str, str] | None = None,
        include_dirs: list[Any] | tuple[Path, ...] = (),
        budget: float = 60,
    ) -> None:
        launch = Kernel.launch(
            entry or name, grid=grid, block=block, cluster=cluster, shared_bytes=shared_bytes
        )
        spec: Part = {"name": name, "source": source, "headers": headers, "arguments": arguments}
        spec |= {"constants": constants, "settings": settings, "sizes": sizes, "launch": launch}
        text = _json({**spec, "reference": reference, "setup": setup, "budget": budget})
        self._hold(name, _native.Kernel(text, file, include_dirs))

    def _hold(self, name: str, kernel: _native.Kernel) -> None:
        self.name = name
        self._kernel = kernel
        self._text = kernel.text()
        self._parameters = kernel.parameters()

    def __call__(self, *values: Any, **keywords: Any) -> Any:
        """Takes the arguments by position or by name, and `stream`, `config` and `runtime`.

        Returns the outputs, and allocates those that it is not given.
        """
        if tracing():
            from hotforge.torch_ops import trace_kernel

            return trace_kernel(self._text, self._parameters, values, keywords)
        return self._kernel.call(values, keywords)

    def prepare(self, *values: Any, **keywords: Any) -> KernelPlan:
        """Chooses, compiles and loads what such a call would run, and launches nothing."""
        return KernelPlan(self._kernel, values, keywords)

    def workload(self, *calls: Mapping[str, Any], limits: Mapping[str, int] | None = None) -> Workload:
        """A case for each call, which is a dict of its types, dimensions and scalars by name."""
        import json

        shared = {"op": "custom", "kernel": json.loads(self._text), "limits": limits}
        cases = [{"id": f"{self.name}/{i}", "call": call, **shared} for i, call in enumerate(calls, 1)]
        return Workload.parse(_json({"version": 1, "cases": cases}))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.name, self._text)

    def __repr__(self) -> str:
        return f"<hotforge kernel {self.name}({', '.join(each[0] for each in self._parameters)})>"

    @staticmethod
    def input(name: str, dtype: object, shape: Sequence[Term], **options: Unpack[TensorOptions]) -> Part:
        """A tensor that the kernel reads. `dtype` may be a type variable, such as "T"."""
        return _tensor("input", name, dtype, shape, options)

    @staticmethod
    def output(name: str, dtype: object, shape: Sequence[Term], **options: Unpack[TensorOptions]) -> Part:
        """A tensor that the kernel writes, and a call returns."""
        return _tensor("output", name, dtype, shape, options)

    @staticmethod
    def inout(name: str, dtype: object, shape: Sequence[Term], **options: Unpack[TensorOptions]) -> Part:
        """A tensor that the kernel updates in place."""
        return _tensor("inout", name, dtype, shape, options)

    @staticmethod
    def scratch(name: str, dtype: object, shape: Sequence[Term], **options: Unpack[TensorOptions]) -> Part:
        """A tensor that the kernel may write and read, with no result in it."""
        return _tensor("scratch", name, dtype, shape, options)

    @staticmethod
    def scalar(name: str, dtype: object = "int32", *, default: float | None = None) -> Part:
        """A number. One that is named as a dimension of an input or an inout takes that size by itself."""
        return {"name": name, "kind": "scalar", "dtype": dtype, "default": default}

    @staticmethod
    def stride(name: str, of: str, axis: int, dtype: object = "int64") -> Part:
        """A tensor's stride in elements, which then need not be a contiguous tensor's."""
        return {"name": name, "kind": "stride", "dtype": dtype, "of": of, "axis": axis}

    @staticmethod
    def launch(
        entry: str,
        *,
        grid: Sequence[Blocks],
        block: Sequence[Term],
        cluster: Sequence[Term] = (),
        shared_bytes: Term = 0,
    ) -> Part:
        """Another __global__ function of the source, as the `reference` or the `setup`."""
        return {
            "entry": entry,
            "grid": grid,
            "block": block,
            "cluster": cluster,
            "shared_bytes": shared_bytes,
        }

    @staticmethod
    def normal(mean: float = 0, deviation: float = 1) -> Part:
        """A fill. With no deviation, it is a constant."""
        return {"kind": "normal", "mean": mean, "deviation": deviation}

    @staticmethod
    def uniform(low: float | str, high: float | str) -> Part:
        """A fill from `low` up to, but not including, `high`. Either may be the name of a size."""
        return {"kind": "uniform", "low": low, "high": high}

    @staticmethod
    def permutation(low: Term, high: Term) -> Part:
        """The same, with no value twice."""
        return {"kind": "permutation", "low": low, "high": high}

    @staticmethod
    def offsets(low: Term, high: Term) -> Part:
        """A fill that never falls, from `low` in the first element to `high` in the last."""
        return {"kind": "offsets", "low": low, "high": high}


def _restore(name: str, text: str) -> Kernel:
    kernel = object.__new__(Kernel)
    kernel._hold(name, _native.Kernel(text, None, []))
    return kernel
