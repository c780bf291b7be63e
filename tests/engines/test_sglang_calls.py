"""Single calls, made in a started scheduler through the functions that SGLang's layers call."""

import functools
import random

import kernels
import sglang_engine as engine
import torch
from isolation import forked

# isort: split
import deep_gemm
from sglang.kernels.ops.attention.dsa.paged_mqa_logits import deepgemm_paged_mqa_logits_native
from sglang.srt.layers.attention.dsa import dsa_indexer, utils

import hotforge

E4M3 = torch.float8_e4m3fn
# Limits just past a power of two are where a call may fall into a bucket that was not prepared.
LIMITS = {"max_running_requests": 32, "chunked_prefill_size": 512, "context_length": 4097, "page_size": 64}


def start(probe, **options):
    return forked(functools.partial(engine.serve, probe=probe, requests=False, **options))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def attention_call(queries, keys, page=1, **changes):
    cache = torch.randn(8, page, 2, 64).bfloat16()
    call = {"q": torch.randn(sum(queries), 4, 64).bfloat16(), "k_cache": cache, "v_cache": cache}
    call |= {"page_table": torch.zeros(len(queries), -(-keys // page), dtype=torch.int32)}
    call |= {
        "cache_seqlens": ints([keys] * len(queries)),
        "cu_seqlens_q": ints([0, *queries]).cumsum(0).int(),
    }
    call |= {"max_seqlen_q": max(queries), "softmax_scale": 0.1, "causal": True, "window_size": (-1, -1)}
    return call | {"softcap": 0.0, "num_splits": 0, "ver": 3} | changes


def attend(scheduler, call):
    backend = () if engine.OLD else (scheduler.tp_worker.model_runner.attn_backend,)
    return engine.paged_function()(*backend, **call)


def test_any_other_attention_goes_to_sglang_with_one_warning():
    half = torch.zeros(8, 1, 2, 64, dtype=torch.float16)
    others = [
        ({"return_softmax_lse": True}, "returns its LSE"),
        ({"num_splits": 1}, "a number of splits"),
        ({"attention_chunk": 4}, "attention with attention_chunk"),
        ({"softmax_scale": None}, "attention without softmax_scale"),
        ({"softmax_scale": -1.0}, "a scale that is not positive"),
        ({"v_cache": half[..., :32].bfloat16()}, "and [8, 1, 2, 32]"),
        ({"window_size": (3, 0)}, "was not prepared"),
        ({"q": torch.zeros(3, 4, 64).half(), "k_cache": half, "v_cache": half}, "was not prepared"),
        (attention_call([1] * 40, 6), "a batch of 40 sequences"),
        # The stand-in refuses this one, as hotforge does.
        ({"cache_seqlens": ints([6, 0, 6])[::2]}, "a last stride"),
    ]

    def probe(scheduler):
        counts = []
        for changes in [{}, *(changes for changes, _ in others * 2)]:
            attend(scheduler, attention_call([1, 2], 6) | changes)
            counts.append(len(engine.stock_calls))
        return counts

    ours = start(probe)
    assert ours.probed == list(range(2 * len(others) + 1))
    assert [words for line, (_, words) in zip(ours.log[2:], others, strict=True) if words not in line] == []


def add_indexers(model, heads=(64,)):
    def stock(*arguments, **keywords):
        engine.stock_calls.append(keywords)

    deep_gemm.fp8_mqa_logits = deep_gemm.fp8_paged_mqa_logits = stock
    deep_gemm.get_num_sms = lambda: 132
    sizes = {
        "hidden_size": 64,
        "index_head_dim": 128,
        "rope_head_dim": 64,
        "index_topk": 2048,
        "q_lora_rank": 64,
    }
    sizes |= {"max_position_embeddings": 64, "rope_theta": 1e4, "layer_id": 0, "scale_fmt": None}
    model.indexers = torch.nn.ModuleList(dsa_indexer.Indexer(index_n_heads=each, **sizes) for each in heads)


def index_prompt(tokens, keys, **options):
    function = deep_gemm.fp8_mqa_logits if engine.OLD else utils.resolve_fp8_mqa_logits_fn()
    q, kv = torch.ones(tokens, 64, 128).to(E4M3), (torch.ones(keys, 128).to(E4M3), torch.ones(keys))
    ranges = ints([0] * tokens), ints([keys] * tokens)
    return function(q, kv, torch.ones(tokens, 64), *ranges, **{"clean_logits": False} | options)


def index_step(sequences, step, pages):
    function = deep_gemm.fp8_paged_mqa_logits if engine.OLD else utils.resolve_fp8_paged_mqa_logits_fn()
    rows, cache = sequences * step, torch.zeros(1, 64, 1, 132, dtype=torch.uint8)
    q, lengths = torch.ones(rows, 64, 128).to(E4M3), ints([[1] * step] * sequences)
    arguments = q, cache, torch.ones(rows, 64), lengths, torch.zeros(rows, pages, dtype=torch.int32), None
    return deepgemm_paged_mqa_logits_native(
        function, *arguments, pages * 64, q_offset=rows, B=sequences, next_n=step
    )


def test_the_indexers_usual_calls_are_taken_and_others_left():
    def probe(scheduler):
        assert (index_prompt(3, 5) == 64 * 128).all()
        assert (index_step(2, 2, 1)[:, 0] == 0).all()
        assert engine.stock_calls == []
        index_prompt(3, 5, clean_logits=True)
        index_prompt(500, 5)

    ours = start(probe, change=functools.partial(add_indexers, heads=(64, 64, 32, 8)), page_size=64)
    assert ours.log[1:4] == [
        "hotforge takes 2 layers: the indexer, 64 heads of depth 128",
        "hotforge leaves 1 layer: an indexer of 32 heads, unlike the model's first",
        "hotforge leaves 1 layer: an indexer of 8 heads of depth 128, not timed against DeepGEMM's",
    ]
    assert ours.stock_calls == 2
    assert "other arguments" in ours.log[5] and "500 tokens" in ours.log[6]


def test_nothing_is_compiled_or_loaded_after_start_up():
    """On the fake driver, with the real compiler."""

    def size(most):
        return most if random.random() < 0.2 else round(most ** random.random())

    def probe(scheduler):
        random.seed(0)
        before = hotforge.counters()
        for _ in range(100):
            count, sinks = size(32), random.choice([None, torch.zeros(4).bfloat16()])
            for queries in ([1] * count, [size(512)] + [1] * (count - 1), [size(512 // count)] * count):
                attend(scheduler, attention_call(queries, size(4160), page=64, sinks=sinks))
            index_prompt(size(512), size(20000))
            index_step(count, 1, size(65))
        return [(each.compiles, each.hits) for each in (before, hotforge.counters())]

    ours = start(probe, change=add_indexers, use=kernels.use_fake_driver, **LIMITS)
    assert ours.stock_calls == 0
    assert ours.probed[0] == ours.probed[1] != (0, 0)
