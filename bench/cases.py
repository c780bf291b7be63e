"""The cases that the benchmarks run."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from bench import FOLDER, results
from bench.trial import Case

SERVING = FOLDER / "serving.json"
WORKLOADS = (FOLDER / "workloads.json", SERVING)
# Cases that are timed again with one option, under the option's name.
OPTIONS: dict[str, tuple[Case, tuple[str, ...]]] = {
    "e4m3": ({"kv_dtype": "e4m3"}, ("decode/llama8b-64x4k",)),
    "invariant": (
        {"batch_invariant": True},
        (
            "decode/llama8b-1x1k",
            "decode/llama8b-8x4k",
            "decode/llama8b-64x4k",
            "decode/llama8b-skewed",
            "prefill/llama8b-mixed",
        ),
    ),
}


def read(workloads: Sequence[Path]) -> list[Case]:
    cases = [case for path in workloads for case in results.read_json(path)["cases"]]
    return [{"id": f"case/{index}", **case} for index, case in enumerate(cases)]


def all_cases(workloads: Sequence[Path]) -> list[Case]:
    """The files' cases, and those that their format has no words for."""
    cases = read(workloads)
    alibi = [
        {**case, "id": "functor/llama8b-4x4k-alibi", "alibi": True}
        for case in cases
        if case["id"] == "prefill/llama8b-4x4k"
    ]
    with_options = [
        {**case, **option, "id": f"{name}/{case['id'].partition('/')[2]}"}
        for name, (option, ids) in OPTIONS.items()
        for case in cases
        if case["id"] in ids
    ]
    return [
        *cases,
        *with_options,
        *alibi,
        {"id": "host/python", "op": "python_call"},
        {"id": "host/startup", "op": "startup"},
    ]


def known_to_hotforge(cases: Sequence[Case]) -> list[Case]:
    """Those that its workload reader takes, which are those that it can compile ahead and tune."""
    import hotforge

    known = []
    for case in cases:
        with contextlib.suppress(hotforge.Error):
            hotforge.Workload.parse({"version": 1, "cases": [case]})
            known.append(case)
    return known
