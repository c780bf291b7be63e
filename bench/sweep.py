"""Times untuned hotforge against a peer on seeded random cases, and gives the spread of the ratios."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from bench import draws
from bench.results import Record
from bench.trial import Request
from bench.worker import Worker


def ratios(records: list[Record], peer: str) -> list[tuple[float, str]]:
    """hotforge's speed over the peer's, with each case's id, worst first."""
    pairs = [(each["id"], each["times"].get(peer, {}), each["times"]["hotforge"]) for each in records]
    return sorted(
        (theirs["us"] / ours["us"], name) for name, theirs, ours in pairs if "us" in theirs and "us" in ours
    )


def summary(records: list[Record], peer: str) -> str:
    if not (found := ratios(records, peer)):
        return f"{peer}: no case was timed"
    values = [ratio for ratio, _ in found]
    worst = ", ".join(f"{name} {ratio:.2f}x" for ratio, name in found[:5])
    mean = statistics.geometric_mean(values)
    return f"{peer}: {len(values)} cases, geometric mean {mean:.3f}x, best {values[-1]:.2f}x; worst: {worst}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m bench.sweep", description=__doc__)
    parser.add_argument("kind", choices=draws.KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="cases (200)")
    parser.add_argument(
        "--samples", type=int, default=1, help="timings of each, of which the median counts (1)"
    )
    parser.add_argument("--config", help="pins for hotforge")
    parser.add_argument("--results", type=Path, help="a JSON file to write")
    arguments = parser.parse_args()

    draw, peers = draws.KINDS[arguments.kind]
    chance = random.Random(arguments.seed)
    cases = [draw(chance) for _ in range(arguments.count)]
    records: list[Record] = []
    with tempfile.TemporaryDirectory() as folder:
        # An empty cache holds no tunings.
        os.environ |= {
            "HOTFORGE_CACHE": f"{folder}/kernels.db",
            "HOTFORGE_SHIPPED": "",
            "HOTFORGE_MODE": "compile",
        }
        worker = Worker(cases, Request(("hotforge", *peers), arguments.config, arguments.samples))
        for case in cases:
            records.append(case | worker.measure(case))
            if arguments.results:
                arguments.results.write_text(
                    json.dumps({**worker.facts, "seed": arguments.seed, "cases": records})
                )
        worker.close()
    for peer in peers:
        print(summary(records, peer))
    failed = [each for each in records if "us" not in each["times"]["hotforge"]]
    for each in failed:
        print(f"{each['id']}: {each['times']['hotforge']}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
