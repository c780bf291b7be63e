"""Latent attention through vLLM's layers, against attention on the keys and values projected out."""

import json
import random

import kernels
import pytest
import torch
import vllm_engine as engine
import vllm_latent as latent
from isolation import forked, own_process
from test_vllm_deploy import EVEN, ODD, decoding, export, frozen, loaded, mixed
from test_vllm_kinds import variants
from test_vllm_start import outcomes
from vllm.v1.attention.backends.mla import flashattn_mla
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm_engine import Batch, stock_calls
from vllm_latent import TOP_K, start

import hotforge

# The layer's arguments, and the module and class of vLLM's implementation.
BACKENDS = {
    "dense": ({}, "FlashAttnMLAImpl"),
    "dense FlashMLA": ({"backend": "FLASHMLA"}, "FlashMLAImpl"),
    "sparse": ({"sparse": True}, "FlashAttnMLASparseImpl"),
    "sparse FlashMLA": ({"sparse": True, "backend": "FLASHMLA_SPARSE"}, "FlashMLASparseImpl"),
    "656 bytes": ({"sparse": True, "kv_cache_dtype": "fp8"}, "FlashMLASparseImpl"),
    "656 bytes, 32 heads": ({"sparse": True, "kv_cache_dtype": "fp8", "heads": 32}, "FlashMLASparseImpl"),
}
DECODES = Batch([(1, 37), (1, 400), (1, 1)])
PADDED = Batch([(2, 300), (2, 17), (0, 0), (0, 0)], padding=4, max_keys=2048)
# vLLM absorbs the projections for short prompts, and for those of a sparse layer with over TOP_K keys.
SHORT_PROMPTS = Batch([(1, 70), (3, 3), (20, 290)])
DENSE_PROMPTS = Batch([(1, 70), (520, 900), (513, 513)])
SPARSE_PROMPTS = Batch([(1, 300), (260, 270)])
TAKES_PROMPTS = "INFO hotforge takes 1 layer: latent attention's prompts, 2 heads of depths 192 and 128"


def batches(worker):
    return DECODES, PADDED, SHORT_PROMPTS, SPARSE_PROMPTS if worker.sparse else DENSE_PROMPTS


def check(worker, batch):
    out, answer = worker.attend("layer", batch)
    scaled = worker.layers["layer"].kv_cache_dtype == "fp8_ds_mla"
    torch.testing.assert_close(out, answer, atol=0.2 if scaled else 0.04, rtol=0)


def watch(monkeypatch, name):
    """The list to which the arguments of that operation's calls are added."""
    calls, stand_in = [], kernels.plain.NATIVE[name].call

    def watched(values):
        calls.append(dict(zip(kernels.plain.DEFAULTS[name], values, strict=True)))
        return stand_in(values)

    monkeypatch.setattr(kernels.plain.NATIVE[name], "call", watched)
    return calls


@pytest.mark.parametrize("name", BACKENDS)
@own_process
def test_each_back_end_gives_the_answer_with_no_launch_of_vllms_and_no_more_heads(name, monkeypatch):
    kernels.use_plain_torch()
    arguments, stock = BACKENDS[name]
    worker, calls = start(**arguments), watch(monkeypatch, "latent_attention")
    assert type(worker.layers["layer"].impl).__bases__[-1].__name__ == stock
    log = worker.log()
    for batch in batches(worker):
        check(worker, batch)
    assert (stock_calls, worker.log()) == ([], log)
    assert {call["q"].shape[-2] for call in calls} == {worker.heads}
    assert all(line.startswith("INFO hotforge takes") for line in outcomes(worker))


@pytest.mark.parametrize("name", BACKENDS)
@own_process
def test_a_refused_call_goes_to_vllm_with_one_warning(name, monkeypatch):
    def refuse(**arguments):
        raise hotforge.InvalidArgumentError("no good")

    kernels.use_plain_torch()
    worker = start(**BACKENDS[name][0])
    before = len(worker.log())
    for operation in ("latent_attention", "flash_attention"):
        kernels.plain.replace(monkeypatch, operation, refuse)
    for batch in (PADDED, batches(worker)[-1]):
        check(worker, batch)
    assert set(stock_calls) - {"prompt"} == {"latent"}
    assert worker.log()[before:] == ["WARNING hotforge leaves some calls to the engine: no good"]


@own_process
def test_prompts_with_several_chunks_of_earlier_keys(monkeypatch):
    kernels.use_plain_torch()
    worker, calls = start(backend="FLASHMLA", max_model_len=512), watch(monkeypatch, "flash_attention")
    worker.builders["layer"].chunked_prefill_workspace_size = 256
    check(worker, Batch([(130, 500), (129, 200), (140, 140)]))
    kinds = [(call["causal"], call["return_lse"]) for call in calls]
    assert kinds[0] == (True, True) and kinds[1:] == [(False, True)] * (len(kinds) - 1) and len(kinds) > 2
    assert stock_calls == []


@own_process
def test_a_sparse_layers_prompt_that_sees_all_its_keys_is_ordinary_attention(monkeypatch):
    kernels.use_plain_torch()
    worker, calls = start(16, sparse=True), watch(monkeypatch, "flash_attention")
    check(worker, Batch([(1, 300), (150, TOP_K)]))
    assert [call["causal"] for call in calls] == [True, False]
    assert stock_calls == []


@own_process
def test_it_says_what_it_takes():
    cases = kernels.use_plain_torch()
    assert outcomes(start(sparse=True, kv_cache_dtype="fp8")) == [
        TAKES_PROMPTS,
        f"INFO hotforge takes 1 layer: latent attention, 2 heads of depth 576, the top {TOP_K} keys, "
        "rows of 656 bytes",
    ]
    assert len({case["id"] for case in cases}) == len(cases)


@own_process
def test_it_leaves_e4m3_queries_and_takes_their_prompts():
    cases = kernels.use_plain_torch()
    left, taken = outcomes(start(kv_cache_dtype="fp8"))
    assert left.startswith("INFO hotforge leaves 1 layer: latent attention with e4m3 queries")
    assert taken == TAKES_PROMPTS
    assert {case["op"] for case in cases} == {"attention"}


@pytest.mark.parametrize("kind", ["decode", "prefill"])
@own_process
def test_it_leaves_context_parallelism(kind, monkeypatch):
    cases, load = kernels.use_plain_torch(), latent.Worker.load_model

    def load_and_widen(worker, names):
        load(worker, names)
        setattr(worker.parallel_config, f"{kind}_context_parallel_size", 2)

    monkeypatch.setattr(latent.Worker, "load_model", load_and_widen)
    assert outcomes(start()) == [
        f"INFO hotforge leaves 1 layer: latent attention{part} with context parallelism"
        for part in ("", "'s prompts")
    ]
    assert cases == []


@own_process
def test_unnamed_it_leaves_the_layers_with_their_schedule(monkeypatch):
    monkeypatch.setenv("HOTFORGE_ENABLE", "attention")
    worker = start()
    assert outcomes(worker) == ["INFO hotforge leaves 1 layer: HOTFORGE_ENABLE does not name latent"]
    check(worker, DENSE_PROMPTS)
    assert stock_calls == ["schedule", "prompt", "prompt", "latent"]


class OtherBackend(flashattn_mla.FlashAttnMLABackend):
    pass


@own_process
def test_it_does_not_displace_another_plugin():
    kernels.use_plain_torch()
    register_backend(AttentionBackendEnum.FLASH_ATTN_MLA, f"{__name__}.OtherBackend")
    assert outcomes(start()) == [
        "INFO hotforge leaves 1 layer: latent attention, for which vLLM chose FlashAttnMLAImpl",
        TAKES_PROMPTS,
    ]


@pytest.mark.skipif(engine.OLD, reason="vLLM does not shard prompts by token yet")
@own_process
def test_a_rank_that_takes_all_heads_for_a_share_of_the_tokens_is_prepared(monkeypatch):
    cases, load = kernels.use_plain_torch(), latent.Worker.load_model

    def load_and_shard(worker, names):
        load(worker, names)
        worker.layers["layer"].impl.use_shardq, worker.parallel_config.tensor_parallel_size = True, 4

    monkeypatch.setattr(latent.Worker, "load_model", load_and_shard)
    layer = start(sparse=True).layers["layer"]
    assert {case["heads"] for case in cases if case["op"] == "latent_attention"} == {2, 8}
    q, rows = torch.randn(3, 8, 576).bfloat16(), torch.zeros(3, TOP_K, dtype=torch.int32)
    out, _ = layer.impl._forward_mqa_kernel(q, layer.kv_cache, rows, rows[:, 0], block_size=64)
    assert (out.shape, stock_calls) == ((3, 8, 512), [])


@pytest.mark.parametrize("name", ["dense", "sparse", "656 bytes, 32 heads"])
@own_process
def test_the_benchmarks_shadow_sees_agreement_and_a_wrong_kernel(name, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from bench.engine import shadow

    kernels.use_plain_torch()
    shadow.install()
    worker = start(**BACKENDS[name][0])
    for batch in (PADDED, batches(worker)[-1]):
        check(worker, batch)
    tallies = shadow.take()
    assert tallies.keys() == {"latent", *["latent/prompt", "latent/lse"] * (not worker.sparse)}
    assert tallies["latent"][0] == 2 and all(error < 2**-6 for _, error in tallies.values())

    def wrong(scale, **arguments):
        return kernels.plain.latent_attention(scale=scale * 1.5, **arguments)

    kernels.plain.replace(monkeypatch, "latent_attention", wrong)
    worker.attend("layer", DECODES)
    assert shadow.take()["latent"][1] > 2**-4


DEPLOYED = {
    "dense": ODD,
    "dense FlashMLA": EVEN | {"speculative_config": engine.drafts(3)},
    "sparse": ODD | {"speculative_config": engine.drafts(1)},
    "656 bytes, 32 heads": ODD,
}


def start_and_serve(name, record):
    kernels.use_fake_driver()
    latent.mode.values = False
    worker = start(**{"heads": 16} | BACKENDS[name][0] | DEPLOYED[name])
    log, at_start, recorded, config = worker.log(), loaded(), record.read_text(), worker.vllm_config
    assert all(line.startswith("INFO hotforge takes") for line in outcomes(worker)), log
    # Absorbing the projections is a product that only takes time here.
    torch.bmm = lambda a, b, out: out
    random.seed(name)
    step = 1 + (config.speculative_config.num_speculative_tokens if config.speculative_config else 0)
    for _ in range(60):
        batch = mixed(config)
        # As vLLM orders a batch: decoding, prompts that continue, and new prompts.
        worker.run(Batch(sorted(batch.sequences, key=lambda each: (min(each[0], 128), each[0] == each[1]))))
        batch = decoding(config, step)
        if batch.padding % step == 0:
            worker.run(batch)
    assert (worker.log(), stock_calls) == (log, [])
    assert (loaded(), record.read_text()) == (at_start, recorded)
    if not worker.layers["layer"].impl.batch_invariant:
        file = config.model_config.hf_config.to_dict()
        options = {"engine": "vllm", "kv_dtype": BACKENDS[name][0].get("kv_cache_dtype", ""), "page": 64}
        planned = json.loads(hotforge.Workload.parse(file, **options).text())["cases"]
        assert variants(json.loads(recorded)["cases"]) <= variants(planned)


@pytest.mark.parametrize("name", DEPLOYED)
def test_serving_loads_nothing_and_the_record_is_enough_for_a_frozen_restart(name, tmp_path):
    record, shipped = tmp_path / "record.json", tmp_path / "shipped.db"
    forked(start_and_serve, name, record, HOTFORGE_RECORD=record)
    forked(export, record, shipped)
    forked(
        start_and_serve, name, record, **frozen(tmp_path, HOTFORGE_SHIPPED=shipped, HOTFORGE_RECORD=record)
    )


def test_batch_invariance_reaches_the_kernels(tmp_path):
    record = tmp_path / "record.json"
    forked(start_and_serve, "dense", record, HOTFORGE_RECORD=record, VLLM_BATCH_INVARIANT=1)
    assert record.read_text().count('"batch_invariant":true') == record.read_text().count('"op"')
