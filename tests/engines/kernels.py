"""Two ways to run hotforge's calls with no GPU. Each lasts for the process, so call it in a forked one."""

import ctypes
import os
from types import SimpleNamespace

import fake_memory
import plain
import pretend
import pytest
import torch
from test_deep_gemm import stand_in as fp8_index

import hotforge
from hotforge._libraries import TorchAdapter


def _merge_attention(a, a_lse, b, b_lse, out):
    share = (a_lse - b_lse).sigmoid().T[..., None]
    return out.copy_(a * share + b * (1 - share))


def use_plain_torch():
    """Gives the right values, and compiles nothing. Returns the list to which preloaded cases are added."""
    patch, cases = pytest.MonkeyPatch(), []

    def flash_attention(workspace=None, **arguments):
        return plain.flash_attention(**arguments)

    def preload(workload, device):
        assert len(hotforge.Workload.parse(workload)) == len(workload["cases"])
        cases.extend(workload["cases"])
        return SimpleNamespace(kernels=1, compiled=0, workspace_bytes=256)

    plain.replace(patch, "flash_attention", flash_attention)
    plain.replace(patch, "merge_attention", _merge_attention)
    plain.replace(patch, "latent_attention", plain.latent_attention)
    plain.replace(patch, "fp8_index", fp8_index)
    # It would refuse a mask's tensors for being on the CPU.
    patch.setattr("hotforge._native.check_mask", lambda parts: None)
    hotforge.preload = preload
    return cases


def use_fake_driver():
    """Checks, compiles and loads as on an H100, and computes nothing."""
    ctypes.CDLL(os.path.join(os.environ["FAKE_DRIVER"], "libcuda.so.1"))
    # With no function table, torch's tensors go through the adapter.
    torch.Tensor.__dlpack_c_exchange_api__ = None
    TorchAdapter.export = pretend.claim_gpu(TorchAdapter.export)
    zeros = torch.zeros

    def zeros_or_workspace(*shape, **options):
        if options.get("dtype") == torch.uint8 and [type(size) for size in shape] == [int]:
            return torch.frombuffer(fake_memory.allocate(*shape), dtype=torch.uint8)
        return zeros(*shape, **options)

    torch.zeros = zeros_or_workspace
