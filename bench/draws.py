"""Random cases like those that engines send."""

import random
from collections.abc import Callable
from dataclasses import dataclass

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
# Heads, KV heads, depth and window.
_ATTENTION_LAYERS = {
    "llama-3.2-1b": (32, 8, 64, 0),
    "llama-3.2-3b": (24, 8, 128, 0),
    "llama-3.1-8b": (32, 8, 128, 0),
    "llama-3.3-70b": (64, 8, 128, 0),
    "qwen2.5-7b": (28, 4, 128, 0),
    "qwen3-14b": (40, 8, 128, 0),
    "qwen3-235b": (64, 4, 128, 0),
    "qwen3.5-27b": (24, 4, 256, 0),
    "glm-4.5": (96, 8, 128, 0),
    "phi-3-mini": (32, 32, 96, 2047),
    "mistral-7b": (32, 8, 128, 4096),
    "gemma-3-12b": (16, 8, 256, 1024),
    "gemma-3-27b": (32, 16, 128, 1024),
    "gpt-oss": (64, 8, 64, 0),
    "gpt-oss-window": (64, 8, 64, 128),
}
_CONTEXT = 131072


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


def _decodes(chance: random.Random, count: int, queries: int, typical: int) -> list[list[int]]:
    """Lengths are log-normal, so a few are many times the rest."""
    lengths = (round(typical * chance.lognormvariate(0, 1)) for _ in range(count))
    return [[1, queries, min(queries + keys, _CONTEXT)] for keys in lengths]


def _prompts(chance: random.Random, tokens: int) -> list[list[int]]:
    """They share a budget of tokens. Some go on from earlier chunks, or from a cached prefix."""
    batch: list[list[int]] = []
    while tokens > 0 and len(batch) < 64:
        queries = min(_log_uniform(chance, 20, 8192), tokens)
        batch.append([1, queries, queries + chance.choice((0, 0, _log_uniform(chance, 16, 32768)))])
        tokens -= queries
    return batch


def attention(chance: random.Random) -> Case:
    """One step of a serving engine, for one layer on one rank."""
    name, (heads, kv_heads, depth, window) = chance.choice(list(_ATTENTION_LAYERS.items()))
    ranks = chance.choice([each for each in (1, 1, 2, 4, 8) if heads % each == 0 and each <= 2 * kv_heads])
    heads, kv_heads = heads // ranks, max(kv_heads // ranks, 1)
    page = chance.choice((1, 1, 16, 16, 16, 16, 32, 64, 128, 784))
    e4m3 = chance.random() < 0.3
    step = chance.choice(("decode", "decode", "draft", "mixed", "mixed", "prompts"))
    drafted = step == "draft" or (step == "mixed" and chance.random() < 0.25)
    queries = chance.choice((2, 3, 4, 5, 8, 16)) if drafted else 1
    count, typical = _log_uniform(chance, 1, 256), _log_uniform(chance, 200, 16000)
    # The cache of one layer takes up to about 1 GB.
    typical = min(typical, (1 << 27) // (count * kv_heads * depth))
    batch = [] if step == "prompts" else _decodes(chance, count, queries, typical)
    batch += _prompts(chance, _log_uniform(chance, 32, 8192)) if step in ("mixed", "prompts") else []
    tokens, keys = (sum(each[i] for each in batch) for i in (1, 2))
    case: Case = {"id": f"{name}/tp{ranks}/page{page}{'/e4m3' * e4m3}/{step}/{len(batch)}x{tokens}x{keys}"}
    case |= {"op": "attention", "heads": heads, "kv_heads": kv_heads, "depth": depth, "mask": "causal"}
    case |= {"layout": "paged", "page": page, "batch": batch}
    case |= {"window": window} if window else {}
    case |= {"kv_dtype": "e4m3", "q_dtype": "e4m3"} if e4m3 else {}
    # A graph passes the whole context as its bound.
    return case | ({"max_keys": _CONTEXT} if step in ("decode", "draft") or chance.random() < 0.25 else {})


def latent(chance: random.Random) -> Case:
    """One step of DeepSeek V3 or V3.2, Kimi K2 or GLM, for one layer on one rank."""
    heads = chance.choice((8, 16, 16, 20, 32, 64, 64, 128))
    step = chance.choice(("decode", "decode", "draft", "sparse", "sparse", "sparse-prompt"))
    queries = chance.choice((2, 3, 4)) if step == "draft" or chance.random() < 0.1 else 1
    count = _log_uniform(chance, 1, 256)
    batch = _decodes(chance, count, queries, min(_log_uniform(chance, 300, 32000), 500_000 // count))
    case: Case = {"op": "latent_attention", "heads": heads, "page": 64}
    if step == "sparse-prompt":
        tokens = _log_uniform(chance, 64, 4096)
        batch = [[1, tokens, tokens + _log_uniform(chance, 2048, 32768)]]
    if step.startswith("sparse"):
        case["top_k"] = 2048
        # FlashMLA's kernel for those rows takes no other heads.
        case |= {"kv_dtype": "e4m3_656"} if step == "sparse" and heads >= 64 and chance.random() < 0.7 else {}
    else:
        case |= {"page": chance.choice((1, 16, 64, 64)), "max_keys": _CONTEXT}
    tokens, keys = (sum(each[i] for each in batch) for i in (1, 2))
    name = f"h{heads}/page{case['page']}/{case.get('kv_dtype', 'bf16')}/{step}/{len(batch)}x{tokens}x{keys}"
    return {"id": name, **case, "batch": batch}


@dataclass(frozen=True)
class Kind:
    title: str
    draw: Callable[[random.Random], Case]
    # Each is with the fastest of some peers.
    comparisons: list[list[str]]


KINDS = {
    "attention": Kind("Attention", attention, [["fa3"]]),
    "latent": Kind("Latent attention", latent, [["fa3", "flashmla"]]),
    "nvfp4": Kind("NVFP4 products", nvfp4, [["marlin"], ["cublas_bf16"]]),
    "top_k": Kind("Top-k", top_k_draws.draw, [["vllm_topk"]]),
}
