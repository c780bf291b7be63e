"""`hotforge.preload`, on the fake driver."""

import pytest
from test_fake_driver import run

import hotforge

PRELUDE = """
import ctypes, json, os, random, pytest, fake_memory, hotforge
from pretend import Tensor

limits = {"sequences": 8, "tokens": 32, "keys": 4096}
case = {"op": "attention", "heads": 8, "kv_heads": 2, "depth": 64, "mask": "causal", "layout": "paged",
        "batch": [[2, 1, 512]], "limits": limits}
workload = {"version": 1, "cases": [case]}
# This family has one kernel for all sizes.
naive = {"config": {"family": "naive"}}

def call(sequences=2, tokens=2, queries=1, keys=512, **options):
    q, k = (tokens, 8, 64), (300, 16, 2, 64)
    offsets, lengths = Tensor(sequences + 1, dtype="int32"), Tensor(sequences, dtype="int32")
    hotforge.flash_attention(Tensor(*q), Tensor(*k), Tensor(*k), out=Tensor(*q), causal=True,
                             q_offsets=offsets, page_table=Tensor(sequences, 256, dtype="int32"),
                             kv_lengths=lengths, max_queries=queries, max_keys=keys, **options)

def counts(runtime=hotforge):
    return runtime.counters().compiles, runtime.counters().hits
"""


def test_calls_within_the_limits_load_nothing_and_need_just_the_reported_workspace(tmp_path):
    script = """
report = hotforge.preload(workload)
assert counts() == (report.kernels, 0) and report.compiled == report.kernels

def call_at_random(size):
    workspace = Tensor(size, dtype="uint8")
    workspace._struct.data = ctypes.addressof(fake_memory.allocate(size))
    random.seed(0)
    for _ in range(300):
        sequences, tokens, keys = (round(most ** random.random()) for most in limits.values())
        call(sequences, tokens, random.randint(-(-tokens // sequences), tokens), keys, workspace=workspace)

call_at_random(report.workspace_bytes)
assert counts() == (report.kernels, 0)
with pytest.raises(hotforge.InvalidArgumentError, match="workspace"):
    call_at_random(report.workspace_bytes // 2)

again = hotforge.preload(workload)
assert (again.kernels, again.compiled, again.workspace_bytes) == (report.kernels, 0, report.workspace_bytes)
"""
    run(PRELUDE + script, tmp_path)


def test_with_no_writable_cache_the_kernels_stay_loaded(tmp_path):
    script = """
runtime = hotforge.Runtime(cache="")
assert hotforge.preload(workload, runtime=runtime, **naive).compiled == 1
call(5, 20, 9, 3000, runtime=runtime, **naive)
assert counts(runtime) == (1, 0) and counts() == (0, 0)
"""
    run(PRELUDE + script, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_frozen_runtime_names_the_case_that_it_misses_and_loads_what_is_cached(tmp_path):
    script = """
case["id"] = "my case"
frozen = hotforge.Runtime(mode="frozen")
with pytest.raises(hotforge.NotCachedError, match="my case"):
    hotforge.preload(workload, runtime=frozen, **naive)
assert counts(frozen) == (0, 0)
hotforge.preload(workload, **naive)
report = hotforge.preload(workload, runtime=frozen, **naive)
assert (report.kernels, report.compiled) == (1, 0)
call(runtime=frozen, **naive)
assert counts(frozen) == (0, 1)
"""
    run(PRELUDE + script, tmp_path)


def test_a_case_is_recorded_with_its_limits_and_only_calls_outside_them_add_to_it(tmp_path):
    script = f"""
path = os.environ["HOTFORGE_RECORD"] = {str(tmp_path / "record.json")!r}

def recorded():
    return json.load(open(path))["cases"]

for _ in range(2):
    hotforge.preload(workload, **naive)
call(8, 32, 25, 4096, **naive)
call(1, 1, 1, 1, **naive)
assert [each["limits"] for each in recorded()] == [limits]
call(32, 32, **naive)
assert ["limits" in each for each in recorded()] == [True, False]
"""
    run(PRELUDE + script, tmp_path)


def test_it_takes_no_target():
    with pytest.raises(TypeError, match="target"):
        hotforge.preload({"version": 1, "cases": []}, target="h100")
