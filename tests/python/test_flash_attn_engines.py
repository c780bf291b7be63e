"""hotforge.compat.flash_attn, called as vLLM and SGLang call it."""

import math

import plain
import pytest
import torch
from flash_batch import DEPTH, E4M3, HEADS, KV_HEADS, ONE, PAGE, ROOM, ROWS, Batch, close
from plain import attend

from hotforge import InvalidArgumentError
from hotforge.compat import flash_attn
from hotforge.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)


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
        "dynamic_causal": None,
        "mask_mod": None,
        "aux_tensors": None,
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


def test_vllm_compiled(device):
    batch = Batch(device, [1, 1, 1], [192, 17, 100])
    call = vllm_call(batch, return_softmax_lse=True)
    _, lse = torch.compile(flash_attn_varlen_func, fullgraph=True)(**call)
    batch.check((call["out"], lse), causal=True)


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


def test_the_rest_of_vllms_keywords_at_their_defaults(device):
    batch = Batch(device, [1, 1, 1], [1, 190, 17])
    absent = (
        "cu_seqlens_k q_v output_scale cp_tot_seqused_k block_sparse_tensors aux_tensor_leading_dims "
        "gather_kv_indices gather_kv_valid_length window_size"
    )
    call = vllm_call(batch, **dict.fromkeys(absent.split()), dropout_p=0.0, cp_world_size=1, cp_rank=0)
    batch.check(flash_attn_varlen_func(**call, deterministic=False, return_attn_probs=False), causal=True)


@pytest.mark.parametrize("queries", [[4, 3, 4], [130, 40, 4]])
@pytest.mark.parametrize("window", [None, (30, 30)])
def test_a_causal_flag_for_each_sequence(device, queries, window):
    batch, flags = Batch(device, queries, [150, 190, 17]), [False, True, False]
    given = torch.tensor(flags, device=device)
    call = vllm_call(batch, dynamic_causal=given, causal=window is None, window_size=window)
    out = flash_attn_varlen_func(**call)
    for rows, flag, *operands in zip(out.split(queries), flags, batch.q, batch.k, batch.v, strict=True):
        close(rows, attend(*operands, causal=flag, window=window)[0])


@pytest.mark.parametrize("own_out", [False, True])
def test_an_output_scale_gives_e4m3_that_saturates(device, own_out):
    batch, scale = Batch(device, [1, 130, 4], [1, 190, 17]), torch.tensor(1 / 256, device=device)
    wide, wide_lse = flash_attn_varlen_func(**vllm_call(batch, return_softmax_lse=True))
    given = torch.zeros_like(wide).to(E4M3) if own_out else None
    out, lse = flash_attn_varlen_func(
        **vllm_call(batch, out=given, output_scale=scale, return_softmax_lse=True)
    )
    assert out.dtype == E4M3 and (out is given) == own_out and torch.equal(lse, wide_lse)
    assert wide.abs().max() > 2
    torch.testing.assert_close(out.float() * scale, wide.float().clamp(-1.75, 1.75), atol=1e-4, rtol=0.07)


# What SGLang's wrappers take beyond FlashAttention-3's arguments, at their defaults.
ABSENT = "sinks out score_mod mask_mod aux_tensors sfq sfk sfv rel_bias rel_bias_prep_cache"
SGLANG = {**dict.fromkeys(ABSENT.split()), "only_qv": False, "ver": 3}


@pytest.mark.parametrize("ragged", [False, True])
def test_sglangs_varlen_wrapper(device, ragged):
    batch = Batch(device, [40, 40], [50, 50])
    operands = map(torch.cat if ragged else torch.stack, (batch.q, batch.k, batch.v))
    offsets = [batch.offsets(each) if ragged else None for each in (batch.queries, batch.keys)]
    out = flash_attn_varlen_func(
        *operands, *offsets, 40, 50, page_table=None, causal=True, num_splits=1, **SGLANG
    )
    batch.check(out, causal=True)


def test_sglangs_cache_wrapper(device):
    batch = Batch(device, [1, 1, 1], [1, 190, 17])
    options = {"cache_seqlens": batch.ints(batch.keys), "page_table": batch.table, "causal": True}
    options |= {"attention_chunk": None, "max_seqlen_k": 190, "rel_bias_presheared": False}
    batch.check(
        flash_attn_with_kvcache(torch.stack(batch.q), *batch.pages(), **options, **SGLANG), causal=True
    )


def test_flash_attention_4s_spellings(device):
    batch, sinks = Batch(device, [1, 1, 1], [1, 190, 17]), torch.randn(HEADS, device=device).bfloat16()
    call = vllm_call(
        batch, window_size=(None, None), learnable_sink=sinks, return_lse=True, aux_tensors=[ONE]
    )
    out, lse = flash_attn_varlen_func(**call)
    batch.check((out, lse), causal=True, sinks=sinks)


CALLS = {
    "dense": lambda **options: flash_attn_func(ROWS, ROWS, ROWS, **options),
    "varlen": lambda **options: flash_attn_varlen_func(ROWS, ROWS, ROWS, None, **options),
    "cache": lambda **options: flash_attn_with_kvcache(ROWS, ROWS, ROWS, **options),
}
TENSORS = "block_sparse_tensors rel_bias sfq sfk sfv gather_kv_indices gather_kv_valid_length"


@pytest.mark.parametrize(
    ("calls", "name", "value", "shown"),
    [
        *[("dense varlen cache", name, ONE, "a tensor") for name in TENSORS.split()],
        *[("dense varlen cache", name, close, "a function") for name in ("mask_mod", "score_mod")],
        ("dense varlen", "dropout_p", 0.1, "0.1"),
        ("varlen cache", "only_qv", True, "True"),
        ("varlen", "q_v", ONE, "a tensor"),
        ("dense varlen cache", "qv", ONE, "a tensor"),
        ("varlen", "cp_world_size", 2, "2"),
        ("varlen", "dynamic_causal", torch.ones(1, 1), r"\[1, 1\]"),
        ("varlen", "output_scale", torch.ones(2), r"\[2\]"),
    ],
)
def test_what_would_change_the_result_is_refused(stand_in, calls, name, value, shown):
    for call in calls.split():
        with pytest.raises(InvalidArgumentError, match=f"^{name} is {shown}"):
            CALLS[call](**{name: value})


def test_an_output_scale_needs_an_e4m3_out(stand_in):
    out = torch.ones_like(ROWS)
    with pytest.raises(InvalidArgumentError, match=r"^out is torch.bfloat16 .* with output_scale"):
        CALLS["varlen"](output_scale=ONE, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("call", CALLS)
def test_an_unknown_keyword_is_refused_even_as_none(call):
    with pytest.raises(TypeError, match=r"^casual is an unexpected"):
        CALLS[call](casual=None)


@pytest.mark.parametrize(
    "names",
    [
        "num_heads_q num_heads_kv cache_seqlens",
        "num_heads num_heads_k cache_seqlens",
        "nheads nheads_kv seqused_k",
    ],
)
def test_scheduler_metadata_is_empty_under_each_engines_names(names):
    given = dict(zip(names.split(), (HEADS, KV_HEADS, torch.ones(3, device="meta")), strict=True))
    metadata = get_scheduler_metadata(max_seqlen_q=1, max_seqlen_k=ROOM, headdim=DEPTH, **given)
    assert (metadata.shape, metadata.dtype, metadata.device.type) == ((0,), torch.int32, "meta")


def test_what_engines_ask_as_they_start():
    assert flash_attn.FA2_AVAILABLE and flash_attn.FA3_AVAILABLE and flash_attn._is_fa3_supported()
    assert [flash_attn.is_fa_version_supported(version) for version in (2, 3, 4)] == [True, True, False]
    assert "mask_mod" in flash_attn.fa_version_unsupported_reason(4)
    with pytest.raises(InvalidArgumentError, match=r"^fa_version is 5"):
        flash_attn.is_fa_version_supported(5)
    assert (
        flash_attn.compile_flash_attn_varlen_func_from_specs(q_shape=(9, HEADS, DEPTH), fa_version=4) is None
    )
