"""hotforge.compat.flash_attn, called as FlashAttention's users call it."""

import inspect

import pytest
import torch
from flash_batch import ROOM, ROWS, Batch, close
from plain import attend, new_tensors_hold_nan

from hotforge.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)


def test_positions_are_flash_attention_3s():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)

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
