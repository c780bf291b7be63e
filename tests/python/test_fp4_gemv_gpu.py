"""fp4_gemv with real tensors, from checkpoints that the example writes."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hotforge

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)
pytestmark = pytest.mark.gpu

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/fp4_checkpoint.py")))
M, N, K = 3, 200, 704


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    torch.manual_seed(0)
    weights = torch.randn(N, K) * K**-0.5
    return weights.cuda(), example.write_both_conventions(tmp_path_factory.mktemp("checkpoints"), weights)


@pytest.fixture
def call(checkpoints):
    layer = example.load(checkpoints[1][0], "proj")
    a = torch.randn(M, K, dtype=torch.bfloat16, device="cuda")
    return a, layer, a.double() @ example.dequantise(layer).T


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=torch.finfo(actual.dtype).eps)


@pytest.mark.smoke
def test_both_conventions_give_the_weights_that_were_quantised(checkpoints):
    weights, paths = checkpoints
    a = torch.randn(M, K, dtype=torch.bfloat16, device="cuda")
    exact = a.float() @ weights.T
    for path in paths:
        example.check(path, "proj")
        # NVFP4 itself is off by about a tenth.
        assert (hotforge.fp4_gemv(a, *example.load(path, "proj")) - exact).norm() < 0.12 * exact.norm()
        with pytest.raises(ValueError, match=r"no NVFP4 layer named other.*proj"):
            example.load(path, "other")


def test_the_global_scale_may_be_a_number_or_one_for_each_row(call):
    a, (packed, scales, single), exact = call
    out = hotforge.fp4_gemv(a, packed, scales, float(single))
    assert out.dtype == a.dtype
    assert_close(out, exact)
    factors = torch.rand(N, device="cuda")
    plan = hotforge.prepare_fp4_gemv(a, packed, scales)
    assert_close(
        plan.run(a, packed, scales.view(torch.uint8), global_scale=single * factors), exact * factors
    )


def test_epilogues(call):
    a, layer, exact = call
    bias, state = torch.randn(N, device="cuda"), torch.randn(M, N, device="cuda")
    expected = torch.nn.functional.silu(exact + bias) + state
    assert hotforge.fp4_gemv(a, *layer, state, bias=bias, silu=True, residual=state) is state
    assert_close(state, expected)

    columns = torch.empty(N, M, device="cuda")
    source = "void store(int m, int n, float value) const { columns[n * rows + m] = value; }"
    transposed = hotforge.Functor("transposed", source).bind_output("columns", columns).bind("rows", M)
    assert hotforge.fp4_gemv(a, *layer, out=False, epilogue=transposed) is None
    assert_close(columns.T, exact)


@pytest.mark.parametrize("method", ["apply", "store"])
def test_a_call_with_an_epilogue_can_be_tuned(call, method):
    a, layer, exact = call
    out = torch.empty(M, N, device="cuda")
    source = {
        "apply": "float apply(int m, int n, float value) const { return fabsf(value); }",
        "store": f"void store(int m, int n, float value) const {{ to[m * {N} + n] = fabsf(value); }}",
    }
    runtime = hotforge.Runtime(mode="tune", cache="")
    options = {
        "epilogue": hotforge.Functor("size", source[method]).bind_output("to", out),
        "runtime": runtime,
    }
    plan = hotforge.prepare_fp4_gemv(a, *layer[:2], out=method == "apply" and out, **options)
    assert plan.origin == "tuned"
    hotforge.fp4_gemv(a, *layer, method == "apply" and out, **options)
    assert_close(out, exact.abs())


def test_a_graph_replays_a_split_call(call):
    a, layer, exact = call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hotforge.fp4_gemv(a, *layer, config="splits=2", constant_weights=True)
    a.neg_()
    graph.replay()
    assert_close(out, -exact)


def test_torch_compile_traces_it(call):
    a, layer, exact = call

    def twice(a):
        return 2 * hotforge.fp4_gemv(a, *layer, out_dtype=torch.float32)

    assert_close(torch.compile(twice, fullgraph=True, backend="aot_eager")(a), 2 * exact)
