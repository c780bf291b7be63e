import math
import random

import pytest

import hotforge

torch = pytest.importorskip("torch")
from latent_cases import Case, Instance, int32

FAMILIES = ("wgmma", "mma", "naive")
UNEVEN = [(1, 3001), (2, 1), (0, 70), (3, 64), (1, 0), (5, 777)]


@pytest.fixture(params=FAMILIES)
def family(request, arch):
    if request.param == "wgmma" and arch != 90:
        pytest.skip("wgmma needs SM90")
    return f"family={request.param}"


def run(instance, config, **changes):
    case = instance.case
    out = torch.full((len(instance.q), case.heads, case.v_depth), math.nan, dtype=case.dtype, device="cuda")
    lse, top = torch.full((2, case.heads, len(out)), math.nan, device="cuda")
    hotforge.latent_attention(**instance.keywords | changes, out=out, lse=lse, max_scores=top, config=config)
    return out, lse, top


def passes(case, *configs):
    instance = Instance(case)
    for config in configs:
        instance.check(*run(instance, config))


@pytest.mark.smoke
@pytest.mark.parametrize("cache", ["wide", "e4m3", "e4m3_656"])
def test_dense_and_sparse_on_each_cache(family, cache):
    passes(Case(UNEVEN, heads=20, cache=cache, page=16, sinks=True, padding=(1, 2)), family)
    passes(Case([(3, 900), (2, 5)], heads=128, cache=cache, top_k=333, counts=cache == "e4m3"), family)


@pytest.mark.parametrize("seed", range(10))
def test_random_cases(family, seed):
    draw = random.Random(seed)
    v_depth = draw.choice((512, 512, 256))
    depth = v_depth + draw.choice((64, 64, 32, 0))
    variant = {"heads": draw.choice((1, 8, 16, 20, 64, 96, 128)), "depth": depth, "v_depth": v_depth}
    variant["dtype"] = draw.choice((torch.bfloat16, torch.float16))
    variant["cache"] = draw.choice(("wide", "e4m3", "e4m3_656" if depth == 576 else "wide"))
    for _ in range(5):
        most = draw.choice((1, 1, 4, 40))
        batch = [
            (draw.randint(1, most), draw.randint(0, draw.choice((3, 200, 6000))))
            for _ in range(draw.choice((1, 3, 70 if most < 40 else 2)))
        ]
        case = Case(batch, **variant, page=draw.choice((1, 7, 16, 64, 256)), sinks=draw.random() < 0.3)
        case.top_k = draw.choice((1, 64, 100, 2048)) if seed % 2 else 0
        case.counts, case.causal = draw.random() < 0.5, draw.random() < 0.8
        case.apart = depth > v_depth and case.cache != "e4m3_656" and draw.random() < 0.3
        case.scale = draw.choice((0.07, 0.07, 1.0, -0.07, 0.0))
        passes(case, family)


def test_every_setting(arch, large_shared_memory):
    configs = ["family=mma bm=16", "family=mma least_share=9"]
    if large_shared_memory:
        configs += ["family=mma bm=32 stages=3"]
    if arch == 90:
        configs += ["family=mma bm=16 stages=2 blocks=2"]
        configs += [f"family=wgmma {pins}" for pins in ("tma=0", "streaming=1", "lag=0", "least_share=7")]
    passes(Case([*UNEVEN, (1, 40000)], heads=64), *configs)
    passes(Case([(4, 5000)], heads=64, cache="e4m3_656", top_k=2048), *configs)


def test_more_items_than_blocks_and_more_parts_than_a_warp_loads(family):
    passes(Case([(1, 130)] * 300 + [(2, 900)]), family)
    passes(Case([(1, 131072)]), family)


def test_a_batch_of_equal_queries_needs_no_offsets(family):
    instance = Instance(Case([(2, 700), (2, 90), (2, 1)]))
    keywords = instance.keywords | {"q": instance.q.unflatten(0, (3, 2)), "q_offsets": None}
    out, lse = hotforge.latent_attention(**keywords, return_lse=True, config=family)
    assert out.shape == (3, 2, 16, 512)
    instance.check(out, lse.transpose(0, 1).flatten(1))
    instance.check(hotforge.latent_attention(**keywords, out_dtype=torch.float32, config=family))


@pytest.mark.parametrize("filler", [0, -1, 3])
def test_offsets_may_be_padded(family, filler):
    instance = Instance(Case([(1, 300), (2, 70), (0, 0), (0, 0)], padding=(0, 2)))
    instance.check(*run(instance, family, q_offsets=int32([0, 1, 3, filler, filler])))


def test_a_token_keeps_its_bits_in_any_batch(family):
    instance = Instance(Case([(3, 5000), *UNEVEN], sinks=True))
    whole = run(instance, family, batch_invariant=True)
    instance.check(*whole)
    table = instance.keywords["page_table"][:1]
    alone = {"q": instance.q[1:2], "q_offsets": None, "page_table": table, "kv_lengths": int32([4999])}
    out = hotforge.latent_attention(**instance.keywords | alone, batch_invariant=True, config=family)
    assert torch.equal(out, whole[0][1:2])


def test_a_graph_follows_the_lengths(family):
    instance = Instance(Case([(1, 9000), (1, 40), (1, 2000)]))
    lengths = int32([1, 1, 1])
    run(instance, family, kv_lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(instance, family, kv_lengths=lengths)
    lengths.copy_(instance.keywords["kv_lengths"])
    graph.replay()
    instance.check(*results)
    assert torch.equal(results[0], run(instance, family)[0])


@pytest.mark.smoke
def test_wild_lengths_offsets_and_pages_stay_inside_their_tensors(family):
    instance = Instance(Case(UNEVEN, heads=20, page=16))
    wild = {
        "kv_lengths": int32([1 << 30, -5, 70, 1 << 20, 9, 0]),
        "q_offsets": int32([0, 9, 2, 99, -1, 7, 12]),
    }
    run(instance, family, **wild, page_table=instance.keywords["page_table"] * -7919)
    instance.check(*run(instance, family))


@pytest.mark.parametrize(
    "keys", [{}, {"top_k": 256, "kv_dtype": "e4m3_656"}, {"kv_dtype": "e4m3", "lse": True}]
)
def test_the_tuner_finds_every_candidate_right(gpu, keys):
    case = {"op": "latent_attention", "heads": 20, "batch": [[3, 2, 1000], [1, 1, 5000]], **keys}
    (search,) = hotforge.prewarm({"version": 1, "cases": [case]}, retune=True).searches
    assert search.status == "tuned"
    assert {trial.status for trial in search.trials} == {"timed"}
