"""Attention: hotforge, FlashAttention-3, and PyTorch's cuDNN and FlashAttention-2 back ends."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import hotforge
from bench.batch import Batch, int32, offsets
from bench.checks import AttentionRows, sample
from bench.peers import fa3
from bench.trial import Case, Entry, Trial, checked, copies_for

KEYS = {
    *("id", "op", "heads", "kv_heads", "depth", "v_depth", "dtype", "q_dtype", "kv_dtype"),
    *("batch", "max_keys", "layout", "page", "mask", "window", "alibi", "batch_invariant"),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn}
DESCALES = {"q": 2.0, "k": 0.5, "v": 0.5}
SDPA = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}
SDPA_MAX_DEPTH = 256
CHECKED_SEQUENCES = 4
CHECKED_ROWS = 48

ALIBI = """
float score(Position at, float s) const { return s - slopes[at.head] * fabsf(float(at.position - at.key)); }
"""


class Problem(Batch):
    """A case's sizes and mask, and random inputs for it."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.layout, mask = case.get("layout", "dense"), case.get("mask", "none")
        if (
            case.keys() - KEYS
            or self.layout not in ("dense", "ragged", "paged")
            or mask not in ("none", "causal")
        ):
            raise ValueError(f"{case} has a key, layout or mask that this benchmark cannot build")
        self.heads, self.kv_heads, self.depth = case["heads"], case["kv_heads"], case["depth"]
        self.v_depth = case.get("v_depth", self.depth)
        dtype: str = case.get("dtype", "bf16")
        self.dtype = DTYPES[dtype]
        self.q_dtype, self.kv_dtype = (DTYPES[case.get(key, dtype)] for key in ("q_dtype", "kv_dtype"))
        self.batch_invariant = case.get("batch_invariant", False)
        self.uniform = self.same_queries and len(set(self.keys)) == 1
        if self.layout == "dense" and not self.uniform:
            raise ValueError("a dense case needs sequences of one size")
        self.page, self.window, self.causal = case.get("page", 16), case.get("window"), mask == "causal"
        self.sides = (self.window - 1 if self.window else -1, -1)
        self.slopes = (
            2 ** (-8 * torch.arange(1.0, self.heads + 1) / self.heads) if case.get("alibi") else None
        )

    def visible(self, positions: Any, keys: int) -> tuple[Any, Any]:
        """The half-open range of keys that each position sees."""
        first = (positions - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(positions)
        return first, positions + 1 if self.causal else torch.full_like(positions, keys)

    def work(self) -> tuple[int, int, int]:
        """FLOPs of the visible pairs; bytes of Q and the keys and values that are seen; bytes written."""
        pairs = seen = 0
        for queries, keys in zip(self.queries, self.keys, strict=True):
            first, end = self.visible(torch.arange(keys - queries, keys, device="cpu"), keys)
            pairs += int((end - first).sum())
            seen += keys - int(first[0])
        rows, both = sum(self.queries) * self.heads, self.depth + self.v_depth
        read = (
            rows * self.depth * self.q_dtype.itemsize + seen * self.kv_heads * both * self.kv_dtype.itemsize
        )
        return 2 * pairs * self.heads * both, read, rows * self.v_depth * self.dtype.itemsize

    def inputs(self) -> dict[str, Any]:
        """New tensors, as the keywords of hotforge.flash_attention."""
        batch = len(self.keys)
        result: dict[str, Any] = {"max_queries": max(self.queries), "max_keys": self.max_keys}
        q_rows: tuple[int, ...] = (batch, self.queries[0])
        if self.layout == "ragged" or not self.same_queries:
            q_rows, result["q_offsets"] = (sum(self.queries),), offsets(self.queries)
        kv_rows: tuple[int, ...] = (batch, self.keys[0])
        if self.layout == "ragged":
            kv_rows, result["kv_offsets"] = (sum(self.keys),), offsets(self.keys)
        elif self.layout == "paged":
            result["page_table"], pages = self.page_table(self.page)
            kv_rows, result["kv_lengths"] = (pages, self.page), int32(self.keys)
        for name, shape, dtype in (
            ("q", (*q_rows, self.heads, self.depth), self.q_dtype),
            ("k", (*kv_rows, self.kv_heads, self.depth), self.kv_dtype),
            ("v", (*kv_rows, self.kv_heads, self.v_depth), self.kv_dtype),
        ):
            result[name] = torch.randn(shape, dtype=self.dtype).to(dtype)
            if dtype != self.dtype:
                result[f"{name}_descale"] = torch.full((batch, self.kv_heads), DESCALES[name])
        return result

    def varlen(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The same tensors, as the keywords of flash_attn_varlen_func."""
        if self.layout == "paged":
            keys = {name: inputs[name] for name in ("k", "v", "page_table")}
            keys["seqused_k"] = inputs["kv_lengths"]
        else:
            keys = {name: inputs[name].flatten(0, -3) for name in "kv"}
            keys["cu_seqlens_k"] = offsets(self.keys)
        return {
            "q": inputs["q"].flatten(0, -3),
            "cu_seqlens_q": offsets(self.queries),
            "max_seqlen_q": max(self.queries),
            "max_seqlen_k": self.max_keys,
            "softmax_scale": self.depth**-0.5,
            "causal": self.causal,
            "window_size": self.sides,
            **keys,
            **{name: tensor for name, tensor in inputs.items() if name.endswith("_descale")},
        }

    def widened(self, inputs: dict[str, Any], name: str) -> Any:
        """The values of Q, K or V, in the output's dtype."""
        stored = inputs[name]
        return stored if stored.dtype == self.dtype else stored.to(self.dtype) * DESCALES[name]

    def dense(self, inputs: dict[str, Any], name: str, sequences: range) -> Any:
        """K or V of some sequences of one length, as [sequences, keys, Hkv, D]."""
        keys, values = self.keys[sequences.start], self.widened(inputs, name)
        if self.layout == "paged":
            pages = inputs["page_table"][sequences.start : sequences.stop, : math.ceil(keys / self.page)]
            return values[pages].flatten(1, 2)[:, :keys]
        rows = values.flatten(0, -3).narrow(0, sum(self.keys[: sequences.start]), len(sequences) * keys)
        return rows.unflatten(0, (len(sequences), keys))

    def attend(self, q: Any, k: Any, v: Any, positions: Any) -> Any:
        """Plain attention in the inputs' dtype, for q [rows, H, D] and one sequence's k and v."""
        scores = torch.einsum("rkgd,jkd->rkgj", q.unflatten(1, (self.kv_heads, -1)), k) * self.depth**-0.5
        key = torch.arange(len(k))
        if self.slopes is not None:
            distance = (positions[:, None] - key).abs()[:, None, None]
            scores = (scores - self.slopes.view(self.kv_heads, -1, 1) * distance).to(q.dtype)
        first, end = self.visible(positions[:, None], len(k))
        scores = scores.masked_fill(((key < first) | (key >= end))[:, None, None], -math.inf)
        return torch.einsum("rkgj,jkd->rkgd", scores.softmax(-1), v).flatten(1, 2)

    def reference(self, inputs: dict[str, Any]) -> AttentionRows:
        parts = []
        for sequence in sample(CHECKED_SEQUENCES, len(self.keys)):
            local = torch.tensor(sample(CHECKED_ROWS, self.queries[sequence]))
            tokens = local + sum(self.queries[:sequence])
            positions = local + self.keys[sequence] - self.queries[sequence]
            q = self.widened(inputs, "q").flatten(0, -3)[tokens]
            k, v = (self.dense(inputs, name, range(sequence, sequence + 1))[0] for name in "kv")
            exact = self.attend(q.float(), k.float(), v.float(), positions)
            parts.append((tokens, exact, self.attend(q, k, v, positions)))
        return AttentionRows(parts, self.q_dtype)


def _sdpa(backend: Any, causal: bool, *tensors: Any) -> Any:
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def build(case: Case) -> Trial:
    problem = Problem(case)
    flops, read, written = problem.work()
    first = problem.inputs()
    held = sum(first[name].nbytes for name in "qkv")
    copies = [first, *(problem.inputs() for _ in range(copies_for(read, held) - 1))]
    check = problem.reference(first).check

    def ours(**choice: Any) -> Entry:
        options: dict[str, Any] = {"causal": problem.causal, "window": problem.sides, **choice}
        options["batch_invariant"] = problem.batch_invariant
        if problem.slopes is not None:
            options["mask"] = hotforge.Mask.custom(
                hotforge.Functor("alibi", ALIBI).bind("slopes", problem.slopes)
            )
        plan = hotforge.prepare_attention(**first, **options)
        poisoned = torch.full((*first["q"].shape[:-1], problem.v_depth), math.nan, dtype=problem.dtype)
        facts = check(hotforge.flash_attention(**first, **options, out=poisoned))
        calls = [functools.partial(hotforge.flash_attention, **inputs, **options) for inputs in copies]
        return Entry(calls, {**facts, "config": plan.config, "origin": plan.origin})

    def flash_attention_3() -> Entry:
        return checked([fa3.attention(**problem.varlen(inputs)) for inputs in copies], check)

    @functools.cache
    def heads_first() -> list[list[Any]]:
        everything = range(len(problem.keys))
        q_shape = (len(everything), -1, problem.heads, problem.depth)
        dense = (
            [each["q"].view(q_shape), *(problem.dense(each, name, everything) for name in "kv")]
            for each in copies
        )
        return [[tensor.transpose(1, 2) for tensor in tensors] for tensors in dense]

    def sdpa(backend: Any) -> Entry:
        causal = problem.causal and problem.queries[0] > 1
        return checked([functools.partial(_sdpa, backend, causal, *each) for each in heads_first()], check)

    narrow_q = problem.q_dtype != problem.dtype
    entries: dict[str, Callable[[], Entry]] = {}
    if problem.q_dtype == problem.kv_dtype and problem.slopes is None and not problem.batch_invariant:
        if problem.depth <= fa3.MAX_DEPTH:
            entries["fa3"] = flash_attention_3
        # PyTorch's causal mask starts at the top left, which is the same only for a square or no mask at all.
        same_mask = not problem.window and (not problem.causal or problem.queries[0] in (1, problem.keys[0]))
        if problem.uniform and same_mask and not narrow_q and problem.depth <= SDPA_MAX_DEPTH:
            entries |= {name: functools.partial(sdpa, backend) for name, backend in SDPA.items()}
    return Trial(flops, read + written, ours, entries)
