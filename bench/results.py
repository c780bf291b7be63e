"""The results file, and the figures from other runs that go into it.

{"version": 1,
 "runs": {RUN: hardware and versions},
 "other_run": where the `other` figures were measured,
 "engines": {TITLE: what bench.engine measured}, "sweeps": {KIND: what bench.sweep did},
 "tuning": what bench.tuning measured, "deployment": what deploy.sh did,
 "cases": {ID: {"flops", "bytes", "other": {NAME: figures},
                "times": {NAME: {"run": RUN, and "us" with more facts, "error" or "skipped"}}}}}
"""

import json
from pathlib import Path
from typing import Any

from bench import FOLDER

Record = dict[str, Any]
Results = dict[str, Any]

PATH = FOLDER / "results.json"


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def load(path: Path) -> Results:
    results: Results = read_json(path) if path.exists() else {"version": 1, "runs": {}, "cases": {}}
    if results.get("version") != 1:
        raise ValueError(f"{path} has version {results.get('version')}; expected a results file of version 1")
    return results


def save(results: Results, path: Path) -> None:
    # A run may be killed at any moment, and must leave the cases that it finished.
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def put(path: Path, section: str, name: str, record: Record) -> None:
    results = load(path)
    results.setdefault(section, {})[name] = record
    save(results, path)


def merge(results: Results, peers: Record, run: str, facts: Record, case_id: str, measured: Record) -> Record:
    """Adds one case's new times, keeps those of whoever was not timed, and returns the case."""
    record: Record = results["cases"].setdefault(case_id, {})
    kept = {
        name: time
        for name, time in record.get("times", {}).items()
        if results["runs"][time["run"]]["gpu"] == facts["gpu"]
    }
    record |= measured
    record["times"] = kept | {
        name: {**time, "run": run}
        for name, time in measured["times"].items()
        if not ("skipped" in time and "us" in kept.get(name, {}))
    }
    record["other"] = peers["cases"].get(case_id, {})

    results["runs"][run] = facts
    used = {time["run"] for case in results["cases"].values() for time in case["times"].values()}
    results["runs"] = {name: each for name, each in results["runs"].items() if name in used}
    results["other_run"] = peers["measured_on"]
    return record
