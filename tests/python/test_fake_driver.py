"""Calls that reach a launch, on the tests' stand-in for the driver. CTest sets FAKE_DRIVER."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import hotforge

SCRIPT = """
import os, pytest, hotforge
from pretend import Tensor
from test_arguments import arguments

def counts(runtime=hotforge):
    return runtime.counters().compiles, runtime.counters().hits

call = arguments(causal=True, config={"family": "naive"})
if (child := os.fork()) == 0:
    os._exit(hotforge.flash_attention(**call) is not call["out"] or counts() != (1, 0))
assert os.waitpid(child, 0)[1] == 0

plan = hotforge.prepare_attention(**call)
assert counts() == (0, 1)
assert (plan.family, plan.workspace_bytes) == ("naive", 0)
assert "Causal" in plan.source() and ".entry" in plan.ptx() and plan.config in repr(plan)
again = arguments(causal=True)
assert plan.run(**again) is again["out"]
with pytest.raises(hotforge.InvalidArgumentError, match="prepare another plan"):
    plan.run(**arguments())
with pytest.raises(TypeError, match="argument 'config'"):
    plan.run(**call)

frozen = hotforge.Runtime(mode="frozen")
lse = Tensor(2, 8, 16, dtype="float32")
assert hotforge.flash_attention(**call, lse=lse, return_lse=True, runtime=frozen) == (call["out"], lse)
assert counts(frozen) == (0, 1)
with pytest.raises(hotforge.NotCachedError):
    hotforge.flash_attention(**call, softcap=30, runtime=frozen)

broken = hotforge.Functor("broken", "bool visible(Position at) const { return no_such_name; }")
with pytest.raises(hotforge.CompileError, match="no_such_name"):
    hotforge.flash_attention(**call, mask=hotforge.Mask.custom(broken))
assert len(hotforge.q_tma(call["q"]).map) == 128
assert [gpu.architecture for gpu in hotforge.system_info().gpus] == ["sm_90a", "sm_90a"]
"""


PRELUDE = """
import ctypes, os, pytest, hotforge
from test_arguments import arguments

call = arguments(config={"family": "naive"})

def driver(name, *values):
    address = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(name.encode(), ctypes.byref(address), 0, 0, None)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*values) == 0

class Record(ctypes.Structure):
    # The start of fake::Record, and room for the rest.
    _fields_ = [("before", ctypes.c_char * 32), ("synchronisations", ctypes.c_int),
                ("modules_unloaded", ctypes.c_int), ("after", ctypes.c_char * 1024)]

record = ctypes.CDLL("libcuda.so.1")["_ZN8hotforge4fake6recordEv"]
record.restype = Record

def capturing_stream():
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    driver("cuCtxPushCurrent", context)
    driver("cuStreamCreate", ctypes.byref(stream), 1)
    driver("cuStreamBeginCapture", stream, 0)
    return stream
"""


def run(script, folder):
    environment = {
        "LD_LIBRARY_PATH": os.environ.get("FAKE_DRIVER") or pytest.skip("needs the fake driver"),
        "PYTHONPATH": f"{Path(__file__).parent}:{Path(hotforge.__file__).parents[1]}",
        "HOTFORGE_CACHE": str(folder / "cache.db"),
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_forked_child_compiles_and_its_parent_runs_the_kernel_from_the_cache(tmp_path):
    run(SCRIPT, tmp_path)


def test_a_call_on_an_unknown_librarys_tensors_waits_for_its_kernel_unless_it_is_captured(tmp_path):
    script = """
plan = hotforge.prepare_attention(**call)
stream, before = capturing_stream(), record().synchronisations
hotforge.flash_attention(**call, stream=stream.value)
driver("cuStreamEndCapture", stream, ctypes.byref(ctypes.c_void_p()))
assert record().synchronisations == before
hotforge.flash_attention(**call)
assert record().synchronisations == before + 1
plan.run(**arguments())
assert record().synchronisations == before + 2
"""
    run(PRELUDE + script, tmp_path)


def test_a_dropped_runtime_is_freed_unless_a_plan_a_graph_or_a_queued_kernel_needs_it(tmp_path):
    script = """
planned = hotforge.prepare_attention(**call, runtime=hotforge.Runtime())
captured = hotforge.prepare_attention(**call, runtime=hotforge.Runtime())
stream = capturing_stream()
captured.run(**arguments(), stream=stream.value)
graph = ctypes.c_void_p()
driver("cuStreamEndCapture", stream, ctypes.byref(graph))
del captured
for earlier in range(3):
    hotforge.flash_attention(**call, runtime=hotforge.Runtime())
    assert record().modules_unloaded == earlier
del planned
hotforge.flash_attention(**call, runtime=hotforge.Runtime())
assert record().modules_unloaded == 4
driver("cuGraphDestroy", graph)
hold_events = ctypes.CDLL("libcuda.so.1")["_ZN8hotforge4fake11hold_eventsEb"]
hold_events(True)
for _ in range(2):
    hotforge.flash_attention(**call, runtime=hotforge.Runtime())
    assert record().modules_unloaded == 6
"""
    run(PRELUDE + script, tmp_path)
