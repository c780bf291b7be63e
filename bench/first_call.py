"""Prints the microseconds that this process's first call takes, and how many kernels it compiles."""

import time

import torch

import hotforge

if __name__ == "__main__":
    q, k, v = (torch.zeros(4, 4096, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8, 8))
    torch.cuda.synchronize()
    start = time.perf_counter()
    hotforge.flash_attention(q, k, v, causal=True)
    torch.cuda.synchronize()
    print(round((time.perf_counter() - start) * 1e6), hotforge.counters().compiles)
