"""Workloads, pre-warming, inspection, cache files and q_tma. The native module reads arguments by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from hotforge import _native
from hotforge._libraries import Tensor
from hotforge._runtime import Config, Path, Runtime

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from hotforge import _reports

__all__ = ["Workload", "bench", "coverage", "inspect", "preload", "prewarm", "system_info"]
__all__ += ["q_tma", "q_tma_layout"]
__all__ += ["export_cache", "list_cache", "merge_caches", "prune_cache", "verify_cache"]


class ModelOptions(TypedDict, total=False):
    engine: Literal["vllm", "sglang"]
    tp: int
    layout: Literal["paged", "continuous", "ragged", "dense"]
    page: int
    dtype: str
    kv_dtype: str
    max_batch: int
    max_tokens: int
    max_context: int
    draft: int
    heads: int
    kv_heads: int
    depth: int
    hidden: int
    intermediate: int
    window: int


def _model(function: str, model: ModelOptions) -> dict[str, Any]:
    if unknown := [name for name in model if name not in ModelOptions.__annotations__]:
        raise TypeError(f"{function}() got an unexpected keyword argument '{unknown[0]}'")
    return dict(model)


class Workload:
    """A checked list of calls to prepare for."""

    def __init__(self, cases: _native.Workload) -> None:
        self._cases = cases

    @staticmethod
    def read(path: Path, **model: Unpack[ModelOptions]) -> Workload:
        """Reads a workload file, a config.json or a model's folder."""
        return Workload(_native.Workload.read("path", path, _model("read", model)))

    @staticmethod
    def parse(text: str | dict[str, Any], **model: Unpack[ModelOptions]) -> Workload:
        """The same, from either kind of file's text, or from that as a dict."""
        import json

        text = json.dumps(text) if isinstance(text, dict) else text
        return Workload(_native.Workload.parse(text, _model("parse", model)))

    def only(self, *prefixes: str) -> Workload:
        """The cases whose id starts with one of the prefixes."""
        return Workload(self._cases.only(prefixes))

    def __len__(self) -> int:
        return self._cases.size()

    @property
    def uncovered(self) -> list[str]:
        """The parts of a model that the cases leave out or may have wrong."""
        return self._cases.uncovered()

    def text(self) -> str:
        """As a workload file."""
        return self._cases.text()


AnyWorkload = Workload | Path | dict[str, Any]


def _cases(workload: AnyWorkload) -> _native.Workload:
    workload = Workload.parse(workload) if isinstance(workload, dict) else workload
    return (
        workload._cases if isinstance(workload, Workload) else _native.Workload.read("workload", workload, {})
    )


def prewarm(
    workload: AnyWorkload,
    *,
    tune: bool = True,
    retune: bool = False,
    budget: float | None = None,
    shard: tuple[int, int] | None = None,
    candidate_seconds: float = 30,
    progress: Callable[[_reports.PrewarmProgress], object] | None = None,
    target: str | None = None,
    device: int | None = None,
    config: Config | None = None,
    runtime: Runtime | None = None,
) -> _reports.PrewarmReport:
    """Compiles a workload's kernels into the cache, and tunes them if the GPU is present."""
    return _native.prewarm(_cases(workload), locals())


def preload(
    workload: AnyWorkload,
    *,
    device: int | None = None,
    config: Config | None = None,
    runtime: Runtime | None = None,
) -> _reports.PreloadReport:
    """Loads every kernel that a workload's calls can run, compiling what no cache holds. It tunes nothing."""
    return _native.preload(_cases(workload), locals())


def coverage(
    workload: AnyWorkload,
    *,
    target: str | None = None,
    device: int | None = None,
    config: Config | None = None,
    runtime: Runtime | None = None,
) -> _reports.Coverage:
    """What a workload's calls would have to compile."""
    return _native.coverage(_cases(workload), locals())


def inspect(
    workload: AnyWorkload,
    emit: Literal["source", "ptx", "sass", "resources", "trials"] = "source",
    *,
    target: str | None = None,
    device: int | None = None,
    config: Config | None = None,
    runtime: Runtime | None = None,
) -> list[_reports.Inspection]:
    """The kernel that each case runs."""
    return _native.inspect(_cases(workload), locals())


def bench(
    workload: AnyWorkload,
    *,
    target: str | None = None,
    device: int | None = None,
    config: Config | None = None,
    runtime: Runtime | None = None,
) -> list[_reports.Measurement]:
    """Checks and times each case on random inputs."""
    return _native.bench(_cases(workload), locals())


def export_cache(
    out: Path,
    *,
    workload: AnyWorkload | None = None,
    ptx: bool = True,
    force: bool = False,
    target: str | None = None,
    device: int | None = None,
    config: Config | None = None,
    runtime: Runtime | None = None,
) -> _reports.CacheCounts:
    """Writes a runtime's caches, or what a workload needs of them, as one compact file."""
    return _native.export_cache(None if workload is None else _cases(workload), locals())


def list_cache(file: Path | None = None) -> _reports.CacheListing:
    """A cache file's tunings and kernels."""
    return _native.list_cache(locals())


def verify_cache(file: Path | None = None) -> _reports.CacheVerdict:
    """Checks a cache file's structure and every checksum."""
    return _native.verify_cache(locals())


def prune_cache(
    file: Path | None = None, *, stale: bool = True, max_bytes: int | None = None
) -> _reports.CacheCounts:
    """Drops what no call uses and what is damaged, and more to reach max_bytes. Returns what was removed."""
    return _native.prune_cache(locals())


def merge_caches(into: Path, sources: list[Any] | tuple[Path, ...]) -> _reports.CacheCounts:
    """Adds what `into` lacks from the sources. Returns what was added."""
    return _native.merge_caches(locals())


def system_info() -> _reports.SystemInfo:
    """The driver, NVRTC, the GPUs, and what is missing."""
    return _native.system_info()


def q_tma(
    q: Tensor,
    *,
    bm: int = 128,
    group: int = 1,
    swizzle: int = 128,
    decoding: bool = False,
    fuse_gqa: bool = False,
    num_qk_stages: int = 1,
) -> _reports.QTma:
    """The TMA descriptor of q [rows, H, D] or [B, rows, H, D]."""
    return _native.q_tma(True, locals())


def q_tma_layout(
    q: Tensor,
    *,
    bm: int = 128,
    group: int = 1,
    swizzle: int = 128,
    decoding: bool = False,
    fuse_gqa: bool = False,
    num_qk_stages: int = 1,
) -> _reports.QTma:
    """q_tma's geometry alone, which needs no driver."""
    return _native.q_tma(False, locals())
