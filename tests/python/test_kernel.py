"""Users' own kernels, with no GPU."""

import copy
import itertools
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy
import own_kernels as own
import pytest
import torch

import hotforge
import hotforge.torch_ops
from hotforge import Kernel


def python(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def declare(**changes):
    arguments = [Kernel.output("out", torch.bfloat16, [numpy.int64(4)])]
    return Kernel("k", **{"source": "int a;", "arguments": arguments, "grid": [1], "block": [1], **changes})


def test_the_examples_workload_is_current():
    assert python(own.EXAMPLES / "make_workload.py") == (own.EXAMPLES / "workload.json").read_text()


def test_the_tutorial_has_the_examples_own_declaration():
    page = (own.EXAMPLES.parents[1] / "docs/custom_tutorial.md").read_text()
    assert (own.EXAMPLES / "rms_norm.py").read_text().split("\n\n", 1)[1] in page


def test_a_declaration_takes_ranges_and_other_libraries_values():
    kernel = declare(settings={"A": range(1, 3), "B": numpy.array([4, 2]), "C": (True, False)})
    (case,) = json.loads(kernel.workload({}).text())["cases"]
    assert case["kernel"]["settings"] == {"A": [1, 2], "B": [4, 2], "C": [1, 0]}
    assert case["kernel"]["arguments"] == [{"name": "out", "kind": "output", "dtype": "bf16", "shape": [4]}]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"settings": {"A": range(10**12)}}, "the limit is 10000"),
        ({"settings": {"A": itertools.count()}}, "the limit is 10000"),
        ({"settings": {"A": [1.5]}}, 'settings: "A": found 1.5; use a whole number'),
        ({"grid": "rows"}, 'grid: found "rows" where a list belongs'),
        ({"arguments": [Kernel.output("out", "fp32", [1], tolerance=1)]}, 'unknown key "tolerance"'),
        ({"source": None, "file": Path("absent.cu")}, "absent.cu: cannot be read"),
        ({"source": "\x1b[2J\0"}, "NUL byte"),
    ],
)
def test_a_bad_declaration_is_refused(changes, words):
    with pytest.raises(hotforge.InvalidArgumentError, match=re.escape(words)):
        declare(**changes)


def test_a_kernel_is_copied_and_pickled_whole():
    call = {"T": "bf16", "rows": 1, "N": 8}
    for twin in (copy.deepcopy(own.rms_norm), pickle.loads(pickle.dumps(own.rms_norm))):
        assert twin.workload(call).text() == own.rms_norm.workload(call).text()
        assert repr(twin) == "<hotforge kernel rms_norm(x, residual, weight, out, eps)>"


CALLS = """
import own_kernels as own, pretend, pytest, hotforge

class Tensor(pretend.Tensor):
    device = 0
    def __array_namespace__(self):
        return Tensor
    float32 = "float32"
    def empty(shape, dtype, device):
        made = Tensor(*shape, dtype=dtype)
        made.shape = shape
        return made

x, residual, weight, out = Tensor(5, 64), Tensor(5, 64), Tensor(64), Tensor(5, 64)
assert own.rms_norm(x, residual, weight).shape == (5, 64)
assert own.rms_norm(x, weight=weight, residual=residual, eps=1, out=out, stream=0) is out
assert own.append(Tensor(1, dtype="int32"), Tensor(5, dtype="float32"), value=2) is None
assert hotforge.counters().compiles == 2

plan = own.rms_norm.prepare(x, residual, weight, config={"THREADS": 512})
assert isinstance(plan, hotforge.Plan)
assert (plan.config, plan.origin) == ("family=rms_norm threads=512", "pinned")
assert plan.run(Tensor(9, 64), Tensor(9, 64), weight).shape == (9, 64) and ".entry" in plan.ptx()

for error, words, call in [
    (TypeError, "is given the keyword config", lambda: plan.run(x, residual, weight, config="")),
    (TypeError, "is given x twice", lambda: own.rms_norm(x, x=x)),
    (TypeError, "is given 6 values; pass x, residual, weight, out, eps", lambda: own.rms_norm(*[x] * 6)),
    (TypeError, "is given no tensor", own.rms_norm),
    (TypeError, "eps is .*pass a number", lambda: own.rms_norm(x, residual, weight, eps="1")),
    (TypeError, "weight is .*CUDA tensor", lambda: own.rms_norm(x, residual, 2)),
    (ValueError, "weight is absent", lambda: own.rms_norm(x, residual)),
    (ValueError, "weight is .*32.*; pass T=bf16 .N=64", lambda: own.rms_norm(x, residual, Tensor(32))),
]:
    with pytest.raises(error, match=words):
        call()
"""


def test_calls_and_plans_on_the_fake_driver(tmp_path):
    record = tmp_path / "recorded.json"
    driver = os.environ["FAKE_DRIVER"]
    python("-c", CALLS, LD_LIBRARY_PATH=driver, HOTFORGE_CACHE=tmp_path / "cache.db", HOTFORGE_RECORD=record)
    calls = [case["call"] for case in json.loads(record.read_text())["cases"]]
    assert calls == [{"T": "bf16", "rows": 5, "N": 64, "eps": pytest.approx(1e-6)}, {"n": 5, "value": 2}]


def test_a_kernel_may_have_the_name_of_a_cuda_function(tmp_path):
    script = """
from hotforge import Kernel, bench
out = Kernel.output("out", "fp32", [1])
kernel = Kernel("norm", source="__global__ void norm(float*) {}", arguments=[out], grid=[1], block=[1])
print(bench(kernel.workload({}))[0].ok)"""
    driver = os.environ["FAKE_DRIVER"]
    assert python("-c", script, LD_LIBRARY_PATH=driver, HOTFORGE_CACHE=tmp_path / "c.db") == "True\n"


def test_the_gpu_tests_kernels_and_their_references_compile_and_load(tmp_path):
    script = """
import own_kernels as own, hotforge
print(sum(hotforge.bench(kernel.workload(call))[0].ok for kernel, call in own.CALLS))"""
    driver = os.environ["FAKE_DRIVER"]
    assert int(python("-c", script, LD_LIBRARY_PATH=driver, HOTFORGE_CACHE=tmp_path / "c.db")) == len(
        own.CALLS
    )


@pytest.fixture
def traced(stand_in, monkeypatch):
    """The calls that graphs make, each of which does as a norm with no scaling would."""
    calls = []

    def call(_, given):
        calls.append(given)
        given["residual"] += given["x"]
        given["out"].copy_(given["residual"] * given["weight"] + given["eps"])

    monkeypatch.setattr("hotforge.torch_ops._kernel", lambda text: SimpleNamespace(call=call))
    return calls


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_allocates_outputs_and_orders_writes(traced, backend):
    def layer(x, pool, weight):
        out = own.rms_norm(x, pool[1], weight=weight, eps=0.25, config={"THREADS": 128})
        return out + pool[1]

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for rows in (2, 3, 5):
        x, pool, weight = torch.randn(rows, 8), torch.randn(2, rows, 8), torch.randn(8)
        total = pool[1] + x
        torch.testing.assert_close(compiled(x, pool, weight), total * weight + 0.25 + total)
        assert torch.equal(pool[1], total)
    assert [call["config"] for call in traced] == ["THREADS=128"] * 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_passes_sizes_that_shape_its_outputs(stand_in, monkeypatch, backend):
    def call(_, given):
        given["out"].fill_(given.get("k", 7))

    monkeypatch.setattr("hotforge.torch_ops._kernel", lambda text: SimpleNamespace(call=call))
    x, out = Kernel.input("x", "T", ["n"]), Kernel.output("out", "int32", ["k", 2])
    sized = declare(arguments=[x, out, Kernel.scalar("k")])
    plain = declare(arguments=[x, Kernel.output("out", "T", ["n"])])
    compiled = torch.compile(lambda x: (sized(x, k=len(x) - 1), plain(x)), fullgraph=True, backend=backend)
    for n in (3, 5):
        first, second = compiled(torch.zeros(n))
        assert (first.dtype, first.tolist(), second.tolist()) == (
            torch.int32,
            [[n - 1] * 2] * (n - 1),
            [7] * n,
        )


def test_an_exported_program_holds_the_whole_kernel(traced):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return own.rms_norm(x, x.clone(), x[0])

    x = torch.ones(2, 8)
    program = torch.export.export(Layer(), (x,))
    torch.testing.assert_close(program.module()(x), x * 2 + 1e-6)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.hotforge.custom.default)
    assert json.loads(node.args[0])["source"] == (own.EXAMPLES / "rms_norm.cu").read_text()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "weight is absent"),
        ({"weight": 2}, "weight is a int; pass a tensor"),
        ({"gain": 2}, "pass x, residual, weight, out, eps"),
        ({"stream": 0}, "torch.cuda.stream"),
    ],
)
def test_a_trace_names_a_bad_argument(traced, keywords, words):
    compiled = torch.compile(lambda x: own.rms_norm(x, x + 1, **keywords), fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=words):
        compiled(torch.zeros(1, 8))
