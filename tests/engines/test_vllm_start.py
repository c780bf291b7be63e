"""What the plugin takes, leaves and says as a worker starts."""

import importlib
import inspect
import subprocess
import sys

import kernels
import pytest
import torch
import vllm
import vllm_engine as engine
from isolation import own_process
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.platforms import PlatformEnum, current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import WorkerWrapperBase
from vllm_engine import Batch, attention, start, stock_calls

import hotforge

INDEX = {"index_n_heads": 64, "index_head_dim": 128}
BOTH = {"layer": attention(), "indexer": engine.indexer}
SIZES = f"8/2 heads of depth 64, pages of {engine.PAGE}"
TAKES_ATTENTION = f"INFO hotforge takes 1 layer: causal attention, {SIZES}"
TAKES_INDEXER = "INFO hotforge takes 1 layer: the indexer, 64 heads of depth 128"


def outcomes(worker):
    """The log's lines, but for its last."""
    *lines, last = worker.log()
    assert last.startswith("INFO hotforge loaded ")
    return sorted(lines)


def is_stock(worker):
    return type(worker.layers["layer"].impl) is flash_attn.FlashAttentionImpl


@pytest.mark.parametrize(("value", "loaded"), [("", False), ("all", True)])
def test_a_new_process_finds_the_entry_point_and_imports_no_back_end(value, loaded, monkeypatch):
    monkeypatch.setenv("HOTFORGE_ENABLE", value)
    script = f"""
import sys, vllm_platform, vllm.plugins
vllm.plugins.load_general_plugins()
assert "hotforge_plugin" in sys.modules
assert ("hotforge" in sys.modules) == {loaded}
assert "vllm.v1.attention.backends.flash_attn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@own_process
def test_unset_it_changes_nothing(monkeypatch):
    monkeypatch.delenv("HOTFORGE_ENABLE")
    before = WorkerWrapperBase.init_device
    worker = start(BOTH, INDEX)
    assert WorkerWrapperBase.init_device is before
    assert is_stock(worker)
    assert worker.log() == []


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0", "0.360.0", "0.36.1.dev5+g1234", "dev"])
@own_process
def test_on_an_unknown_release_it_says_so_and_stands_aside(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    log, before = engine.watch_log(), WorkerWrapperBase.init_device
    load_general_plugins()
    assert WorkerWrapperBase.init_device is before
    (line,) = log()
    assert line.startswith("WARNING hotforge stands aside") and f"this is {version}." in line


@own_process
def test_on_another_gpu_it_says_so_and_stands_aside(monkeypatch):
    assert current_platform.is_device_capability(90)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    worker = start(BOTH, INDEX)
    assert is_stock(worker)
    (line,) = worker.log()
    assert line.startswith("WARNING hotforge stands aside") and "SM80" in line


@own_process
def test_on_another_platform_it_says_so_and_stands_aside(monkeypatch):
    log, wrapper = engine.watch_log(), engine.make_worker(engine.make_config())
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.ROCM)
    wrapper.init_device()
    assert log() == ["WARNING hotforge stands aside: it needs an NVIDIA GPU"]
    assert not AttentionBackendEnum.FLASH_ATTN.is_overridden()


@own_process
def test_with_the_defaults_it_takes_each_kind_of_layer_and_says_so_once():
    cases = kernels.use_plain_torch()
    windows = {name: attention(per_layer_sliding_window=128) for name in ("a", "b")}
    worker = start(BOTH | windows, INDEX)
    prepared = list(cases)
    worker.run(Batch([(1, 9), (5, 5)]))
    assert outcomes(worker) == [
        TAKES_ATTENTION,
        TAKES_INDEXER,
        f"INFO hotforge takes 2 layers: causal-window128 attention, {SIZES}",
    ]
    assert stock_calls == []
    assert cases == prepared
    assert len({case["id"] for case in cases}) == len(cases)


@own_process
def test_a_layer_that_is_taken_needs_no_schedule_from_vllm():
    kernels.use_plain_torch()
    start({"layer": attention()}).run(Batch([(1, 9)]))
    assert stock_calls == []


@own_process
def test_the_pages_are_those_of_the_cache_that_serves():
    cases = kernels.use_plain_torch()
    worker = start({"layer": attention()}, page=32)
    assert outcomes(worker) == [TAKES_ATTENTION.replace(f"pages of {engine.PAGE}", "pages of 32")]
    assert cases[-1]["page"] == 32


@pytest.mark.parametrize(("part", "left"), [("attention", "indexer"), ("indexer", "attention")])
@own_process
def test_it_takes_only_the_parts_named(part, left, monkeypatch):
    monkeypatch.setenv("HOTFORGE_ENABLE", part)
    kernels.use_plain_torch()
    worker = start(BOTH, INDEX)
    taken = TAKES_ATTENTION if part == "attention" else TAKES_INDEXER
    assert outcomes(worker) == [f"INFO hotforge leaves 1 layer: HOTFORGE_ENABLE does not name {left}", taken]
    assert is_stock(worker) == (left == "attention")


def unrounded(name, config):
    """vLLM can round queries only to e4m3."""
    layer = attention()(name, config)
    layer.query_quant = None
    return layer


TRITON = {"attention_config": {"backend": "TRITON_ATTN"}}
LEFT = {
    "a decoder that is not causal": (attention(PrefillPrefixLMAttention), {}),
    "cross attention": (attention(attn_type="encoder_decoder"), {}),
    "ALiBi": (attention(alibi_slopes=[0.5] * engine.HEADS), {}),
    "heads of depth 264": (attention(depth=264), TRITON),
    "a cache of fp8_e5m2": (unrounded, {"kv_cache_dtype": "fp8_e5m2", **TRITON}),
    "chunks that look back": (attention(per_layer_sliding_window=8, chunk_lookback=1), TRITON),
    "cudagraph_mode=FULL": (attention(), {"compilation_config": {"cudagraph_mode": "FULL"}}),
    "a window that keeps the prompt": (attention(), {"model": {"rswa_window": 128}}),
}


@pytest.mark.parametrize("reason", LEFT)
@own_process
def test_a_layer_that_it_leaves_runs_vllms_kernel_and_loads_none(reason):
    cases = kernels.use_plain_torch()
    layer, arguments = LEFT[reason]
    worker = start({"layer": layer}, **arguments)
    (line,) = outcomes(worker)
    assert line.startswith(f"INFO hotforge leaves 1 layer: {reason}")
    worker.run(Batch([(1, 9)]))
    assert "attention" in stock_calls
    assert cases == []


@pytest.mark.skipif(engine.OLD, reason="vLLM has no such layers yet")
@own_process
def test_it_leaves_a_layer_whose_batches_vllm_cuts_into_documents():
    def make(name, config):
        layer = attention()(name, config)
        layer.doc_range_segments = True
        return layer

    worker = start({"layer": make})
    assert worker.builders["layer"].use_doc_segments
    assert outcomes(worker) == ["INFO hotforge leaves 1 layer: documents whose tokens see each other"]


@own_process
def test_it_names_the_layers_that_never_reach_it():
    kernels.use_plain_torch()
    layers = {"image": lambda name, config: MMEncoderAttention(8, 64), "indexer": engine.indexer}
    worker = start(layers, INDEX | {"index_n_heads": 16})
    assert outcomes(worker) == [
        "INFO hotforge leaves 1 layer: an indexer of 16 heads of depth 128, not timed against DeepGEMM's",
        "INFO hotforge leaves 1 layer: attention in an image or audio encoder",
    ]


@own_process
def test_under_batch_invariance_it_leaves_the_indexer(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    cases = kernels.use_plain_torch()
    left, taken = outcomes(start(BOTH, INDEX))
    assert left.startswith("INFO hotforge leaves 1 layer: an indexer under VLLM_BATCH_INVARIANT")
    assert taken == TAKES_ATTENTION
    assert {case["op"] for case in cases} == {"attention"}


@own_process
def test_without_deep_gemm_it_says_that_and_loads_nothing():
    cases = kernels.use_plain_torch()
    engine.deep_gemm.has_deep_gemm = lambda: False
    (line,) = outcomes(start({"indexer": engine.indexer}, INDEX))
    assert line.startswith("INFO hotforge leaves 1 layer: an indexer for which vLLM found no DeepGEMM")
    assert cases == []


class OtherImpl(flash_attn.FlashAttentionImpl):
    pass


class OtherBackend(flash_attn.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return OtherImpl


@own_process
def test_it_does_not_displace_another_plugin():
    register_backend(AttentionBackendEnum.FLASH_ATTN, f"{__name__}.OtherBackend")
    (line,) = outcomes(start({"layer": attention()}))
    assert line.startswith("INFO hotforge leaves 1 layer: vLLM chose OtherImpl")


@own_process
def test_batches_that_are_not_causal_go_to_vllm_with_one_warning():
    kernels.use_plain_torch()
    worker = start({"layer": attention()})
    before = len(worker.log())
    for _ in range(2):
        worker.run(Batch([(4, 9)], causal=False))
    assert stock_calls == ["attention"] * 2
    (line,) = worker.log()[before:]
    assert line.startswith("WARNING") and "not causal" in line


@pytest.mark.parametrize("rank", [0, 1])
@own_process
def test_a_kind_that_cannot_load_is_left_alone_and_every_rank_warns(rank):
    kernels.use_plain_torch()
    preload = hotforge.preload

    def refusing(workload, device):
        if any(case.get("softcap") for case in workload["cases"]):
            raise hotforge.CompileError("no good")
        return preload(workload, device)

    hotforge.preload = refusing
    worker = start({"layer": attention(), "capped": attention(logits_soft_cap=30)}, rank=rank)
    (warning,) = (line for line in worker.log() if line.startswith("WARNING"))
    assert warning.startswith("WARNING hotforge leaves 1 layer") and warning.endswith("no good")
    assert (TAKES_ATTENTION in worker.log()) == (rank == 0)
    worker.run(Batch([(1, 9)]))
    assert stock_calls == ["schedule", "attention"]


def test_the_real_worker_has_what_the_tests_own_does():
    for name in ("init_device", "get_model", "determine_available_memory", "compile_or_warm_up_model"):
        real, own = (inspect.signature(getattr(each, name)) for each in (gpu_worker.Worker, engine.Worker))
        assert list(real.parameters) == list(own.parameters)


# A helper must not hide a method of vLLM's by chance.
OVERRIDES = {
    "backends": {"forward", "build"},
    "latent_dense": {"forward_mqa", "_schedule_decode"},
    "latent_sparse": {"forward_mqa" if engine.OLD else "_forward_mqa_kernel"}
    | {"_fp8_flash_mla_kernel", "_bf16_flash_mla_kernel"},
    "latent_prompts": {"clone", "_flash_attn_varlen_diff_headdims"},
}


@pytest.mark.parametrize("module", OVERRIDES)
@own_process
def test_every_override_is_meant_and_takes_what_vllms_method_does(module):
    module, expected = importlib.import_module(f"hotforge.engines.vllm.{module}"), OVERRIDES[module]
    overrides = set()
    for _, own in inspect.getmembers(module, inspect.isclass):
        stock = own.__bases__[-1]
        if own.__module__ != module.__name__ or not stock.__module__.startswith("vllm."):
            continue
        added = {name for base in own.__mro__ if base not in stock.__mro__ for name in vars(base)}
        for name in {name for name in added if hasattr(stock, name) and not name.startswith("_abc_")}:
            if not name.startswith(("__", "get_")):
                overrides.add(name)
                ours, theirs = (inspect.signature(getattr(each, name)) for each in (own, stock))
                ours.bind(**dict.fromkeys(theirs.parameters))
    assert overrides == expected
