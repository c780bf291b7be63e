"""hotforge.compat.deep_gemm, called as the serving engines call DeepGEMM, and fp8_index on torch tensors."""

import inspect
import math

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


def check_row(row, first, expected, cleaned):
    assert row.dtype == torch.float32
    error = row[first : first + len(expected)] - expected
    assert (error.abs() <= 0.005 * math.sqrt(HEADS * DEPTH / 2)).all()
    if cleaned:
        assert (torch.cat([row[:first], row[first + len(expected) :]]) == -math.inf).all()


def test_the_signatures_are_deep_gemms():
    def spelt(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters)

    assert (
        spelt(deep_gemm.fp8_mqa_logits)
        == "q kv weights cu_seq_len_k_start cu_seq_len_k_end clean_logits=True max_seqlen_k=0"
    )
    assert (
        spelt(deep_gemm.fp8_paged_mqa_logits)
        == "q kv_cache weights context_lens block_table schedule_meta max_context_len clean_logits=False"
    )
    assert spelt(deep_gemm.get_paged_mqa_logits_metadata) == "context_lens block_kv num_sms"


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
    ranged = q, (keys, scales), weights, *ints(place, RANGES).T.contiguous()
    arguments, table, _ = paged(place, [257, 70], 2)
    cached = *arguments, ints(place, [257, 70]), table, None, 300, True
    for call, given in ((deep_gemm.fp8_mqa_logits, ranged), (deep_gemm.fp8_paged_mqa_logits, cached)):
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
