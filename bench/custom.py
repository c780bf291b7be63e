"""Users' own kernels, on the examples: python3 -m bench.custom [--budget SECONDS] [--out FOLDER]

It times the RMSNorm beside Triton's autotune, a limited search of the matrix product beside an exhaustive
one, and runs both from C++, frozen. It fails if a result is wrong, or if a planted config is not caught.
"""

import argparse
import collections
import functools
import importlib
import json
import math
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench import BUILD, FOLDER
from bench.timing import Replay
from bench.trial import Calls, WrongResultError, copies_for

EXAMPLES = FOLDER.parent / "examples/custom_kernel"
NORM_SHAPES = (4096, 4096), (8192, 8192), (256, 4096)
SIZE = 4096
SAMPLES = 5
HOST_ROUNDS = 21
# Each differs from the default in one setting, so that a search meets it early. The wrong one is fast too.
PLANTED = {
    "wrong": ({"GROUP": 1}, "if (blockIdx.x % 2) return;"),
    "faulting": ({"STAGES": 2}, "*reinterpret_cast<volatile int*>(i64{M}) = 1;"),
    "hanging": ({"STAGES": 4}, "while (clock64() != 0) __nanosleep(1000);"),
}
CAUGHT_AS = {"wrong": "wrong", "faulting": "failed", "hanging": "failed"}


def example(name: str) -> Any:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def cases_of(workload: Any) -> list[dict[str, Any]]:
    return list(json.loads(workload.text())["cases"])


def norm_loader(library: str) -> Callable[[], Any]:
    """Imports the library, and gives what declares its kernel."""
    if library == "hotforge":
        import hotforge  # noqa: F401

        return functools.partial(example, "rms_norm")
    import triton

    # Its driver is a C module that is built once for all kernels, so that counts as importing.
    triton.runtime.driver.active.get_current_device()
    return lambda: importlib.import_module("bench.triton_norm").rms_norm


def norm_inputs(rows: int, width: int) -> list[torch.Tensor]:
    shapes = (rows, width), (rows, width), (width,)
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def expect_close(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.allclose(actual.float(), expected, rtol=0.02, atol=0.02 * expected.abs().mean().item()):
        raise WrongResultError(f"{name} differs from PyTorch's result")


def first_call(library: str) -> dict[str, float]:
    """In a process that has only started CUDA."""
    inputs = norm_inputs(*NORM_SHAPES[0])
    torch.cuda.synchronize()
    start = time.perf_counter()
    declare = norm_loader(library)
    imported = time.perf_counter()
    declare()(*inputs)
    torch.cuda.synchronize()
    return {"import_ms": 1000 * (imported - start), "call_ms": 1000 * (time.perf_counter() - imported)}


def start_up() -> dict[str, Any]:
    """It forks, so it must come before this process starts CUDA or imports either library."""
    figures: dict[str, Any] = {}
    for cache in ("empty_cache", "later_process"):
        for library in ("hotforge", "triton"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                figures.setdefault(cache, {})[library] = pool.submit(first_call, library).result()
    return figures


def side_by_side(entries: dict[str, Calls]) -> dict[str, float]:
    replays = {name: Replay(calls) for name, calls in entries.items()}
    rounds = [{name: replay.sample() for name, replay in replays.items()} for _ in range(SAMPLES)]
    return {name: statistics.median(each[name] for each in rounds) for name in replays}


def norm() -> dict[str, Any]:
    from bench.host import host_us

    kernels = {library: norm_loader(library)() for library in ("hotforge", "triton")}
    figures: dict[str, Any] = {"python_lines": len((EXAMPLES / "rms_norm.py").read_text().splitlines())}
    for rows, width in NORM_SHAPES:
        sets = [norm_inputs(rows, width) for _ in range(copies_for(4 * rows * width))]
        for library, kernel in kernels.items():
            x, residual, weight = sets[0]
            total = (residual + x).float()
            expected = torch.nn.functional.rms_norm(total, [width], weight.float(), 1e-6)
            expect_close(f"{library}'s out", kernel(x, residual, weight), expected)
            expect_close(f"{library}'s residual", residual, total)
        sets = [[*each, torch.empty_like(each[0])] for each in sets]
        times = side_by_side({k: [functools.partial(f, *each) for each in sets] for k, f in kernels.items()})
        figures[f"{rows}x{width}_us"] = {**times, "ratio": times["hotforge"] / times["triton"]}

    # The last shape is so small that the GPU keeps up with the host.
    calls = {name: functools.partial(kernel, *sets[0][:3]) for name, kernel in kernels.items()}
    rounds = [{name: host_us(call) for name, call in calls.items()} for _ in range(HOST_ROUNDS)]
    figures["host_us"] = {name: statistics.median(each[name] for each in rounds) for name in calls}
    return figures


def planted_case() -> tuple[dict[str, Any], dict[str, str]]:
    """The matrix product with three bad configs, and those configs."""
    (case,) = cases_of(example("matmul").workload({"T": "bf16", "M": SIZE, "N": SIZE, "K": SIZE}))
    kernel, configs = case["kernel"], {}
    before, start, rest = kernel["source"].partition("  float sums[")
    for name, (change, code) in PLANTED.items():
        config = {key: values[0] for key, values in kernel["settings"].items()} | change
        before += f"  if ({' && '.join(f'{key} == {value}' for key, value in config.items())}) {{ {code} }}\n"
        configs[name] = " ".join(["family=matmul", *sorted(f"{k.lower()}={v}" for k, v in config.items())])
    kernel["source"] = before + start + rest
    return case, configs


def search(case: dict[str, Any], planted: dict[str, str], budget: float, out: Path) -> dict[str, Any]:
    import hotforge

    case["kernel"]["budget"] = budget
    workload = {"version": 1, "cases": [case]}
    start = time.perf_counter()
    (result,) = hotforge.prewarm(workload, retune=True).searches
    seconds = time.perf_counter() - start
    trials = {trial.config: trial for trial in result.trials}
    met = {name: trials[config] for name, config in planted.items() if config in trials}
    if result.status != "tuned" or any(trial.status != CAUGHT_AS[name] for name, trial in met.items()):
        raise WrongResultError(f"the search is {result.status} ({result.detail}), after {met}")

    out.with_suffix(".json").write_text(json.dumps(workload))
    with out.with_suffix(".svg").open("w") as image:
        command = [
            str(BUILD / "hotforge"),
            "inspect",
            str(out.with_suffix(".json")),
            "--emit=trials",
            "--svg",
        ]
        subprocess.run(command, stdout=image, check=True)
    return {
        "seconds": seconds,
        "winner": result.config,
        "trials": collections.Counter(trial.status for trial in result.trials),
        "planted": dict.fromkeys(planted, "not reached")
        | {k: f"{t.status}: {t.detail}" for k, t in met.items()},
    }


def product(case: dict[str, Any], planted: dict[str, str], budget: float, out: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {"configs": math.prod(map(len, case["kernel"]["settings"].values()))}
    limited = figures["limited"] = search(case, planted, budget, out / "limited")
    whole = limited["trials"].total() == figures["configs"]
    figures["exhaustive"] = limited if whole else search(case, planted, 500, out / "exhaustive")

    matmul = example("matmul")
    sets = [torch.randn(3, SIZE, SIZE, dtype=torch.bfloat16, device="cuda").unbind() for _ in range(4)]
    kernels = {
        name: functools.partial(matmul, config=figures[name]["winner"]) for name in ("limited", "exhaustive")
    }
    a, b, _ = sets[0]
    for name, kernel in kernels.items():
        expect_close(f"the {name} product", kernel(a, b), a.float() @ b.float().T)
    entries: dict[str, Calls] = {
        k: [functools.partial(f, *each) for each in sets] for k, f in kernels.items()
    }
    entries["cublas"] = [functools.partial(torch.mm, a, b.T, out=c) for a, b, c in sets]
    times = side_by_side(entries)
    return figures | {"us": {**times, "ratio": times["limited"] / times["exhaustive"]}}


def frozen(case: dict[str, Any], folder: Path) -> list[str]:
    import hotforge

    cases = [*cases_of(example("rms_norm").workload({"T": "bf16", "rows": SIZE, "N": SIZE})), case]
    workload, shipped, empty = folder / "workload.json", folder / "shipped.db", folder / "empty"
    workload.write_text(json.dumps({"version": 1, "cases": cases}))
    # This compiles defaults, if their searches were skipped.
    hotforge.prewarm(workload, tune=False)
    hotforge.export_cache(shipped, workload=workload)
    empty.mkdir()
    variables = {"MODE": "frozen", "SHIPPED": shipped, "CACHE": empty / "none.db", "NVRTC": empty}
    environment = os.environ | {f"HOTFORGE_{name}": str(value) for name, value in variables.items()}
    command = [BUILD / "custom_kernel_example", workload]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def measurements(budget: float, folder: Path, out: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "start_up", start_up
    torch.cuda.set_stream(torch.cuda.Stream())
    yield "rms_norm", norm
    case, planted = planted_case()
    yield "matmul", lambda: product(case, planted, budget, out)
    yield "frozen", lambda: frozen(case, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=60, help="of the limited search, in seconds")
    parser.add_argument("--out", type=Path, help="a folder for custom.json and the searches' pictures")
    parser.add_argument("--skip", nargs="+", default=[], choices=["start_up", "rms_norm", "matmul", "frozen"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, figures, status = Path(scratch), {}, 0
        out = options.out or folder
        out.mkdir(parents=True, exist_ok=True)
        os.environ.update(HOTFORGE_CACHE=f"{folder}/cache.db", TRITON_CACHE_DIR=f"{folder}/triton")
        os.environ.update(HOTFORGE_MODE="tune", HOTFORGE_SHIPPED="")
        for name, measure in measurements(options.budget, folder, out):
            if name in options.skip:
                continue
            try:
                figures[name] = json.loads(json.dumps(measure()), parse_float=lambda x: round(float(x), 3))
            except Exception:
                figures[name], status = traceback.format_exc().splitlines(), 1
            print(name, json.dumps(figures[name], indent=1), flush=True)
            (out / "custom.json").write_text(json.dumps(figures, indent=1))
    return status


if __name__ == "__main__":
    sys.exit(main())
