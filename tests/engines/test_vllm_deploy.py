"""Start-up and then serving, on the fake driver and with the real compiler."""

import json
import random

import kernels
import pytest
import torch
import vllm_engine as engine
from isolation import forked
from vllm.v1.attention.backends.mla.indexer import get_max_prefill_buffer_size
from vllm_engine import Batch, attention, start, stock_calls

import hotforge

STEPS = 150
SINKS = torch.zeros(engine.HEADS, dtype=torch.bfloat16)
INDEX = {"index_n_heads": 64, "index_head_dim": 128}
# Limits just past a power of two, and at one, are where a call may fall into a bucket that was not prepared.
ODD = {"max_num_seqs": 33, "max_num_batched_tokens": 1025, "max_model_len": 4097}
EVEN = {"max_num_seqs": 32, "max_num_batched_tokens": 1024, "max_model_len": 4096}

# The layers, and the engine's arguments.
ENGINES = {
    "defaults": ({"layer": attention(), "indexer": engine.indexer}, {"model": INDEX}),
    "drafts": (
        {"layer": attention(), "indexer": engine.indexer},
        {"model": INDEX, "speculative_config": engine.drafts(3), **EVEN},
    ),
    "window and sinks": ({"layer": attention(per_layer_sliding_window=128, sinks=SINKS)}, ODD),
    "chunks": ({"layer": engine.chunked(64)}, {"model": {"attention_chunk_size": 64}, **EVEN}),
    "encoder": ({"layer": engine.encoder()}, ODD),
    "cascade": ({"layer": attention()}, {"disable_cascade_attn": False, **EVEN}),
    "cascade and sinks": ({"layer": attention(sinks=SINKS)}, {"disable_cascade_attn": False, **EVEN}),
    "invariant": ({"layer": attention()}, ODD),
}


def size(most):
    """Of any magnitude from 1, and often the most."""
    return most if random.random() < 0.2 else round(most ** random.random())


def decoding(config, step):
    """As a graph is captured: padded to one of vLLM's sizes, and bounded by the whole context."""
    scheduler, context = config.scheduler_config, config.model_config.max_model_len
    count = size(min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens // step))
    sizes = config.compilation_config.cudagraph_capture_sizes
    rows = min((each for each in sizes if each >= count * step), default=count * step)
    sequences = [(step, step - 1 + size(context - step + 1)) for _ in range(count)]
    # A drafter's bound may pass the context.
    return Batch(
        sequences + [(0, 0)] * (rows // step - count), rows - count * step, max_keys=context + step - 1
    )


def mixed(config, shared=0, cached=True):
    scheduler, context = config.scheduler_config, size(config.model_config.max_model_len - shared)
    tokens, count, sequences = size(scheduler.max_num_batched_tokens), size(scheduler.max_num_seqs), []
    longest = size(context)
    while tokens and len(sequences) < count:
        queries = min(size(longest), tokens)
        sequences.append((queries, shared + max(queries, size(context) if cached else 0)))
        tokens -= queries
    return Batch(sequences, padding=random.randint(0, min(tokens, 7)), shared=shared)


def call_indexer(config, step):
    """Only the shapes matter, and the scores stay within vLLM's bound of 512 MiB."""

    def queries(*shape):
        return torch.empty(*shape, 64, 128, dtype=torch.float8_e4m3fn)

    context, keys = config.model_config.max_model_len, size(get_max_prefill_buffer_size(config))
    tokens = size(min(config.scheduler_config.max_num_batched_tokens, (128 << 20) // keys))
    # vLLM cuts a prompt's rows anywhere.
    starts, ends = torch.zeros(2, tokens + 1, dtype=torch.int32)[:, 1:]
    k = torch.empty(keys, 128, dtype=torch.float8_e4m3fn)
    ends += size(min(keys, context))
    engine.index_prompts(queries(tokens), k, torch.empty(keys), torch.empty(tokens, 64), starts, ends)

    count = len(decoding(config, step).sequences)
    shape = random.choice([(count, step), (count * step, 1), (count, 1)])
    # A table's width is rounded up to 128 keys.
    table = torch.zeros(shape[0], -(-context // 128) * 2, dtype=torch.int32)
    cache, lengths = torch.empty(9, 64, 1, 132, dtype=torch.uint8), torch.ones(shape, dtype=torch.int32)
    engine.index_pages(queries(*shape), cache, torch.empty(lengths.numel(), 64), lengths, table, context)


def serve(worker, name):
    random.seed(name)
    config = worker.vllm_config
    step = 1 + (config.speculative_config.num_speculative_tokens if config.speculative_config else 0)
    for _ in range(STEPS):
        worker.run(mixed(config, cached=name != "encoder"))
        if name not in ("encoder", "chunks"):
            worker.run(decoding(config, random.choice([1, step])))
        if name.startswith("cascade"):
            worker.run(mixed(config, shared=16 * size(config.model_config.max_model_len // 16 - 1)))
        if "indexer" in worker.model:
            call_indexer(config, step)


def loaded():
    return hotforge.counters().compiles + hotforge.counters().hits


def start_and_serve(name, record):
    """Gives the cases that were preloaded."""
    kernels.use_fake_driver()
    cases, preload = [], hotforge.preload

    def watched(workload, device):
        cases.extend(workload["cases"])
        return preload(workload, device=device)

    hotforge.preload = watched
    layers, arguments = ENGINES[name]
    worker = start(layers, **arguments)
    log, kernels_at_start, recorded = worker.log(), loaded(), record.read_text()
    assert [line.split()[:3] for line in log[:-1]] == [["INFO", "hotforge", "takes"]] * len(layers), log

    serve(worker, name)
    # A call that outgrew the workspace would be refused, and so logged and passed to vLLM.
    assert (worker.log(), stock_calls) == (log, [])
    assert loaded() == kernels_at_start
    assert record.read_text() == recorded
    return cases


def without_ids(cases):
    """In the library's own spelling, and in no order."""
    cases = json.loads(hotforge.Workload.parse({"version": 1, "cases": cases}).text())["cases"]
    return {json.dumps(case | {"id": ""}, sort_keys=True) for case in cases}


def export(record, shipped):
    kernels.use_fake_driver()
    hotforge.export_cache(shipped, workload=record)


def frozen(tmp_path, **environment):
    return {
        "HOTFORGE_MODE": "frozen",
        "HOTFORGE_CACHE": "",
        "HOTFORGE_NVRTC": tmp_path / "none",
    } | environment


@pytest.mark.parametrize("name", ENGINES)
def test_serving_loads_nothing_and_the_record_is_enough_for_a_frozen_restart(name, tmp_path, monkeypatch):
    if name.startswith("cascade") and not engine.OLD:
        pytest.skip("vLLM has dropped cascade attention")
    record, shipped = tmp_path / "record.json", tmp_path / "shipped.db"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(name == "invariant")))
    cases = forked(start_and_serve, name, record, HOTFORGE_RECORD=record)
    recorded = record.read_text()
    assert forked(without_ids, json.loads(recorded)["cases"]) == forked(without_ids, cases)

    forked(export, record, shipped)
    forked(
        start_and_serve, name, record, **frozen(tmp_path, HOTFORGE_SHIPPED=shipped, HOTFORGE_RECORD=record)
    )
    assert record.read_text() == recorded


def test_a_frozen_miss_leaves_the_layers_to_vllm_with_a_warning_and_is_recorded(tmp_path):
    def restart():
        kernels.use_fake_driver()
        layers, arguments = ENGINES["defaults"]
        worker = start(layers, **arguments)
        worker.run(Batch([(1, 9)]))
        call_indexer(worker.vllm_config, 1)
        assert stock_calls == ["schedule", "attention", "index", "paged index"]
        return worker.log()

    record = tmp_path / "record.json"
    *warnings, last = forked(restart, **frozen(tmp_path, HOTFORGE_RECORD=record))
    assert [line.startswith("WARNING hotforge leaves 1 layer") for line in warnings] == [True, True]
    assert all("frozen" in line for line in warnings)
    assert last.startswith("INFO hotforge loaded 0 kernels")
    limited = [case["op"] for case in json.loads(record.read_text())["cases"] if "limits" in case]
    assert sorted(limited) == ["attention", "fp8_index", "fp8_index"]
