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


TORCH = """
import pretend, pytest, torch, hotforge
from hotforge._libraries import TorchAdapter

# With no function table, torch's tensors go through the adapter.
torch.Tensor.__dlpack_c_exchange_api__ = None
TorchAdapter.export = pretend.claim_gpu(TorchAdapter.export)

def new(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)

q, k = new(2, 3, 8, 64), new(2, 32, 2, 64)
naive = {"config": {"family": "naive"}}
"""


def test_eager_and_traced_calls_make_the_same_results(tmp_path):
    script = """
from hotforge.compat.flash_attn import flash_attn_with_kvcache

f32, bf16, i32, e4m3 = torch.float32, torch.bfloat16, torch.int32, torch.float8_e4m3fn
lse, lengths, table = new(2, 8, 3, dtype=f32), new(2, dtype=i32), new(2, 5, dtype=i32)
offsets, narrow, caches = new(3, dtype=i32), k[..., :32], (new(2, 40, 2, 64), new(2, 40, 2, 64))
index = new(6, 8, 64, dtype=e4m3), new(6, 8, dtype=f32)
keys = new(40, 64, dtype=e4m3), new(40, dtype=f32)
pages = new(9, 16, 64, dtype=e4m3), new(9, 16, dtype=f32)
gemv = new(2, 64), new(10, 32, dtype=torch.uint8), new(10, 4, dtype=torch.uint8)
store = hotforge.Functor("sink", "void store(int m, int, float y) const { to[m] = y; }")
store.bind_output("to", lse)
angles = new(40, 16)
wide, rows = new(2, 3, 8, 288), new(2, 40, 288)

for call, expected in [
    (lambda: hotforge.flash_attention(q, k, narrow, return_lse=True, **naive),
     [((2, 3, 8, 32), bf16), ((2, 8, 3), f32)]),
    (lambda: hotforge.flash_attention(q[0], k, k, q_offsets=offsets, out_dtype="fp32", return_lse=True,
                                      **naive),
     [((3, 8, 64), f32), ((8, 3), f32)]),
    (lambda: hotforge.merge_attention(q, lse, q, lse, return_lse=True),
     [((2, 3, 8, 64), bf16), ((2, 8, 3), f32)]),
    (lambda: hotforge.latent_attention(wide, rows, 0.1, v_depth=256, return_lse=True, **naive),
     [((2, 3, 8, 256), bf16), ((2, 8, 3), f32)]),
    (lambda: hotforge.latent_attention(wide[0, ..., :256], rows, 0.1, q_rotary=wide[0, ..., 256:], **naive,
                                       indices=new(3, 9, dtype=i32), out_dtype=f32, return_max_scores=True),
     [((3, 8, 256), f32), ((8, 3), f32)]),
    (lambda: hotforge.fp8_index(*index, *keys), [((6, 40), f32)]),
    (lambda: hotforge.fp8_index(*index, *keys, max_num_keys=7), [((6, 7), f32)]),
    (lambda: hotforge.fp8_index(*index, *pages, page_table=table, key_lengths=lengths), [((6, 80), f32)]),
    (lambda: hotforge.fp8_index(*index, *keys, max_num_keys=7, top_k=5), [((6, 5), i32)]),
    (lambda: hotforge.top_k(lse[0], 2, key_ends=new(8, dtype=i32)), [((8, 2), i32)]),
    (lambda: hotforge.fp4_gemv(*gemv, 0.5, out_dtype=f32), [((2, 10), f32)]),
    (lambda: hotforge.fp4_gemv(*gemv, out=False, epilogue=store), []),
    (lambda: hotforge.append_kv(k, k, *caches, lengths), [((2,), i32)]),
    (lambda: flash_attn_with_kvcache(q, *caches, k, k, cache_seqlens=lengths, causal=True),
     [(q.shape, bf16)]),
    (lambda: flash_attn_with_kvcache(q, *caches, k, k, None, angles, angles, lengths), [(q.shape, bf16)]),
]:
    for each in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        results = each()
        results = () if results is None else results if isinstance(results, tuple) else (results,)
        assert [(result.shape, result.dtype) for result in results] == expected, (results, expected)

with pytest.raises(hotforge.InvalidArgumentError, match="out_dtype is 'int32'; use fp16"):
    hotforge.flash_attention(q, k, k, out_dtype="int32")
with pytest.raises(hotforge.InvalidArgumentError, match=r"q is bf16 \\[64\\]"):
    hotforge.flash_attention(new(64), k, k, return_lse=True)
with pytest.raises(hotforge.InvalidArgumentError, match="out .* k"):
    flash_attn_with_kvcache(q, *caches, k, k, cache_seqlens=lengths, out=caches[0][0, :24].view(q.shape))
"""
    run(TORCH + script, tmp_path)


def test_an_exported_graph_with_a_mask_and_a_runtime_runs_in_another_process(tmp_path):
    path = f"path, cache = {str(tmp_path / 'layer.pt2')!r}, {str(tmp_path / 'own.db')!r}"
    exporter = """
source = "float score(Position at, float s) const { return s + gain * table[at.key]; }"
functor = hotforge.Functor("bias", source).bind("table", new(32, dtype=torch.float32)).bind("gain", 0.5)
mask, runtime = hotforge.Mask.window(7, 0) & hotforge.Mask.custom(functor), hotforge.Runtime(cache=cache)

class Layer(torch.nn.Module):
    def forward(self, q, k):
        return hotforge.flash_attention(q, k, k, mask=mask, runtime=runtime, **naive)

program = torch.export.export(Layer(), (q, k))
assert "torch.ops.hotforge.flash_attention" in program.graph_module.code
torch.export.save(program, path)
assert not os.path.exists(cache)
"""
    loader = """
import hotforge.torch_ops

assert torch.export.load(path).module()(q, k).shape == q.shape
assert hotforge.counters().compiles == 0
assert len(hotforge.list_cache(cache).kernels) == 1
(runtime,) = hotforge._runtime._made_for_graphs
source = "float score(Position at, float s) const { return s + gain * table[at.key]; }"
functor = hotforge.Functor("bias", source).bind("table", new(32, dtype=torch.float32)).bind("gain", 2.0)
hotforge.flash_attention(q, k, k, window=(7, 0), mask=hotforge.Mask.custom(functor), runtime=runtime, **naive)
assert runtime.counters().compiles == 1
"""
    for script in (exporter, loader):
        run(f"{TORCH}import os\n{path}{script}", tmp_path)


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
