"""examples/custom_kernel's RMSNorm in Triton, tuned over the same block sizes."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({}, num_warps=warps) for warps in (8, 4, 16, 32)],
    key=["bucket", "N"],
    restore_value=["residual"],
    cache_results=True,
)
@triton.jit(do_not_specialize=["bucket"])
def _kernel(x, residual, weight, out, eps, bucket, N: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    columns = tl.arange(0, N)
    places = tl.program_id(0).to(tl.int64) * N + columns
    weights = tl.load(weight + columns).to(tl.float32)
    total = tl.load(x + places).to(tl.float32) + tl.load(residual + places).to(tl.float32)
    rounded = total.to(residual.dtype.element_ty)
    tl.store(residual + places, rounded)
    sums = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(sums * sums) / N + eps)
    tl.store(out + places, (sums * scale * weights).to(out.dtype.element_ty))


def rms_norm(x: Any, residual: Any, weight: Any, out: Any = None, eps: float = 1e-6) -> Any:
    """For a width that is a power of two."""
    rows, width = x.shape
    out = torch.empty_like(x) if out is None else out
    _kernel[(rows,)](x, residual, weight, out, eps, (rows - 1).bit_length(), width)
    return out
