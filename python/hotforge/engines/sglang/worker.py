"""The plugin's part in a scheduler's start-up."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec, get_flags, get_parallel
from sglang.srt.utils import is_cuda

from hotforge.engines.sglang import logger
from hotforge.engines.sglang.attention import Attention
from hotforge.engines.sglang.indexer import Indexers
from hotforge.engines.takeover import Takeover, first_obstacle, gpu_obstacle


def join(runners: list[Any], parts: frozenset[str]) -> None:
    """For runners that have their back ends, and no graphs yet."""
    device, quiet = torch.device("cuda", runners[0].gpu_id), get_parallel().tp_rank != 0
    if obstacle := _obstacle(runners[0], device):
        if not quiet:
            logger.warning("hotforge stands aside: %s", obstacle)
        return

    takeover = Takeover(device, logger)
    takers: dict[str, Attention | Indexers] = {
        "attention": Attention(takeover),
        "indexer": Indexers(takeover),
    }
    for runner, name, layer in _layers(runners):
        if (part := _part_of(layer)) in parts:
            takers[part].offer(name, layer, runner)
        elif part:
            takeover.leave(name, f"HOTFORGE_ENABLE does not name {part}")
        elif type(layer).__name__ == "VisionAttention":
            takeover.leave(name, "attention in an image or audio encoder")
    takeover.prepare()
    takeover.report(quiet)
    for taker in takers.values():
        taker.install()


def _obstacle(runner: Any, device: torch.device) -> str:
    """Why no layer is taken in this server, or an empty string."""
    if runner.device != "cuda" or not is_cuda():
        return "it needs an NVIDIA GPU"
    reasons = {
        # hotforge's batch-invariant kernels give a token other bits in a prompt than when it is decoded.
        "deterministic inference needs the same bits from prompts and decoding": (
            get_exec().deterministic.enable_deterministic_inference
        ),
        # In every other mode, the attention of the model and of its drafts runs one call after another.
        "--enable-pdmux runs attention on several streams at once, and hotforge has one workspace": (
            getattr(runner.server_args, "enable_pdmux", False)
        ),
        "--cuda-graph-persistence would save graphs that point into this process's kernels and workspace": (
            getattr(runner.server_args, "cuda_graph_persistence", None) in ("save", "load")
        ),
        "it has not been checked under --enable-torch-compile": get_flags().capture.enable_torch_compile,
    }
    return first_obstacle(reasons) or gpu_obstacle(device)


def _layers(runners: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    for number, runner in enumerate(runners):
        for name, layer in runner.model.named_modules(prefix=str(number)):
            yield runner, name, layer


def _part_of(layer: Any) -> str:
    if isinstance(layer, RadixAttention):
        return "attention"
    return "indexer" if type(layer).__name__.endswith(("Indexer", "IndexerKPool")) else ""
