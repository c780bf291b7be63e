"""flash_attn_with_kvcache with new keys: appending and rotary embeddings."""

import math

import plain
import pretend
import pytest
import torch
from flash_batch import DEPTH, E4M3, HEADS, KV_HEADS, ONE, PAGE, ROOM, ROWS, Batch, close
from plain import attend

from hotforge import InvalidArgumentError
from hotforge._libraries import TorchAdapter
from hotforge.compat.flash_attn import flash_attn_with_kvcache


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


def test_a_compiled_step(device):
    step = torch.compile(decode_step, fullgraph=True)
    batch = Batch(device, [1, 1, 1], [192, 17, 100])
    arguments = step_arguments(batch)
    batch.check(step(*arguments), causal=True)
    torch.testing.assert_close(arguments[1], batch.pages(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("strided", ["q", "k", "page_table", "cache_seqlens"])
def test_a_strided_argument_is_copied_and_the_keys_are_appended(device, strided):
    batch = Batch(device, [1, 1, 1], [192, 17, 100])
    q, caches, k, v, lengths, table = step_arguments(batch)
    call = {"q": q, "k": k, "v": v, "cache_seqlens": lengths, "page_table": table}
    call[strided] = torch.stack([call[strided]] * 2, -1)[..., 0]
    out = flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], causal=True, **call)
    batch.check(out, causal=True)
    assert same_bits(caches, batch.pages())
