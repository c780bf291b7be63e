"""Measures what tuning gains over the defaults, and whether it repeats, and adds that to the results file."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import results
from bench.cases import WORKLOADS, known_to_hotforge, read
from bench.results import Record
from bench.trial import Case

DRAWN = 12
# Heads, KV heads, depth, and what else the model's attention has.
MODELS: dict[str, tuple[int, int, int, Record]] = {
    "llama70b": (64, 8, 128, {}),
    "llama70b-tp4": (16, 2, 128, {}),
    "llama3b": (24, 8, 128, {}),
    "llama1b": (32, 8, 64, {}),
    "llama4-scout": (40, 8, 128, {"mask": "chunked_causal", "chunk": 8192}),
    "mistral7b": (32, 8, 128, {"window": 4096}),
    "qwen7b": (28, 4, 128, {}),
    "qwen0.5b": (14, 2, 64, {}),
    "qwen235b": (64, 4, 128, {}),
    "gemma1b": (4, 1, 256, {"window": 512}),
    "gemma9b": (16, 8, 256, {"softcap": 50}),
    "gptoss": (64, 8, 64, {"sink": True}),
    "phi3-mini": (32, 32, 96, {}),
    "phi2": (32, 32, 80, {}),
    "bert-large": (16, 16, 64, {"mask": "none"}),
}


def drawn_cases(seed: int) -> list[Case]:
    """Attention with real models' heads and uneven lengths: whole prompts, or chunks of them over pages."""
    draw = random.Random(seed)
    cases = []
    for name in draw.sample(sorted(MODELS), DRAWN):
        heads, kv_heads, depth, extras = MODELS[name]
        case: Case = {"id": f"drawn/{name}", "op": "attention", "heads": heads, "kv_heads": kv_heads}
        case |= {"depth": depth, "mask": "causal", "layout": "ragged", **extras}
        paged = case["mask"] != "none" and draw.random() < 0.5
        if paged:
            case |= {"layout": "paged", "page": draw.choice([16, 64])}
        lengths = [int(2 ** draw.uniform(5, 12.5)) for _ in range(draw.randint(1, 8))]
        case["batch"] = [[1, length, length + (draw.randint(0, 6000) if paged else 0)] for length in lengths]
        cases.append(case)
    return cases


def tune(program: Path, cases: list[Case], cache: Path) -> Record:
    """Returns the program's report, with its searches by id. Its tables go to standard error."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"version": 1, "cases": cases}, file)
        file.flush()
        command = [str(program.resolve()), "prewarm", file.name, "--json", "--cache", str(cache)]
        report: Record = json.loads(subprocess.check_output(command))
    report["searches"] = {search["id"]: search for search in report["searches"]}
    return report


def winner(report: Record, case: Case) -> Record:
    search = report["searches"].get(case["id"], {})
    if not search.get("time_us") or not search.get("default_us"):
        raise ValueError(f"{case['id']} has no time for its default or its winner: {search.get('detail')}")
    return {"default_us": search["default_us"], "tuned_us": search["time_us"], "config": search["config"]}


def gap(cases: dict[str, Record]) -> float:
    """How much longer the defaults take than the tuned configs, in the geometric mean."""
    return statistics.geometric_mean(case["default_us"] / case["tuned_us"] for case in cases.values()) - 1


def drift(case: Record) -> float:
    """How far the second tuning's time is from the first's."""
    return float(abs(case["again_us"] / case["tuned_us"] - 1))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m bench.tuning", description=__doc__)
    parser.add_argument("program", type=Path, help="the hotforge program")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="a new cache file to leave the tunings in")
    parser.add_argument("--seed", type=int, default=0, help="draws the further shapes")
    parser.add_argument("--workload", action="append", type=Path, metavar="FILE", help="as for bench.run")
    parser.add_argument("--results", type=Path, default=results.PATH, metavar="FILE")
    options = parser.parse_args()
    drawn = drawn_cases(options.seed)
    try:
        merged = results.load(options.results)
        listed = known_to_hotforge(read(options.workload or WORKLOADS))
        with tempfile.TemporaryDirectory() as folder:
            first = tune(options.program, listed + drawn, options.keep or Path(folder, "first.db"))
            second = tune(options.program, drawn, Path(folder, "second.db"))
        tuning = merged["tuning"] = {
            "gpu": first["gpu"],
            "seed": options.seed,
            # Of the cases that share a bucket, only one is searched.
            "listed": {case["id"]: winner(first, case) for case in listed if case["id"] in first["searches"]},
            "drawn": {
                case["id"]: {
                    **winner(first, case),
                    "again_us": winner(second, case)["tuned_us"],
                    "case": case,
                }
                for case in drawn
            },
        }
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"{error}\n")
    results.save(merged, options.results)
    print(f"Defaults take {gap(tuning['listed']):.1%} longer on the listed cases", end=" ")
    print(f"and {gap(tuning['drawn']):.1%} on the drawn ones.")
    print(f"A second tuning differs by at most {max(map(drift, tuning['drawn'].values())):.1%}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
