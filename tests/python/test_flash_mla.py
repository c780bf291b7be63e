"""hotforge.compat.flash_mla, and the FlashAttention calls with qv."""

import math

import plain
import pytest
import torch
from flash_batch import close

from hotforge import InvalidArgumentError
from hotforge.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from hotforge.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

HEADS, PAGE, ROOM, SCALE = 8, 64, 192, 0.06
LENGTHS = [150, 2, 64]


class Pool:
    """Three sequences of two queries each, on shuffled pages. Rows that no sequence has hold NaN."""

    def __init__(self, device, scaled=False):
        self.q = torch.randn(3, 2, HEADS, 576, device=device).bfloat16()
        self.lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=device)
        self.table = torch.randperm(9, device=device).int().view(3, 3)
        self.places = (self.table[:, :, None] * PAGE + torch.arange(PAGE, device=device)).flatten(1).int()
        rows = torch.randn(9 * PAGE, 576, device=device).bfloat16()
        rows = plain.scaled_rows(rows) if scaled else rows
        self.held = plain.latent_rows(rows).clone()
        for places, length in zip(self.places, LENGTHS, strict=True):
            rows[places[length:]] = 255 if scaled else math.nan
        self.cache = rows.view(9, PAGE, 1, -1)
        self.latent, self.rotary = self.cache[..., :512], self.cache[..., 512:]

    def dense(self, scale=SCALE, depth=576, **options):
        """The output [B, Sq, H, 512] and the LSE [B, H, Sq]."""
        keys = [self.held[places[:n], None, :depth] for places, n in zip(self.places, LENGTHS, strict=True)]
        results = [
            plain.attend(q[..., :depth], k, k[..., :512], scale=scale, **options)
            for q, k in zip(self.q, keys, strict=True)
        ]
        return [torch.stack(each) for each in zip(*results, strict=True)]

    def choose(self, k=128):
        """Indices [B, Sq, k], some of which lie outside the pool."""
        keys = (torch.rand(3, 2, k, device=self.q.device) * self.lengths[:, None, None]).long()
        indices = self.places.gather(1, keys.flatten(1)).view(3, 2, k)
        indices[:, 0, 1::3], indices[:, 1, 2::5] = -1, 9 * PAGE
        return indices

    def sparse(self, indices, counts, sinks=None):
        """For each token, the output, the top score and the LSE. The sinks enter only the first."""
        results = []
        for q, own, count in zip(self.q.flatten(0, 1), indices.flatten(0, 1), counts, strict=True):
            keys = self.held[[row for row in own[:count].tolist() if 0 <= row < 9 * PAGE]]
            scores = torch.nn.functional.pad(q.double() @ keys.T * SCALE, (0, 1), value=-math.inf)
            out, _ = plain.attend(q[None], keys[:, None], keys[:, None, :512], scale=SCALE, sinks=sinks)
            results.append((out[0], scores.amax(1), scores.logsumexp(1)))
        return [torch.stack(each) for each in zip(*results, strict=True)]

    def decode(self, **changes):
        call = {"q": self.q, "k_cache": self.cache, "block_table": self.table, "cache_seqlens": self.lengths}
        schedule, splits = get_mla_metadata(self.lengths, 2 * HEADS, 1)
        call |= {"head_dim_v": 512, "tile_scheduler_metadata": schedule, "num_splits": splits}
        return flash_mla_with_kvcache(**call | changes)


def all_close(results, answers):
    for result, answer in zip(results, answers, strict=True):
        close(result, answer)


def some_sinks(device):
    return torch.tensor([-math.inf, math.inf, *range(HEADS - 2)], device=device)


@pytest.mark.smoke
def test_dense_decoding(device):
    pool = Pool(device)
    all_close(pool.decode(softmax_scale=SCALE, causal=True), pool.dense(causal=True))
    out = torch.empty_like(pool.q[..., :512].contiguous())
    results = pool.decode(out=out, enable_batch_invariant=True)
    assert results[0] is out
    all_close(results, pool.dense(scale=576**-0.5))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_sparse_decoding_on_rows_of_656_bytes(device, dtype):
    pool, sinks = Pool(device, scaled=True), some_sinks(device)
    indices = pool.choose()
    call = {"k_cache": pool.cache.view(dtype), "block_table": None, "cache_seqlens": None, "indices": indices}
    call |= {"softmax_scale": SCALE, "is_fp8_kvcache": True}
    counts = pool.lengths.new_tensor([128, 70, 0])
    for more, each in (
        ({}, [128] * 6),
        ({"topk_length": counts, "attn_sink": sinks}, counts.repeat_interleave(2)),
    ):
        out, lse = pool.decode(**call, **more)
        answer, _, sums = pool.sparse(indices, each, more.get("attn_sink"))
        close(out.flatten(0, 1), answer.nan_to_num(0))
        # Scaled keys are rounded to bf16.
        torch.testing.assert_close(lse.mT.flatten(0, 1).double(), sums, atol=0.06, rtol=0)


def test_sparse_prompts(device):
    pool, sinks = Pool(device), some_sinks(device)
    indices, counts = pool.choose(), pool.lengths.new_tensor([128, 1, 70, 0, 5, 127])
    call = pool.q.flatten(0, 1), pool.cache.flatten(0, 1), indices.view(6, 1, -1), SCALE
    results = flash_mla_sparse_fwd(*call)
    all_close(results, pool.sparse(indices, [128] * 6))
    assert all(each.is_contiguous() for each in results)
    # vLLM passes some of a buffer's heads.
    out = pool.q.new_zeros(6, 2 * HEADS, 512)[:, :HEADS]
    results = flash_mla_sparse_fwd(*call, attn_sink=sinks, topk_length=counts, out=out)
    answer, *statistics = pool.sparse(indices, counts, sinks)
    assert results[0] is out
    all_close(results, [answer.nan_to_num(0), *statistics])


def test_the_calls_compile_whole(device):
    pool = Pool(device)

    def both(q, cache, table, lengths):
        schedule, _ = get_mla_metadata()
        first = flash_mla_with_kvcache(q, cache, table, lengths, 512, schedule, None, SCALE, True)
        parts = q[..., 512:], cache[..., 512:], cache[..., :512]
        pages = {"page_table": table, "cache_seqlens": lengths, "return_softmax_lse": True}
        return first, flash_attn_with_kvcache(*parts, qv=q[..., :512], softmax_scale=SCALE, **pages)

    backend = "inductor" if device == "cuda" else "aot_eager"
    causal, whole = torch.compile(both, fullgraph=True, backend=backend)(
        pool.q, pool.cache, pool.table, pool.lengths
    )
    all_close(causal, pool.dense(causal=True))
    all_close(whole, pool.dense())


ONE = torch.zeros(1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"extra_k_cache": ONE}, r"^extra_k_cache is a tensor \[1\], and hotforge does not read DeepSeek V4"),
        ({"extra_indices_in_kvcache": ONE}, "^extra_indices_in_kvcache is a tensor"),
        ({"extra_topk_length": ONE}, "^extra_topk_length is a tensor"),
        ({"q": ONE}, r"^q is a tensor \[1\]"),
        ({"is_fp8_kvcache": True}, "^is_fp8_kvcache is True, but k_cache is torch.bfloat16"),
        ({"attn_sink": ONE}, "^attn_sink is a tensor"),
        ({"topk_length": ONE}, "^topk_length is given without indices"),
        ({"indices": ONE, "topk_length": ONE}, r"^topk_length is a tensor \[1\]; pass \[3\]"),
        ({"indices": ONE, "causal": True}, "^causal is True beside indices"),
        ({"block_table": None}, "^block_table or cache_seqlens is absent"),
    ],
)
def test_what_flash_mla_cannot_mean_here_is_refused_by_name(changes, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Pool("cpu").decode(**changes)


def test_a_prompts_keys_have_one_head():
    with pytest.raises(InvalidArgumentError, match=r"^kv is a tensor \[9, 2, 576\]"):
        flash_mla_sparse_fwd(torch.zeros(1, 8, 576), torch.zeros(9, 2, 576), ONE, SCALE)


def test_q_v_as_vllm_decodes(device):
    pool = Pool(device)
    q, offsets = pool.q.flatten(0, 1), pool.lengths.new_tensor([0, 2, 4, 6])
    call = {"max_seqlen_q": 2, "max_seqlen_k": ROOM, "seqused_k": pool.lengths, "block_table": pool.table}
    call |= {"softmax_scale": SCALE, "causal": True, "return_softmax_lse": True, "fa_version": 3}
    out, lse = flash_attn_varlen_func(
        q[..., 512:], pool.rotary, pool.latent, offsets, q_v=q[..., :512], **call
    )
    answer, sums = pool.dense(causal=True)
    all_close((out, lse), (answer.flatten(0, 1), sums.transpose(0, 1).flatten(1)))


def test_qv_on_each_other_layout(device):
    pool, sinks = Pool(device), torch.randn(HEADS, device=device)
    qv, q, whole = pool.q[..., :512], pool.q[..., 512:], pool.cache.flatten(0, 1)[pool.places]
    answer = pool.dense(scale=576**-0.5, sinks=sinks)[0]
    slots = whole.flip(0)
    call = {"cache_seqlens": pool.lengths, "cache_batch_idx": pool.lengths.new_tensor([2, 1, 0])}
    close(flash_attn_with_kvcache(q, slots[..., 512:], slots[..., :512], qv=qv, sinks=sinks, **call), answer)

    first = whole[:1, : LENGTHS[0]]
    close(flash_attn_func(q[:1], first[..., 512:], first[..., :512], qv=qv[:1], sinks=sinks), answer[:1])

    ragged = torch.cat([rows[:length] for rows, length in zip(whole, LENGTHS, strict=True)])
    offsets = pool.lengths.new_tensor([[0, 2, 4, 6], [0, 150, 152, 216]])
    parts = q.flatten(0, 1), ragged[..., 512:], ragged[..., :512]
    close(
        flash_attn_varlen_func(*parts, *offsets, 2, 150, qv=qv.flatten(0, 1), sinks=sinks),
        answer.flatten(0, 1),
    )


def test_only_qv_needs_no_rotary_part(device):
    pool = Pool(device)
    call = {"qv": pool.q[..., :512], "cache_seqlens": pool.lengths, "page_table": pool.table, "only_qv": True}
    close(flash_attn_with_kvcache(None, None, pool.latent, **call), pool.dense(512**-0.5, depth=512)[0])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"window_size": (9, 0)}, "^window_size is given beside qv"),
        ({"attention_chunk": 8}, "^attention_chunk is given beside qv"),
        ({"softcap": 30.0}, "^softcap is given beside qv"),
        ({"alibi_slopes": ONE}, "^alibi_slopes is given beside qv"),
        ({"cache_leftpad": ONE}, "^cache_leftpad is given beside qv"),
        ({"k": ONE, "v": ONE}, "^k or v is given beside qv"),
        ({"v_cache": torch.zeros(3, 8, 2, 512)}, "give them one depth, and v one head"),
        (
            {"v_cache": torch.zeros(3, 8, 1, 512).to(torch.float8_e4m3fn)},
            "^v is torch.float8_e4m3fn beside qv",
        ),
    ],
)
def test_what_latent_attention_lacks_is_refused_beside_qv(changes, words):
    pool = Pool("cpu")
    call = {"q": pool.q[..., 512:], "k_cache": pool.rotary, "v_cache": pool.latent, "qv": pool.q[..., :512]}
    with pytest.raises(InvalidArgumentError, match=words):
        flash_attn_with_kvcache(**call | changes, cache_seqlens=pool.lengths)
