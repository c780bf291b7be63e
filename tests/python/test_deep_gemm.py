"""hotforge.compat.deep_gemm, called as the serving engines call DeepGEMM, and fp8_index on torch tensors."""

import inspect
import math
from unittest.mock import Mock

import plain
import pytest
import torch
from plain import new_tensors_hold_nan

import hotforge
from hotforge import InvalidArgumentError
from hotforge.compat import deep_gemm

HEADS, DEPTH, PAGE = 32, 128, 64
E4M3 = torch.float8_e4m3fn


def scores(q, weights, keys, scales):
    dots = torch.einsum("thd,jd->thj", q.double(), keys.double())
    return (dots.relu() * weights.double()[..., None]).sum(1) * scales.double()


def stand_in(q, q_s, k, k_s=None, *, out=None, **options):
    """The part of fp8_index that the drop-in calls use."""
    if out is None:
        out, options["fill_all"] = torch.empty(len(q), len(k)), True
    table, lengths = options.get("page_table"), options.get("key_lengths")
    starts, ends = options.get("key_starts"), options.get("key_ends")
    each = len(q) // (1 if table is None else len(table))
    for token in range(len(q)):
        keys, scales = k, k_s
        if table is not None:
            pages = k[table[token // each]].flatten(1)
            keys = pages[:, : PAGE * DEPTH].view(E4M3).reshape(-1, DEPTH)
            scales = pages[:, PAGE * DEPTH :].view(torch.float32).flatten()
        end = len(keys) if lengths is None else int(lengths[token // each])
        end -= each - 1 - token % each if options.get("causal") else 0
        end = end if ends is None else min(end, int(ends[token]))
        start = 0 if starts is None else int(starts[token])
        origin = start if options.get("relative") else 0
        end = max(min(end, origin + out.shape[1]), start)
        out[token] = -math.inf if options.get("fill_all") else math.nan
        row = scores(q[token, None], q_s[token, None], keys[start:end], scales[start:end])
        out[token, start - origin : end - origin] = row[0]
    return out


@pytest.fixture
def place(device, monkeypatch):
    if device == "cpu":
        plain.replace(monkeypatch, "fp8_index", stand_in)
    return device


def inputs(device, tokens, keys):
    q, k = torch.randn(tokens, HEADS, DEPTH, device=device), torch.randn(keys, DEPTH, device=device)
    weights, scales = torch.randn(tokens, HEADS, device=device), torch.rand(keys, device=device) + 0.5
    return q.to(E4M3), weights, k.to(E4M3), scales


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def check_row(row, first, expected, cleaned, dtype=torch.float32):
    assert row.dtype == dtype
    error = row[first : first + len(expected)] - expected
    assert (
        error.abs() <= 0.005 * math.sqrt(HEADS * DEPTH / 2) + torch.finfo(dtype).eps * expected.abs()
    ).all()
    if cleaned:
        assert (torch.cat([row[:first], row[first + len(expected) :]]) == -math.inf).all()


def test_the_signatures_are_deep_gemms():
    def spelt(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    assert spelt(deep_gemm.fp8_mqa_logits) == (
        "q kv weights cu_seq_len_k_start cu_seq_len_k_end clean_logits=True max_seqlen_k=0 "
        "logits_dtype=torch.float32 schedule_meta=None"
    )
    assert spelt(deep_gemm.fp8_paged_mqa_logits) == (
        "q kv_cache weights context_lens block_table schedule_meta max_context_len clean_logits=False "
        "logits_dtype=torch.float32 indices=None"
    )
    assert spelt(deep_gemm.get_paged_mqa_logits_metadata) == "context_lens block_kv num_sms indices=None"


RANGES = [(0, 1), (0, 2), (0, 130), (130, 131), (130, 301), (7, 7), (299, 301), (64, 128), (3, 200)]


@pytest.mark.parametrize(("clean", "columns"), [(True, 0), (False, 0), (False, 197), (True, 64)])
def test_each_query_has_its_own_range(place, clean, columns):
    q, weights, keys, scales = inputs(place, len(RANGES), 301)
    starts, ends = ints(place, RANGES).T.contiguous()
    logits = deep_gemm.fp8_mqa_logits(q, (keys, scales), weights, starts, ends, clean, columns)
    assert logits.shape == (len(RANGES), columns or 301)
    for row, full, (start, end) in zip(logits, scores(q, weights, keys, scales), RANGES, strict=True):
        check_row(row, 0 if columns else start, full[start:end][: columns or None], clean)


def paged(device, lengths, tokens):
    """Shuffled pages, NaN past each length, and every token's scores against its sequence's whole room."""
    batch, room = len(lengths), 5 * PAGE
    q, weights, keys, scales = inputs(device, batch * tokens, batch * room)
    expected = scores(q, weights, keys, scales).view(batch, tokens, batch, room).diagonal(0, 0, 2)
    unused = (torch.arange(room, device=device) >= ints(device, lengths)[:, None]).view(-1, 1)
    parts = [
        each.view(torch.uint8).view(batch * room, -1).masked_fill(unused, 255) for each in (keys, scales)
    ]
    table = torch.randperm(batch * 5, device=device).int()
    cache = torch.empty(batch * 5, PAGE * (DEPTH + 4), dtype=torch.uint8, device=device)
    cache[table] = torch.cat([part.view(batch * 5, -1) for part in parts], 1)
    arguments = q.view(batch, tokens, HEADS, DEPTH), cache.view(-1, PAGE, 1, DEPTH + 4), weights
    return arguments, table.view(batch, 5), expected.permute(2, 0, 1).flatten(0, 1)


@pytest.mark.parametrize("tokens", [1, 2, 5])
@pytest.mark.parametrize("each_token", [False, True])
def test_paged_lengths_are_per_sequence_or_per_token(place, tokens, each_token):
    lengths = [257, 0, 64, 5]
    arguments, table, expected = paged(place, lengths, tokens)
    shorter = 2 if each_token else 1
    ends = [[max(length - shorter * back, 0) for back in reversed(range(tokens))] for length in lengths]
    given = ints(place, ends if each_token else lengths)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(given, PAGE, 132)
    assert (schedule.shape, schedule.dtype) == ((133, 2), torch.int32)
    logits = deep_gemm.fp8_paged_mqa_logits(*arguments, given, table, schedule, 1000, clean_logits=True)
    assert logits.shape == (len(lengths) * tokens, 1000)
    for row, full, end in zip(logits, expected, ints(place, ends).flatten().tolist(), strict=True):
        check_row(row, 0, full[:end], True)


@pytest.mark.parametrize(
    ("rest", "options", "clean", "columns", "dtype"),
    [
        pytest.param((), {"clean_logits": False}, False, 0, torch.float32, id="vllm 0.26"),
        pytest.param((197,), {"logits_dtype": torch.float32}, False, 197, torch.float32, id="vllm 0.36"),
        pytest.param((1, torch.bfloat16, None), {}, False, 1, torch.bfloat16, id="one column"),
        pytest.param((True, 64), {"logits_dtype": torch.bfloat16}, True, 64, torch.bfloat16, id="sglang"),
        pytest.param((), {}, True, 0, torch.float32, id="defaults"),
    ],
)
def test_ranges_in_either_order_of_arguments(place, rest, options, clean, columns, dtype):
    q, weights, keys, scales = inputs(place, len(RANGES), 301)
    ranges, weights = ints(place, RANGES).T.contiguous(), weights.to(dtype)
    logits = deep_gemm.fp8_fp4_mqa_logits((q, None), (keys, scales), weights, *ranges, *rest, **options)
    assert logits.shape == (len(RANGES), columns or 301) and logits.stride(0) % 32 == 0
    for row, full, (start, end) in zip(logits, scores(q, weights, keys, scales), RANGES, strict=True):
        check_row(row, 0 if columns else start, full[start:end][: columns or None], clean, dtype)


def test_sglangs_bf16_logits(place):
    q, weights, keys, scales = inputs(place, len(RANGES), 301)
    ranges, weights = ints(place, RANGES).T.contiguous(), weights.bfloat16()
    schedule = deep_gemm.get_mqa_logits_metadata_legacy(*ranges, 301, HEADS)
    logits = deep_gemm.fp8_fp4_mqa_logits_legacy(
        q, (keys, scales), weights, *ranges, False, 0, torch.bfloat16, schedule
    )
    for row, full, (start, end) in zip(logits, scores(q, weights, keys, scales), RANGES, strict=True):
        check_row(row, start, full[start:end], False, torch.bfloat16)


@pytest.mark.parametrize(
    ("rest", "options", "dtype"),
    [
        pytest.param((), {"clean_logits": False}, torch.float32, id="vllm 0.26"),
        pytest.param((), {"logits_dtype": torch.float32}, torch.float32, id="vllm 0.36"),
        pytest.param((False,), {"logits_dtype": torch.bfloat16}, torch.bfloat16, id="sglang"),
        pytest.param((torch.bfloat16, None), {}, torch.bfloat16, id="by position"),
    ],
)
def test_pages_in_either_order_of_arguments(place, rest, options, dtype):
    (q, *arguments), table, expected = paged(place, [257, 70], 2)
    ends = ints(place, [[256, 257], [69, 70]])
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), *arguments, ends, table, None, 300, *rest, **options
    )
    assert logits.shape == (4, 300)
    for row, full, end in zip(logits, expected, ends.flatten().tolist(), strict=True):
        check_row(row, 0, full[:end], False, dtype)


def test_a_row_for_each_token_with_the_index_of_its_request(place):
    (q, *arguments), table, expected = paged(place, [257, 70], 2)
    ends, indices = ints(place, [[256], [257], [69], [70]]), ints(place, [0, 0, 1, 1])
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, PAGE, 132, indices=indices)
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(
        (q.flatten(0, 1)[:, None], None), *arguments, ends, table[indices], schedule, 300, indices=indices
    )
    for row, full, end in zip(logits, expected, ends.flatten().tolist(), strict=True):
        check_row(row, 0, full[:end], False)


@pytest.mark.parametrize(
    ("dtype", "scaled", "options", "words"),
    [
        (torch.int8, True, {}, "^q is torch.int8, .* FP4"),
        (torch.uint8, False, {}, "^q is torch.uint8, .* FP4"),
        (E4M3, True, {}, "^q has block scales .* MXFP8"),
        (E4M3, False, {"logits_dtype": torch.float16}, "^logits_dtype is torch.float16"),
    ],
)
def test_other_formats_are_refused_by_name(dtype, scaled, options, words):
    (q, cache, weights), table, _ = paged("cpu", [9, 9], 1)
    pair, q, scales = ints("cpu", [1, 2]), q.view(dtype), weights.int() if scaled else None
    with pytest.raises(InvalidArgumentError, match=words):
        deep_gemm.fp8_fp4_paged_mqa_logits((q, scales), cache, weights, pair, table, None, 64, **options)
    with pytest.raises(InvalidArgumentError, match=words):
        deep_gemm.fp8_fp4_mqa_logits((q[:, 0], scales), (q[0, 0], weights[0]), weights, pair, pair, **options)


def test_the_number_of_sms_is_the_one_set_until_that_is_0(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(multi_processor_count=132))
    for given, expected in ((100, 100), (0, 132)):
        deep_gemm.set_num_sms(given)
        assert deep_gemm.get_num_sms() == expected
    with pytest.raises(InvalidArgumentError, match=r"^num_sms is -1"):
        deep_gemm.set_num_sms(-1)


def test_cleaning_covers_the_rows_padding_and_the_schedule_holds_zeros(place):
    q, weights, keys, scales = inputs(place, len(RANGES), 301)
    starts, ends = ints(place, RANGES).T.contiguous()
    with new_tensors_hold_nan():
        logits = deep_gemm.fp8_mqa_logits(q, (keys, scales), weights, starts, ends)
        schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, PAGE, 132)
    assert logits.as_strided((len(RANGES), 320), logits.stride())[:, 301:].isneginf().all()
    assert not schedule.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_new_result_of_fp8_index_is_minus_infinity_where_nothing_is_scored(place, compiled):
    q, weights, keys, scales = inputs(place, len(RANGES), 301)
    starts, ends = ints(place, RANGES).T.contiguous()
    call = hotforge.fp8_index
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    with new_tensors_hold_nan():
        out = call(q, weights, keys, scales, key_starts=starts, key_ends=ends)
    for row, full, (start, end) in zip(out, scores(q, weights, keys, scales), RANGES, strict=True):
        check_row(row, start, full[start:end], True)


@pytest.mark.smoke
def test_tokens_of_no_sequence_are_cleared_only_in_a_new_result(gpu):
    q, weights, keys, scales = inputs(gpu, 7, 100)
    arguments = q, weights, keys, scales, ints(gpu, [0, 3, 5]), ints(gpu, [0, 33, 100])
    with new_tensors_hold_nan():
        out = hotforge.fp8_index(*arguments)
    own = hotforge.fp8_index(*arguments, out=torch.full_like(out, 7))
    assert out[5:].isneginf().all() and out[:3, 33:].isneginf().all() and out[:3, :33].isfinite().all()
    assert torch.equal(own, out.nan_to_num(neginf=7))


def test_both_calls_compile_without_a_graph_break(place):
    q, weights, keys, scales = inputs(place, len(RANGES), 301)
    ranged = (q, None), (keys, scales), weights, *ints(place, RANGES).T.contiguous()
    arguments, table, _ = paged(place, [257, 70], 2)
    cached = *arguments, ints(place, [257, 70]), table, None, 300, True
    for call, given in ((deep_gemm.fp8_fp4_mqa_logits, ranged), (deep_gemm.fp8_fp4_paged_mqa_logits, cached)):
        assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(*given), call(*given))


def test_bad_arguments_are_refused_by_name():
    q, weights, keys, scales = inputs("cpu", 2, 8)
    pair = ints("cpu", [1, 2])
    with pytest.raises(InvalidArgumentError, match=r"^kv is a Tensor"):
        deep_gemm.fp8_mqa_logits(q, keys, weights, pair, pair)
    with pytest.raises(InvalidArgumentError, match=r"^max_seqlen_k is -1"):
        deep_gemm.fp8_mqa_logits(q, (keys, scales), weights, pair, pair, False, -1)
    arguments, table, _ = paged("cpu", [9, 9], 2)
    with pytest.raises(InvalidArgumentError, match=r"block_table is \[1, 5\]"):
        deep_gemm.fp8_paged_mqa_logits(*arguments, pair, table[:1], None, 64)
    with pytest.raises(InvalidArgumentError, match=r"^context_lens is \[2, 1\]"):
        deep_gemm.fp8_paged_mqa_logits(*arguments, pair[:, None], table, None, 64)


def test_fp8_index_takes_a_ragged_batch(gpu):
    q, weights, keys, scales = inputs(gpu, 7, 100)
    arguments = q, weights, keys[:, None], scales, ints(gpu, [0, 3, 7]), ints(gpu, [0, 33, 100])
    options = {"causal": True, "fill": True}
    out = hotforge.fp8_index(*arguments, **options, max_num_keys=67)
    assert out.shape == (7, 67)
    ranges = [(0, 31), (0, 32), (0, 33), (33, 97), (33, 98), (33, 99), (33, 100)]
    for row, full, (start, end) in zip(out, scores(q, weights, keys, scales), ranges, strict=True):
        check_row(row, 0, full[start:end], True)
    wide = hotforge.prepare_fp8_index(*arguments).run(*arguments, **options)
    assert wide.shape == (7, 100)
    assert torch.equal(wide[:, :67], out)
    compiled = torch.compile(hotforge.fp8_index, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments, **options), wide)
    assert deep_gemm.get_num_sms() == torch.cuda.get_device_properties(q.device).multi_processor_count
