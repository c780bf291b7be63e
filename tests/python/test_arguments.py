"""All that happens before the driver is reached."""

import ast
import functools
import inspect
import os
import pydoc
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from pretend import Tensor

import hotforge
from hotforge import Functor, InvalidArgumentError, Mask


def arguments(**changes):
    q, k = (2, 16, 8, 64), (2, 32, 2, 64)
    return {"q": Tensor(*q), "k": Tensor(*k), "v": Tensor(*k), "out": Tensor(*q), **changes}


def refusal(error=InvalidArgumentError, **changes):
    with pytest.raises(error) as caught:
        hotforge.flash_attention(**arguments(**changes))
    return str(caught.value)


def test_import_starts_nothing(tmp_path):
    script = """
import os, sys, hotforge
assert not {"torch", "cupy", "numpy"} & sys.modules.keys()
assert len(os.listdir("/proc/self/task")) == 1
maps = open("/proc/self/maps").read()
assert "libcuda" not in maps and "libnvrtc" not in maps
assert hotforge.counters().compiles == 0
"""
    environment = {**os.environ, "HOTFORGE_CACHE": str(tmp_path / "cache.db")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(tmp_path.iterdir())


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]


def test_every_keyword_of_the_signature_is_accepted_and_none_means_absent():
    keywords = dict.fromkeys(keywords_of(hotforge.flash_attention))
    assert len(keywords) > 20
    assert "[2, 32, 2, 48]" in refusal(**keywords | {"out": Tensor(2, 16, 8, 64), "k": Tensor(2, 32, 2, 48)})
    shown = pydoc.plain(pydoc.render_doc(hotforge.flash_attention))
    assert all(f"{name}: " in shown for name in keywords)


def test_signatures_have_types_and_the_librarys_defaults():
    parameters = inspect.signature(hotforge.flash_attention, eval_str=True).parameters
    assert [*parameters][:3] == ["q", "k", "v"]
    assert (parameters["causal"].annotation, parameters["causal"].default) == (bool, False)
    assert (parameters["scale"].annotation, parameters["scale"].default) == (float | None, None)
    assert parameters["window"].default == (-1, -1)
    assert keywords_of(hotforge.prepare_attention) == keywords_of(hotforge.flash_attention)
    assert [*keywords_of(hotforge.AttentionPlan.run), "config", "runtime"] == keywords_of(hotforge.mha_sm90)


def test_every_public_name_is_documented_and_every_function_is_typed():
    manual = Path(__file__).parents[2] / "docs/python.md"
    for name in hotforge.__all__:
        value = getattr(hotforge, name)
        assert value.__doc__, name
        if not isinstance(value, type):
            assert value.__annotations__.keys() == {*inspect.signature(value).parameters, "return"}, name
            assert not manual.exists() or name in manual.read_text(), name


@pytest.mark.parametrize(
    "name",
    [
        "k",
        "v",
        "out",
        "lse",
        "sinks",
        "q_lengths",
        "kv_lengths",
        "q_offsets",
        "kv_offsets",
        "new_key_offsets",
    ],
)
def test_a_tensor_reaches_the_field_of_its_name(name):
    rows = Tensor(64, 2, 64)
    others = {"q_offsets": {"q": Tensor(32, 8, 64)}, "kv_offsets": {"k": rows, "v": rows}}.get(name, {})
    assert f"{name} is bool [7, 3]" in refusal(**others, **{name: Tensor(7, 3, dtype="bool")})


@pytest.mark.parametrize("name", ["slot_table", "page_table"])
def test_a_table_reaches_the_field_of_its_name(name):
    lengths = Tensor(2, dtype="int32")
    assert f"{name} is e4m3 [7]" in refusal(kv_lengths=lengths, **{name: Tensor(7, dtype="float8_e4m3fn")})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q": numpy.zeros((2, 16, 8, 64), "float16")}, "q is on cpu; move it to a CUDA device"),
        ({"q": Tensor(16, 64)}, "q is bf16 [16, 64]"),
        ({"k": Tensor(1, 1, 2, 32, 2, 64)}, "k has 6 dimensions"),
        ({"k": Tensor(2, 32, 2, 64, dtype="float64")}, "k has dtype float64"),
        ({"v": Tensor(2, 32, 2, 64, dtype="float8_e5m2")}, "v has dtype float8_e5m2"),
        ({"v": Tensor(2, 32, 2, 64, strides=(8192, 256, 128, 2))}, "v has a last stride of 2"),
        ({"k": Tensor(2, 32, 2, 64, byte_offset=1)}, "align it"),
        ({"k": Tensor(2, 32, 2, 64, device=1)}, "device 1"),
        ({"sinks": Tensor(dtype="float32")}, "sinks is fp32 [1]"),
        ({"out": None}, "out is absent, and hotforge cannot allocate a pretend.Tensor; pass out"),
        ({"return_lse": True}, "pass lse"),
        ({"out_dtype": "fp32"}, "drop out_dtype"),
        ({"window": (-2, 0)}, "window is (-2, 0)"),
        ({"window": (8, -2), "causal": True}, "window is (8, -2)"),
        ({"chunk": 0}, "chunk size is 0"),
        ({"first_keys": Tensor(3, dtype="int32")}, "first is int32 [3]"),
        ({"alibi_slopes": Tensor(3, dtype="float32")}, "slopes is fp32 [3]"),
        ({"mask": Tensor(2, 16, 31, dtype="bool")}, "bool [2, 16, 31]"),
        ({"max_keys": -5}, "max_keys is -5"),
        ({"max_queries": -6}, "max_queries is -6"),
        ({"softcap": -1}, "softcap is -1"),
        ({"config": "bn"}, "write NAME=VALUE"),
        ({"config": {"bn": 1.5}}, 'bn is "1.5"'),
        ({"workspace": Tensor(4, 4)}, "workspace has 2 dimensions"),
    ],
)
def test_bad_values_are_named(changes, words):
    assert words in refusal(ValueError, **changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": list(range(10_000))}, "k is [0, 1, 2, 3, 4, 5, ...] (list); pass a CUDA tensor"),
        ({"v": None}, "v is None (NoneType); pass a CUDA tensor"),
        ({"is_causal": True}, "flash_attention() got an unexpected keyword argument 'is_causal'"),
        ({"dropout_p": None}, "unexpected keyword argument 'dropout_p'"),
        ({"window": 128}, "a sliding window of W is (W - 1, 0)"),
        ({"window": (1 << 40, 0)}, "window is (1099511627776, 0)"),
        ({"mask": "causal"}, "pass a hotforge.Mask or a CUDA tensor"),
        ({"scale": "0.1"}, "scale is '0.1' (str); pass a number"),
        ({"max_keys": 1.5}, "max_keys is 1.5"),
        ({"stream": "default"}, "stream is 'default'"),
        ({"stream": -1}, "stream is -1"),
        ({"runtime": 3}, "pass a hotforge.Runtime"),
        ({"config": 64}, "config is 64"),
    ],
)
def test_wrong_types_are_named(changes, words):
    assert words in refusal(TypeError, **changes)


def test_positional_arguments():
    q, k, v, out = arguments().values()
    with pytest.raises(TypeError, match="takes 3 positional arguments but 4"):
        hotforge.flash_attention(q, k, v, out)
    with pytest.raises(TypeError, match="multiple values for argument 'k'"):
        hotforge.prepare_attention(q, k, v, k=k)
    lse = Tensor(2, 8, 16, dtype="float32")
    with pytest.raises(InvalidArgumentError, match=r"b_lse is fp32 \[5\]"):
        hotforge.merge_attention(q, lse, q, Tensor(5, dtype="float32"), out=out)


@pytest.mark.parametrize(
    ("stream", "told"),
    [
        (None, 1),
        (0, 1),
        (4096, 4096),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 512)), 512),
        (SimpleNamespace(cuda_stream=768), 768),
        (SimpleNamespace(ptr=256), 256),
    ],
)
def test_an_unknown_library_is_told_the_stream(stream, told):
    k = Tensor(7)
    refusal(k=k, stream=stream)
    assert k.streams == [told]


def test_masks_and_functors_hold_their_tensors():
    first, second = Tensor(8, dtype="float32"), Tensor(8, dtype="float32")
    functor = Functor("bias", "float score(Position, float s) const { return s + x[0]; }")
    assert functor.bind("x", first) is functor
    mask = Mask.causal() & Mask.custom(functor) | Mask.alibi(second)
    functor.bind("x", 1.5)
    held = [weakref.ref(each) for each in (first, second)]
    del first, second
    assert all(each() for each in held)
    del mask
    assert not any(each() for each in held)


def test_a_call_reads_a_masks_tensors_anew_and_for_its_own_stream():
    slopes, table = Tensor(8, dtype="float32"), Tensor(8, dtype="float32")
    first, end = Tensor(2, dtype="int32"), Tensor(2, dtype="int32")
    functor = Functor("bias", "float score(Position, float s) const { return s + x[0]; }").bind("x", table)
    mask = (
        (Mask() | Mask.key_range(end=end)) & Mask.custom(functor) & Mask.key_range(first) & Mask.alibi(slopes)
    )
    slopes._struct.shape[0] = 3
    assert "slopes is fp32 [3]" in refusal(mask=mask, stream=4096)
    assert [each.streams[-1] for each in (slopes, table, first, end)] == [4096] * 4


def test_functor_fields():
    functor = Functor("bias", "\ufeffint a;\r\n")
    assert (functor.name, functor.source) == ("bias", "int a;\n")
    for value in (1, 1 << 40, 0.5, True, numpy.int32(3), numpy.float32(2)):
        functor.bind("x", value)
    with pytest.raises(TypeError, match=r"x is 'one' .* a CUDA tensor or a number"):
        functor.bind("x", "one")
    with pytest.raises(TypeError, match="fits 64 bits"):
        functor.bind("x", 1 << 70)
    with pytest.raises(InvalidArgumentError, match="a mask only reads"):
        Mask.custom(functor.bind_output("y", Tensor(4)))


def test_a_refused_field_leaves_its_functor_as_it_was():
    functor = Functor("bias", "int a;").bind("x", 1)
    with pytest.raises(InvalidArgumentError, match='field named "a b"'):
        functor.bind("a b", 2)
    Mask.custom(functor.bind("y", 2))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Mask.window(-2, 0), InvalidArgumentError, r"window is \(-2, 0\)"),
        (lambda: Mask.window(1.5, 0), TypeError, "left is 1.5"),
        (lambda: Mask.chunked(0), InvalidArgumentError, "chunk size is 0"),
        (lambda: Mask.alibi(None), TypeError, "slopes is None"),
        (lambda: Mask.custom("source"), TypeError, "pass a hotforge.Functor"),
        (lambda: Mask.causal() & True, TypeError, "unsupported operand"),
        (lambda: functools.reduce(Mask.__or__, [Mask.causal()] * 7), InvalidArgumentError, "joins 7 parts"),
        (lambda: Functor("bias", None), TypeError, "source is None"),
    ],
)
def test_a_bad_mask_is_refused_as_it_is_made(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_runtime_options(tmp_path):
    runtime = hotforge.Runtime(mode="frozen", cache=tmp_path / "a.db", shipped=[])
    assert repr(runtime.counters()) == "Counters(compiles=0, hits=0, tunings=0)"
    with pytest.raises(hotforge.Error, match='mode is "fast"'):
        hotforge.Runtime(mode="fast")
    with pytest.raises(TypeError, match="a list of paths"):
        hotforge.Runtime(shipped="one.db")


def test_a_good_call_without_a_gpu_says_so():
    script = """
import hotforge, pytest
from test_arguments import arguments
with pytest.raises(hotforge.UnavailableError):
    hotforge.flash_attention(**arguments(), causal=True)
"""
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(hotforge.__file__).parents[1])])
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_q_tma_layout():
    layout = hotforge.q_tma_layout(Tensor(512, 64, 128), group=8, fuse_gqa=True)
    assert (layout.dims, layout.byte_strides) == ([128, 8, 8, 512], [256, 2048, 16384])
    assert (layout.box, layout.copies_per_stage, layout.copy_bytes) == ([64, 8, 1, 16], 2, 16384)
    with pytest.raises(InvalidArgumentError, match="swizzle is 48"):
        hotforge.q_tma(Tensor(512, 64, 128), swizzle=48)


def test_the_stub_declares_every_native_name():
    stub = ast.parse(Path(hotforge.__file__).with_name("_native.pyi").read_text())
    declared = {node.name for node in stub.body if hasattr(node, "name")}
    native = {name for name, value in vars(hotforge._native).items() if callable(value)}
    assert native == declared
    for name, function in hotforge._native.functions().items():
        assert {name, function.prepare, function.plan} <= set(hotforge.__all__)
