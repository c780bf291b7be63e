"""The benchmark's results file, and the page that is made of it."""

from xml.etree import ElementTree

import pytest

from bench import FOLDER, cases, results, run
from bench.report import charts, page

PEERS = results.read_json(FOLDER / "peers.json")
PREFILL, DECODE = "prefill/llama8b-4x4k", "decode/llama8b-1x32k"


@pytest.fixture
def merged(tmp_path):
    return results.load(tmp_path / "absent.json")


def add(merged, run_id, case_id, gpu="H100", **times):
    times = {name: time if isinstance(time, dict) else {"us": time} for name, time in times.items()}
    measured = {"flops": 550e9 if case_id == PREFILL else 1e6, "bytes": 134e6, "times": times}
    return results.merge(merged, PEERS, run_id, {"gpu": gpu}, case_id, measured)


def row(merged, name):
    return next(line for line in page.render(merged, "page")[0].splitlines() if line.startswith(f"| {name}"))


def test_recorded_figures_belong_to_cases():
    ids = [case["id"] for case in cases.all_cases(cases.WORKLOADS)]
    assert len(set(ids)) == len(ids)
    assert PEERS["cases"].keys() < set(ids)


def test_both_forms_are_compared_with_the_fastest_peer_and_losses_are_bold(merged):
    add(merged, "a", DECODE, hotforge=55, tuned=40, cudnn=50, fa2=52, floor=38)
    assert row(merged, "llama8b-1x32k").startswith("| llama8b-1x32k | 55.0 | 40.0 | 50.0 | 52.0 | 38.0 |")
    assert row(merged, "llama8b-1x32k").endswith("| **0.909x** | 1.250x | 3.35 TB/s |")
    assert row(merged, "Decode attention").count("1 of 1") == 1


def test_a_time_from_a_tuned_cache_is_not_called_untuned(merged):
    add(merged, "a", DECODE, hotforge={"us": 40, "origin": "tuned"}, cudnn=50)
    assert row(merged, "llama8b-1x32k").startswith("| llama8b-1x32k |  | 40.0 |")


def test_a_tuned_time_keeps_its_steady_load_and_the_smallest_loss_counts(merged):
    add(
        merged,
        "a",
        "decode/new",
        hotforge={"us": 100.1, "sustained_us": 120, "origin": "tuned"},
        new_peer=100,
    )
    assert "steady load: tuned 120." in page.render(merged, "page")[0]
    assert "| 100.1 | 100.0 |  | **0.999x** |" in row(merged, "new")
    assert row(merged, "Decode attention").endswith("| 1 of 1 |")


def test_a_failed_case_is_drawn_though_it_has_no_peer(merged):
    add(merged, "a", "decode/d512", hotforge={"error": "WrongResultError: row 3"})
    assert "failed" in charts.bars(merged["cases"], "H100")


def test_a_later_run_keeps_other_cases_and_marks_the_peers_it_did_not_time(merged):
    add(merged, "a", PREFILL, hotforge=900, cudnn=750, fa3=800)
    add(merged, "a", DECODE, hotforge=50, cudnn=55)
    assert "| 800.0 | 750.0 | 776.0† | **0.833x** |" in row(merged, "llama8b-4x4k")
    add(merged, "b", PREFILL, hotforge=700, fa3={"skipped": "missing"})
    assert "| 800.0† | 750.0† | 776.0† | 1.071x† |  | 786 TFLOP/s" in row(merged, "llama8b-4x4k")
    assert "| 1.100x |" in row(merged, "llama8b-1x32k")


def test_times_from_another_gpu_and_unused_runs_are_dropped(merged):
    add(merged, "a", PREFILL, hotforge=900, cudnn=910)
    assert list(add(merged, "b", PREFILL, gpu="H200", hotforge=700)["times"]) == ["hotforge"]
    assert list(merged["runs"]) == ["b"]


def test_a_failure_replaces_an_older_time(merged):
    add(merged, "a", PREFILL, hotforge=700)
    record = add(merged, "b", PREFILL, hotforge={"error": "WrongResultError: row 3"}, cudnn=900)
    assert "| **failed** |" in row(merged, "llama8b-4x4k")
    assert "row 3" in run.summary(PREFILL, record["times"])
    assert "failed" in charts.bars(merged["cases"], "H100")


def test_serving_cases_have_their_own_means(merged):
    add(merged, "a", PREFILL, hotforge=388)
    add(merged, "a", "prefill/page1", hotforge=300, fa3=330)
    assert row(merged, "Prefill attention |").startswith("| Prefill attention | 2.000x† |")
    assert row(merged, "Prefill attention,").startswith("| Prefill attention, as engines call it | 1.100x |")


def test_the_page_leads_with_engines_and_then_sweeps(merged, tmp_path):
    path = tmp_path / "results.json"
    add(merged, "a", PREFILL, hotforge=700)
    results.save(merged, path)
    drawn = [{"hotforge": 10, "fa3": 30, "flashmla": 20}, {"hotforge": 10, "fa3": 9.9}, {"fa3": 5}]
    sweep = {"gpu": "H100", "seed": 7, "cases": [{"id": "x", **times} for times in drawn]}
    results.put(path, "sweeps", "latent", sweep)
    speeds = {
        name: {
            "tokens_per_second": {"prefill": rate},
            "spread": {"prefill": 0.02},
            "gpu_ms": {"all": ms, "other": 10},
        }
        for name, rate, ms in (("stock", 1000, 90), ("hotforge", 1500, 50))
    }
    results.put(path, "engines", "vllm, qwen3", speeds)
    text, pictures = page.render(results.load(path), "page")
    assert (
        text.index("| vllm, qwen3 | 1,000 → 1,500, 1.500x | 2% | 80 → 40, 2.000x |")
        < text.index("| 1.407x | **0.990x** to 2.000x | 1 of 2 | 1 | 3 | 7 |")
        < text.index("| llama8b-4x4k")
    )
    _, loss, win = ElementTree.fromstring(pictures["page-sweeps.svg"]).findall("{*}rect")
    assert (loss.get("fill"), win.get("fill")) == (charts.SLOWER, charts.FASTER)


def test_the_published_page_is_that_of_the_published_results():
    text, _ = page.render(results.load(results.PATH), "performance")
    assert text in (FOLDER.parent / "docs/performance.md").read_text(encoding="utf-8")


def test_the_page_changes_only_between_its_markers(merged, tmp_path):
    add(merged, "a", PREFILL, hotforge={"us": 970, "sustained_us": 1000})
    add(merged, "a", DECODE, hotforge=40, cudnn=50)
    add(merged, "a", "host/python", hotforge={"first_call_cold_us": 1_200_000})
    path = tmp_path / "performance.md"
    path.write_text(f"above\n{page.BEGIN}\nstale\n{page.END}\nbelow\n", encoding="utf-8")
    page.write(merged, path)
    text = path.read_text(encoding="utf-8")
    assert (text[:6], text[-6:], "stale" in text) == ("above\n", "below\n", False)
    assert "steady load: untuned 1000, upstream FA3† 920" in text
    assert "| First Python call, empty cache (ms) | 1200.0 | 750.0† |" in text
    page.write(merged, path)
    assert path.read_text(encoding="utf-8") == text

    _, loss, win = ElementTree.parse(path.with_suffix(".svg")).findall("{*}rect")
    assert (loss.get("fill"), loss.get("opacity")) == (charts.SLOWER, "0.5")
    assert (win.get("fill"), win.get("opacity")) == (charts.FASTER, "1")
    assert loss.get("width") == win.get("width")  # 0.8x and 1.25x


def test_a_page_without_markers_is_left_alone(merged, tmp_path):
    path = tmp_path / "page.md"
    path.write_text("mine\n")
    with pytest.raises(ValueError, match="no place for the tables"):
        page.write(merged, path)
    assert path.read_text() == "mine\n"
