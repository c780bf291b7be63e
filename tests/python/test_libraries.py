"""Tensors of libraries other than today's PyTorch."""

from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from plain import attend

import hotforge
from hotforge._libraries import Adapter, CupyAdapter, TorchAdapter, float_name

SHAPE = 1, 64, 2, 64
# Tens of milliseconds, during which the host runs far ahead of the stream.
DELAY = 100_000_000


def test_torch_is_never_asked_to_export_e4m3(monkeypatch):
    tensor = torch.randn(4, 6).to(torch.float8_e4m3fn)[1:, ::2]
    adapter = TorchAdapter(torch)
    exported = torch.from_dlpack(adapter.export(tensor, 0))
    assert (exported.dtype, exported.data_ptr()) == (torch.uint8, tensor.data_ptr())
    assert (exported.shape, exported.stride()) == (tensor.shape, tensor.stride())
    assert adapter.hides_e4m3(tensor) and not adapter.hides_e4m3(exported)


def test_cupy_13_allocates_on_a_given_stream():
    streams = mock.MagicMock()
    cuda = SimpleNamespace(Stream=object, ExternalStream=streams)
    cupy = SimpleNamespace(cuda=cuda, empty=lambda *_: streams.return_value.__enter__.call_count)
    assert CupyAdapter(cupy).empty(mock.MagicMock(), [2], None, 4096) == 1
    streams.assert_called_once_with(4096)


def test_a_library_with_the_array_api_allocates():
    like = numpy.zeros(1, "float16")
    same, wide = (
        Adapter().empty(like, [2, 3], dtype, None) for dtype in (None, float_name("out_dtype", "fp32"))
    )
    assert (same.shape, same.dtype, wide.dtype) == ((2, 3), numpy.float16, numpy.float32)


def inputs():
    return [torch.randn(SHAPE, dtype=torch.float16, device="cuda") for _ in "qkv"]


def assert_attention(out, q, k, v):
    torch.testing.assert_close(out[0].double(), attend(q[0], k[0], v[0])[0], atol=0.015, rtol=0.01)


class TensorWithoutTable(torch.Tensor):
    """As in the releases before 2.11."""

    __dlpack_c_exchange_api__ = None


def test_an_older_torch_passes_e4m3(gpu):
    q, k, v = inputs()
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    out = hotforge.flash_attention(q, *(each.as_subclass(TensorWithoutTable) for each in (k, v)))
    assert_attention(out, q, k, v)


@pytest.mark.smoke
def test_jax_may_read_a_result_at_once(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    q, k, v = inputs()
    arrays = [jax.numpy.asarray(each.cpu().numpy()) for each in (q, k, v)]
    # The first round compiles, in both libraries.
    for sign in (1, -1):
        torch.cuda._sleep(DELAY)
        out = hotforge.flash_attention(arrays[0] * sign, *arrays[1:])
        assert torch.cuda.default_stream().query()
        assert isinstance(out, jax.Array)
        assert_attention(-torch.tensor(numpy.asarray(-out), device=gpu), q * sign, k, v)


def test_a_tensor_of_a_second_library_is_ordered_both_ways(gpu):
    cupy = pytest.importorskip("cupy")
    q, k, v = inputs()
    late = torch.zeros_like(v)
    array = cupy.from_dlpack(late)
    hotforge.flash_attention(q, k, array)
    torch.cuda.synchronize()
    side = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        torch.cuda._sleep(DELAY)
        late.copy_(v)
    torch.cuda._sleep(DELAY // 4)
    with side:
        out = hotforge.flash_attention(q, k, array)
    assert torch.cuda.current_stream().query()
    assert_attention(out, q, k, v)


def test_a_call_on_torch_tensors_does_not_wait(gpu):
    q, k, v = inputs()
    k = torch.nn.Parameter(k)
    hotforge.flash_attention(q, k, v)
    torch.cuda._sleep(10 * DELAY)
    out = hotforge.flash_attention(q, k, v)
    assert not torch.cuda.current_stream().query()
    assert_attention(out, q, k, v)
