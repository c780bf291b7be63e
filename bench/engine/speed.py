"""Tokens a second under four loads, and the GPU's time under the last."""

import random
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

from bench.engine.server import Prompt, Server

_lengths = random.Random(0)
# The prompts' lengths, and the new tokens of each.
LOADS = {
    "prefill": ([16384] * 2, 1),
    "one sequence": ([4096], 128),
    "batch": ([2048] * 64, 128),
    "mixed": ([_lengths.randint(64, 6000) for _ in range(60)] + [30000] * 2, 64),
}


def _prompts(lengths: list[int], seed: int) -> list[Prompt]:
    """Each round has new ones, so a prefix cache finds nothing."""
    tokens = random.Random(seed)
    return [tokens.choices(range(2, 32000), k=length) for length in lengths]


def own_times(kernels: Iterable[tuple[str, int, int]]) -> Counter[str]:
    """Sums the times of (name, start, end) by name. Time that kernels share goes to the one that ends first.

    A kernel that is launched to overlap the one before it starts early, and then waits for it.
    """
    times: Counter[str] = Counter()
    busy_until = 0
    for name, start, end in sorted(kernels, key=lambda kernel: kernel[2]):
        times[name] += end - max(start, busy_until)
        busy_until = end
    return times


def measure(servers: dict[str, Server], rounds: int) -> dict[str, Any]:
    """The servers take turns, and swap places each round. The first round only warms up."""
    results: dict[str, Any] = {name: {"tokens_per_second": {}, "spread": {}} for name in servers}
    compiled = {name: server.probe("kernels_compiled") for name, server in servers.items()}
    for number, (load, (lengths, new)) in enumerate(LOADS.items()):
        tokens = sum(lengths) if new == 1 else len(lengths) * new
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for turn in range(1 + rounds):
            prompts = _prompts(lengths, 1000 * number + turn)
            for name in list(servers)[:: -1 if turn % 2 else 1]:
                rates[name].append(tokens / servers[name].generate(prompts, new)[1])
        for name, (_, *timed) in rates.items():
            results[name]["tokens_per_second"][load] = round(statistics.median(timed), 1)
            results[name]["spread"][load] = round(max(timed) / min(timed) - 1, 3)
    lengths, new = LOADS["mixed"]
    for name, server in servers.items():
        server.probe("start_profile")
        server.generate(_prompts(lengths, 1000 * len(LOADS)), new)
        results[name]["gpu_ms"] = server.probe("stop_profile")
        results[name]["compiled_later"] = server.probe("kernels_compiled") - compiled[name]
    return results


def table(results: dict[str, Any]) -> str:
    stock, ours = results["stock"], results["hotforge"]
    lines = [f"{'':26}{'stock':>10}{'hotforge':>10}{'gain':>8}  spread"]
    for load in LOADS:
        a, b = stock["tokens_per_second"][load], ours["tokens_per_second"][load]
        spread = max(stock["spread"][load], ours["spread"][load])
        lines.append(f"{load + ', tokens/s':26}{a:10.0f}{b:10.0f}{b / a:7.3f}x  {spread:.1%}")
    for group in sorted(stock["gpu_ms"].keys() & ours["gpu_ms"].keys()):
        a, b = stock["gpu_ms"][group], ours["gpu_ms"][group]
        lines.append(f"{group + ', GPU ms':26}{a:10.0f}{b:10.0f}{a / b:7.3f}x")
    return "\n".join([*lines, f"kernels compiled after start-up: {ours['compiled_later']}"])
