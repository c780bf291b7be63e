from collections.abc import Callable
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, overload

from typing_extensions import Self, Unpack

from hotforge import _reports

__version__: str

class _Tensor(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

_T = TypeVar("_T", bound=_Tensor)
_Path: TypeAlias = str | PathLike[str]

class Counters:
    @property
    def compiles(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def tunings(self) -> int: ...

def counters() -> Counters: ...

class Runtime:
    def __init__(
        self,
        *,
        mode: Literal["compile", "tune", "frozen"] | None = None,
        cache: _Path | None = None,
        shipped: list[Any] | tuple[_Path, ...] | None = None,
        templates: _Path | None = None,
    ) -> None: ...
    def counters(self) -> Counters: ...

class Functor:
    def __init__(self, name: str, source: str) -> None: ...
    def bind(self, name: str, value: _Tensor | float) -> Self: ...
    def bind_output(self, name: str, value: _Tensor) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...

class Mask:
    def __init__(self) -> None: ...
    @staticmethod
    def causal() -> Mask: ...
    @staticmethod
    def window(left: int, right: int) -> Mask: ...
    @staticmethod
    def chunked(size: int) -> Mask: ...
    @staticmethod
    def chunked_causal(size: int) -> Mask: ...
    @staticmethod
    def key_range(first: _Tensor | None = None, end: _Tensor | None = None) -> Mask: ...
    @staticmethod
    def tensor(values: _Tensor) -> Mask: ...
    @staticmethod
    def alibi(slopes: _Tensor) -> Mask: ...
    @staticmethod
    def custom(functor: Functor) -> Mask: ...
    def __and__(self, other: Mask, /) -> Mask: ...
    def __or__(self, other: Mask, /) -> Mask: ...

class Plan:
    @property
    def config(self) -> str: ...
    @property
    def family(self) -> str: ...
    @property
    def origin(self) -> _reports.Origin: ...
    @property
    def rejections(self) -> dict[str, str]: ...
    @property
    def workspace_bytes(self) -> int: ...
    def source(self) -> str: ...
    def ptx(self) -> str: ...

class _Launch(TypedDict, total=False):
    stream: object
    workspace: _Tensor | None

class _Choice(TypedDict, total=False):
    config: str | dict[str, Any] | None
    runtime: Runtime | None

class _Model(TypedDict, total=False):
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

class Workload:
    @staticmethod
    def read(path: _Path, **model: Unpack[_Model]) -> Workload: ...
    @staticmethod
    def parse(text: str | dict[str, Any], **model: Unpack[_Model]) -> Workload: ...
    def only(self, *prefixes: str) -> Workload: ...
    def __len__(self) -> int: ...
    @property
    def uncovered(self) -> list[str]: ...
    def text(self) -> str: ...

_Workload: TypeAlias = Workload | _Path | dict[str, Any]

class _Deployment(_Choice, total=False):
    target: str | None
    device: int | None

def prewarm(
    workload: _Workload,
    *,
    tune: bool = True,
    retune: bool = False,
    budget: float | None = None,
    shard: tuple[int, int] | None = None,
    candidate_seconds: float = 30,
    progress: Callable[[_reports.PrewarmProgress], object] | None = None,
    **options: Unpack[_Deployment],
) -> _reports.PrewarmReport: ...
def coverage(workload: _Workload, **options: Unpack[_Deployment]) -> _reports.Coverage: ...
def inspect(
    workload: _Workload,
    emit: Literal["source", "ptx", "sass", "resources", "trials"] = "source",
    **options: Unpack[_Deployment],
) -> list[_reports.Inspection]: ...
def bench(workload: _Workload, **options: Unpack[_Deployment]) -> list[_reports.Measurement]: ...
def system_info() -> _reports.SystemInfo: ...
def list_cache(file: _Path | None = None) -> _reports.CacheListing: ...
def verify_cache(file: _Path | None = None) -> _reports.CacheVerdict: ...
def prune_cache(
    file: _Path | None = None, *, stale: bool = True, max_bytes: int | None = None
) -> _reports.CacheCounts: ...
def merge_caches(into: _Path, sources: list[Any] | tuple[_Path, ...]) -> _reports.CacheCounts: ...
def export_cache(
    out: _Path,
    *,
    workload: _Workload | None = None,
    ptx: bool = True,
    force: bool = False,
    **options: Unpack[_Deployment],
) -> _reports.CacheCounts: ...
def q_tma(
    q: _Tensor,
    *,
    bm: int = 128,
    group: int = 1,
    swizzle: int = 128,
    decoding: bool = False,
    fuse_gqa: bool = False,
    num_qk_stages: int = 1,
) -> _reports.QTma: ...

q_tma_layout = q_tma

class _AttentionRun(_Launch, total=False):
    causal: bool
    window: tuple[int, int] | None
    chunk: int | None
    chunk_starts: _Tensor | None
    fill_out: bool
    fill_lse: bool
    first_keys: _Tensor | None
    alibi_slopes: _Tensor | None
    mask: Mask | _Tensor | None
    scale: float | None
    softcap: float | None
    sinks: _Tensor | None
    top_left: bool
    q_offsets: _Tensor | None
    q_lengths: _Tensor | None
    kv_offsets: _Tensor | None
    kv_lengths: _Tensor | None
    slot_table: _Tensor | None
    page_table: _Tensor | None
    lengths_exclude_new: bool
    new_key_offsets: _Tensor | None
    max_queries: int | None
    max_keys: int | None
    k_descale: _Tensor | None
    v_descale: _Tensor | None
    partitions: int | None
    batch_invariant: bool
    out: _Tensor | None
    out_dtype: object
    lse: _Tensor | None

class _Attention(_AttentionRun, _Choice): ...

@overload
def flash_attention(
    q: _T, k: _Tensor, v: _Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Attention]
) -> _T: ...
@overload
def flash_attention(
    q: _T, k: _Tensor, v: _Tensor, *, return_lse: Literal[True], **options: Unpack[_Attention]
) -> tuple[_T, _T]: ...
@overload
def flash_attention(
    q: _T, k: _Tensor, v: _Tensor, *, return_lse: bool, **options: Unpack[_Attention]
) -> _T | tuple[_T, _T]: ...

mha_sm90 = flash_attention

class AttentionPlan(Plan):
    @overload
    def run(
        self,
        q: _T,
        k: _Tensor,
        v: _Tensor,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[_AttentionRun],
    ) -> _T: ...
    @overload
    def run(
        self, q: _T, k: _Tensor, v: _Tensor, *, return_lse: Literal[True], **options: Unpack[_AttentionRun]
    ) -> tuple[_T, _T]: ...

def prepare_attention(
    q: _Tensor, k: _Tensor, v: _Tensor, *, return_lse: bool = False, **options: Unpack[_Attention]
) -> AttentionPlan: ...

class _Fp4GemvRun(_Launch, total=False):
    bias: _Tensor | None
    silu: bool
    residual: _Tensor | None
    epilogue: Functor | None
    constant_weights: bool
    out_dtype: object

class _Fp4Gemv(_Fp4GemvRun, _Choice): ...

def fp4_gemv(a: _Tensor, packed: _Tensor, scales: _Tensor, **options: Any) -> Any: ...

class Fp4GemvPlan(Plan):
    def run(
        self,
        a: _Tensor,
        packed: _Tensor,
        scales: _Tensor,
        *,
        global_scale: _Tensor | float | None = None,
        out: _Tensor | Literal[False] | None = None,
        **options: Unpack[_Fp4GemvRun],
    ) -> Any: ...

def prepare_fp4_gemv(
    a: _Tensor,
    packed: _Tensor,
    scales: _Tensor,
    *,
    global_scale: _Tensor | float | None = None,
    out: _Tensor | Literal[False] | None = None,
    **options: Unpack[_Fp4Gemv],
) -> Fp4GemvPlan: ...

class _MergeRun(_Launch, total=False):
    out: _Tensor | None
    out_lse: _Tensor | None

class _Merge(_MergeRun, _Choice): ...

@overload
def merge_attention(
    a: _T,
    a_lse: _Tensor,
    b: _Tensor,
    b_lse: _Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Merge],
) -> _T: ...
@overload
def merge_attention(
    a: _T, a_lse: _Tensor, b: _Tensor, b_lse: _Tensor, *, return_lse: Literal[True], **options: Unpack[_Merge]
) -> tuple[_T, _T]: ...

class MergePlan(Plan):
    @overload
    def run(
        self,
        a: _T,
        a_lse: _Tensor,
        b: _Tensor,
        b_lse: _Tensor,
        *,
        return_lse: Literal[False] = False,
        **options: Unpack[_MergeRun],
    ) -> _T: ...
    @overload
    def run(
        self,
        a: _T,
        a_lse: _Tensor,
        b: _Tensor,
        b_lse: _Tensor,
        *,
        return_lse: Literal[True],
        **options: Unpack[_MergeRun],
    ) -> tuple[_T, _T]: ...

def prepare_merge(
    a: _Tensor,
    a_lse: _Tensor,
    b: _Tensor,
    b_lse: _Tensor,
    *,
    return_lse: bool = False,
    **options: Unpack[_Merge],
) -> MergePlan: ...

class _Fp8IndexRun(_Launch, total=False):
    page_table: _Tensor | None
    key_lengths: _Tensor | None
    causal: bool
    key_starts: _Tensor | None
    key_ends: _Tensor | None
    relative: bool
    fill: bool
    fill_all: bool
    max_seq_len: int | None
    max_num_keys: int | None
    out: _Tensor | None

class _Fp8Index(_Fp8IndexRun, _Choice): ...

def fp8_index(
    q: _T,
    q_s: _Tensor,
    k: _Tensor,
    k_s: _Tensor | None = None,
    valid_length: _Tensor | None = None,
    cache_row_offsets: _Tensor | None = None,
    **options: Unpack[_Fp8Index],
) -> _T: ...

class Fp8IndexPlan(Plan):
    def run(
        self,
        q: _T,
        q_s: _Tensor,
        k: _Tensor,
        k_s: _Tensor | None = None,
        valid_length: _Tensor | None = None,
        cache_row_offsets: _Tensor | None = None,
        **options: Unpack[_Fp8IndexRun],
    ) -> _T: ...

def prepare_fp8_index(
    q: _Tensor,
    q_s: _Tensor,
    k: _Tensor,
    k_s: _Tensor | None = None,
    valid_length: _Tensor | None = None,
    cache_row_offsets: _Tensor | None = None,
    **options: Unpack[_Fp8Index],
) -> Fp8IndexPlan: ...
