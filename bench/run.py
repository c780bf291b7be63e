"""Times hotforge, its peers and the read floor, and merges the figures into the results file."""

import argparse
import contextlib
import datetime
import sys
from pathlib import Path

from bench import FOLDER, results
from bench.cases import WORKLOADS, all_cases
from bench.comparison import TIMED
from bench.results import Record
from bench.trial import Case, Request
from bench.worker import ProcessLostError, Worker, untuned


def summary(case_id: str, times: Record) -> str:
    """One line of times, and one more for each implementation that has none."""
    timed = {name: time for name, time in times.items() if "us" in time}
    ours = timed.pop("hotforge", {})
    words = [f"{case_id:30}"]
    if ours:
        words.append(f"hotforge {ours['us']:8.1f}")
    words += [f"{name} {time['us']}" for name, time in timed.items()]
    words += [
        f"{name} sustained {time['sustained_us']}" for name, time in timed.items() if "sustained_us" in time
    ]
    words += [f"{key}: {value}" for key, value in ours.items() if key != "us"]
    notes = [f"    {name} skipped: {time['skipped']}" for name, time in times.items() if "skipped" in time]
    notes += [f"    {name} FAILED: {time['error']}" for name, time in times.items() if "error" in time]
    return "\n".join(["  ".join(words), *notes])


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(prog="python3 -m bench.run", description=__doc__)
    add = result.add_argument
    add("--case", action="append", metavar="PREFIX", help="only the cases whose id starts so; repeatable")
    names = ["hotforge", "tuned", *TIMED]
    add("--only", action="append", default=[], choices=names, help="whom to time; repeatable")
    add("--tuned", type=Path, metavar="FILE", help="time hotforge untuned, and with this cache file")
    add("--config", action="append", default=[], metavar="NAME=VALUE", help="pin a config value of hotforge")
    add("--workload", action="append", type=Path, metavar="FILE", help="in place of both files; repeatable")
    add("--results", type=Path, default=results.PATH, metavar="FILE", help="the file to merge into")
    add("--samples", type=int, default=Request.samples, metavar="N", help="how many each median is of")
    add("--after", metavar="ID", help="resume a run that stopped at this case")
    return result


def chosen(cases: list[Case], prefixes: list[str], after: str | None) -> list[Case]:
    ids = [case["id"] for case in cases]
    for prefix in prefixes:
        if not any(each.startswith(prefix) for each in ids):
            raise ValueError(f"--case {prefix} matches none of: {', '.join(ids)}")
    if after and after not in ids:
        raise ValueError(f"--after {after} is not a case's whole id")
    rest = cases[ids.index(after) + 1 if after else 0 :]
    return [case for case in rest if case["id"].startswith(tuple(prefixes))]


def measure_all(cases: list[Case], request: Request, merged: results.Results, path: Path) -> bool:
    """Saves the results after each case. Returns whether nothing failed."""
    peers = results.read_json(FOLDER / "peers.json")
    run = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")
    passed = True
    with contextlib.closing(Worker(cases, request)) as worker:
        print(f"Microseconds on {worker.facts}", flush=True)
        for case in cases:
            if not case["id"].startswith("host/") and not (FOLDER / "ops" / f"{case['op']}.py").exists():
                print(f"{case['id']:30}  skipped: bench/ops has no {case['op']}.py", flush=True)
                continue
            measured = worker.measure(case)
            results.merge(merged, peers, run, worker.facts, case["id"], measured)
            results.save(merged, path)
            print(summary(case["id"], measured["times"]), flush=True)
            passed &= not any("error" in time for time in measured["times"].values())
    return passed


def main() -> int:
    arguments = parser()
    options = arguments.parse_args()
    # Everything that can be refused is read before torch is imported, which takes seconds.
    if options.samples < 1:
        arguments.error(f"--samples is {options.samples}; pass 1 or more")
    if options.tuned and not options.tuned.is_file():
        arguments.error(f"--tuned {options.tuned} is not a file; python3 -m bench.tuning --keep writes one")
    try:
        cases = chosen(all_cases(options.workload or WORKLOADS), options.case or [""], options.after)
        merged = results.load(options.results)
    except (OSError, ValueError) as error:
        arguments.error(str(error))
    request = Request(options.only, " ".join(options.config) or None, options.samples, options.tuned)
    try:
        with untuned() if options.tuned else contextlib.nullcontext():
            return 0 if measure_all(cases, request, merged, options.results) else 1
    except ProcessLostError as error:
        arguments.exit(1, f"The run cannot go on: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
