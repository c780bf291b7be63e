"""Whole engines, with plain torch for every kernel. The same stand-in serves for FlashAttention-3."""

import functools

import pytest
import sglang_engine as engine
import torch
from isolation import forked

CHAIN = {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 2}
CHAIN |= {"speculative_eagle_topk": 1, "speculative_num_draft_tokens": 3}
PLAIN = "causal attention, 4/2 heads of depth 64, pages of 1"


def serve(enable="all", **options):
    return forked(functools.partial(engine.serve, **options), HOTFORGE_ENABLE=enable)


def window_sinks_and_cap(model):
    first, second = engine.layers_of(model)
    first.sliding_window_size, second.logit_cap = 7, 2.0
    sinks = torch.tensor([0, 1, 2, 3], dtype=torch.bfloat16)
    first.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"sinks": sinks}), with_kwargs=True
    )


def cache_scales(model):
    layer, _ = engine.layers_of(model)
    layer.k_scale, layer.v_scale = torch.tensor(0.25), torch.tensor(4.0)


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({}, [f"2 layers: {PLAIN}"]),
        (CHAIN, [f"4 layers: {PLAIN}"]),
        (
            {"change": window_sinks_and_cap, "page_size": 16, "enable_mixed_chunk": True},
            [f"1 layer: {PLAIN.replace('causal', 'causal-window8')}6", f"1 layer: {PLAIN}6"],
        ),
        ({"change": cache_scales, "kv_cache_dtype": "fp8_e4m3"}, [f"2 layers: {PLAIN}, e4m3"]),
    ],
    ids=["defaults", "drafts", "windows", "e4m3"],
)
def test_it_takes_every_call_and_the_text_is_stocks(options, taken):
    stock, ours = serve("", **options), serve(**options)
    assert (stock.log, ours.stock_calls) == ([], 0)
    assert ours.log[:-1] == [f"hotforge takes {each}" for each in taken]
    assert stock.stock_calls > 0 and ours.cached > 0
    assert ours.tokens == stock.tokens


def not_causal(model):
    for layer in engine.layers_of(model):
        layer.attn_type = type(layer.attn_type).DECODER_BIDIRECTIONAL


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"enable": "indexer"}, "leaves 2 layers: HOTFORGE_ENABLE does not name attention"),
        ({"dtype": "float16", "kv_cache_dtype": "bfloat16"}, "leaves 2 layers: a cache of bf"),
        ({"attention_backend": "torch_native"}, "leaves 2 layers: SGLang chose torch_native, not fa3"),
        ({"change": not_causal}, "leaves 2 layers: attention that is not causal"),
        ({"enable_deterministic_inference": True}, "stands aside: deterministic inference"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_it_says_what_it_leaves_and_replaces_nothing(options, line):
    def replaced(scheduler):
        return engine.paged_function().__code__.co_filename.endswith("engines/sglang/attention.py")

    ours = serve(requests=False, probe=replaced, disable_decode_cuda_graph=True, **options)
    assert ours.log[0].startswith(f"hotforge {line}")
    assert not ours.probed


def test_a_failure_at_start_up_leaves_a_working_server():
    def break_preload():
        import hotforge

        engine.kernels.use_plain_torch()
        hotforge.preload = None

    ours = serve(use=break_preload)
    assert ours.log == ["hotforge stands aside: it failed to start"]
    assert ours.stock_calls > 0 and [len(tokens) for tokens in ours.tokens] == [4] * 5


@pytest.mark.parametrize("version", ["1.0.2", "0.5.16", "1.0.1.dev3"])
def test_on_another_release_it_says_so_and_hooks_nothing(version, monkeypatch, caplog):
    from sglang.srt.plugins.hook_registry import HookRegistry

    import hotforge_plugin

    monkeypatch.setattr("hotforge.engines.sglang.__version__", version)
    hotforge_plugin.sglang()
    assert f"hotforge stands aside: it knows SGLang 0.5.17 and 1.0.1, and this is {version}." in caplog.text
    assert not HookRegistry._hooks
