"""The NVFP4 product: hotforge, Marlin, cuBLAS on the same weights in bf16, and PyTorch's int4 kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import hotforge
from bench.checks import error_share, require_finite
from bench.peers import marlin
from bench.trial import Case, Entry, Trial, checked, copies_for

KEYS = {"id", "op", "m", "n", "k", "constant_weights"}
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
INT4_GROUP = 128
INT4_INNER_K_TILES = 8
INT4_MAX_ROWS = 16
CHECKED_COLUMNS = 512
# Of the RMS output, beyond the rounding of each one. A peer may round its weights, or the sums of a split K.
TOLERANCE, PEER_TOLERANCE = 3e-5, 2**-6


def _activations(m: int, k: int) -> Any:
    return torch.randn(m, k, dtype=torch.bfloat16)


def _codes(n: int, k: int) -> Any:
    return torch.randint(256, (n, k // 2), dtype=torch.uint8)


def _inputs(m: int, n: int, k: int) -> list[Any]:
    """New tensors, as the first arguments of hotforge.fp4_gemv."""
    scales = torch.randn(n, k // 16).abs().to(torch.float8_e4m3fn)
    return [_activations(m, k), _codes(n, k), scales, torch.tensor([k**-0.5])]


def _decode(packed: Any, scales: Any, global_scale: Any) -> Any:
    """The weights [N, K], in the dtype of `scales`."""
    pairs = torch.tensor([(low, high) for high in E2M1 for low in E2M1], dtype=scales.dtype)
    blocks = pairs[packed.int()].view(*scales.shape, 16)
    return blocks.mul_(scales[..., None]).mul_(float(global_scale)).flatten(1)


def _columns(n: int) -> Any:
    """A sample that includes the first and the last."""
    return torch.linspace(0, n - 1, min(n, CHECKED_COLUMNS), dtype=torch.float64).round().long()


def _check(exact: Any, tolerance: float, out: Any) -> dict[str, float]:
    """Takes the fp64 answers for the sampled columns."""
    require_finite(out)
    allowed = 2**-8 * exact.abs() + tolerance * exact.square().mean().sqrt()
    return error_share((out[:, _columns(out.shape[1])] - exact).abs() / allowed, "an output")


def _torch_int4(m: int, n: int, k: int) -> Entry:
    def inputs(codes: Any) -> list[Any]:
        scales_and_zeros = torch.zeros(k // INT4_GROUP, n, 2, dtype=torch.bfloat16)
        scales_and_zeros[..., 0].normal_(std=k**-0.5)
        repacked = torch._convert_weight_to_int4pack(codes, INT4_INNER_K_TILES)
        return [_activations(m, k), repacked, INT4_GROUP, scales_and_zeros]

    codes = _codes(n, k)
    copies = [inputs(codes) for _ in range(copies_for(codes.nbytes + 4 * n * k // INT4_GROUP))]
    calls = [functools.partial(torch._weight_int4pack_mm, *each) for each in copies]
    rows = codes[_columns(n)].double()
    values = torch.stack([rows // 16, rows % 16], -1).flatten(1) - 8
    factors = copies[0][3][:, _columns(n), 0].T.repeat_interleave(INT4_GROUP, 1)
    exact = copies[0][0].double() @ (values * factors).T
    return checked(calls, functools.partial(_check, exact, PEER_TOLERANCE))


def build(case: Case) -> Trial:
    if case.keys() - KEYS:
        raise ValueError(f"{case} has a key that this benchmark cannot build")
    m, n, k = case.get("m", 1), case["n"], case["k"]
    read = n * (k // 2 + k // 16) + 2 * m * k
    copies = [_inputs(m, n, k) for _ in range(copies_for(read))]
    a, packed, scales, global_scale = copies[0]
    # Decoding waits for the GPU, so nothing is still writing the weights when constant_weights reads them.
    exact = a.double() @ _decode(packed[_columns(n)], scales.double()[_columns(n)], global_scale).T
    check_peer = functools.partial(_check, exact, PEER_TOLERANCE)
    constant_weights = case.get("constant_weights", False)

    def ours(**choice: Any) -> Entry:
        options = {"constant_weights": constant_weights, **choice}
        plan = hotforge.prepare_fp4_gemv(a, packed, scales, global_scale=global_scale, **options)
        poisoned = torch.full((m, n), math.nan, dtype=a.dtype)
        hotforge.fp4_gemv(a, packed, scales, global_scale, poisoned, **options)
        facts = _check(exact, TOLERANCE, poisoned)
        calls = [functools.partial(hotforge.fp4_gemv, *each, **options) for each in copies]
        return Entry(calls, {**facts, "config": plan.config, "origin": plan.origin})

    def cublas() -> Entry:
        calls = [
            functools.partial(torch.nn.functional.linear, rows, _decode(codes, factors.bfloat16(), overall))
            for rows, codes, factors, overall in copies[: copies_for(2 * k * (n + m))]
        ]
        return checked(calls, check_peer)

    entries: dict[str, Callable[[], Entry]] = {}
    # The peers cannot read ahead, so such a case is set beside its plain twin and not beside them.
    if not constant_weights:
        entries["cublas_bf16"] = cublas
        if marlin.takes(n, k):
            entries["marlin"] = lambda: checked([marlin.product(*each) for each in copies], check_peer)
        if m <= INT4_MAX_ROWS and n % 8 == 0 and k % INT4_GROUP == 0:
            entries["torch_int4"] = functools.partial(_torch_int4, m, n, k)
    return Trial(2 * m * n * k, read + 2 * m * n, ours, entries)
