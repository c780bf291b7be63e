"""Workloads, pre-warming and cache files, for a GPU that is not here."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import hotforge
from hotforge import InvalidArgumentError, Runtime, Workload

CASE = {"id": "one", "op": "attention", "heads": 8, "depth": 64, "batch": [[1, 512, 512]]}
WORKLOAD = {"version": 1, "cases": [CASE]}
LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}


def on(cache, **options):
    return {"target": "h100", "runtime": Runtime(cache=cache, shipped=[], **options)}


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """A cache file, its pre-warm's report and progress, and how often another thread ran meanwhile."""
    cache, steps, reports = tmp_path_factory.mktemp("warmed") / "cache.db", [], []
    worker = threading.Thread(
        target=lambda: reports.append(
            hotforge.prewarm(WORKLOAD, tune=False, progress=steps.append, **on(cache))
        )
    )
    worker.start()
    turns = 0
    while worker.is_alive():
        turns += 1
        time.sleep(0.001)
    return cache, reports[0], steps, turns


def test_prewarm_compiles_once_and_lets_other_threads_run(warmed):
    cache, report, steps, turns = warmed
    assert (report.compiled, report.cached, report.tuned, report.complete) == (1, 0, 0, True)
    assert "H100" in report.gpu
    assert "compiling" in {step.stage for step in steps}
    assert turns > 20
    again = hotforge.prewarm(Workload.parse(WORKLOAD), tune=False, **on(cache))
    assert (again.compiled, again.cached) == (0, 1)


def test_an_exception_from_progress_stops_a_prewarm(tmp_path):
    with pytest.raises(ZeroDivisionError):
        hotforge.prewarm(WORKLOAD, tune=False, progress=lambda step: 1 / 0, **on(tmp_path / "cache.db"))


def test_inspect(warmed):
    options = on(warmed[0], mode="frozen")
    (ptx,), (source,), (used,) = (
        hotforge.inspect(WORKLOAD, e, **options) for e in ("ptx", "source", "resources")
    )
    assert (ptx.id, ptx.origin, ptx.config.split()[0]) == ("one", "default", "family=fa3")
    assert "wgmma" in ptx.text
    assert "kDepth = 64" in source.text
    assert hotforge.inspect(WORKLOAD, **options) == [source]
    assert used.resources[0].registers > 32
    assert used.resources[0].spill_bytes == 0
    with pytest.raises(hotforge.NotCachedError):
        hotforge.inspect(WORKLOAD, "ptx", config={"family": "naive"}, **options)


def test_a_cache_is_exported_merged_listed_and_pruned(warmed, tmp_path):
    shipped, merged = tmp_path / "shipped.db", tmp_path / "merged.db"
    (miss,) = hotforge.coverage(WORKLOAD, **on(merged)).misses
    assert hotforge.export_cache(shipped, workload=WORKLOAD, ptx=False, **on(warmed[0])).kernels == 1
    assert hotforge.merge_caches(merged, [shipped]).kernels == 1
    assert hotforge.coverage(WORKLOAD, **on(merged)).misses == []
    (kernel,) = hotforge.list_cache(merged).kernels
    assert (kernel.key, kernel.architecture, kernel.has_ptx, kernel.stale) == (
        miss.key,
        "sm_90a",
        False,
        False,
    )
    assert hotforge.prune_cache(merged).kernels == 0
    with pytest.raises(InvalidArgumentError, match="nothing was dropped"):
        hotforge.prune_cache(merged, max_bytes=1)
    assert hotforge.prune_cache(merged, max_bytes=merged.stat().st_size - 1).kernels == 1


def test_an_export_replaces_a_damaged_cache_only_by_force(warmed, tmp_path):
    out = shutil.copy(warmed[0], tmp_path / "out.db")
    os.truncate(out, 5000)
    with pytest.raises(hotforge.CacheError, match="would lose"):
        hotforge.export_cache(out, **on(warmed[0]))
    assert hotforge.export_cache(out, force=True, **on(warmed[0])).kernels == 1


def test_damage_is_a_fault_to_verify_and_is_left_out_of_a_merge(warmed, tmp_path, monkeypatch):
    copy = shutil.copy(warmed[0], tmp_path / "copy.db")
    monkeypatch.setenv("HOTFORGE_CACHE", str(copy))
    verdict = hotforge.verify_cache()
    assert (verdict.checked.kernels, verdict.faults) == (1, [])
    os.truncate(copy, 5000)
    assert hotforge.verify_cache().faults
    assert hotforge.merge_caches(tmp_path / "into.db", [copy, warmed[0]]).kernels == 1


def test_a_models_config_becomes_a_workload(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    workload = Workload.read(tmp_path, tp=2, page=64, kv_dtype="e4m3", max_context=4096)
    cases = json.loads(workload.text())["cases"]
    assert len(cases) == len(workload)
    cases = [case for case in cases if case["op"] == "attention"]
    assert {(c["heads"], c["kv_heads"], c["page"], c["kv_dtype"]) for c in cases} == {(16, 4, 64, "e4m3")}
    assert len(workload.only(cases[0]["id"])) < len(workload)


def test_an_engine_s_defaults_give_way_to_keywords():
    def served(**keywords):
        first = json.loads(Workload.parse(LLAMA, **keywords).text())["cases"][0]
        return first["page"], first["limits"]["sequences"]

    assert served(engine="sglang") == (1, 4096)
    assert served(engine="sglang", page=16, max_batch=256) == served(engine=None) == (16, 256)


def test_coverage_names_what_a_workload_leaves_out(warmed):
    found = hotforge.coverage(WORKLOAD | {"uncovered": ["the tower"]}, **on(warmed[0]))
    assert (found.misses, found.uncovered) == ([], ["the tower"])


def test_the_manuals_example_names_cases_that_a_model_has():
    manual = Path(__file__).parents[2] / "docs/python.md"
    if not manual.exists():
        pytest.skip("a bundle has no manual")
    (prefix,) = re.findall(r'workload\.only\("(.*?)"\)', manual.read_text())
    assert len(Workload.parse(LLAMA).only(prefix)) > 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Workload.parse(LLAMA, tensor_parallel=2), TypeError, "argument 'tensor_parallel'"),
        (lambda: Workload.parse(LLAMA, tp="2"), TypeError, "tp is '2'"),
        (lambda: Workload.parse({"version": 1, "cases": [CASE | {"haeds": 1}]}), ValueError, "haeds"),
        (lambda: hotforge.prewarm("no-such.json"), InvalidArgumentError, "no-such.json"),
        (lambda: hotforge.prewarm(3), TypeError, "workload is 3"),
        (lambda: hotforge.prewarm(WORKLOAD, budget="10m"), TypeError, "a number of seconds"),
        (lambda: hotforge.prewarm(WORKLOAD, shard=(2, 2), target="h100"), InvalidArgumentError, "shard"),
        (lambda: hotforge.prewarm(WORKLOAD, tune=False, retune=True), InvalidArgumentError, "retune is set"),
        (lambda: hotforge.prewarm(WORKLOAD, progress=True), TypeError, "pass a function"),
        (lambda: hotforge.coverage(WORKLOAD, target="h1000"), InvalidArgumentError, "h1000"),
        (lambda: hotforge.coverage(WORKLOAD, tune=True), TypeError, "argument 'tune'"),
        (lambda: hotforge.inspect(WORKLOAD, "cubin"), InvalidArgumentError, 'emit is "cubin"'),
        (lambda: hotforge.list_cache("a\0b"), InvalidArgumentError, "no null character"),
        (lambda: hotforge.merge_caches("a.db", "b.db"), TypeError, "a list of paths"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_package_runs_the_program():
    output = subprocess.check_output([sys.executable, "-m", "hotforge", "info"], text=True)
    assert hotforge.system_info().nvrtc in output.replace("\n", " ").split()
