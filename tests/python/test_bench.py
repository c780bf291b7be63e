"""The benchmark without a GPU: its checks, and its recovery from a lost process."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import plain
import pytest
import torch

from bench import cases, measure, peers, worker
from bench.engine.speed import own_times
from bench.ops import attention, fp4_gemv, fp8_index, latent_attention, top_k
from bench.peers import deep_gemm, fa3, flash_mla, marlin
from bench.trial import Entry, Request, Trial, UnavailableError, WrongResultError, copies_for

E4M3 = torch.float8_e4m3fn


def test_copies_pass_256_mb_within_limits():
    assert [copies_for(megabytes << 20) for megabytes in (1, 6, 100, 1000)] == [64, 43, 3, 2]
    assert [copies_for(1 << 20, gigabytes << 30) for gigabytes in (1, 20)] == [16, 2]


def test_a_kernel_that_waits_for_another_is_timed_from_that_ones_end():
    kernels = [("merge", 12, 53), ("attend", 10, 50), ("norm", 0, 8), ("norm", 60, 61)]
    assert own_times(kernels) == {"norm": 9, "attend": 40, "merge": 3}


def test_a_case_that_hotforge_cannot_read_does_not_keep_others_from_compiling_ahead():
    known = {"op": "fp4_gemv", "n": 64, "k": 64}
    assert cases.known_to_hotforge([{"op": "typo"}, known, {**known, "typo": 1}]) == [known]


@pytest.mark.parametrize("option", ["--case", "--only", "--after", "--workload", "--samples", "--tuned"])
def test_a_typo_is_refused_before_torch_is_needed(option):
    done = subprocess.run([sys.executable, "-m", "bench.run", option, "typo"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "typo" in done.stderr


def test_a_missing_library_is_named_and_vllm_is_not_imported(tmp_path, monkeypatch):
    package = tmp_path / "vllm"
    package.mkdir()
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "here.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(peers, "FETCHED", tmp_path / "absent")
    assert peers.find("here.so") == package / "here.so"
    with pytest.raises(UnavailableError, match=r"_C_stable_libtorch.*make peers"):
        peers.bind("_C", "marlin_gemm")


def plain_fa3(q, k, v, cu_seqlens_q, max_seqlen_q, max_seqlen_k, softmax_scale, causal, **more):
    if "q_v" in more:
        q, k = torch.cat([more["q_v"], q], -1), torch.cat([v, k], -1)
    if "page_table" in more:
        assert more["page_table"].shape[1] * k.shape[1] >= max_seqlen_k >= more["seqused_k"].max()
    assert max_seqlen_q == cu_seqlens_q.diff().max()
    out = plain.flash_attention(
        q.double() * (more["q_descale"][0, 0] if q.dtype == E4M3 else 1),
        k.double(),
        v.double(),
        q_offsets=cu_seqlens_q,
        kv_offsets=more.get("cu_seqlens_k"),
        kv_lengths=more.get("seqused_k"),
        window=more.get("window_size"),
        scale=softmax_scale,
        causal=causal,
        **{name: more.get(name) for name in ("page_table", "k_descale", "v_descale")},
    )
    return out.bfloat16()


def plain_dense_decode(q, cache, table, lengths, scale):
    options = {"page_table": table, "kv_lengths": lengths, "scale": scale, "causal": True}
    return plain.flash_attention(q, cache, cache[..., :512], **options)


def plain_sparse_prefill(q, rows, indices, scale):
    named = [rows[each[each >= 0]] for each in indices]
    outs = [plain.attend(q[[at]], c, c[..., :512], scale=scale)[0] for at, c in enumerate(named)]
    return torch.cat(outs).bfloat16()


def plain_sparse_decode(q, cache, indices, scale):
    data = cache.view(-1, 1, 656)
    values, scales = data[..., :512].view(E4M3).float(), data[..., 512:528].view(torch.float32)
    latent = (values.unflatten(2, (4, 128)) * scales[..., None]).flatten(2)
    rows = torch.cat([latent, data[..., 528:].view(torch.bfloat16)], 2)
    return plain_sparse_prefill(q.flatten(0, 1), rows, indices.flatten(0, 1), scale).unflatten(0, q.shape[:2])


def plain_ragged_scores(q, weights, k, scales, starts, ends):
    scores = torch.einsum("th,thj->tj", weights, (q.float() @ k.float().T).relu()) * scales
    key = torch.arange(len(k))
    return scores.masked_fill((key < starts[:, None]) | (key >= ends[:, None]), 7)


def plain_paged_scores(q, weights, cache, table, lengths, columns):
    rows = []
    for own_q, own_weights, pages, ends in zip(q, weights.view(q.shape[:3]), table, lengths, strict=True):
        k, scales = cache[pages].flatten(1).split([64 * 128, 64 * 4], 1)
        k, scales = k.reshape(-1, 128).view(E4M3), scales.flatten().view(torch.float32)
        rows.append(plain_ragged_scores(own_q, own_weights, k, scales, 0 * ends, ends)[:, :columns])
    return torch.cat(rows)


def plain_product(a, packed, scales, global_scale):
    codes = torch.stack([packed & 15, packed >> 4], 2).flatten(1).long()
    weights = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    return (a.float() @ (weights * scales.float().repeat_interleave(16, 1)).T * global_scale).bfloat16()


def plain_select(scores, lengths, out):
    for row, length, indices in zip(scores, lengths, out.fill_(-1), strict=True):
        indices[:length] = row[:length].argsort(descending=True)[: len(indices)]
    return out


PLAIN_PEERS = {
    (fa3, "attention"): plain_fa3,
    (flash_mla, "dense_decode"): plain_dense_decode,
    (flash_mla, "sparse_decode"): plain_sparse_decode,
    (flash_mla, "sparse_prefill"): plain_sparse_prefill,
    (deep_gemm, "ragged"): plain_ragged_scores,
    (deep_gemm, "paged"): plain_paged_scores,
    (marlin, "product"): plain_product,
    (top_k.top_k, "select"): plain_select,
}
GQA = {"heads": 4, "kv_heads": 2, "depth": 32, "mask": "causal"}
NARROW = {**GQA, "q_dtype": "e4m3", "kv_dtype": "e4m3"}
INDEX = {"heads": 32, "depth": 128, "mask": "causal"}
MIXED, DRAFT = {"batch": [[2, 1, 90], [1, 5, 200]]}, {"batch": [[3, 2, 150]]}
SMALL_CASES = [
    (attention, {**GQA, **DRAFT}, "fa3"),
    (attention, {**GQA, **MIXED, "layout": "ragged", "v_depth": 16}, "fa3"),
    (attention, {**GQA, **MIXED, "layout": "paged", "page": 1, "window": 20, "max_keys": 999}, "fa3"),
    (attention, {**NARROW, **DRAFT}, "fa3"),
    (attention, {**NARROW, **MIXED, "layout": "paged"}, "fa3"),
    (latent_attention, {"heads": 8, **MIXED, "max_keys": 999}, "fa3"),
    (latent_attention, {"heads": 8, **DRAFT}, "fa3 flashmla"),
    (latent_attention, {"heads": 64, **MIXED, "top_k": 128}, "fa3 flashmla"),
    (latent_attention, {"heads": 64, **DRAFT, "top_k": 256, "kv_dtype": "e4m3_656"}, "flashmla"),
    (fp8_index, {**INDEX, **MIXED, "max_keys": 300}, "deepgemm"),
    (fp8_index, {**INDEX, **DRAFT, "layout": "paged", "max_keys": 300}, "deepgemm"),
    (fp4_gemv, {"m": 40, "n": 128, "k": 192}, "cublas_bf16 marlin"),
    (top_k, {"rows": 3, "keys": 700, "k": 512}, "vllm_topk torch_topk"),
    (top_k, {"rows": 3, "keys": 100, "k": 512}, "vllm_topk"),
    (
        top_k,
        {"rows": 9, "keys": 516, "k": 512, "max_keys": 600, "causal": True, "scores": "indexer"},
        "vllm_topk",
    ),
]


def build(monkeypatch, op, case):
    monkeypatch.setattr(op, "copies_for", lambda *sizes: 2)
    return op.build(case)


def replace_peers(monkeypatch, change):
    def prepare(function, *arguments, **keywords):
        return lambda: change(function(*arguments, **keywords))

    for (module, name), function in PLAIN_PEERS.items():
        monkeypatch.setattr(module, name, functools.partial(prepare, function))


@pytest.mark.parametrize(("op", "case", "names"), SMALL_CASES)
def test_a_peer_passes_the_check_only_with_the_right_answer(stand_in, monkeypatch, op, case, names):
    entries = build(monkeypatch, op, case).peers
    assert list(entries) == names.split()
    replace_peers(monkeypatch, lambda out: out)
    assert all(len(entries[name]().calls) == 2 for name in names.split())
    replace_peers(monkeypatch, lambda out: out.roll(1, 0) if out.is_floating_point() else out - 1)
    for name in set(names.split()) - {"cublas_bf16", "torch_topk"}:
        with pytest.raises(WrongResultError):
            entries[name]()


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_e4m3_queries_reach_hotforge_as_they_are(stand_in, monkeypatch, layout):
    plan = SimpleNamespace(config="family=fa3", origin="default")
    monkeypatch.setattr("hotforge.prepare_attention", lambda **_: plan)
    entry = build(monkeypatch, attention, {**NARROW, **DRAFT, "layout": layout}).ours()
    assert entry.calls[0].keywords["q"].dtype == torch.float8_e4m3fn
    assert entry.facts["error_share"] < 0.1


def test_the_bound_on_keys_sets_the_width_of_the_page_table():
    problem = attention.Problem({**GQA, **MIXED, "layout": "paged", "max_keys": 1000})
    inputs = problem.inputs()
    assert (inputs["page_table"].shape, len(inputs["k"])) == ((3, 63), 6 + 6 + 13)
    assert inputs["max_keys"] == problem.varlen(inputs)["max_seqlen_k"] == 1000
    with pytest.raises(ValueError, match="max_keys is 199"):
        attention.Problem({**GQA, **MIXED, "layout": "paged", "max_keys": 199})


def test_no_peer_is_given_a_depth_of_512(monkeypatch):
    assert not build(monkeypatch, attention, {**GQA, "depth": 512, "batch": [[1, 1, 9]]}).peers


@pytest.mark.parametrize("indices", [[3, 3], [3, 1], [3, -1], [3, 4], [3, 2, 1, 0, 0]])
def test_top_k_refuses_repeated_smaller_missing_and_stray_indices(indices):
    with pytest.raises(WrongResultError):
        top_k.check_indices(torch.arange(4.0)[None], torch.tensor([indices]))


def serve_troubled_peers(*arguments):
    """Runs in the worker's process, in place of a GPU."""

    def fail(error):
        raise error

    def fault():
        measure._healthy = lambda: False
        raise RuntimeError("an illegal address")

    troubles = {
        "wrong": lambda: fail(WrongResultError("row 3")),
        "absent": lambda: fail(UnavailableError("no library")),
        "exits": lambda: os._exit(1),
        "faults": fault,
        "hangs": lambda: time.sleep(600),
    }

    def build_trial(case):
        entries = {name: troubles[name] for name in case["troubles"]}
        return Trial(1000, 1, lambda **_: Entry([5]), {**entries, "last": lambda: Entry([7])})

    sys.modules["bench.ops.troubled"] = SimpleNamespace(build=build_trial)
    measure.start, measure._healthy = dict, lambda: True
    measure.timing.Replay = lambda calls: SimpleNamespace(sample=lambda: calls[0])
    worker.serve(*arguments)


def test_a_peer_that_fails_in_any_way_loses_only_its_own_time(monkeypatch):
    monkeypatch.setattr(worker, "serve", serve_troubled_peers)
    monkeypatch.setattr(worker, "STEP_SECONDS", 5)
    monkeypatch.setattr(worker, "MOST_LOSSES", 1)
    case = {"id": "a", "op": "troubled", "troubles": ["wrong", "absent", "exits", "faults", "hangs"]}
    with contextlib.closing(worker.Worker([], Request())) as running:
        first, second = (running.measure(case)["times"] for _ in range(2))
    for times in (first, second):
        assert (times["hotforge"], times["last"]) == ({"us": 5}, {"us": 7})
        assert times["wrong"] == {"error": "WrongResultError: row 3"}
        assert times["absent"] == {"skipped": "no library"}
    assert all("ended" in first[name]["error"] for name in ("exits", "faults"))
    assert "no answer" in first["hangs"]["error"]
    assert all("left out" in second[name]["error"] for name in ("exits", "faults", "hangs"))
