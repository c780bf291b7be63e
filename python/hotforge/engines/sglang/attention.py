"""hotforge in place of FlashAttention-3's paged call, inside SGLang's back end.

The back end still writes the cache and makes the tables, for graphs, shared prefixes, chunks and drafts. Each
call is judged by its arguments alone, so one that is not understood goes to FlashAttention-3.
"""

import functools
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import AttentionType

from hotforge import flash_attention
from hotforge.engines.cases import DTYPES, Limits, batch_cases, mask_keys
from hotforge.engines.sglang.limits import limits_of
from hotforge.engines.takeover import REFUSALS, Kind, Takeover, first_obstacle

_E4M3 = torch.float8_e4m3fn

NEEDED = frozenset(
    {"q", "k_cache", "v_cache", "page_table", "cache_seqlens", "cu_seqlens_q", "max_seqlen_q"}
    | {"softmax_scale", "causal", "window_size", "softcap", "num_splits", "ver"}
)
# The last three change no result: the offsets of new keys where there are none, a schedule and a tiling.
OPTIONAL = frozenset(
    {"out", "sinks", "return_softmax_lse", "k_descale", "v_descale"}
    | {"cu_seqlens_k_new", "scheduler_metadata", "pack_gqa"}
)


class Variant(NamedTuple):
    """What tells one kind of causal call from another. Any kernel takes sinks."""

    # Of the cache, to which SGLang rounds the queries too.
    dtype: torch.dtype
    heads: int
    kv_heads: int
    depth: int
    page: int
    window: tuple[int, int]
    softcap: float


def _out_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == _E4M3 else dtype


def _layer_obstacle(layer: Any, runner: Any) -> str:
    """Why hotforge might be wrong or slower here, or an empty string."""
    backends = sorted({runner.prefill_attention_backend_str, runner.decode_attention_backend_str})
    depths = sorted({layer.head_dim, layer.v_head_dim})
    cache = getattr(runner, "kv_cache_dtype_str", runner.kv_cache_dtype)
    reasons = {
        "latent attention, which hotforge takes only in vLLM": runner.use_mla_backend,
        f"SGLang chose {' and '.join(backends)}, not fa3": "fa3" not in backends,
        f"a model in {runner.dtype}": runner.dtype not in DTYPES,
        f"a cache of {cache}": runner.kv_cache_dtype not in (runner.dtype, _E4M3) or cache == "mxfp8",
        "an embedding model": not runner.is_generation,
        "attention that is not causal": layer.is_cross_attention or layer.attn_type != AttentionType.DECODER,
        f"heads of depth {' and '.join(map(str, depths))}": (
            len(depths) > 1 or layer.head_dim > 256 or layer.head_dim % (16 // runner.kv_cache_dtype.itemsize)
        ),
    }
    return first_obstacle(reasons)


def _call_obstacle(call: dict[str, Any]) -> str:
    """Why this is not plain causal attention over pages, or an empty string."""
    given = {name for name, value in call.items() if value is not None}
    if odd := (given - OPTIONAL) ^ NEEDED:
        return "attention " + ", ".join(
            f"{'with' if name in given else 'without'} {name}" for name in sorted(odd)
        )
    if call.get("return_softmax_lse") or not call["causal"]:
        return "attention that is not causal or returns its LSE, as for a tree of drafts"
    if call["ver"] != 3 or call["num_splits"] != 0:
        return "attention for which the model chose FlashAttention-4 or a number of splits"
    q, k, v = call["q"], call["k_cache"], call["v_cache"]
    if q.ndim != 3 or k.ndim != 4 or k.shape != v.shape or not q.dtype == k.dtype == v.dtype:
        return f"attention of {q.dtype} {list(q.shape)} over {k.dtype} {list(k.shape)} and {list(v.shape)}"
    if call["softmax_scale"] <= 0 or ("out" in given and call["out"].dtype != _out_dtype(q.dtype)):
        return "attention with a scale that is not positive, or an output of another dtype"
    return ""


class Attention:
    """The attention layers of a scheduler's models."""

    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover
        self._kinds: dict[Variant, tuple[Kind, Limits]] = {}

    def offer(self, name: str, layer: Any, runner: Any) -> None:
        if obstacle := _layer_obstacle(layer, runner):
            self._takeover.leave(name, obstacle)
            return
        left = -1 if layer.sliding_window_size is None else layer.sliding_window_size
        v = Variant(
            runner.kv_cache_dtype,
            layer.tp_q_head_num,
            layer.tp_k_head_num,
            layer.head_dim,
            runner.page_size,
            window=(left, 0) if left >= 0 else (-1, -1),
            softcap=layer.logit_cap or 0.0,
        )
        # A draft's layer that is like the model's shares its kind.
        limits = self._kinds[v][1] if v in self._kinds else limits_of(runner)
        keys = {
            "op": "attention",
            "dtype": DTYPES[_out_dtype(v.dtype)],
            "heads": v.heads,
            "kv_heads": v.kv_heads,
        }
        keys |= {"depth": v.depth, "softcap": v.softcap, "layout": "paged", "page": v.page}
        keys |= dict.fromkeys(("q_dtype", "kv_dtype"), "e4m3") if v.dtype == _E4M3 else {}
        mask = f"causal-window{left + 1}" if left >= 0 else "causal"
        cases = batch_cases(mask, keys | mask_keys(True, v.window), limits, decodes=True, prompts=True)
        description = f"{mask} attention, {v.heads}/{v.kv_heads} heads of depth {v.depth}, pages of {v.page}"
        description += ", e4m3" * (v.dtype == _E4M3)
        self._kinds[v] = self._takeover.offer(name, description, cases), limits

    def install(self) -> None:
        """Stands in for the back end's function, if any kind is ready."""
        if not any(kind.ready for kind, _ in self._kinds.values()):
            return
        from sglang.srt.layers.attention import flashattention_backend as module

        # 1.0.1 calls a method, and 0.5.17 a function of the module. Both name every argument.
        owner = module if hasattr(module, "flash_attn_with_kvcache") else module.FlashAttentionBackend
        original = owner.flash_attn_with_kvcache

        @functools.wraps(original)
        def flash_attn_with_kvcache(*backend: Any, **call: Any) -> Any:
            out = self._attend(call)
            return original(*backend, **call) if out is None else out

        owner.flash_attn_with_kvcache = flash_attn_with_kvcache

    def _attend(self, call: dict[str, Any]) -> torch.Tensor | None:
        """The output, or None if nothing was launched."""
        if torch.compiler.is_compiling():
            return None
        if obstacle := _call_obstacle(call):
            self._takeover.decline(obstacle)
            return None
        q, k, table, queries = call["q"], call["k_cache"], call["page_table"], int(call["max_seqlen_q"])
        (tokens, heads, depth), (_, page, kv_heads, _), sequences = q.shape, k.shape, table.shape[0]
        v = Variant(q.dtype, heads, kv_heads, depth, page, tuple(call["window_size"]), call["softcap"])
        kind, limits = self._kinds.get(v, (None, None))
        if kind is None or limits is None or not kind.ready:
            self._takeover.decline(f"attention of a kind that was not prepared, {v}")
            return None
        if sequences > limits.sequences or max(tokens, queries) > limits.tokens:
            self._takeover.decline(f"a batch of {sequences} sequences and {tokens} tokens, beyond {limits}")
            return None
        # As in FlashAttention, they mean nothing beside a 16-bit cache.
        descales = call if q.dtype == _E4M3 else {}
        try:
            return flash_attention(
                q,
                k,
                call["v_cache"],
                out=call.get("out"),
                q_offsets=call["cu_seqlens_q"],
                kv_lengths=call["cache_seqlens"],
                page_table=table,
                max_queries=queries,
                # A table reaches past the context. The bound only chooses the config, so stay within limits.
                max_keys=min(table.shape[1] * page, limits.keys),
                scale=float(call["softmax_scale"]),
                causal=True,
                window=v.window,
                softcap=v.softcap,
                sinks=call.get("sinks"),
                workspace=self._takeover.workspace,
                k_descale=descales.get("k_descale"),
                v_descale=descales.get("v_descale"),
            )
        except REFUSALS as error:
            self._takeover.decline(error)
            return None
