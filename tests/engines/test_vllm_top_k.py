"""The top-k through vLLM's own wrappers, with plain torch in place of the kernels."""

import kernels
import plain
import pytest
import torch
import vllm_engine as engine
from isolation import own_process
from vllm import _custom_ops
from vllm_engine import start, stock_calls

import hotforge

K = 512
MODEL = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": K}
OPERATORS = ("top_k_per_row_prefill", "top_k_per_row_decode", "cooperative_topk", "persistent_topk")


def plain_top_k(scores, k, out, key_ends, key_starts=None, **_):
    if len(key_ends) != len(scores):
        raise hotforge.InvalidArgumentError("key_ends has another length")
    starts = torch.zeros_like(key_ends) if key_starts is None else key_starts
    for row, first, end, indices in zip(scores, starts, key_ends, out.fill_(-1), strict=True):
        indices[: end - first] = row[first:end].argsort(descending=True)[:k].sort().values
    return out


def start_with_operators(model=MODEL, **arguments):
    for name in OPERATORS:
        setattr(torch.ops._C, name, lambda *_, name=name: stock_calls.append(name))
    return start({"indexer": engine.indexer}, model, **arguments)


def start_plain(model=MODEL, **arguments):
    cases = kernels.use_plain_torch()
    plain.replace(pytest.MonkeyPatch(), "top_k", plain_top_k)
    return start_with_operators(model, **arguments), cases


def rising(rows, columns=900):
    return torch.arange(float(columns)).repeat(rows, 1), torch.full((rows, K), -2, dtype=torch.int32)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def last_indices(length):
    return [*range(max(length - K, 0), length), *[-1] * (K - length)]


@own_process
def test_it_takes_all_four_of_vllms_kernels():
    worker, _ = start_plain()
    assert f"INFO hotforge takes 1 layer: the indexer's top {K}" in worker.log()
    scores, out = rising(2)
    _custom_ops.top_k_per_row_prefill(scores, int32([100, 890]), int32([800, 893]), out, 2, 900, 1, K)
    assert out.tolist() == [last_indices(700), last_indices(3)]
    lengths, workspace = int32([[600, 0]]), torch.empty(8, dtype=torch.uint8)
    for call in (
        lambda: _custom_ops.top_k_per_row_decode(scores, 2, lengths, out, 2, 900, 1, K),
        lambda: torch.ops._C.cooperative_topk(scores, lengths, out, workspace, K, 600),
        lambda: torch.ops._C.persistent_topk(scores, lengths, out, workspace, K, 900),
    ):
        out.fill_(-2)
        call()
        assert out.tolist() == [last_indices(600), last_indices(0)]
    assert stock_calls == []


@pytest.mark.skipif(engine.OLD, reason="0.26 has no class that chooses the kernel")
@own_process
def test_vllms_own_choice_of_kernel_reaches_it():
    from vllm.model_executor.layers import indexer_topk
    from vllm.v1.worker.workspace import init_workspace_manager

    start_plain()
    init_workspace_manager(torch.device("cpu"))
    selector = indexer_topk.get_indexer_topk("auto")
    for rows in (2, 100):
        scores, out = rising(rows)
        selector(scores, int32([[700]] * (rows // 2)), 2, out, K, 700)
        assert out[-2:].tolist() == [last_indices(699), last_indices(700)]
    selector.forward_prefill(scores, None, int32([9] * 100), out, K)
    assert out[0].tolist() == last_indices(9)
    assert stock_calls == []


@own_process
def test_a_refused_call_goes_to_vllm_with_one_warning():
    worker, _ = start_plain()
    before = len(worker.log())
    scores, out = rising(2)
    for _ in range(2):
        _custom_ops.top_k_per_row_decode(scores, 2, int32([600]), out, 2, 900, 1, K)
        _custom_ops.top_k_per_row_decode(scores, 1, int32([6, 6]), out, 2, 900, 1, 64)
    assert stock_calls == ["top_k_per_row_decode"] * 4
    assert [line.split(": ")[1][:11] for line in worker.log()[before:]] == ["key_ends ha", "a top-k of "]


@own_process
def test_it_leaves_a_k_that_it_has_no_kernel_for():
    worker, cases = start_plain(MODEL | {"index_topk": 8192})
    assert "INFO hotforge leaves 1 layer: an indexer's top-k, as 8192 is over 4096" in worker.log()
    assert {case["op"] for case in cases} == {"fp8_index"}


@own_process
def test_start_up_compiles_every_kernel_that_a_call_can_need():
    kernels.use_fake_driver()
    start_with_operators(max_model_len=32768, max_num_batched_tokens=512, max_num_seqs=64)
    compiled = hotforge.counters().compiles
    for rows in (1, 7, 33, 64, 130, 512):
        for columns in (1, 600, 9000, 32768, 70000):
            scores, out = torch.empty(rows, columns), torch.empty(rows, K, dtype=torch.int32)
            _custom_ops.top_k_per_row_prefill(
                scores, int32([0] * rows), int32([1] * rows), out, rows, columns, 1, K
            )
    assert (stock_calls, hotforge.counters().compiles) == ([], compiled)
