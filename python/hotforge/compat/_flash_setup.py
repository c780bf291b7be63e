"""What engines ask of FlashAttention before they attend. hotforge needs none of it."""

import torch
from torch import Tensor

from hotforge import InvalidArgumentError

FA2_AVAILABLE = FA3_AVAILABLE = True


def fa_version_unsupported_reason(fa_version: int) -> str | None:
    """An engine that is told of version 4 goes on to use its callbacks."""
    if fa_version not in (2, 3, 4):
        raise InvalidArgumentError(f"fa_version is {fa_version}; pass 2, 3 or 4")
    return "hotforge does not run FlashAttention-4's mask_mod or score_mod" if fa_version == 4 else None


def is_fa_version_supported(fa_version: int) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def _is_fa3_supported() -> bool:
    """SGLang imports this name."""
    return True


def get_scheduler_metadata(*hints: object, **named_hints: object) -> Tensor:
    """An empty tensor on the arguments' device: hotforge's kernels share out their work as they run."""
    for hint in (*hints, *named_hints.values()):
        if isinstance(hint, Tensor):
            return hint.new_empty(0, dtype=torch.int32)
    raise InvalidArgumentError("cache_seqlens is absent; pass the sequences' lengths as a tensor")


def compile_flash_attn_varlen_func_from_specs(**specs: object) -> None:
    """Does nothing. The first call of each kind compiles its kernel, unless `hotforge prewarm` has."""
