"""Times untuned hotforge against its peers on seeded random cases, and adds that to the results file."""

import argparse
import contextlib
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import draws, results, run
from bench.results import Record
from bench.trial import Request
from bench.worker import Worker, untuned


def ratios(sweep: Record, peers: Sequence[str]) -> list[tuple[float, str]]:
    """hotforge's speed over the fastest of `peers`, with each case's id, worst first."""
    return sorted(
        (min(theirs) / case["hotforge"], case["id"])
        for case in sweep["cases"]
        if "hotforge" in case and (theirs := [case[name] for name in peers if name in case])
    )


def failures(sweep: Record) -> int:
    return sum("hotforge" not in case for case in sweep["cases"])


def summary(sweep: Record, peers: Sequence[str]) -> str:
    name = " or ".join(peers)
    if not (found := ratios(sweep, peers)):
        return f"{name}: no case was timed"
    values = [ratio for ratio, _ in found]
    worst = ", ".join(f"{case_id} {ratio:.2f}x" for ratio, case_id in found[:5])
    mean = statistics.geometric_mean(values)
    return f"{name}: {len(values)} cases, geometric mean {mean:.3f}x, best {values[-1]:.2f}x; worst: {worst}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m bench.sweep", description=__doc__)
    add = parser.add_argument
    add("kind", choices=draws.KINDS)
    add("--seed", type=int, default=0)
    add("--count", type=int, default=200, help="cases (200)")
    add("--samples", type=int, default=1, help="timings of each, of which the median counts (1)")
    add("--config", help="pins for hotforge")
    add("--results", type=Path, default=results.PATH, metavar="FILE", help="the file to merge into")
    options = parser.parse_args()

    kind = draws.KINDS[options.kind]
    chance = random.Random(options.seed)
    cases = [kind.draw(chance) for _ in range(options.count)]
    names = ["hotforge", *(name for peers in kind.comparisons for name in peers)]
    request = Request(names, options.config, options.samples)
    with untuned(), contextlib.closing(Worker(cases, request)) as worker:
        sweep: Record = {"gpu": worker.facts["gpu"], "seed": options.seed, "cases": []}
        for case in cases:
            times = worker.measure(case)["times"]
            print(run.summary(case["id"], times), flush=True)
            timed = {name: time["us"] for name, time in times.items() if "us" in time}
            sweep["cases"].append({"id": case["id"], **timed})
            results.put(options.results, "sweeps", options.kind, sweep)
    for peers in kind.comparisons:
        print(summary(sweep, peers))
    return 1 if failures(sweep) else 0


if __name__ == "__main__":
    sys.exit(main())
