"""Users' own kernels on a GPU."""

import own_kernels as own
import pytest
import torch

import hotforge

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def tuning(tmp_path):
    return hotforge.Runtime(mode="tune", cache=tmp_path / "cache.db", shipped=[])


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def trials_of(kernel, call, runtime):
    (inspection,) = hotforge.inspect(kernel.workload(call), "trials", runtime=runtime)
    return inspection.trials


def normed(total, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(total.float(), weight.shape, weight.float(), eps).to(total.dtype)


@pytest.mark.smoke
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 4096), (torch.half, 8), (torch.float, 1000)])
def test_the_norm_is_tuned_without_touching_its_residual(tuning, dtype, width):
    x, residual, weight = (
        randn(33, width, dtype=dtype),
        randn(33, width, dtype=dtype),
        randn(width, dtype=dtype),
    )
    total = residual + x
    out = own.rms_norm(x, residual, weight, eps=0.5, runtime=tuning)
    assert torch.equal(residual, total)
    torch.testing.assert_close(out, normed(total, weight, 0.5))
    trials = trials_of(own.rms_norm, {"T": dtype, "rows": 33, "N": width}, tuning)
    assert [trial.status for trial in trials] == ["timed"] * 4


@pytest.mark.parametrize(
    "config",
    [
        "",
        "bm=64 bn=64 bk=32 stages=2 warps_m=4 warps_n=4 group=1",
        "bm=256 bn=64 bk=32 stages=5 warps_m=4 warps_n=2",
        "bm=64 bn=256 stages=2 warps_m=1 warps_n=4",
    ],
)
def test_the_product_is_right_at_ragged_sizes(config, large_shared_memory):
    if "stages=5" in config and not large_shared_memory:
        pytest.skip("needs 100 KB of shared memory")
    a, b = randn(1300, 136, dtype=torch.half), randn(202, 136, dtype=torch.half)
    expected = (a.double() @ b.double().T).half()
    torch.testing.assert_close(own.matmul(a, b, config=config), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32", "e4m3", "int64", "uint8"])
def test_each_kind_of_mistake_loses(tuning, dtype):
    workload = own.accumulate.workload({"T": dtype, "n": 1000})
    (measured,) = hotforge.bench(workload, config="threads=128", runtime=tuning)
    assert measured.ok and "bad=0" in measured.config
    trials = hotforge.inspect(workload, "trials", config="threads=128", runtime=tuning)[0].trials
    outcomes = {int(trial.config.split()[1].removeprefix("bad=")): trial for trial in trials}
    for bad, words in own.MISTAKES.items():
        assert outcomes[bad].status == "wrong" and words in outcomes[bad].detail, outcomes[bad]


def test_indices_and_offsets_are_made_as_declared(tuning):
    table = randn(50, 72, dtype=torch.float)[:, :70]
    ids = torch.randint(50, (200,), device="cuda")
    offsets = torch.arange(0, 201, 10, dtype=torch.int32, device="cuda")
    places = torch.arange(19, -1, -1).to(torch.uint32).cuda()
    sums = own.gather(table, ids, offsets, places, runtime=tuning)
    torch.testing.assert_close(sums, table[ids].view(20, 10, 70).sum(1).flip(0))
    assert tuning.counters().tunings == 1


def test_a_setup_kernel_prepares_a_cursor_that_timing_never_runs_out(tuning):
    cursor, log = torch.tensor([4], dtype=torch.int32, device="cuda"), torch.zeros(5, device="cuda")
    assert own.append(cursor, log, value=1.5, runtime=tuning) is None
    assert (cursor.item(), log.tolist(), tuning.counters().tunings) == (5, [0, 0, 0, 0, 1.5], 1)


def test_a_reference_of_nothing_but_nan_is_refused(tuning):
    with pytest.raises(hotforge.InvalidArgumentError, match="leaves no finite value in out"):
        own.root(randn(64, dtype=torch.float), shift=-100, runtime=tuning)


@pytest.mark.smoke
def test_descriptors_clusters_and_shared_memory(hopper, tuning):
    x = randn(600, 128, dtype=torch.float)[:, 64:]
    assert torch.equal(own.swap_tiles(x, runtime=tuning), x)
    assert [trial.status for trial in trials_of(own.swap_tiles, {"rows": 600}, tuning)] == ["timed"] * 2
    q = randn(2, 100, 5, 64)[:, :, :3]
    assert torch.equal(own.copy_q(q), q)


def test_a_worker_survives_a_fault_and_a_hang_and_the_winner_ships(tuning, tmp_path):
    workload = own.root.workload({"n": 64})
    (search,) = hotforge.prewarm(workload, runtime=tuning).searches
    statuses = {trial.config[-1]: trial.status for trial in search.trials}
    assert statuses == {"0": "timed", "1": "failed", "2": "failed", "3": "timed"}
    hotforge.export_cache(tmp_path / "shipped.db", workload=workload, runtime=tuning)
    frozen = hotforge.Runtime(mode="frozen", cache=tmp_path / "none.db", shipped=[tmp_path / "shipped.db"])
    x = torch.rand(64, device="cuda")
    plan = own.root.prepare(x, runtime=frozen)
    assert (plan.config, plan.origin) == (search.config, "tuned")
    torch.testing.assert_close(plan.run(x), x.sqrt())


@pytest.mark.smoke
def test_a_first_call_may_be_captured(tuning):
    x, residual, weight = randn(5, 256), torch.zeros(5, 256, dtype=torch.bfloat16, device="cuda"), randn(256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = own.rms_norm(x, residual, weight, runtime=tuning)
    graph.replay()
    graph.replay()
    assert torch.equal(residual, 2 * x)
    torch.testing.assert_close(out, normed(2 * x, weight))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_layer_matches_the_eager_one(mode):
    def layer(x, weight, matrix):
        residual = x * 2
        return own.matmul(own.rms_norm(x, residual, weight), matrix), residual

    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    weight, matrix = randn(256), randn(64, 256)
    for rows in (8, 8, 8, 24):
        x = randn(rows, 256)
        assert all(map(torch.equal, compiled(x, weight, matrix), layer(x, weight, matrix)))
