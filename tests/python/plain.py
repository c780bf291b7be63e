"""Operations in plain torch, as references and as stand-ins for the native functions."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import torch

from hotforge import InvalidArgumentError, Mask
from hotforge._dispatch import DEFAULTS, NATIVE


def replace(monkeypatch, name, function):
    """Puts `function` in a native one's place. It gets, by name, the arguments that are not the defaults."""

    def given(values):
        values = [tuple(value) if isinstance(value, list) else value for value in values]
        pairs = zip(DEFAULTS[name].items(), values, strict=True)
        return {key: value for (key, default), value in pairs if not is_default(value, default)}

    stand_in = SimpleNamespace(
        call=lambda values: function(**given(values)), check=lambda values: check_attention(**given(values))
    )
    monkeypatch.setitem(NATIVE, name, stand_in)


def is_default(value, default):
    return value is None or (not isinstance(value, torch.Tensor) and value == default)


@contextlib.contextmanager
def new_tensors_hold_nan():
    """In this mode torch fills what it would leave uninitialised: with NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def attend(q, k, v, *, scale=None, causal=False, window=None, chunk=None, softcap=0, sinks=None, **biases):
    """One sequence in fp64: q [Sq, H, D], k and v [Sk, Hkv, D]. Gives the output and the LSE [H, Sq]."""
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    key = torch.arange(len(k), device=q.device)
    position = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    left, right = (len(q) + len(k) if side < 0 else side for side in window or (-1, -1))
    hidden = (key < position - left) | (key > position + (0 if causal else right))
    if chunk:
        start = biases.pop("chunk_start", 0)
        hidden |= (key - start) // chunk != (position - start) // chunk
    if (slopes := biases.pop("alibi_slopes", None)) is not None:
        scores -= slopes[:, None, None] * (position - key).abs()
    if (mask := biases.pop("mask", None)) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    assert not biases
    scores = scores.masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).nan_to_num(0)
    if sinks is not None:
        weights = weights * (lse - sinks.double()[:, None]).sigmoid()[..., None]
        lse = lse.logaddexp(sinks.double()[:, None])
    return torch.einsum("hij,jhd->ihd", weights, v), lse


INDICES = "q_offsets q_lengths kv_offsets kv_lengths slot_table page_table first_keys chunk_starts"


def check_rows(*tensors):
    if any(each is not None and each.stride(-1) != 1 for each in tensors):
        raise InvalidArgumentError("a last stride is not 1")


def check_attention(q, k, v, **options):
    if k.dtype not in (q.dtype, torch.float8_e4m3fn):
        raise InvalidArgumentError("k is of another dtype than q")
    check_rows(q, k, v, *map(options.get, INDICES.split()))


def sequence_mask(mask, b, queries, keys):
    """Of a tensor, or of a Mask of the kinds that the drop-in calls and the plugins make."""
    if not isinstance(mask, Mask):
        return None if mask is None else mask[b % len(mask)]
    words, numbers, inputs = map(iter, mask._parts[:3])
    key, position = torch.arange(keys), torch.arange(keys - queries, keys)[:, None]

    def visible():
        match word := next(words):
            case "&" | "|":
                first, second = visible(), visible()
                return first & second if word == "&" else first | second
            case "causal":
                return key <= position
            case "window":
                left, right = (
                    queries + keys if side < 0 else side for side in (next(numbers), next(numbers))
                )
                return (key >= position - left) & (key <= position + right)
            case "spans":
                first, end = next(inputs)[b].T[:, :, None, None]
                inside = (key >= first) & (key < end) & (position >= first) & (position < end)
                return inside.any(0) | (key == position)
        assert (word, next(words), next(words)) == ("key_range", "-", "end")
        return (key < next(inputs)[b]).expand(queries, keys)

    return visible()


def flash_attention(q, k, v, **options):
    """Stands in for the native function, on the CPU."""
    check_attention(q, k, v, **options)
    if q.dtype == torch.float8_e4m3fn:
        q = q.to(options["out"].dtype if "out" in options else torch.bfloat16)
        if (q_descale := options.pop("q_descale", None)) is not None:
            options["k_descale"] = q_descale * options.get("k_descale", 1)
    indices = [options.pop(name, None) for name in INDICES.split()]
    descales = [options.pop(name, None) for name in ("k_descale", "v_descale")]
    assert all(each is None or each.dtype == torch.int32 for each in indices)
    assert all(each is None or each.ndim == 2 for each in descales)
    q_offsets, q_lengths, kv_offsets, kv_lengths, slots, pages, first, chunk_starts = indices
    for name in ("max_queries", "max_keys", "batch_invariant"):
        options.pop(name, None)

    def output(name, new, filling):
        if options.pop(f"fill_{name}", False) or name not in options:
            return options.pop(name, new).fill_(filling)
        return options.pop(name)

    out = output("out", q.new_empty(*q.shape[:-1], v.shape[-1], dtype=options.pop("out_dtype", None)), 0)
    lse = output("lse", torch.empty(*q.shape[:-3], q.shape[-2], q.shape[-3]), -math.inf)
    result = (out, lse) if options.pop("return_lse", False) else out
    mask = options.pop("mask", None)

    def sequence(tensor, b, offsets, lengths):
        rows = tensor[b] if offsets is None else tensor[offsets[b] : offsets[b + 1]]
        return rows if lengths is None else rows[: lengths[b]]

    def keys(tensor, b, descale):
        tensor = tensor.double()
        if pages is not None or slots is not None:
            table = (slots[:, None] if pages is None else pages).clamp(0, len(tensor) - 1)
            tensor = tensor[table].flatten(1, 2)
        rows = sequence(tensor, b, kv_offsets, kv_lengths)[0 if first is None else first[b] :]
        return rows if descale is None else rows * descale[b % len(descale), :, None]

    for b in range(len(q) if q_offsets is None else len(q_offsets) - 1):
        own_q, own_out, own_lse = (sequence(x, b, q_offsets, q_lengths) for x in (q, out, lse.mT))
        own_k, own_v = keys(k, b, descales[0]), keys(v, b, descales[1])
        if "chunk" in options:
            # The keys before the first were cut off above.
            start, cut = (0 if each is None else each[b] for each in (chunk_starts, first))
            options["chunk_start"] = start - cut
        values, sums = attend(
            own_q, own_k, own_v, mask=sequence_mask(mask, b, len(own_q), len(own_k)), **options
        )
        own_out.copy_(values)
        own_lse.copy_(sums.T)
    return result


def latent_rows(cache, descale=None):
    """What a latent cache's rows hold, in fp64."""
    if cache.shape[-1] != 656:
        return cache.double() * (1 if descale is None else descale.double())
    values, scales, rotary = cache.view(torch.uint8).split([512, 16, 128], -1)
    scales = scales.contiguous().view(torch.float32).repeat_interleave(128, -1)
    latent = values.view(torch.float8_e4m3fn).double() * scales
    return torch.cat([latent, rotary.contiguous().view(torch.bfloat16).double()], -1)


def scaled_rows(rows):
    """Rows of depth 576, as 656 bytes each."""
    groups = rows[..., :512].float().unflatten(-1, (4, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-6) / 448
    values = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    parts = values, scales, rows[..., 512:].bfloat16().contiguous()
    return torch.cat([each.view(torch.uint8) for each in parts], -1)


def latent_attention(q, cache, scale, **options):
    """Stands in for the native function, on the CPU."""
    assert options.keys() <= DEFAULTS["latent_attention"].keys()
    o = SimpleNamespace(**DEFAULTS["latent_attention"] | options)
    check_rows(q, cache, o.q_rotary, o.cache_rotary, o.indices, o.page_table, o.out)
    tables = o.page_table, o.kv_lengths, o.q_offsets, o.indices, o.index_counts
    assert all(each is None or each.dtype == torch.int32 for each in tables)
    assert o.indices is None or (
        all(each is None for each in tables[:3]) and o.indices.shape[:-1] == q.shape[:-2]
    )
    v_depth = o.v_depth if o.q_rotary is None else q.shape[-1]
    q = q if o.q_rotary is None else torch.cat([q, o.q_rotary], -1)
    parts = [each for each in (cache, o.cache_rotary) if each is not None]
    pages, page = cache.shape[:2]
    queries = q.flatten(0, -3)

    def sequences():
        """The first and end of each one's tokens, with its rows of the pool."""
        if o.indices is not None:
            for token, rows in enumerate(o.indices.flatten(0, -2)):
                yield (
                    token,
                    token + 1,
                    rows if o.index_counts is None else rows[: o.index_counts.flatten()[token]],
                )
            return
        even = range(0, len(queries) + 1, q.shape[1] if q.ndim == 4 else 1)
        for b, bounds in enumerate(itertools.pairwise(even if o.q_offsets is None else o.q_offsets.tolist())):
            keys = torch.arange(page if o.kv_lengths is None else o.kv_lengths[b])
            yield *bounds, (b if o.page_table is None else o.page_table[b, keys // page]) * page + keys % page

    values = torch.zeros(*queries.shape[:2], v_depth, dtype=torch.float64)
    sums, tops = torch.full((2, *queries.shape[:2]), -math.inf)
    for first, end, rows in sequences():
        inside = rows[(rows >= 0) & (rows < pages * page)].long()
        held = [latent_rows(each[inside // page, inside % page], o.descale).flatten(1) for each in parts]
        keys, own = torch.cat(held, -1)[:, None], queries[first:end]
        values[first:end], lse = attend(
            own, keys, keys[..., :v_depth], scale=scale, causal=o.causal, sinks=o.sinks
        )
        sums[first:end] = lse.T
        if (o.return_max_scores or o.max_scores is not None) and len(keys):
            assert end - first == 1
            tops[first] = (own[0].double() @ keys[:, 0].T * scale).amax(1)
    out = q.new_empty(*q.shape[:-1], v_depth) if o.out is None else o.out
    results = [out.copy_(values.view(out.shape))]
    for own, given, returned in ((sums, o.lse, o.return_lse), (tops, o.max_scores, o.return_max_scores)):
        statistic = own.view(q.shape[:-1]).mT
        results += [statistic.contiguous() if given is None else given.copy_(statistic)] * returned
    return tuple(results) if len(results) > 1 else out


def rotate(rows, positions, cos, sin, interleaved):
    """Rotates [S, heads, D] in fp32. At a position outside the tables, the rotated columns are NaN."""
    half, inside = cos.shape[1], (positions >= 0) & (positions < len(cos))
    cos, sin = (
        each.float()[positions * inside].masked_fill(~inside[:, None], math.nan) for each in (cos, sin)
    )
    first = slice(0, 2 * half, 2) if interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if interleaved else slice(half, 2 * half)
    result = rows.float().clone()
    x, y = rows.float()[..., first], rows.float()[..., second]
    result[..., first] = x * cos[:, None] - y * sin[:, None]
    result[..., second] = y * cos[:, None] + x * sin[:, None]
    return result


def append_kv(k, v, k_cache, v_cache, kv_lengths, **options):
    """Stands in for the native function, on any device."""
    o = SimpleNamespace(**DEFAULTS["append_kv"] | options)
    assert options.keys() <= DEFAULTS["append_kv"].keys()
    check_rows(k, v, k_cache, v_cache, kv_lengths, o.q, o.page_table, o.rotary_cos, o.rotary_sin)
    out_lengths = torch.empty_like(kv_lengths) if o.out_lengths is None else o.out_lengths

    def sequence(tensor, b, offsets):
        return tensor[b] if offsets is None else tensor[offsets[b] : offsets[b + 1]]

    def rotated(rows, b, step):
        if o.rotary_cos is None:
            return rows.float()
        first = (kv_lengths if o.rotary_positions is None else o.rotary_positions)[b]
        positions = first + step * torch.arange(len(rows), device=rows.device)
        return rotate(rows, positions, o.rotary_cos, o.rotary_sin, o.rotary_interleaved)

    def place(b, key):
        """The index of a sequence's key in the caches, or None."""
        if o.kv_offsets is not None:
            row = int(o.kv_offsets[b]) + key
            return row if row < min(int(o.kv_offsets[b + 1]), len(k_cache)) else None
        table = (
            o.page_table[b] if o.page_table is not None else [b if o.slot_table is None else o.slot_table[b]]
        )
        page, row = divmod(key, k_cache.shape[1])
        return (int(table[page]), row) if page < len(table) and 0 <= table[page] < len(k_cache) else None

    def stored(rows, b, descale):
        if descale is not None:
            rows = rows / descale.expand(len(kv_lengths), rows.shape[1])[b, :, None]
        return (rows.clamp(-448, 448) if k_cache.dtype == torch.float8_e4m3fn else rows).to(k_cache.dtype)

    for b, length in enumerate(kv_lengths.tolist()):
        keys = stored(rotated(sequence(k, b, o.new_key_offsets), b, 1), b, o.k_descale)
        values = stored(sequence(v, b, o.new_key_offsets).float(), b, o.v_descale)
        places = [place(b, length + i) if length >= 0 else None for i in range(len(keys))]
        for index, key, value in zip(places, keys, values, strict=True):
            if index is not None:
                k_cache[index], v_cache[index] = key, value
        kept = [*places, None].index(None)
        if o.q_out is not None:
            queries = rotated(sequence(o.q, b, o.q_offsets), b, 0 if o.q_same_position else 1)
            sequence(o.q_out, b, o.q_offsets).copy_(queries)
        if o.out_q_lengths is not None:
            o.out_q_lengths[b] = max(len(sequence(o.q, b, o.q_offsets)) - (len(keys) - kept), 0)
        out_lengths[b] = length + kept
    return out_lengths
