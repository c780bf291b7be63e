"""hotforge against its peers, in one case of the results."""

from dataclasses import dataclass

from bench.results import Record

OTHER_RUN = "†"
# The peers that bench.run times, and those of which peers.json has the only figures.
TIMED = {
    "fa3": "vLLM's FA3",
    "flashmla": "FlashMLA",
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "deepgemm": "DeepGEMM",
    "marlin": "Marlin",
    "torch_int4": "torch int4",
    "cublas_bf16": "cuBLAS bf16",
    "vllm_topk": "vLLM",
    "torch_topk": "torch",
    "floor": "read floor",
}
LABELS = {"fa3_upstream": "upstream FA3", **TIMED, "flex": "FlexAttention"}


@dataclass(frozen=True)
class Figure:
    name: str
    us: float
    # OTHER_RUN, unless it was measured in the same run as hotforge.
    mark: str

    @property
    def label(self) -> str:
        return LABELS.get(self.name, self.name) + self.mark


def ours(record: Record, key: str = "us") -> float | None:
    value: float | None = record["times"].get("hotforge", {}).get(key)
    return value


def lacks_kernel(record: Record) -> bool:
    return "skipped" in record["times"].get("hotforge", {})


def others(record: Record, key: str = "us") -> dict[str, Figure]:
    """The peers and the floor, measured here where they were, and otherwise as recorded."""
    run = record["times"].get("hotforge", {}).get("run")
    return {
        name: Figure(name, time[key], "" if run and time.get("run") == run else OTHER_RUN)
        for name, time in [*record["other"].items(), *record["times"].items()]
        if name != "hotforge" and key in time
    }


def speedup(record: Record) -> tuple[float, Figure] | None:
    """hotforge's speed over that of the fastest peer, and that peer."""
    us = ours(record)
    peers = [figure for figure in others(record).values() if figure.name != "floor"]
    if us is None or not peers:
        return None
    best = min(peers, key=lambda figure: figure.us)
    return best.us / us, best
