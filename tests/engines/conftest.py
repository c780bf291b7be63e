import pytest


def pytest_configure(config):
    # kernels.py imports a stand-in from a file that uses this.
    config.addinivalue_line("markers", "smoke: is part of the GPU suite's quick run")


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setenv("HOTFORGE_ENABLE", "all")
