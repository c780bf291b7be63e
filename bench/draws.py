"""Random cases like those that engines send."""

import random
from collections.abc import Callable

from bench import top_k_draws
from bench.trial import Case

# Hidden size, intermediate size, heads, KV heads and depth.
_DENSE_MODELS = {
    "llama-3.2-3b": (3072, 8192, 24, 8, 128),
    "llama-3.1-8b": (4096, 14336, 32, 8, 128),
    "llama-3.3-70b": (8192, 28672, 64, 8, 128),
    "qwen2.5-7b": (3584, 18944, 28, 4, 128),
    "qwen2.5-72b": (8192, 29568, 64, 8, 128),
    "qwen3-0.6b": (1024, 3072, 16, 8, 128),
    "qwen3-4b": (2560, 9728, 32, 8, 128),
    "qwen3-8b": (4096, 12288, 32, 8, 128),
    "qwen3-14b": (5120, 17408, 40, 8, 128),
    "qwen3-32b": (5120, 25600, 64, 8, 128),
    "gemma-3-12b": (3840, 15360, 16, 8, 256),
    "gemma-3-27b": (5376, 21504, 32, 16, 128),
    "mistral-small": (5120, 32768, 32, 8, 128),
    "phi-4": (5120, 17920, 40, 10, 128),
}


def _log_uniform(chance: random.Random, least: int, most: int) -> int:
    return round(least * float((most / least) ** chance.random()))


def nvfp4(chance: random.Random) -> Case:
    """One of a model's four linear layers, on one of up to eight ranks."""
    name, (hidden, intermediate, heads, kv_heads, depth) = chance.choice(list(_DENSE_MODELS.items()))
    ranks = chance.choice([each for each in (1, 1, 1, 2, 2, 4, 8) if kv_heads % each == 0])
    layers = {
        "qkv": ((heads + 2 * kv_heads) * depth // ranks, hidden),
        "o": (hidden, heads * depth // ranks),
        "gate_up": (2 * intermediate // ranks, hidden),
        "down": (hidden, intermediate // ranks),
    }
    layer, (n, k) = chance.choice(list(layers.items()))
    m = _log_uniform(chance, 1, 16384)
    return {"id": f"{name}/tp{ranks}/{layer}/{n}x{k}-m{m}", "op": "fp4_gemv", "m": m, "n": n, "k": k}


# How a case is drawn, and its peers.
KINDS: dict[str, tuple[Callable[[random.Random], Case], tuple[str, ...]]] = {
    "nvfp4": (nvfp4, ("marlin", "cublas_bf16")),
    "top_k": (top_k_draws.draw, ("vllm_topk",)),
}
