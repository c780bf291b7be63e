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
RECORDED = {"fa3_upstream": "upstream FA3", "flashinfer": "FlashInfer", "fa4": "FA4", "flex": "FlexAttention"}
LABELS = TIMED | RECORDED
FORMS = ("untuned", "tuned")


@dataclass(frozen=True)
class Figure:
    name: str
    us: float
    # OTHER_RUN, unless it was measured in the same run as hotforge.
    mark: str

    @property
    def label(self) -> str:
        return LABELS.get(self.name, self.name) + self.mark


def ours(record: Record, form: str = "untuned", key: str = "us") -> float | None:
    """A run with no `--tuned` times hotforge once, and that is tuned if its own cache had the case."""
    first = record["times"].get("hotforge", {})
    if first.get("origin") == "tuned":
        forms = {"tuned": first}
    else:
        forms = {"untuned": first, "tuned": record["times"].get("tuned", {})}
    value: float | None = forms.get(form, {}).get(key)
    return value


def failed(record: Record) -> bool:
    return any("error" in record["times"].get(name, {}) for name in ("hotforge", "tuned"))


def others(record: Record, key: str = "us") -> dict[str, Figure]:
    """The peers and the floor, measured here where they were, and otherwise as recorded."""
    run = record["times"].get("hotforge", {}).get("run")
    return {
        name: Figure(name, time[key], "" if run and time.get("run") == run else OTHER_RUN)
        for name, time in [*record["other"].items(), *record["times"].items()]
        if name not in ("hotforge", "tuned") and key in time
    }


def fastest_peer(record: Record) -> Figure | None:
    peers = (figure for figure in others(record).values() if figure.name != "floor")
    return min(peers, key=lambda figure: figure.us, default=None)


def speedup(record: Record, form: str) -> float | None:
    """hotforge's speed over that of the fastest peer."""
    us, peer = ours(record, form), fastest_peer(record)
    return peer.us / us if us and peer else None
