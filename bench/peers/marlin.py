"""Marlin's product of bf16 activations and NVFP4 weights."""

import math
from typing import Any

import torch

from bench.peers import bind
from bench.trial import Call

# vLLM's id of e2m1: two exponent bits, one mantissa bit, a sign and no infinities.
E2M1_ID = 2 | 1 << 8 | 1 << 16 | 1 << 49
# Marlin widens e2m1 to bf16 by moving bits, which leaves each weight this many times too small.
WEIGHT_SHORTFALL = 2.0**126
# The scales that Marlin can hold run from 2 up to this.
LARGEST_SCALE = 448 * 128


def takes(n: int, k: int) -> bool:
    return (n % 64 == 0 and k % 128 == 0) or (n % 128 == 0 and k % 64 == 0)


def _repack_scales(scales: Any, global_scale: Any) -> tuple[Any, Any]:
    """From e4m3 [N, K/16] to unsigned e5m3 [K/16, N], with each 64 in the order of Marlin's fragments."""
    wide = scales.float()
    gain = 2.0 ** math.floor(math.log2(LARGEST_SCALE / float(wide.max())))
    ordered = wide.T.reshape(-1, 2, 2, 2, 8).permute(0, 4, 1, 3, 2).reshape(-1, len(scales))
    codes = (ordered * gain).half().view(torch.int16) >> 7
    return codes.to(torch.uint8).view(torch.float8_e4m3fn), global_scale * (WEIGHT_SHORTFALL / gain)


def product(a: Any, packed: Any, scales: Any, global_scale: Any) -> Call:
    """Takes the arguments of hotforge.fp4_gemv. No scale may be negative."""
    sizes = {"size_n": len(packed), "size_k": a.shape[1]}
    weights = bind(
        "_C",
        "gptq_marlin_repack",
        b_q_weight=packed.view(torch.int32).T.contiguous(),
        perm=torch.empty(0, dtype=torch.int32),
        num_bits=4,
        is_a_8bit=False,
        **sizes,
    )()
    scales, global_scale = _repack_scales(scales, global_scale)
    return bind(
        "_C",
        "marlin_gemm",
        a=a,
        b_q_weight=weights,
        b_scales=scales,
        global_scale=global_scale,
        workspace=torch.zeros(torch.cuda.get_device_properties().multi_processor_count, dtype=torch.int32),
        b_type_id=E2M1_ID,
        size_m=len(a),
        is_k_full=True,
        use_atomic_add=False,
        use_fp32_reduce=True,
        is_zp_float=False,
        **sizes,
    )
