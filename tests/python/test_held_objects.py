"""Masks, functors and runtimes: what they hold, for how long, and what torch.compile sees of them."""

import gc
import weakref

import plain
import pytest
import torch
from plain import attend

import hotforge
from hotforge import Mask

SOURCE = "float score(Position at, float s) const { return s + gain * table[at.key]; }"


@pytest.fixture
def on_cpu(stand_in, monkeypatch):
    """Lets masks and functors hold tensors on the CPU."""
    monkeypatch.setattr(hotforge._native, "check_mask", lambda parts: None)
    monkeypatch.setattr(hotforge._native, "check_functor", lambda parts: parts.words[1])


def copying(read):
    return hotforge.Functor("copy", "int unused;").bind("read", read)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.fixture
def gemv(on_cpu, monkeypatch):
    """An operation whose epilogue copies its input to its output, and whose result is that input too."""

    def native(a, packed, scales, out, epilogue, **_):
        for each in (out, *epilogue._parts.outputs):
            each.copy_(epilogue._parts.inputs[0])

    plain.replace(monkeypatch, "fp4_gemv", native)
    return lambda epilogue: hotforge.fp4_gemv(*torch.zeros(3, 1, 1), epilogue=epilogue)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_compiler_orders_a_call_with_other_uses_of_a_functors_tensors(gemv, backend):
    read, written = torch.ones(1, 1), torch.zeros(1, 1)
    functor = copying(read).bind_output("written", written).bind("gain", -0.5)

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def layer():
        read.mul_(3)
        return gemv(functor), written + 1

    assert [each.item() for each in (*layer(), read, written)] == [3, 4, 3, 3]


def test_a_trace_does_not_read_the_table_of_modules(gemv):
    functor = copying(torch.ones(1, 1))
    guards = torch._dynamo.explain(lambda: gemv(functor))().out_guards
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]


def test_a_newly_bound_number_reaches_the_graph_as_an_argument(gemv):
    functor, graphs = copying(torch.ones(1, 1)), []
    layer = torch.compile(
        gemv, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for gain in (1.0, 2.0, 1.0):
        layer(functor.bind("gain", gain))
    assert len(graphs) == 2


def test_a_compiled_function_keeps_no_mask_or_runtime(on_cpu, monkeypatch):
    plain.replace(monkeypatch, "flash_attention", lambda out, mask, **_: out.copy_(mask._parts.inputs[0]))
    layer = compiled(lambda x, mask, runtime: hotforge.flash_attention(x, x, x, mask=mask, runtime=runtime))
    for value in (1.0, 2.0, 3.0):
        tensor = torch.tensor([value])
        mask, runtime = Mask.alibi(tensor), hotforge.Runtime()
        assert layer(torch.zeros(1, 1, 1, 1), mask, runtime).item() == value
        watched = [weakref.ref(each) for each in (tensor, mask, runtime)]
        del tensor, mask, runtime
        gc.collect()
        assert not any(each() is not None for each in watched)


def test_new_masks_of_one_kind_share_their_graphs(on_cpu, monkeypatch):
    seen, x = [], torch.zeros(1, 1, 1, 1)
    plain.replace(monkeypatch, "flash_attention", lambda mask, **_: seen.append(mask._parts))
    layer = compiled(lambda mask: hotforge.flash_attention(x, x, x, mask=mask))
    for step in range(2, 20):
        functor = copying(torch.ones(1)).bind("gain", -step / 3).bind("seed", step << 40)
        mask = Mask.window(step, 0) | Mask.custom(functor)
        with torch.compiler.set_stance("default" if step < 4 else "fail_on_recompile"):
            layer(mask)
        assert seen[-1] == mask._parts


def test_a_mask_may_be_made_in_a_compiled_function(stand_in, monkeypatch):
    seen, x, slopes = [], torch.zeros(1, 1, 1, 1), torch.ones(1)
    plain.replace(monkeypatch, "flash_attention", lambda mask, **_: seen.append(mask._parts))
    compiled(lambda: hotforge.flash_attention(x, x, x, mask=Mask.window(3, 0) & Mask.alibi(slopes)))()
    assert seen == [(("&", "window", "alibi"), (3, 0), (slopes,), ())]


def test_a_graph_tells_runtimes_with_the_same_options_apart(stand_in, monkeypatch):
    seen, x = [], torch.zeros(1, 1, 1, 1)
    plain.replace(monkeypatch, "flash_attention", lambda runtime, **_: seen.append(runtime))
    layer = compiled(lambda runtime: hotforge.flash_attention(x, x, x, runtime=runtime))
    runtimes = [hotforge.Runtime(cache=""), hotforge.Runtime(cache="")] * 2
    for runtime in runtimes:
        layer(runtime)
    assert seen == runtimes


def inputs():
    return torch.randn(3, 1, 40, 2, 64, device="cuda").bfloat16().unbind()


def assert_biased(out, tensors, bias):
    expected = attend(*(each[0] for each in tensors), mask=bias)[0]
    torch.testing.assert_close(out[0].double(), expected, atol=0.015, rtol=0.01)


@pytest.mark.smoke
def test_a_mask_follows_a_tensor_that_moves_or_that_compiled_code_changes(gpu):
    tensors, table = inputs(), torch.zeros(1, device=gpu)
    mask = Mask.custom(hotforge.Functor("bias", SOURCE).bind("table", table).bind("gain", 0.5))
    table.resize_(1 << 16).normal_()
    assert_biased(hotforge.flash_attention(*tensors, mask=mask), tensors, table[:40] / 2)

    @compiled
    def layer():
        table.neg_()
        return hotforge.flash_attention(*tensors, mask=mask)

    out = layer()
    assert_biased(out, tensors, table[:40] / 2)


def test_a_dropped_runtime_finishes_its_launches_and_keeps_its_graphs(gpu):
    tensors, graph = inputs(), torch.cuda.CUDAGraph()
    plan = hotforge.prepare_attention(*tensors, runtime=hotforge.Runtime())
    with torch.cuda.graph(graph):
        replayed = plan.run(*tensors)
    del plan
    runtime, other = hotforge.Runtime(), hotforge.Runtime()
    for each in (runtime, other):
        hotforge.flash_attention(*tensors, runtime=each)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        queued = hotforge.flash_attention(*tensors, runtime=runtime)
    del runtime
    hotforge.flash_attention(*tensors, runtime=other)
    torch.cuda.synchronize()
    hotforge.flash_attention(*tensors, runtime=other)
    graph.replay()
    for out in (replayed, queued):
        assert_biased(out, tensors, None)
