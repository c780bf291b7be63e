"""What the functions for workloads and cache files return. The native module fills fields in order."""

from dataclasses import dataclass
from typing import Literal

Origin = Literal["pinned", "tuned", "stale", "nearby", "default"]


@dataclass(frozen=True)
class Trial:
    """One candidate of a search."""

    config: str
    status: Literal["timed", "rejected", "wrong", "failed", "started"]
    time_us: float
    detail: str


@dataclass(frozen=True)
class Search:
    """How one case's search ended: the winner and its time, or in `detail` why there is none."""

    id: str
    status: Literal["tuned", "known", "out_of_time", "out_of_memory", "failed"]
    config: str
    time_us: float
    default_us: float
    detail: str
    trials: list[Trial]
    provisional: bool


@dataclass(frozen=True)
class PrewarmProgress:
    """`seconds_left` is negative until there is an estimate. `finished` is set once for each search."""

    stage: Literal["planning", "compiling", "tuning"]
    done: int
    total: int
    seconds_left: float
    activity: str
    finished: Search | None


@dataclass(frozen=True)
class PrewarmReport:
    """`compiled` and `cached` count kernels, and `tuned` cases. The budget may leave it not `complete`."""

    gpu: str
    compiled: int
    cached: int
    tuned: int
    buckets: int
    complete: bool
    searches: list[Search]


@dataclass(frozen=True)
class Miss:
    """A kernel that a call would have to compile, and the first case and sizes that need it."""

    id: str
    sizes: str
    config: str
    key: str


@dataclass(frozen=True)
class PreloadReport:
    """The kernels loaded, how many of them no cache held, and a workspace's size that serves every call."""

    kernels: int
    compiled: int
    workspace_bytes: int


@dataclass(frozen=True)
class Coverage:
    """The buckets of sizes that a workload reaches, their distinct kernels, and those not in a cache."""

    buckets: int
    kernels: int
    misses: list[Miss]
    uncovered: list[str]


@dataclass(frozen=True)
class KernelResources:
    """What one entry point uses, as ptxas reports it."""

    name: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    static_shared_bytes: int
    serialised: str


@dataclass(frozen=True)
class Inspection:
    """The kernel that one case runs. `text` is its source, PTX or SASS, if that was asked for."""

    id: str
    config: str
    origin: Origin
    key: str
    text: str
    resources: list[KernelResources]
    trials: list[Trial]


@dataclass(frozen=True)
class Measurement:
    """One case, checked and timed. `error` is the worst element's, as a share of what it is allowed."""

    id: str
    config: str
    origin: Origin
    ok: bool
    detail: str
    error: float
    time_us: float
    min_us: float
    max_us: float
    flops: float
    bytes: float


@dataclass(frozen=True)
class Device:
    model: str
    architecture: str
    sms: int


@dataclass(frozen=True)
class SystemInfo:
    """Versions are empty for what is absent, and `missing` says how to get it."""

    driver: str
    nvrtc: str
    nvrtc_path: str
    gpus: list[Device]
    missing: list[str]


@dataclass(frozen=True)
class CacheCounts:
    kernels: int
    tunings: int
    trials: int


@dataclass(frozen=True)
class CachedTuning:
    op: str
    variant: str
    sizes: str
    gpu: str
    config: str
    time_us: float
    default_us: float
    stale: bool


@dataclass(frozen=True)
class CachedKernel:
    key: str
    name: str
    architecture: str
    nvrtc: str
    bytes: int
    has_ptx: bool
    stale: bool


@dataclass(frozen=True)
class CacheListing:
    """A kernel is stale if a header that it includes has changed since, and a tuning if its kernel is."""

    bytes: int
    tunings: list[CachedTuning]
    kernels: list[CachedKernel]
    trials: int


@dataclass(frozen=True)
class CacheVerdict:
    """`faults` is empty if the file is sound."""

    checked: CacheCounts
    faults: list[str]


@dataclass(frozen=True)
class QTma:
    """A tensor map's geometry, innermost first, and the CUtensorMap's 128 bytes if it was encoded."""

    dims: list[int]
    byte_strides: list[int]
    box: list[int]
    copies_per_stage: int
    copy_bytes: int
    map: bytes | None
