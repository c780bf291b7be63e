"""The torch operators, and the graphs that call them."""

import numpy
import plain
import pytest
import torch

import hotforge
import hotforge.torch_ops
from hotforge._dispatch import NATIVE


def schema(name):
    return {each.name: each for each in getattr(torch.ops.hotforge, name).default._schema.arguments}


def written(name):
    return {key for key, each in schema(name).items() if each.alias_info and each.alias_info.is_write}


def test_each_function_is_an_operator_with_its_arguments():
    assert all(written(name) for name in NATIVE)
    assert written("flash_attention") == written("mha_sm90") == {"out", "lse", "workspace"}
    assert written("fp4_gemv") == {"out", "epilogue_outputs", "workspace"}
    assert written("append_kv") == {
        "k_cache",
        "v_cache",
        "out_lengths",
        "q_out",
        "out_q_lengths",
        "workspace",
    }
    attention = schema("flash_attention")
    assert [*attention][:4] == ["q", "k", "v", "out"]
    assert (str(attention["causal"].type), attention["window"].default_value) == ("bool", [-1, -1])


def test_an_operator_can_be_called_directly(device):
    q, k, v = torch.randn(3, 1, 40, 2, 64, device=device).bfloat16()
    out = torch.empty_like(q)
    torch.ops.hotforge.flash_attention(q, k, v, out, causal=True)
    assert torch.equal(out, hotforge.flash_attention(q, k, v, causal=True))


def test_a_graphs_text_does_not_depend_on_which_objects_it_was_traced_with(stand_in, monkeypatch):
    plain.replace(monkeypatch, "flash_attention", lambda **_: None)
    x, texts, masks = torch.zeros(1, 1, 1, 1), [], []

    def layer(mask):
        return hotforge.flash_attention(x, x, x, mask=mask)

    for _ in range(2):
        masks.append(hotforge.Mask.custom(hotforge.Functor("bias", "int a;").bind("gain", 0.5)))
        torch.compiler.reset()
        torch.compile(layer, fullgraph=True, backend=lambda graph, _: texts.append(graph.code) or graph)(
            masks[-1]
        )
    assert texts[0] == texts[1]
    assert "torch.ops.hotforge.flash_attention" in texts[0] and "int a;" in texts[0]


def test_a_number_as_the_global_scale_reaches_the_multiplier(stand_in, monkeypatch):
    plain.replace(monkeypatch, "fp4_gemv", lambda out, multiplier, **_: out.fill_(multiplier))
    call = torch.compile(hotforge.fp4_gemv, fullgraph=True, backend="aot_eager")
    assert call(*torch.zeros(3, 1, 1), 0.5).item() == 0.5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stream": 0}, "torch.cuda.stream"),
        ({"window": 3}, "window is 3; pass two whole numbers"),
        ({"max_keys": 2.5}, "max_keys is 2.5; pass a whole number"),
        ({"mask": "causal"}, "pass a hotforge.Mask"),
        ({"out": torch.zeros(1, 1, 1, 1), "out_dtype": "fp32"}, "drop out_dtype"),
    ],
)
def test_a_trace_names_a_bad_argument(stand_in, options, words):
    x = torch.zeros(1, 1, 1, 1)
    with pytest.raises(Exception, match=words):
        torch.compile(hotforge.flash_attention, fullgraph=True, backend="eager")(x, x, x, **options)


def test_inductor_keeps_the_slices_of_a_pool_that_the_graph_makes(stand_in):
    def step(new, lengths):
        pool = new.new_ones(2, 2, 2, 4, 2, 8).cumsum(1)
        hotforge.append_kv(new[0], new[1], pool[1, 0], pool[1, 1], lengths)
        return pool * 2

    arguments = torch.randn(2, 2, 1, 2, 8), torch.tensor([1, 2], dtype=torch.int32)
    assert torch.equal(torch.compile(step, fullgraph=True)(*arguments), step(*arguments))


def test_inductor_writes_two_outputs_in_one_buffer_in_place(stand_in, monkeypatch):
    plain.replace(monkeypatch, "flash_attention", lambda out, lse, **_: (out.fill_(1), lse[..., 0].fill_(7)))
    buffer, x = torch.arange(16.0), torch.ones(1, 2, 1, 4)
    call = torch.compile(hotforge.flash_attention, fullgraph=True)
    call(x, x, x, out=buffer[4:12].view(1, 2, 1, 4), lse=buffer[12:14].view(1, 1, 2))
    assert buffer.tolist() == [0, 1, 2, 3, *[1] * 8, 7, 13, 14, 15]


def test_a_numpy_scale_compiles(stand_in, monkeypatch):
    plain.replace(monkeypatch, "flash_attention", lambda out, scale, **_: out.fill_(scale))
    x, scale = torch.zeros(1, 1, 1, 1), 1 / numpy.sqrt(64)
    call = torch.compile(lambda: hotforge.flash_attention(x, x, x, scale=scale), backend="aot_eager")
    assert call().item() == 0.125
