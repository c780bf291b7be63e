"""What a call costs the host."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hotforge
from bench import BUILD, FOLDER
from bench.results import Record
from bench.worker import untuned
from hotforge.compat.flash_attn import flash_attn_func

CALLS = 200
ROUNDS = 21


def host_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / CALLS


def first_calls() -> Record:
    """In a new process with an empty cache, and in a later one."""
    figures = {}
    with untuned():
        for name, should_compile in (("first_call_cold_us", True), ("first_call_warm_us", False)):
            output = subprocess.check_output([sys.executable, "-m", "bench.first_call"], cwd=FOLDER.parent)
            figures[name], compiles = map(int, output.split())
            if bool(compiles) != should_compile:
                raise RuntimeError(f"the call for {name} compiled {compiles} kernels")
    return figures


def python_call(wanted: Callable[[str], bool]) -> Record:
    """Small calls that allocate their output, never synchronised within a round."""
    q, k, v = (torch.randn(1, 128, 8, 128, dtype=torch.bfloat16) for _ in range(3))
    qt, kt, vt = (tensor.transpose(1, 2) for tensor in (q, k, v))
    caches, lengths = torch.empty(2, *k.shape, dtype=k.dtype).unbind(), torch.zeros(1, dtype=torch.int32)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    calls: dict[str, Callable[[], object]] = {
        "hotforge": lambda: hotforge.flash_attention(q, k, v, causal=True),
        "hotforge/drop_in": lambda: flash_attn_func(q, k, v, causal=True),
        "hotforge/append_kv": lambda: hotforge.append_kv(k, v, caches[0], caches[1], lengths),
        "cudnn": lambda: sdpa(qt, kt, vt, is_causal=True),
    }
    calls = {name: call for name, call in calls.items() if wanted(name.partition("/")[0])}
    # A default device sends every torch call through Python, which would add to both figures.
    torch.set_default_device(None)
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            rounds = [{name: host_us(call) for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
    finally:
        torch.set_default_device("cuda")
    times = {name: {"us": round(statistics.median(r[name] for r in rounds), 2)} for name in calls}
    for name in ("drop_in", "append_kv"):
        if other := times.pop(f"hotforge/{name}", None):
            times["hotforge"][f"{name}_us"] = other["us"]
    if wanted("hotforge"):
        times["hotforge"] |= first_calls()
    return {"times": times}


def startup() -> Record:
    """The figures of startup.cpp, in microseconds."""
    figures: dict[str, Any] = json.loads(subprocess.check_output([BUILD / "startup_bench"], timeout=120))
    return {"times": {"hotforge": figures}}
