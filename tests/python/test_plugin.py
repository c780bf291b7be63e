"""The parts of the engines' plugins that need no engine. tests/engines/ has the rest."""

import logging
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import hotforge
from hotforge.engines.cases import Limits, batch_cases, mask_keys
from hotforge.engines.takeover import Takeover
from hotforge_plugin import PARTS, enabled_parts


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        ("", []),
        (" , ", []),
        ("attention", ["attention"]),
        ("Indexer, ATTENTION", ["attention", "indexer"]),
        ("indexer attention indexer", ["attention", "indexer"]),
        ("all", PARTS),
        ("attention,all", PARTS),
    ],
)
def test_the_variable_names_parts(value, parts, monkeypatch):
    monkeypatch.setenv("HOTFORGE_ENABLE", value)
    assert enabled_parts() == set(parts)


@pytest.mark.parametrize("value", ["1", "atention", "all,gemm", "attention;indexer"])
def test_any_other_word_is_refused_with_the_choices(value, monkeypatch):
    monkeypatch.setenv("HOTFORGE_ENABLE", value)
    with pytest.raises(ValueError, match=f"HOTFORGE_ENABLE is '{value}'; use all, or a list from attention"):
        enabled_parts()


def test_with_the_variable_unset_the_entry_point_imports_only_itself(monkeypatch):
    monkeypatch.delenv("HOTFORGE_ENABLE", raising=False)
    script = """
import sys
from importlib.metadata import entry_points

(entry,) = entry_points(group="vllm.general_plugins", name="hotforge")
before = set(sys.modules)
entry.load()()
assert set(sys.modules) - before == {"hotforge_plugin"}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", range(40))
def test_cases_parse_and_lie_within_the_limits_that_the_first_states(seed):
    chance = random.Random(seed)
    sequences, tokens, keys = (round(most ** chance.random()) for most in (2048, 65536, 1 << 20))
    limits = Limits(sequences, tokens, keys, step=chance.randint(1, 8))
    decodes, prompts = chance.choice([(True, True), (True, False), (False, True)])
    mask = mask_keys(chance.random() < 0.5, chance.choice([(-1, -1), (127, 0), (64, 64)]))
    attention = {"op": "attention", "heads": 8, "kv_heads": 2, "depth": 64, **mask}
    variant = chance.choice([attention, {"op": "fp8_index", "heads": 32, "depth": 128, "mask": "range"}])
    cases = batch_cases("kind", variant | {"layout": "paged"}, limits, decodes=decodes, prompts=prompts)

    assert len(hotforge.Workload.parse({"version": 1, "cases": cases})) == len(cases)
    assert len({case["id"] for case in cases}) == len(cases)
    assert cases[0]["limits"] == {"sequences": sequences, "tokens": tokens, "keys": keys}
    assert not any("limits" in case for case in cases[1:])
    for case in cases:
        ((count, queries, length),) = case["batch"]
        assert 1 <= count <= sequences
        assert count * queries <= tokens
        assert 1 <= queries <= length <= case.get("max_keys", length) <= keys


def test_graphs_share_a_workspace_though_they_are_captured_on_another_stream(monkeypatch):
    now = SimpleNamespace(cuda_stream=1, capturing=False)
    monkeypatch.setattr("torch.cuda.current_stream", lambda device: now)
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: now.capturing)
    monkeypatch.setattr("torch.cuda.synchronize", lambda device: None)
    report = SimpleNamespace(workspace_bytes=1 << 16, kernels=1, compiled=0)
    monkeypatch.setattr("hotforge.preload", lambda workload, device: report)
    takeover = Takeover(torch.device("cpu"), logging.getLogger())
    takeover.offer("layer", "linear", [{"op": "fp4_gemv"}])
    takeover.prepare()
    eager = takeover.stream_workspace()

    now.cuda_stream, now.capturing = 2, True
    captured = takeover.stream_workspace()
    assert len(captured) == 1 << 16 and captured is not eager
    assert takeover.stream_workspace() is captured
    now.cuda_stream = 3
    assert takeover.stream_workspace() is None
