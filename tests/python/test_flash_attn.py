"""hotforge.compat.flash_attn, called as FlashAttention's users and the serving engines call it."""

import inspect
import itertools
import math

import pytest
import torch
from plain import attend

from hotforge import InvalidArgumentError
from hotforge.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)

HEADS, KV_HEADS, DEPTH, PAGE, ROOM = 8, 2, 64, 16, 192
E4M3 = torch.float8_e4m3fn


class Batch:
    """Sequences of the given lengths, in each of the forms that the calls take. Unused memory is NaN."""

    def __init__(self, device, queries, keys, dtype=torch.bfloat16):
        self.device, self.queries, self.keys = device, queries, keys
        self.q = [torch.randn(n, HEADS, DEPTH, device=device).bfloat16() for n in queries]
        self.k, self.v = (
            [torch.randn(n, KV_HEADS, DEPTH, device=device).to(dtype) for n in keys] for _ in "kv"
        )
        pages = len(keys) * ROOM // PAGE
        self.table = torch.randperm(pages, device=device).int().view(len(keys), -1)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])

    def caches(self, lengths=None, pads=(0, 0, 0)):
        both = torch.full((2, len(self.keys), ROOM, KV_HEADS, DEPTH), math.nan, device=self.device)
        for b, length in enumerate(lengths or self.keys):
            for side, rows in enumerate((self.k[b], self.v[b])):
                both[side, b, pads[b] : pads[b] + length] = rows[:length].float()
        return both.to(self.k[0].dtype)

    def pages(self, lengths=None):
        return self.caches(lengths).view(2, -1, PAGE, KV_HEADS, DEPTH)[:, self.table.flatten().argsort()]

    def check(self, result, **options):
        out, lse = result if isinstance(result, tuple) else (result, None)
        expected = [attend(*each, **options) for each in zip(self.q, self.k, self.v, strict=True)]
        assert out.dtype == torch.bfloat16
        close(out.flatten(0, -3), torch.cat([values for values, _ in expected]))
        if lse is not None:
            join = torch.stack if out.ndim == 4 else lambda parts: torch.cat(parts, 1)
            close(lse, join([sums for _, sums in expected]))


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=0.015, rtol=0.01)


def test_positions_are_flash_attention_3s():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)

    tail = (
        "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
        "num_splits pack_gqa deterministic sm_margin return_attn_probs"
    )
    assert positional(flash_attn_func) == f"q k v {tail}"
    ragged = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k"
    assert positional(flash_attn_varlen_func) == f"q k v {ragged} {tail}"
    assert positional(flash_attn_with_kvcache) == (
        "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
        "page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale "
        "softmax_scale causal window_size attention_chunk softcap rotary_interleaved scheduler_metadata "
        "num_splits pack_gqa sm_margin return_softmax_lse"
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"num_splits": 7, "pack_gqa": True, "sm_margin": 8, "deterministic": True}, {}),
        ({"causal": True, "softmax_scale": 0.2}, {"causal": True, "scale": 0.2}),
        ({"window_size": (30, 5)}, {"window": (30, 5)}),
        ({"window_size": [30, -7], "causal": True}, {"window": (30, 0)}),
        ({"attention_chunk": 48, "causal": True}, {"chunk": 48, "causal": True}),
        ({"softcap": 1.5}, {"softcap": 1.5}),
    ],
)
def test_dense(device, given, meant):
    batch = Batch(device, [150, 150], [170, 170])
    q, k, v = map(torch.stack, (batch.q, batch.k, batch.v))
    batch.check(flash_attn_func(q, k.mT.contiguous().mT, v, **given, return_attn_probs=True), **meant)


def test_ragged_with_rows_and_keys_left_unused(device):
    batch = Batch(device, [5, 0, 140], [9, 4, 150])
    q, k, v = map(torch.cat, (batch.q, batch.k, batch.v))
    offsets = batch.offsets(batch.queries), batch.offsets(batch.keys)
    result = flash_attn_varlen_func(q, k, v, *offsets, 140, 150, causal=True, return_attn_probs=True)
    batch.check(result, causal=True)

    used = batch.ints([5, 0, 100]), batch.ints([9, 0, 120])
    out = flash_attn_varlen_func(q, k, v, *offsets, 140, 150, *used, None, True)
    close(out[5:105], attend(batch.q[2][:100], batch.k[2][:120], batch.v[2][:120], causal=True)[0])


def vllm_call(batch, **changes):
    ones = torch.full((1, 1), 3.0, device=batch.device).expand(len(batch.keys), KV_HEADS)
    q, (k, v), lengths = torch.cat(batch.q), batch.pages(), batch.ints(batch.keys)
    metadata = get_scheduler_metadata(3, 1, ROOM, HEADS, KV_HEADS, DEPTH, lengths, page_size=PAGE)
    return {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.full_like(q, math.nan),
        "cu_seqlens_q": batch.offsets(batch.queries),
        "max_seqlen_q": max(batch.queries),
        "seqused_k": lengths,
        "max_seqlen_k": ROOM,
        "softmax_scale": DEPTH**-0.5,
        "causal": True,
        "alibi_slopes": None,
        "window_size": [-1, -1],
        "block_table": batch.table,
        "softcap": 0,
        "scheduler_metadata": metadata,
        "fa_version": 3,
        "q_descale": ones,
        "k_descale": ones,
        "v_descale": ones,
        "num_splits": 0,
        "s_aux": None,
        **changes,
    }


@pytest.mark.parametrize("queries", [[1, 1, 1], [1, 130, 4]])
def test_vllm(device, queries):
    batch = Batch(device, queries, [1, 190, 17])
    call = vllm_call(batch)
    assert flash_attn_varlen_func(**call) is call["out"]
    batch.check(call["out"], causal=True)

    sinks, slopes = torch.randn(HEADS, device=device).bfloat16(), torch.rand(HEADS, device=device) / 8
    call = vllm_call(batch, s_aux=sinks, alibi_slopes=slopes, return_softmax_lse=True)
    batch.check(flash_attn_varlen_func(**call), causal=True, sinks=sinks, alibi_slopes=slopes)


@pytest.mark.parametrize("narrow_q", [False, True])
def test_vllm_with_an_e4m3_cache(device, narrow_q):
    batch = Batch(device, [1, 3, 2], [1, 190, 17], E4M3)
    q_descale, k_descale, v_descale = torch.rand(3, 3, KV_HEADS, device=device) / 2 + 0.5
    call = vllm_call(batch, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    if narrow_q:
        call["q"] = call["q"].to(E4M3)
        for b, scale in enumerate(q_descale.repeat_interleave(HEADS // KV_HEADS, 1)):
            batch.q[b] = batch.q[b].to(E4M3).float() * scale[:, None]
    batch.k = [rows.float() * scale[:, None] for rows, scale in zip(batch.k, k_descale, strict=True)]
    batch.v = [rows.float() * scale[:, None] for rows, scale in zip(batch.v, v_descale, strict=True)]
    batch.check(flash_attn_varlen_func(**call), causal=True)


def test_sglang(device):
    batch = Batch(device, [1, 130, 4], [1, 190, 17])
    sinks = torch.randn(HEADS, device=device)
    out, lse, *_ = flash_attn_with_kvcache(
        torch.cat(batch.q),
        *batch.pages(),
        page_table=batch.table.mT.contiguous().mT,
        cache_seqlens=batch.ints(batch.keys),
        cu_seqlens_q=batch.offsets(batch.queries),
        cu_seqlens_k_new=batch.offsets(batch.keys),
        max_seqlen_q=130,
        causal=True,
        window_size=(63, 0),
        sinks=sinks,
        return_softmax_lse=True,
    )
    batch.check((out, lse), window=(63, 0), sinks=sinks)


@pytest.mark.parametrize("layout", ["dense", "slots", "pages", "indexed pages"])
@pytest.mark.parametrize("new", [[2, 2, 2], [20, 0, 3], [0, 0, 0]])
def test_appending(device, layout, new):
    batch = Batch(device, [2, 2, 2], [33, 192, 3])
    old = [keys - count for keys, count in zip(batch.keys, new, strict=True)]
    k, v = ([rows[n:] for rows, n in zip(side, old, strict=True)] for side in (batch.k, batch.v))
    options = {"cache_seqlens": batch.ints(old), "causal": True}
    if new == [2, 2, 2]:
        k, v = torch.stack(k), torch.stack(v)
    else:
        k, v = (torch.cat([*side, torch.ones_like(batch.k[0][:2])]) for side in (k, v))
        options["cu_seqlens_k_new"] = batch.offsets(new)
    caches, after = (batch.pages(n) if "pages" in layout else batch.caches(n) for n in (old, None))
    if "pages" in layout:
        options["page_table"] = batch.table if layout == "pages" else batch.table.flip(0)
    if layout in ("slots", "indexed pages"):
        options["cache_batch_idx"] = batch.ints([2, 1, 0])
    if layout == "slots":
        caches, after = caches.flip(1), after.flip(1)

    batch.check(flash_attn_with_kvcache(torch.stack(batch.q), *caches, k, v, **options), causal=True)
    torch.testing.assert_close(caches, after, atol=0, rtol=0, equal_nan=True)
    assert options["cache_seqlens"].tolist() == old


@pytest.mark.parametrize("queries", [1, 70])
def test_left_padding(device, queries):
    batch, pads = Batch(device, [queries] * 3, [70, 100, 90]), [0, 92, 13]
    lengths = batch.ints(batch.keys) + batch.ints(pads)
    q, caches = torch.stack(batch.q), batch.caches(pads=pads)
    out = flash_attn_with_kvcache(
        q, *caches, cache_seqlens=lengths, cache_leftpad=batch.ints(pads), causal=True
    )
    batch.check(out, causal=True)


@pytest.mark.parametrize(("keys", "lengths"), [(40, 40), (ROOM, None)])
def test_lengths_from_the_host(device, keys, lengths):
    batch = Batch(device, [1, 1], [keys, keys])
    q = torch.stack(batch.q)
    batch.check(flash_attn_with_kvcache(q, *batch.pages(), page_table=batch.table, cache_seqlens=lengths))


ONE = torch.zeros(1)
ROWS = torch.zeros(1, 1, KV_HEADS, DEPTH, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"qv": ONE}, "qv is a tensor"),
        ({"rotary_cos": ONE, "rotary_sin": ONE}, "rotate q and k"),
        ({"rotary_seqlens": ONE}, "rotary_seqlens is"),
        ({"sinks": ONE, "s_aux": ONE}, "both given"),
        ({"attention_chunk": 8, "cache_leftpad": ONE}, "counts chunks"),
        ({"cache_seqlens": ROOM + 1}, "the cache holds 0 to 192"),
        ({"k": ROWS, "v": ROWS}, "cache_seqlens is absent"),
        ({"k": ROWS, "v": ROWS, "cache_seqlens": ROOM}, "with 1 new keys"),
        ({"k": ROWS, "cache_seqlens": 4}, "v is absent"),
        ({"k": ROWS, "v": ROWS.half(), "cache_seqlens": 4}, "v is torch.float16"),
        ({"k": ROWS[:, :, :1], "v": ROWS, "cache_seqlens": 4}, r"pass torch.bfloat16 \[1, any, 2, 64\]"),
        ({"k": ROWS.clone().requires_grad_(), "v": ROWS, "cache_seqlens": 4}, "k needs a gradient"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(options, words):
    caches = torch.ones(2, 1, ROOM, KV_HEADS, DEPTH, dtype=torch.bfloat16)
    with pytest.raises(InvalidArgumentError, match=words):
        flash_attn_with_kvcache(ROWS, *caches, **options)
    assert (caches == 1).all()


@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"qv": ONE}, {"q_v": ONE}, {"cp_world_size": 2}])
def test_what_would_change_the_result_is_refused(options):
    (name,) = options
    with pytest.raises(InvalidArgumentError, match=f"^{name} is"):
        flash_attn_varlen_func(ROWS, ROWS, ROWS, ONE, ONE, 1, 1, **options)
    with pytest.raises((InvalidArgumentError, TypeError), match=name):
        flash_attn_func(ROWS, ROWS, ROWS, **options)


def decode_step(q, caches, k, v, lengths, table):
    return flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, page_table=table, causal=True)


def step_arguments(batch):
    old = [keys - 1 for keys in batch.keys]
    k, v = (torch.stack([rows[-1:] for rows in side]) for side in (batch.k, batch.v))
    return torch.stack(batch.q), batch.pages(old), k, v, batch.ints(old), batch.table


def test_a_graph_follows_new_lengths_and_tables(gpu):
    captured = step_arguments(Batch(gpu, [1, 1, 1], [1, 1, 1]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_step(*captured)
    batch = Batch(gpu, [1, 1, 1], [192, 17, 100])
    for old, new in zip(captured, step_arguments(batch), strict=True):
        old.copy_(new)
    graph.replay()
    batch.check(out, causal=True)


def test_a_side_stream_orders_the_append_and_the_attention(gpu):
    batch = Batch(gpu, [1, 1, 1], [192, 17, 100])
    q, *rest = step_arguments(batch)
    late = torch.zeros_like(q)
    decode_step(late, *step_arguments(batch)[1:])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = decode_step(late.copy_(q), *rest)
    torch.cuda.synchronize()
    batch.check(out, causal=True)


def test_compiled_calls(device):
    step = torch.compile(decode_step, fullgraph=True)
    batch = Batch(device, [1, 1, 1], [192, 17, 100])
    arguments = step_arguments(batch)
    batch.check(step(*arguments), causal=True)
    torch.testing.assert_close(arguments[1], batch.pages(), atol=0, rtol=0, equal_nan=True)

    call = vllm_call(batch, return_softmax_lse=True)
    _, lse = torch.compile(flash_attn_varlen_func, fullgraph=True)(**call)
    batch.check((call["out"], lse), causal=True)


def test_one_compiled_graph_serves_all_lengths(device):
    def layer(q, k, v):
        return -flash_attn_func(-q, -k, v, 0.2, True, window_size=(40, 0), softcap=3.0)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for stance, length in (("default", 150), ("fail_on_recompile", 77)):
        batch = Batch(device, [length] * 3, [length + 9] * 3)
        with torch.compiler.set_stance(stance):
            out = compiled(*map(torch.stack, (batch.q, batch.k, batch.v)))
        batch.check(-out, scale=0.2, window=(40, 0), softcap=3.0)


def test_a_compiled_call_refuses_gradients():
    with pytest.raises(Exception, match="q needs a gradient"):
        torch.compile(flash_attn_func, backend="eager")(ROWS.clone().requires_grad_(), ROWS, ROWS)
