"""Measures one case on the GPU."""

import functools
import gc
import importlib
import platform
import statistics
import subprocess
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import hotforge
from bench import floor, host, peers, timing
from bench.results import Record
from bench.trial import Case, Entry, Request, Trial, UnavailableError, WrongResultError

SUSTAINED_CASES = {"prefill/llama8b-4x4k"}


class GpuFaultError(Exception):
    """This process can run nothing more on the GPU."""


def start() -> dict[str, Any]:
    """Readies torch, and returns the hardware and versions."""
    if not torch.cuda.is_available():
        sys.exit("bench.run needs a CUDA GPU, and torch finds none")
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    # The default stream cannot be captured.
    torch.cuda.set_stream(torch.cuda.Stream())
    gpu = torch.cuda.get_device_properties()
    facts = {
        "gpu": gpu.name,
        "sms": gpu.multi_processor_count,
        "hotforge": hotforge.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "vllm": peers.version(),
    }
    try:
        query = ["nvidia-smi", f"--id=GPU-{gpu.uuid}", "--query-gpu=driver_version,power.limit"]
        answer = subprocess.check_output([*query, "--format=csv,noheader"], text=True)
        facts["driver"], facts["power_limit"] = answer.strip().split(", ")
    except (OSError, subprocess.CalledProcessError, ValueError) as error:
        print(f"The driver's version and the power limit are not recorded: {error}", file=sys.stderr)
    return facts


def _healthy() -> bool:
    """False once a kernel has faulted, or a broken capture has left torch's generator unusable."""
    try:
        torch.rand(1)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _outcome(error: Exception) -> Record:
    """What is recorded in place of a time."""
    if isinstance(error, UnavailableError):
        return {"skipped": str(error)}
    expected = isinstance(error, hotforge.Error | WrongResultError)
    print(error if expected else traceback.format_exc(), file=sys.stderr, flush=True)
    if not _healthy():
        raise GpuFaultError from error
    return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:300]}


@functools.cache
def _runtime(shipped: Path) -> hotforge.Runtime:
    return hotforge.Runtime(shipped=[shipped])


def _entries(trial: Trial, request: Request) -> dict[str, Callable[[], Entry]]:
    """Names such as "floor/264" and "floor/528" are forms of one implementation. The fastest counts."""
    ours: dict[str, Callable[[], Entry]] = {"hotforge": functools.partial(trial.ours, config=request.config)}
    if request.tuned:
        ours["tuned"] = functools.partial(trial.ours, runtime=_runtime(request.tuned))
    return ours | trial.peers | floor.entries(trial.flops, trial.bytes)


def _kernel_times(case: Case, request: Request, settled: Record, announce: Callable[[str], None]) -> Record:
    trial = importlib.import_module(f"bench.ops.{case['op']}").build(case)
    times: dict[str, Record] = {}
    replays, entries = {}, {}
    for form, prepare in _entries(trial, request).items():
        name = form.partition("/")[0]
        if name in settled:
            times[name] = settled[name]
        elif request.wants(name):
            announce(name)
            try:
                entry = prepare()
                # A graph does not keep its inputs alive, so the entry must stay.
                replays[form], entries[form] = timing.Replay(entry.calls), entry
            except Exception as error:
                times[name] = _outcome(error)

    # Samples take turns, so that drift in the GPU's temperature favours no one.
    samples: dict[str, list[float]] = {form: [] for form in replays}
    for form in list(replays) * request.samples:
        announce(form.partition("/")[0])
        samples[form].append(replays[form].sample())
    # Slowest first, so that the fastest form of each implementation is the one that stays.
    for us, form in sorted(((statistics.median(each), form) for form, each in samples.items()), reverse=True):
        name = form.partition("/")[0]
        times[name] = {"us": round(us, 2), **entries[form].facts}
        if case["id"] in SUSTAINED_CASES:
            announce(name)
            times[name]["sustained_us"] = round(replays[form].sustained(), 2)
    return {"flops": trial.flops, "bytes": trial.bytes, "times": times}


def measure(case: Case, request: Request, settled: Record, announce: Callable[[str], None]) -> Record:
    """A failure becomes part of the record, unless it is a GpuFaultError.

    `settled` holds the outcomes of implementations that are not to be run. `announce` is given each name
    before that implementation runs.
    """
    torch.manual_seed(0)
    # Each graph has a pool of memory, which later cases cannot use until it is freed.
    gc.collect()
    torch.cuda.empty_cache()
    try:
        if case["op"] == "python_call":
            return host.python_call(request.wants)
        if case["op"] == "startup":
            return host.startup()
        return _kernel_times(case, request, settled, announce)
    except GpuFaultError:
        raise
    except Exception as error:
        return {"times": {"hotforge": _outcome(error)}}
