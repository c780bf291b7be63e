"""Results through vLLM's layers and wrappers, with plain torch in place of the kernels."""

import math

import kernels
import pytest
import torch
import vllm_engine as engine
from isolation import own_process
from vllm_engine import Batch, attention, start, stock_calls

BATCHES = [
    Batch([(1, 37), (20, 70), (33, 33), (1, 1), (4, 16)]),
    Batch([(4, 50), (4, 17), (0, 0), (0, 0)], padding=8, max_keys=512),
]
SINKS = torch.linspace(-2, 4, engine.HEADS).bfloat16()


def causal(query, key):
    return key <= query


def expected(q, k, v, sees, softcap=None, sinks=None):
    """From one sequence's own rows: no pages, offsets or lengths."""
    group = q.shape[1] // k.shape[1]
    visible = sees(torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k)))
    heads = []
    for head in range(q.shape[1]):
        scores = q[:, head].double() @ k[:, head // group].double().T * engine.SCALE
        weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp() * visible
        total = weights.sum(1, keepdim=True) + (0 if sinks is None else math.exp(sinks[head]))
        heads.append(weights / total @ v[:, head // group].double())
    return torch.stack(heads, 1)


def check(worker, batch, sees, **options):
    for q, k, v, out in worker.attend("layer", batch):
        torch.testing.assert_close(out.double(), expected(q, k, v, sees, **options), atol=0.02, rtol=0.01)
    assert stock_calls == []


DECODERS = {
    "plain": (attention(), causal, {}),
    "one KV head": (attention(kv_heads=1), causal, {}),
    "window": (attention(per_layer_sliding_window=9), lambda i, j: (j <= i) & (j > i - 9), {}),
    "sinks": (attention(sinks=SINKS), causal, {"sinks": SINKS}),
    "soft cap": (attention(logits_soft_cap=2), causal, {"softcap": 2}),
}


@pytest.mark.parametrize("name", DECODERS)
@own_process
def test_a_decoder(name):
    kernels.use_plain_torch()
    layer, sees, options = DECODERS[name]
    worker = start({"layer": layer}, max_model_len=512, speculative_config=engine.drafts(3))
    for batch in BATCHES:
        check(worker, batch, sees, **options)


@own_process
def test_half_precision_on_larger_pages():
    kernels.use_plain_torch()
    check(
        start({"layer": attention()}, max_model_len=512, dtype="float16", block_size=32), BATCHES[0], causal
    )


@own_process
def test_chunks():
    kernels.use_plain_torch()
    worker = start({"layer": engine.chunked(64)}, {"attention_chunk_size": 64}, max_model_len=512)
    check(worker, BATCHES[0], lambda i, j: (j <= i) & (j // 64 == i // 64))


@pytest.mark.parametrize("window", [None, 5])
@own_process
def test_an_encoder(window):
    kernels.use_plain_torch()
    worker = start({"layer": engine.encoder(per_layer_sliding_window=window)}, max_model_len=512)
    check(worker, Batch([(20, 20), (1, 1), (7, 7)], padding=4), lambda i, j: (i - j).abs() < (window or 512))


@pytest.mark.skipif(not engine.OLD, reason="vLLM has dropped cascade attention")
@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
@own_process
def test_a_cascade(sinks):
    kernels.use_plain_torch()
    worker = start({"layer": attention(sinks=sinks)}, max_model_len=512, disable_cascade_attn=False)
    check(worker, Batch([(1, 33), (6, 70), (1, 48)], shared=32, padding=3), causal, sinks=sinks)


@own_process
def test_batch_invariance_reaches_the_cases_and_the_calls(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    cases, seen, stand_in = kernels.use_plain_torch(), set(), kernels.plain.flash_attention

    def watched(**arguments):
        seen.add(arguments.get("batch_invariant"))
        return stand_in(**arguments)

    monkeypatch.setattr(kernels.plain, "flash_attention", watched)
    check(start({"layer": attention()}, max_model_len=512), BATCHES[0], causal)
    assert seen == {case["batch_invariant"] for case in cases} == {True}


def index_inputs(tokens, keys, heads=32):
    q, k = (torch.randn(*shape, 128).to(torch.float8_e4m3fn) for shape in ((tokens, heads), (keys,)))
    weights, scales = torch.randn(tokens, heads), torch.rand(keys)
    scores = sum(weights[:, head, None] * (q[:, head].float() @ k.float().T).relu() for head in range(heads))
    return q, weights, k, scales, scores * scales


def start_indexer():
    kernels.use_plain_torch()
    return start({"indexer": engine.indexer}, {"index_n_heads": 32, "index_head_dim": 128})


@own_process
def test_the_indexer_on_prompts():
    start_indexer()
    q, weights, k, scales, scores = index_inputs(4, 50)
    starts, ends = torch.tensor([[0, 0, 20, 20], [19, 20, 49, 50]], dtype=torch.int32)
    logits = engine.index_prompts(q, k, scales, weights, starts, ends)
    for row, want, first, last in zip(logits, scores, starts, ends, strict=True):
        # 0.36 counts columns from the start of each range.
        got = row[first:last] if engine.OLD else row[: last - first]
        torch.testing.assert_close(got, want[first:last], atol=1e-3, rtol=1e-4)
    assert stock_calls == []


@pytest.mark.parametrize("step", [1, 2])
@own_process
def test_the_indexer_on_pages(step):
    start_indexer()
    q, weights, k, scales, scores = index_inputs(2 * step, 4 * 64)
    cache = torch.cat([each.view(torch.uint8).view(4, -1) for each in (k, scales)], 1).view(4, 64, 1, 132)
    table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)
    lengths = torch.tensor([[100], [30]], dtype=torch.int32) + torch.arange(step, dtype=torch.int32)
    logits = engine.index_pages(q.view(2, step, 32, 128), cache, weights, lengths, table, 128)
    for token, length in enumerate(lengths.flatten()):
        want = scores[token].view(4, 64)[table[token // step]].flatten()
        torch.testing.assert_close(logits[token, :length], want[:length], atol=1e-3, rtol=1e-4)
    assert stock_calls == []


@own_process
def test_an_indexer_call_that_was_not_prepared_goes_to_deep_gemm_with_one_warning():
    worker = start_indexer()
    before = len(worker.log())
    for tokens in (2, 3):
        q, weights, k, scales, _ = index_inputs(tokens, 50, heads=16)
        ends = torch.full([tokens], 50, dtype=torch.int32)
        engine.index_prompts(q, k, scales, weights, ends * 0, ends)
    assert stock_calls == ["index"] * 2
    (line,) = worker.log()[before:]
    assert line.startswith("WARNING hotforge leaves some calls")
