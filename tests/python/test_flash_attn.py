"""hotforge.compat.flash_attn, called as FlashAttention's users and the serving engines call it."""

import inspect
import itertools
import math

import plain
import pretend
import pytest
import torch
from plain import attend, new_tensors_hold_nan

from hotforge import InvalidArgumentError
from hotforge._libraries import TorchAdapter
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


def append_one(batch, caches, lengths, compiled=False, **options):
    """Gives each sequence its last key as a new one."""
    k, v = (torch.stack([rows[-1:] for rows in side]) for side in (batch.k, batch.v))
    call = flash_attn_with_kvcache
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    q = options.pop("q", torch.stack(batch.q))
    return call(q, caches[0], caches[1], k, v, cache_seqlens=batch.ints(lengths), **options)


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize(
    ("layout", "length", "entry"),
    [
        *[(layout, 0, entry) for layout in ("pages", "slots", "indexed pages") for entry in (-1, 1 << 30)],
        *[(layout, n, None) for layout in ("pages", "slots", "dense") for n in (ROOM, 2**31 - 1, -1)],
        ("pages", PAGE, -1),
    ],
)
def test_a_sequence_with_no_place_for_its_key_writes_nothing(device, dtype, lost, layout, length, entry):
    batch = Batch(device, [1, 1, 1], [ROOM, 1, ROOM], dtype)
    before, after = [ROOM - 1, 0, ROOM - 1], list(batch.keys)
    after[lost] = before[lost]
    caches, expected = (batch.pages(n) if "pages" in layout else batch.caches(n) for n in (before, after))
    table, slots = batch.table.clone(), batch.ints([0, 1, 2])
    if entry is not None and layout == "pages":
        table[lost, length // PAGE :] = entry
    elif entry is not None:
        slots[lost] = entry
    options = {"page_table": table} if "pages" in layout else {}
    options |= {"cache_batch_idx": slots} if layout in ("slots", "indexed pages") else {}
    before[lost] = length

    out = append_one(batch, caches, before, **options)
    assert same_bits(caches, expected)
    for b in {0, 1, 2} - {lost}:
        close(out[b], attend(batch.q[b], batch.k[b], batch.v[b])[0])
    if length == 0:
        assert not out[lost].any()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_of_padding_writes_nothing(device, compiled):
    batch = Batch(device, [1, 1], [ROOM, ROOM])
    caches = batch.pages()
    out = append_one(batch, caches, [0, 0], compiled, page_table=torch.full_like(batch.table, -1))
    assert same_bits(caches, batch.pages())
    assert not out.any()


def test_new_keys_are_kept_as_far_as_their_sequence_has_room(device):
    batch = Batch(device, [1, 1], [ROOM, 5])
    k, v = (torch.cat([rows[0][-2:], rows[0][:3], rows[1][-1:]]) for rows in (batch.k, batch.v))
    caches, old = batch.pages([ROOM - 2, 4]), batch.ints([ROOM - 2, 4])
    options = {"cache_seqlens": old, "page_table": batch.table, "cu_seqlens_k_new": batch.offsets([5, 1])}
    batch.check(flash_attn_with_kvcache(torch.stack(batch.q), *caches, k, v, **options))
    assert same_bits(caches, batch.pages())


def test_queries_keep_their_positions_when_later_new_keys_are_dropped(device):
    batch = Batch(device, [2, 3], [ROOM, 7])
    q, k, v = (
        torch.stack([torch.cat([rows[0][-2:], rows[0][:1]]), rows[1][-3:]])
        for rows in (batch.q, batch.k, batch.v)
    )
    options = {"cache_seqlens": batch.ints([ROOM - 2, 4]), "page_table": batch.table, "causal": True}
    out = flash_attn_with_kvcache(q, *batch.pages([ROOM - 2, 4]), k, v, **options)
    batch.check(torch.cat([out[0, :2], out[1]]), causal=True)
    assert not out[0, 2].any()


@pytest.mark.parametrize("compiled", [False, True])
def test_what_the_attention_refuses_is_refused_before_the_append(device, compiled):
    batch = Batch(device, [1, 1], [9, 5])
    caches = batch.caches([8, 4])
    with pytest.raises(InvalidArgumentError, match=r"\bk is"):
        append_one(batch, caches, [8, 4], compiled, q=torch.stack(batch.q).half())
    assert same_bits(caches, batch.caches([8, 4]))


def test_an_out_on_the_cache_is_refused_before_the_append(gpu):
    batch = Batch(gpu, [1, 1], [9, 5])
    caches = batch.caches([8, 4])
    with pytest.raises(InvalidArgumentError, match=r"\bout\b"):
        append_one(batch, caches, [8, 4], out=caches[0, 0, :8].view(2, 1, HEADS, DEPTH))
    assert same_bits(caches, batch.caches([8, 4]))


def rotary_tables(device, pairs=DEPTH // 4):
    angles = torch.rand(2 * ROOM, pairs, device=device) * 2 * math.pi
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def rotated(rows, positions, tables, interleaved):
    """As a product of complex numbers, which shares nothing with the stand-in."""
    cos, sin = (each[positions].float()[:, None] for each in tables)
    width = 2 * cos.shape[-1]
    pairs = rows[..., :width].float().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    turned = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * torch.complex(cos, sin)
    turned = torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned.to(rows.dtype), rows[..., width:]], -1)


@pytest.mark.parametrize(
    ("layout", "given", "meant"),
    [
        ("dense", {}, {}),
        ("dense", {"causal": True, "rotary_interleaved": False}, {"causal": True}),
        ("slots", {"window_size": (30, 5)}, {"window": (30, 5)}),
        ("pages", {"attention_chunk": 48}, {"chunk": 48}),
        ("pages", {"causal": True, "rotary_seqlens": [200, 0, 7]}, {"causal": True}),
        pytest.param("ragged", {"causal": True}, {"causal": True}, marks=pytest.mark.smoke),
        ("ragged", {"rotary_interleaved": False}, {}),
        ("compiled", {"causal": True}, {"causal": True}),
    ],
)
def test_rotary(device, layout, given, meant):
    new = [20, 0, 3] if layout == "ragged" else [3, 3, 3]
    batch, tables = Batch(device, new, [33, ROOM, 3]), rotary_tables(device)
    old = [keys - count for keys, count in zip(batch.keys, new, strict=True)]
    join = torch.cat if layout == "ragged" else torch.stack
    q = join(batch.q)
    k, v = (join([rows[n:] for rows, n in zip(side, old, strict=True)]) for side in (batch.k, batch.v))
    options = {**given, "cache_seqlens": batch.ints(old)}
    if "rotary_seqlens" in given:
        options["rotary_seqlens"] = batch.ints(given["rotary_seqlens"])
    if layout == "ragged":
        options |= {"cu_seqlens_q": batch.offsets(new), "cu_seqlens_k_new": batch.offsets(new)}
    if layout == "slots":
        options["cache_batch_idx"] = batch.ints([2, 1, 0])
    elif layout != "dense":
        options["page_table"] = batch.table
    make = {"dense": batch.caches, "slots": lambda n: batch.caches(n).flip(1)}.get(layout, batch.pages)
    caches, inputs = make(old), (q.clone(), k.clone())
    call = flash_attn_with_kvcache
    call = torch.compile(call, fullgraph=True) if layout == "compiled" else call
    # Inductor needs care with two written inputs that are slices of one tensor.
    out = call(q, caches[0], caches[1], k, v, None, *tables, **options)

    for b, first in enumerate(given.get("rotary_seqlens", old)):
        steps, interleaved = torch.arange(new[b], device=device), given.get("rotary_interleaved", True)
        batch.k[b][old[b] :] = rotated(batch.k[b][old[b] :], first + steps, tables, interleaved)
        batch.q[b] = rotated(batch.q[b], first + steps * bool(meant), tables, interleaved)
    batch.check(out, **meant)
    torch.testing.assert_close(caches, make(None), equal_nan=True)
    assert same_bits(q, inputs[0]) and same_bits(k, inputs[1])


@pytest.mark.parametrize("narrow", [False, True])
def test_rotary_with_an_e4m3_cache(device, narrow):
    batch, tables = Batch(device, [1, 1], [40, 9], E4M3), rotary_tables(device)
    dtype, old = E4M3 if narrow else torch.bfloat16, batch.ints([39, 8])
    q = torch.stack(batch.q).to(dtype)
    k, v = torch.randn(2, 2, 1, KV_HEADS, DEPTH, device=device).to(dtype)
    scales = {f"{name}_descale": torch.tensor(0.5, device=device) for name in "qkv"}
    caches = batch.caches([39, 8])
    out = flash_attn_with_kvcache(q, *caches, k, v, None, *tables, old, **scales)

    # What is e4m3 already is in the cache's units, and what is wider gets divided by its descale.
    unit = 0.5 if narrow else 1
    for b, length in enumerate(old.tolist()):
        key = rotated(k[b].float(), old[b, None], tables, True)
        stored = caches[:, b, length].float() / 2
        torch.testing.assert_close(stored, torch.cat([key, v[b].float()]) * unit, atol=0.002, rtol=0.07)
        batch.q[b] = rotated(q[b].bfloat16(), old[b, None], tables, True) * unit
        batch.k[b], batch.v[b] = caches[:, b, : length + 1].float() / 2
    batch.check(out)


def test_rotary_seqlens_alone_has_no_effect(device):
    batch = Batch(device, [1, 1], [9, 5])
    batch.check(append_one(batch, batch.caches([8, 4]), [8, 4], rotary_seqlens=batch.ints([3, 3])))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_one_descale_for_a_whole_tensor(device, shape):
    batch = Batch(device, [1, 3, 2], [1, 190, 17], E4M3)
    scales = {f"{name}_descale": torch.full(shape, 0.5, device=device) for name in "qkv"}
    call = vllm_call(batch, **scales)
    call["q"] = call["q"].to(E4M3)
    batch.q, batch.k, batch.v = (
        [x.to(E4M3).float() / 2 for x in side] for side in (batch.q, batch.k, batch.v)
    )
    batch.check(flash_attn_varlen_func(**call), causal=True)


@pytest.mark.parametrize("given", [{}, {"num_splits": 0}, {"num_splits": 1}, {"num_splits": 32}])
def test_only_an_explicit_single_split_asks_for_batch_invariance(monkeypatch, given):
    plain.replace(monkeypatch, "flash_attention", lambda batch_invariant=False, **_: batch_invariant)
    expected = given == {"num_splits": 1}
    assert flash_attn_func(ROWS, ROWS, ROWS, **given) == expected
    assert flash_attn_varlen_func(ROWS, ROWS, ROWS, ONE, ONE, 1, 1, **given) == expected
    assert flash_attn_with_kvcache(ROWS, ROWS, ROWS, **given) == expected


def test_with_one_split_a_sequence_does_not_depend_on_its_neighbour(gpu):
    q = torch.randn(3, 1, HEADS, DEPTH, device=gpu).bfloat16()
    caches = torch.randn(2, 3, 8192, KV_HEADS, DEPTH, device=gpu).bfloat16()
    results = []
    for first in (1, 700, 8192):
        lengths = torch.tensor([first, 5000, 3001], dtype=torch.int32, device=gpu)
        results.append(
            flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, num_splits=1, return_softmax_lse=True)
        )
    for out, lse in results[1:]:
        assert torch.equal(out[1:], results[0][0][1:]) and torch.equal(lse[1:], results[0][1][1:])
    close(results[0][0][1], attend(q[1], *caches[:, 1, :5000])[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_of_no_sequence_are_cleared_only_in_new_results(device, compiled):
    batch = Batch(device, [40, 30, 9], [50, 50, 50])
    call = flash_attn_varlen_func
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    q, k, v = map(torch.cat, (batch.q, batch.k, batch.v))
    # The bounds are too low, which only steers the choice of a kernel.
    arguments = q, k, v, batch.offsets([40, 30]), batch.offsets([50, 50]), 20, 20, batch.ints([33, 30])
    unused = [*range(33, 40), *range(70, 79)]
    with new_tensors_hold_nan():
        out, lse = call(*arguments, return_softmax_lse=True)
        own, own_lse = call(*arguments, return_softmax_lse=True, out=torch.ones_like(q))
    assert (out[unused] == 0).all() and (own[unused] == 1).all()
    assert lse[:, unused].isneginf().all() and own_lse[:, unused].isneginf().all()
    close(out[40:70], attend(batch.q[1], batch.k[1], batch.v[1])[0])


@pytest.mark.parametrize("chunk", [0, 48])
@pytest.mark.parametrize("queries", [1, 70])
def test_left_padding(device, queries, chunk):
    batch, pads = Batch(device, [queries] * 3, [70, 100, 90]), [0, 92, 13]
    lengths = batch.ints(batch.keys) + batch.ints(pads)
    q, caches = torch.stack(batch.q), batch.caches(pads=pads)
    out = flash_attn_with_kvcache(
        q, *caches, cache_seqlens=lengths, cache_leftpad=batch.ints(pads), causal=True, attention_chunk=chunk
    )
    batch.check(out, causal=True, chunk=chunk)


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
        ({"rotary_cos": ONE, "rotary_sin": ONE}, "given without k"),
        ({"sinks": ONE, "s_aux": ONE}, "both given"),
        ({"page_table": ONE, "cache_batch_idx": ONE}, r"page_table is \[1\]"),
        ({"k": ROWS, "v": ROWS, "cache_seqlens": 4}, "q is on cpu"),
        ({"cache_seqlens": ROOM + 1}, "the cache holds 0 to 192"),
        ({"k": ROWS, "v": ROWS}, "cache_seqlens is absent"),
        ({"k": ROWS, "v": ROWS, "cache_seqlens": ROOM}, "with 1 new keys"),
        ({"k": ROWS, "cache_seqlens": 4}, "v is absent"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(options, words):
    caches = torch.ones(2, 1, ROOM, KV_HEADS, DEPTH, dtype=torch.bfloat16)
    with pytest.raises(InvalidArgumentError, match=words):
        flash_attn_with_kvcache(ROWS, *caches, **options)
    assert (caches == 1).all()


class Exported(torch.Tensor):
    """Reaches the native module through TorchAdapter.export."""

    __dlpack_c_exchange_api__ = None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"v": ROWS.half()}, "v is fp16"),
        ({"k": ROWS[:, :, :1], "v": ROWS[:, :, :1]}, r"k_cache is .* \[1, any, 1, 64\]"),
        ({"k": ROWS.clone().requires_grad_()}, "k needs a gradient"),
        ({"rotary_cos": torch.ones(8, 16)}, "rotary_sin is absent"),
        ({"rotary_cos": torch.ones(8, 33), "rotary_sin": torch.ones(8, 33)}, r"rotary_cos is fp32 \[8, 33\]"),
    ],
)
def test_a_refused_append_leaves_the_cache_alone(monkeypatch, changes, words):
    monkeypatch.setattr(TorchAdapter, "export", pretend.claim_gpu(TorchAdapter.export))
    plain.replace(monkeypatch, "flash_attention", plain.flash_attention)
    caches = torch.ones(2, 1, ROOM, KV_HEADS, DEPTH, dtype=torch.bfloat16)
    tensors = {"q": ROWS, "k_cache": caches[0], "v_cache": caches[1], "k": ROWS, "v": ROWS, **changes}
    tensors["cache_seqlens"] = torch.tensor([4], dtype=torch.int32)
    with pytest.raises(InvalidArgumentError, match=words):
        flash_attn_with_kvcache(**{name: each.as_subclass(Exported) for name, each in tensors.items()})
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


@pytest.mark.smoke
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


def test_appending_never_waits_for_the_gpu(gpu):
    batch = Batch(gpu, [1, 1, 1], [192, 17, 100])
    q, caches, k, v, lengths, table = step_arguments(batch)
    options = {"cache_seqlens": lengths, "page_table": table, "cache_batch_idx": batch.ints([0, 1, 2])}
    offsets = batch.offsets([1, 1, 1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = flash_attn_with_kvcache(q, *caches, k[:, 0], v[:, 0], cu_seqlens_k_new=offsets, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    batch.check(out)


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
