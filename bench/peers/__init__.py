"""The kernels in vLLM's wheel, loaded without importing vLLM.

Each module here makes calls as vLLM does. What vLLM does once for all layers, such as making a schedule or
repacking weights, is done before the call is returned, and so is not timed.
"""

import functools
import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any

import torch

from bench import FOLDER
from bench.trial import UnavailableError

# What `make peers` fills.
FETCHED = FOLDER.parent / ".peers/vllm"
# The library that declares each namespace of operators.
LIBRARIES = {
    "_vllm_fa3_C": "vllm_flash_attn/_vllm_fa3_C.abi3.so",
    "_flashmla_C": "_flashmla_C.abi3.so",
    "_C": "_C_stable_libtorch.abi3.so",
}


def _package() -> Path | None:
    if FETCHED.is_dir():
        return FETCHED
    spec = importlib.util.find_spec("vllm")
    return Path(spec.submodule_search_locations[0]) if spec and spec.submodule_search_locations else None


def version() -> str:
    package = _package()
    if package is None:
        return "absent"
    found = importlib.metadata.distributions(name="vllm", path=[str(package.parent)])
    return next((each.version for each in found), "unknown")


def find(name: str) -> Path:
    """A file of the wheel."""
    package = _package()
    if package is None or not (package / name).exists():
        raise UnavailableError(f"vllm/{name} is missing; run `make peers`")
    return package / name


@functools.cache
def _namespace(name: str) -> Any:
    torch.ops.load_library(str(find(LIBRARIES[name])))
    return getattr(torch.ops, name)


def bind(namespace: str, name: str, **arguments: object) -> functools.partial[Any]:
    """An operator with these arguments, and None for the others: its schema has no defaults."""
    operator = getattr(_namespace(namespace), name).default
    absent = dict.fromkeys(argument.name for argument in operator._schema.arguments)
    return functools.partial(operator, **(absent | arguments))
