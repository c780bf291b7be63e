"""Attention beyond FlashAttention-3's usual layer: e4m3, deep heads, Triton's back end and images."""

import json
import random

import kernels
import pytest
import torch
import vllm_engine as engine
from isolation import forked, own_process
from test_vllm_deploy import EVEN, decoding, loaded, mixed
from test_vllm_start import outcomes
from test_vllm_values import BATCHES, causal, check, expected
from vllm_engine import Batch, attention, start, stock_calls

import hotforge

TRITON = {"attention_config": {"backend": "TRITON_ATTN"}}
IMAGES = {"model": {"is_mm_prefix_lm": True}, "max_model_len": 512}
WINDOW = 9
# An image that an earlier step ran, one that is longer than the window, and two that touch.
RANGES = {0: [(3, 20)], 1: [(10, 20), (52, 67)], 2: [(0, 4), (5, 12)], 3: []}


def back_end(worker):
    return type(worker.layers["layer"].impl).__name__


@pytest.mark.parametrize("arguments", [{}, TRITON], ids=["FlashAttention", "Triton"])
@own_process
def test_an_e4m3_cache_with_e4m3_queries_and_three_scales(arguments):
    cases = kernels.use_plain_torch()
    worker = start({"layer": attention()}, max_model_len=512, kv_cache_dtype="fp8", **arguments)
    layer = worker.layers["layer"]
    scales = [
        each.fill_(value)
        for each, value in ((layer._q_scale, 0.5), (layer._k_scale, 2), (layer._v_scale, 0.25))
    ]
    for batch in BATCHES:
        for *rows, out in worker.attend("layer", batch):
            rounded = [
                (x / scale).to(torch.float8_e4m3fn).double() * scale
                for x, scale in zip(rows, scales, strict=True)
            ]
            torch.testing.assert_close(out.double(), expected(*rounded, causal), atol=0.02, rtol=0.01)
    assert stock_calls == []
    assert {(case["q_dtype"], case["kv_dtype"]) for case in cases} == {("e4m3", "e4m3")}
    assert outcomes(worker)[0].endswith(", e4m3")


@pytest.mark.parametrize("arguments", [{}, TRITON], ids=["vLLM's choice", "Triton"])
@own_process
def test_heads_of_depth_512(arguments):
    kernels.use_plain_torch()
    worker = start({"layer": attention(heads=2, kv_heads=1, depth=512)}, max_model_len=512, **arguments)
    for batch in BATCHES:
        check(worker, batch, causal)


@own_process
def test_tritons_windows_sinks_and_soft_caps():
    kernels.use_plain_torch()
    sinks = torch.linspace(-2, 4, engine.HEADS).bfloat16()
    layer = attention(per_layer_sliding_window=WINDOW, sinks=sinks, logits_soft_cap=2)
    worker = start({"layer": layer}, max_model_len=512, **TRITON)
    assert back_end(worker) == "TritonImpl"
    check(worker, BATCHES[0], lambda i, j: (j <= i) & (j > i - WINDOW), sinks=sinks, softcap=2)
    worker.run(Batch([(4, 9)], causal=False))
    assert stock_calls == ["attention"]


def check_images(worker, rule, ranges=RANGES):
    """`rule` gets the positions, and whether they lie in one image."""
    batch = Batch(BATCHES[0].sequences, images=ranges)
    for sequence, (q, k, v, out) in enumerate(worker.attend("layer", batch)):

        def sees(i, j, sequence=sequence):
            own = ranges.get(sequence, ())
            together = sum((i >= a) & (i <= b) & (j >= a) & (j <= b) for a, b in [*own, (1, 0)])
            return rule(i, j, together > 0)

        torch.testing.assert_close(out.double(), expected(q, k, v, sees), atol=0.02, rtol=0.01)
    assert stock_calls == []


GEMMAS = {
    "full": ({}, lambda i, j, image: (j <= i) | image),
    "Gemma 3's window": (
        {"per_layer_sliding_window": WINDOW},
        lambda i, j, image: ((j <= i) & (j > i - WINDOW)) | image,
    ),
    "Gemma 4's window": (
        {"per_layer_sliding_window": WINDOW, "mm_prefix_clamp_sliding_window": True},
        lambda i, j, image: ((j <= i) | image) & (j > i - WINDOW),
    ),
}


@pytest.mark.parametrize("depth", [64, 256])
@pytest.mark.parametrize("name", GEMMAS)
@own_process
def test_the_tokens_of_an_image_see_each_other(name, depth):
    kernels.use_plain_torch()
    options, rule = GEMMAS[name]
    worker = start({"layer": attention(heads=2, depth=depth, **options)}, **IMAGES)
    assert back_end(worker) == ("CompositeAttentionImpl" if depth == 256 and not engine.OLD else "TritonImpl")
    (line,) = outcomes(worker)
    assert line.startswith("INFO hotforge takes 1 layer") and line.endswith(", images")
    check_images(worker, rule)
    check_images(worker, rule, ranges={0: [], 1: []})


@own_process
def test_gemma_4s_full_layers_stay_causal(monkeypatch):
    kernels.use_plain_torch()
    worker = start({"layer": attention(**{} if engine.OLD else {"use_mm_prefix": False})}, **IMAGES)
    build = worker.builders["layer"].build

    def build_and_clear(**arguments):
        """As the model does in 0.26, before its layers run."""
        metadata = build(**arguments)
        metadata.mm_prefix_range = metadata.mm_prefix_range_tensor = None
        return metadata

    if engine.OLD:
        monkeypatch.setattr(worker.builders["layer"], "build", build_and_clear)
    check_images(worker, lambda i, j, image: j <= i)


@own_process
def test_images_that_earlier_steps_ran_cost_no_mask(monkeypatch):
    kernels.use_plain_torch()
    worker, masks = start({"layer": attention()}, **IMAGES), []
    monkeypatch.setattr(kernels.plain, "flash_attention", lambda **call: masks.append("mask" in call))
    for last in (29, 30):
        worker.run(Batch([(1, 40), (10, 40)], images={0: [(3, 20)], 1: [(5, last)]}))
    assert masks == [False, True]


GEMMA_3 = {"model_type": "gemma3", "vision_config": {}}
GEMMA_4 = {"model_type": "gemma4_text", "use_bidirectional_attention": "vision", "global_head_dim": 256}
SIZES = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "sliding_window": 128}
SIZES |= {"layer_types": ["sliding_attention", "full_attention"]}
WINDOWED = {"depth": 256, "per_layer_sliding_window": 128}
# A layer, the engine's arguments, and a file of a model that has such layers.
DEPLOYED = {
    "e4m3": (attention(depth=256), {"kv_cache_dtype": "fp8"}, {"model_type": "qwen3", **SIZES}),
    "deep": (attention(depth=512), {}, {"model_type": "gemma4_text", **SIZES}),
    "Gemma 3": (attention(**WINDOWED), IMAGES, GEMMA_3 | {"text_config": SIZES}),
    "Gemma 4": (attention(**WINDOWED, mm_prefix_clamp_sliding_window=True), IMAGES, GEMMA_4 | SIZES),
}


def variants(cases):
    parsed = json.loads(hotforge.Workload.parse({"version": 1, "cases": cases}).text())["cases"]
    sizes = "id", "batch", "max_keys", "limits"
    return {json.dumps({key: case[key] for key in sorted(case) if key not in sizes}) for case in parsed}


def start_and_serve(name, record):
    kernels.use_fake_driver()
    layer, arguments, file = DEPLOYED[name]
    worker = start({"layer": layer}, **arguments | EVEN)
    log, at_start, recorded = worker.log(), loaded(), record.read_text()
    assert outcomes(worker)[0].startswith("INFO hotforge takes"), log
    random.seed(name)
    for _ in range(60):
        batch = mixed(worker.vllm_config)
        batch.images = {0: [(0, batch.sequences[0][1] - 1)]} if "model" in arguments else None
        worker.run(batch)
        worker.run(decoding(worker.vllm_config, 1))
    assert (worker.log(), stock_calls, loaded(), record.read_text()) == (log, [], at_start, recorded)
    options = {"engine": "vllm", "page": worker.page, "kv_dtype": arguments.get("kv_cache_dtype", "")}
    planned = json.loads(hotforge.Workload.parse(file, **options).text())["cases"]
    assert variants(json.loads(recorded)["cases"]) <= variants(planned)


@pytest.mark.parametrize("name", DEPLOYED)
def test_serving_loads_nothing_and_the_models_workload_has_every_kind(name, tmp_path):
    record = tmp_path / "record.json"
    forked(start_and_serve, name, record, HOTFORGE_RECORD=record)
