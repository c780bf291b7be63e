"""What the manual's snippets take for granted: a GPU, some tensors and some files."""

import ctypes
import json
import os
import runpy
import shutil
from pathlib import Path

import pretend
import torch

import hotforge
from hotforge._libraries import TorchAdapter

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/custom_kernel"
# No tensor-core kernel takes this depth, so a whole model's workload has few kernels, and small ones.
MODEL = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 4}
WORKLOAD = {"version": 1, "cases": [{"op": "merge_attention", "rows": 8, "heads": 8, "depth": 64}]}


class CudaIsTheHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        # No kernel runs, so the values do not matter.
        return (torch.empty if function is torch.randn else function)(*args, **kwargs)


def pretend_gpu():
    """From here on, this process checks, compiles and loads as on an H100, and computes nothing."""
    ctypes.CDLL(f"{os.environ['FAKE_DRIVER']}/libcuda.so.1")
    torch.Tensor.__dlpack_c_exchange_api__ = None
    TorchAdapter.export = pretend.claim_gpu(TorchAdapter.export)
    CudaIsTheHost().__enter__()


def write_files(folder):
    for model in ("Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-235B-A22B"):
        (folder / model).mkdir()
        (folder / model / "config.json").write_text(json.dumps(MODEL))
    for workload in ("workload.json", "engine.json", "seen.json"):
        (folder / workload).write_text(json.dumps(WORKLOAD))
    for example in EXAMPLES.glob("rms_norm.*"):
        shutil.copy(example, folder)


def names(page):
    """The variables with which a page's Python starts."""

    def of(dtype):
        return lambda *shape: torch.empty(shape, dtype=dtype)

    bf16, fp32, e4m3 = of(torch.bfloat16), of(torch.float32), of(torch.float8_e4m3fn)
    int32, uint8 = of(torch.int32), of(torch.uint8)
    prompt = {"q": bf16(2, 1024, 32, 128), "k": bf16(2, 1024, 8, 128), "v": bf16(2, 1024, 8, 128)}
    paged = {"table": int32(4, 64), "lengths": int32(4)}
    scores = {"scores": fp32(4, 4096), **paged}
    pages = bf16(64, 16, 8, 128)
    keys = {"k": e4m3(256, 128), "k_s": fp32(256), "pages": uint8(8, 64, 1, 132)}
    offsets = {"valid_length": int32(5), "cache_row_offsets": int32(5)}
    weights = {"packed": uint8(64, 128), "scales": e4m3(64, 16), "global_scale": fp32(1)}
    examples = {name: runpy.run_path(f"{EXAMPLES}/{name}.py")[name] for name in ("matmul", "rms_norm")}
    by_page = {
        "README": {**prompt, "x": bf16(1000)},
        "calls": prompt,
        "custom_kernels": {**examples, "a": bf16(256, 256), "b": bf16(256, 256)},
        "decode": {"q": bf16(4, 1, 32, 128), "k_pages": pages, "v_pages": pages, **paged},
        "fp4_gemv": {"a": bf16(1, 256), "x": bf16(1, 256), "gate": bf16(1, 64), **weights},
        "fp8_index": {"q": e4m3(4, 64, 128), "q_s": fp32(4, 64), **keys, **offsets, **paged},
        "functors": {**prompt, "rates": fp32(32), "prefix": int32(2)},
        "latent_attention": {"q": bf16(4, 16, 576), "cache": bf16(8, 64, 576), "scale": 0.1, **scores},
        "top_k": scores,
    }
    return {"hotforge": hotforge, "torch": torch, "__file__": "./page.py", **by_page.get(page.stem, {})}
