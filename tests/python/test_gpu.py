"""The binding with real tensors. The kernels' own accuracy is tested from C++."""

import math
import threading
import time

import pytest
import torch

import hotforge

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)
pytestmark = pytest.mark.gpu

HEADS, KV_HEADS, DEPTH = 8, 2, 64


def inputs(queries=150, keys=200, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = [(queries, HEADS), (keys, KV_HEADS), (keys, KV_HEADS)]
    return [torch.randn(2, rows, heads, DEPTH, dtype=dtype, device="cuda") for rows, heads in shapes]


def distance(q, k):
    """p - j, as [Sq, Sk]."""
    keys = torch.arange(k.shape[1], device=q.device)
    return keys[-q.shape[1] :, None] - keys


def reference(q, k, v, visible=None, bias=0, scale=DEPTH**-0.5):
    k, v = (each.double().repeat_interleave(HEADS // KV_HEADS, 2) for each in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k) * scale + bias
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v), scores.logsumexp(-1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=0.015, rtol=0.01)


@pytest.mark.smoke
def test_results_are_ordinary_torch_tensors():
    q, k, v = inputs()
    out, lse = hotforge.flash_attention(q, k, v, causal=True, scale=0.1, return_lse=True)
    assert (out.dtype, out.device, lse.dtype) == (q.dtype, q.device, torch.float32)
    for actual, expected in zip((out, lse), reference(q, k, v, distance(q, k) >= 0, scale=0.1), strict=True):
        assert_close(actual, expected)


def test_views_are_read_and_written_in_place():
    q, k, v = inputs()
    fused = torch.cat([k, v], 2).transpose(1, 2).contiguous().transpose(1, 2)
    wide = torch.zeros(2, 150, HEADS, 2 * DEPTH, dtype=q.dtype, device="cuda")
    out = wide[..., DEPTH:]
    assert hotforge.flash_attention(q, *fused.chunk(2, 2), out=out) is out
    assert_close(out, reference(q, k, v)[0])
    assert not wide[..., :DEPTH].any()


@pytest.mark.parametrize("dtype", ["fp32", torch.float32])
def test_out_dtype(dtype):
    q, k, v = inputs()
    out = hotforge.flash_attention(q, k, v, out_dtype=dtype)
    assert out.dtype == torch.float32
    assert_close(out, reference(q, k, v)[0])


def test_causal_narrows_a_window():
    q, k, v = inputs()
    out = hotforge.flash_attention(q, k, v, causal=True, window=(30, 5))
    assert_close(out, reference(q, k, v, (distance(q, k) >= 0) & (distance(q, k) <= 30))[0])


def test_ragged_queries_over_a_paged_cache():
    q, k, v = inputs(keys=192)
    table = torch.randperm(24, device="cuda").int().view(2, 12)
    k_pages, v_pages = (each.view(24, 16, KV_HEADS, DEPTH)[table.flatten().argsort()] for each in (k, v))
    offsets, lengths = (
        torch.tensor(each, dtype=torch.int32, device="cuda") for each in ([0, 150, 300], [42, 42])
    )
    out, lse = hotforge.flash_attention(
        q.flatten(0, 1),
        k_pages,
        v_pages,
        causal=True,
        q_offsets=offsets,
        page_table=table,
        kv_lengths=lengths,
        lengths_exclude_new=True,
        max_queries=150,
        return_lse=True,
    )
    expected, expected_lse = reference(q, k, v, distance(q, k) >= 0)
    assert_close(out, expected.flatten(0, 1))
    assert_close(lse, expected_lse.transpose(0, 1).flatten(1))


def test_a_functor_takes_new_values_without_compiling():
    q, k, v = inputs()
    source = """float score(Position at, float s) const {
      return s - gain * slopes[at.head] * fabsf(float(at.position - at.key));
    }"""
    slopes = torch.linspace(0.01, 0.1, HEADS, device="cuda")
    functor = hotforge.Functor("alibi", source).bind("slopes", slopes)
    compiles = set()
    for gain in (1.0, 0.25):
        out = hotforge.flash_attention(q, k, v, mask=hotforge.Mask.custom(functor.bind("gain", gain)))
        assert_close(out, reference(q, k, v, bias=-gain * slopes[:, None, None] * distance(q, k).abs())[0])
        compiles.add(hotforge.counters().compiles)
    assert len(compiles) == 1


def test_a_bad_functor_shows_the_compilers_log():
    functor = hotforge.Functor("broken", "bool visible(Position at) const { return no_such_name; }")
    with pytest.raises(hotforge.CompileError, match="no_such_name"):
        hotforge.flash_attention(*inputs(), mask=hotforge.Mask.custom(functor))


def test_merge():
    q, k, v = inputs()
    halves = [
        hotforge.flash_attention(q, *kv, return_lse=True)
        for kv in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    ]
    merged = hotforge.merge_attention(*halves[0], *halves[1], return_lse=True)
    for actual, expected in zip(merged, reference(q, k, v), strict=True):
        assert_close(actual, expected)


def test_a_plan_describes_itself_and_runs():
    q, k, v = inputs()
    plan = hotforge.prepare_attention(q, k, v, causal=True)
    assert plan.config.startswith(f"family={plan.family}")
    assert "#include" in plan.source()
    assert ".entry" in plan.ptx()
    assert torch.equal(plan.run(q, k, v, causal=True), hotforge.flash_attention(q, k, v, causal=True))
    assert hotforge.prepare_attention(q, k, v, config={"family": "naive"}).family == "naive"
    assert "fa3" in hotforge.prepare_attention(*inputs(dtype=torch.float32)).rejections
    with pytest.raises(hotforge.InvalidArgumentError):
        plan.run(*inputs(dtype=torch.float16), causal=True)


@pytest.mark.parametrize("named", [False, True])
def test_a_call_is_ordered_on_its_stream(named):
    q, k, v = inputs()
    expected = hotforge.flash_attention(q, k, v)
    late, side = torch.zeros_like(q), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        late.copy_(q)
    with torch.cuda.stream(None if named else side):
        out = hotforge.flash_attention(late, k, v, stream=side if named else None)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_a_first_call_can_be_captured(tmp_path):
    q, k, v = inputs()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = hotforge.flash_attention(q, k, v, runtime=hotforge.Runtime(cache=tmp_path / "cache.db"))
    q.neg_()
    graph.replay()
    assert_close(out, reference(q, k, v)[0])


def test_other_threads_run_during_a_compile_and_the_cache_keeps_it(tmp_path):
    tensors, cache = inputs(), tmp_path / "cache.db"
    first, frozen = (hotforge.Runtime(mode=mode, cache=cache, shipped=[]) for mode in ("compile", "frozen"))
    with pytest.raises(hotforge.NotCachedError):
        hotforge.flash_attention(*tensors, runtime=hotforge.Runtime(mode="frozen", cache="", shipped=[]))
    worker = threading.Thread(target=hotforge.flash_attention, args=tensors, kwargs={"runtime": first})
    worker.start()
    turns = 0
    while worker.is_alive():
        turns += 1
        time.sleep(0.001)
    assert turns > 10
    hotforge.flash_attention(*tensors, runtime=frozen)
    assert (first.counters().compiles, frozen.counters().compiles, frozen.counters().hits) == (1, 0, 1)


def test_gradients_are_refused_only_where_they_would_be_recorded():
    q, k, v = inputs()
    with pytest.raises(hotforge.InvalidArgumentError, match="k needs a gradient"):
        hotforge.flash_attention(q, k.requires_grad_(), v)
    with torch.no_grad():
        assert_close(hotforge.flash_attention(q, torch.nn.Parameter(k), v), reference(q, k, v)[0])


def test_cupy():
    cupy = pytest.importorskip("cupy")
    tensors = inputs(dtype=torch.float16)
    arrays = [cupy.from_dlpack(each) for each in tensors]
    torch.cuda.synchronize()
    side = cupy.cuda.Stream(non_blocking=True)
    with side:
        out, lse = hotforge.flash_attention(*arrays, return_lse=True)
    wide = hotforge.flash_attention(*arrays, stream=side, out_dtype=cupy.float32)
    side.synchronize()
    assert (type(out), out.dtype, wide.dtype) == (cupy.ndarray, cupy.float16, cupy.float32)
    expected, expected_lse = reference(*tensors)
    for actual, wanted in ((out, expected), (lse, expected_lse), (wide, expected)):
        assert_close(torch.from_dlpack(actual), wanted)


def test_a_compiled_call_takes_masks_and_runtimes_made_outside_it():
    q, k, v = inputs()
    slopes = torch.linspace(0.01, 0.1, HEADS, device="cuda")
    runtime = hotforge.Runtime()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def halves(q, k, v, mask):
        options = {"mask": mask, "runtime": runtime, "out_dtype": "fp32", "return_lse": True}
        half = hotforge.flash_attention(q, k, v, config={"family": "fa2"}, **options)
        return hotforge.merge_attention(*half, *half, return_lse=True)

    for gain in (1, 3):
        out, lse = halves(q, k, v, hotforge.Mask.alibi(gain * slopes))
        expected = reference(q, k, v, bias=-gain * slopes[:, None, None] * distance(q, k).abs())
        assert out.dtype == torch.float32
        assert_close(out, expected[0])
        assert_close(lse, expected[1] + math.log(2))
    assert runtime.counters().compiles + runtime.counters().hits == 1


def test_a_prewarmed_workload_serves_a_frozen_call(tmp_path):
    case = {"op": "attention", "heads": HEADS, "kv_heads": KV_HEADS, "depth": DEPTH, "batch": [[2, 150, 200]]}
    workload, cache = {"version": 1, "cases": [case]}, tmp_path / "cache.db"
    assert hotforge.prewarm(workload, tune=False, runtime=hotforge.Runtime(cache=cache)).compiled == 1
    q, k, v = inputs()
    out = hotforge.flash_attention(q, k, v, runtime=hotforge.Runtime(mode="frozen", cache=cache))
    assert_close(out, reference(q, k, v)[0])
    (measured,) = hotforge.bench(workload, runtime=hotforge.Runtime(cache=cache))
    assert measured.ok
    assert 0 < measured.min_us <= measured.time_us <= measured.max_us


def test_q_tma_encodes_the_address(hopper):
    q = inputs()[0]
    assert q.data_ptr().to_bytes(8, "little") in hotforge.q_tma(q[0]).map
