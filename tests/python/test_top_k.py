"""top_k from Python, and the benchmarks' draws and comparison for it."""

import json
import random

import pytest
import torch
from pretend import Tensor

import hotforge
from bench import top_k_draws
from bench.engine import shadow_top_k
from bench.ops import top_k as bench_top_k


@pytest.mark.parametrize(
    ("k", "keywords", "words"),
    [
        (0, {}, "k is 0; pass 1 to 4096"),
        (5, {}, r"out is int32 \[6, 4\]"),
        (4, {"key_ends": Tensor(5, dtype="int32")}, r"key_ends is int32 \[5\]"),
        (4, {"page_table": Tensor(2, 3, dtype="int32")}, "page_size is 0"),
    ],
)
def test_a_bad_argument_is_refused_by_name(k, keywords, words):
    with pytest.raises(hotforge.InvalidArgumentError, match=words):
        hotforge.top_k(Tensor(6, 40, dtype="float32"), k, out=Tensor(6, 4, dtype="int32"), **keywords)


def test_every_drawn_case_is_one_that_the_benchmark_and_hotforge_take():
    chance = random.Random(0)
    cases = [top_k_draws.draw(chance) for _ in range(300)]
    assert {case.pop("scores") for case in cases} == bench_top_k.SCORES.keys()
    assert all(case.keys() <= bench_top_k.KEYS and case["rows"] * case["keys"] <= 1 << 27 for case in cases)
    distinct = list({case["id"]: case for case in cases}.values())
    assert len(hotforge.Workload.parse(json.dumps({"version": 1, "cases": distinct}))) == len(distinct)


@pytest.mark.parametrize(
    ("ours", "agrees"),
    [([1, 2], True), ([2, 3], True), ([0, 2], False), ([2, 2], False), ([2, -1], False)],
)
def test_the_shadow_lets_ties_differ_and_nothing_else(ours, agrees):
    scores, starts, equal = torch.tensor([[9.0, 1, 4, 5, 4]]), torch.tensor([1]), []

    def compare(name, mine, theirs, valid):
        equal.append(torch.equal(mine[valid], theirs[valid]))

    shadow_top_k.compare_rows(compare, scores, starts, torch.tensor([ours]), torch.tensor([[3, 2]]))
    assert equal == [agrees]


@pytest.mark.smoke
def test_it_agrees_with_torch(gpu):
    scores = torch.randn(5, 70000).to(gpu)
    ends = torch.tensor([70000, 30000, 2049, 2048, 7], dtype=torch.int32, device=gpu)
    for row, end, indices in zip(scores, ends, hotforge.top_k(scores, 2048, key_ends=ends), strict=True):
        best = row[:end].argsort(descending=True, stable=True)[:2048].sort().values.tolist()
        assert indices.tolist() == best + [-1] * (2048 - len(best))


def test_the_indexer_returns_the_top_of_its_own_scores(gpu):
    q, k = (torch.randn(*shape, 128, device=gpu).to(torch.float8_e4m3fn) for shape in ((300, 32), (6000,)))
    inputs = q, torch.randn(300, 32, device=gpu), k, torch.rand(6000, device=gpu)
    config = hotforge.prepare_fp8_index(*inputs, causal=True).config
    scores = hotforge.fp8_index(*inputs, causal=True, config=config)
    indices = hotforge.fp8_index(*inputs, causal=True, top_k=512, config=config)
    assert torch.equal(indices, hotforge.top_k(scores, 512))
