import sys

import pytest


def inference(device):
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield device
    # Importing the compiler takes seconds, so only the tests that did are cleaned up after.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture
def stand_in(monkeypatch):
    """Runs a torch test on the CPU with no kernel, which tests the Python around it."""
    import plain

    plain.replace(monkeypatch, "flash_attention", plain.flash_attention)
    plain.replace(monkeypatch, "latent_attention", plain.latent_attention)
    plain.replace(monkeypatch, "append_kv", plain.append_kv)
    # It would refuse a mask's tensors for being on the CPU.
    monkeypatch.setattr("hotforge._native.check_mask", lambda parts: None)
    yield from inference("cpu")


@pytest.fixture
def gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield from inference("cuda")


@pytest.fixture
def arch(gpu):
    """90 for SM90, as hotforge sees it: under HOTFORGE_EMULATE, PyTorch sees another."""
    import hotforge

    return int(hotforge.system_info().gpus[0].architecture.strip("sm_a"))


@pytest.fixture
def hopper(arch):
    if arch < 90:
        pytest.skip("needs TMA and clusters")


@pytest.fixture
def large_shared_memory(arch):
    """Whether a block may have 160 KB. On other GPUs it has 99."""
    return arch in (80, 90, 100)


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "stand_in"])
def device(request):
    return request.getfixturevalue(request.param)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "smoke: is part of the GPU suite's quick run")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")
