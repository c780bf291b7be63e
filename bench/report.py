"""Rewrites the tables and the chart of docs/performance.md from the results file."""

import argparse
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

from bench import FOLDER, chart, results, tuning
from bench.cases import SERVING, read
from bench.comparison import LABELS, OTHER_RUN, Figure, lacks_kernel, others, ours, speedup
from bench.results import Record, Results

BEGIN = "<!-- Written by `python3 -m bench.report`, down to the next such comment. -->"
END = "<!-- End of what bench.report writes. -->"
TITLES = {
    "prefill": "Prefill attention",
    "functor": "Attention with a user's functor",
    "decode": "Decode attention",
    "e4m3": "Cases from above with an e4m3 cache",
    "invariant": "Cases from above with `batch_invariant`",
    "index": "FP8 indexer",
    "gemv": "NVFP4 GEMV",
    "constant": "NVFP4 GEMV with `constant_weights`, which reads ahead of the previous kernel's end",
    "latent": "Latent attention",
    "topk": "Top-k",
}
SERVING_ENDING = ", as engines call it"
# The case, the figure, its meaning and its unit in microseconds.
HOST_ROWS = [
    ("host/startup", "first_call_cold_us", "First call, empty cache (ms)", 1000),
    ("host/startup", "first_call_warm_us", "First call in a later process (ms)", 1000),
    ("host/python", "us", "Python call (µs)", 1),
    ("host/python", "drop_in_us", "Python call of `flash_attn_func` (µs)", 1),
    ("host/python", "append_kv_us", "Python call of `append_kv` (µs)", 1),
    ("host/startup", "one_call_us", "C++ call (µs)", 1),
    ("host/startup", "prepared_us", "C++ call of a prepared plan (µs)", 1),
    ("host/startup", "bare_launch_us", "Bare launch of an empty kernel (µs)", 1),
]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _columns(rows: list[dict[str, Figure]]) -> list[str]:
    names = {name for figures in rows for name in figures}
    return [name for name in LABELS if name in names] + sorted(names - LABELS.keys())


def _labels(names: list[str]) -> list[str]:
    return [LABELS.get(name, name) for name in names]


def _cells(record: Record, names: list[str], key: str = "us", unit: float = 1) -> list[str]:
    us, figures = ours(record, key), others(record, key)
    absent = "no kernel" if lacks_kernel(record) else "no result"
    peers = [
        f"{figures[name].us / unit:.1f}{figures[name].mark}" if name in figures else "" for name in names
    ]
    return [absent if us is None else f"{us / unit:.1f}", *peers]


def _verdicts(record: Record) -> list[str]:
    us, best, target = ours(record), speedup(record), record["target_us"]
    if us is None:
        return [""] * 4
    # FLOPs mean little for a case that has a read floor, and bytes for one that has none.
    bound = "floor" in others(record) and record["flops"] < 50 * record["bytes"]
    rate = f"{record['bytes'] / us / 1e6:.2f} TB/s" if bound else f"{record['flops'] / us / 1e6:.0f} TFLOP/s"
    ratio = f"{best[0]:.3f}x{best[1].mark}{'' if best[0] >= 1 else ' **slower**'}" if best else ""
    goal = f"{target:.1f} {'met' if us <= target else '**missed**'}" if target else ""
    return [rate, ratio, goal, record["times"]["hotforge"].get("origin", "")]


def _group(title: str, cases: dict[str, Record]) -> list[str]:
    names = _columns([others(record) for record in cases.values()])
    rows = [
        [
            case_id.partition("/")[2] or case_id,
            *_cells(record, names),
            *_verdicts(record),
        ]
        for case_id, record in cases.items()
    ]
    header = ["case", "hotforge", *_labels(names), "rate", "over best peer", "target", "config"]
    parts = [f"### {title}", _table(header, rows)]
    speedups = [best for record in cases.values() if (best := speedup(record))]
    if len(speedups) > 1:
        mean = statistics.geometric_mean(ratio for ratio, _ in speedups)
        mark = max(peer.mark for _, peer in speedups)
        parts.append(
            f"Geometric mean of {len(speedups)} of {len(cases)} cases: {mean:.3f}x{mark} the best peer."
        )
    for case_id, record in cases.items():
        if us := ours(record, "sustained_us"):
            peers = "".join(
                f", {each.label} {each.us:.0f}" for each in others(record, "sustained_us").values()
            )
            parts.append(f"`{case_id}` under a second of steady load: hotforge {us:.0f}{peers}.")
    return parts


def _host(cases: dict[str, Record]) -> list[str]:
    rows = [
        (meaning, cases[case_id], key, unit) for case_id, key, meaning, unit in HOST_ROWS if case_id in cases
    ]
    names = _columns([others(record, key) for _, record, key, _ in rows])
    cells = [[meaning, *_cells(record, names, key, unit)] for meaning, record, key, unit in rows]
    return ["### Start-up and host cost", _table(["", "hotforge", *_labels(names)], cells)] if rows else []


def _tuning(record: Record) -> list[str]:
    drawn = record["drawn"]
    rows = []
    for case_id, each in drawn.items():
        case = each["case"]
        queries = [queries for _, queries, _ in case["batch"]]
        rows.append(
            [
                case_id.partition("/")[2],
                f"{case['heads']}/{case['kv_heads']} x {case['depth']}",
                f"pages of {case['page']}" if "page" in case else case["layout"],
                f"{sum(queries)} in {len(queries)}",
                *(f"{each[key]:.1f}" for key in ("default_us", "tuned_us", "again_us")),
            ]
        )
    listed, drift = record["listed"], max(map(tuning.drift, drawn.values()))
    return [
        "### Defaults and tuning",
        f"In the geometric mean, untuned defaults take {tuning.gap(listed):.1%} longer than tuned configs on "
        f"the {len(listed)} listed cases, and {tuning.gap(drawn):.1%} longer on {len(drawn)} shapes drawn at "
        f"random. Tuning those again changes no time by more than {drift:.1%}. These are the tuner's own "
        f"times, on an {record['gpu']}.",
        _table(["model", "heads", "keys", "queries in sequences", "default", "tuned", "tuned again"], rows),
    ]


def _deployment(record: Record) -> list[str]:
    serving, look_up = record["serving"], record["look_up"]["shipped"]
    return [
        "### Deployment",
        f"On an {record['gpu']}, Llama 3.1 8B's `config.json` pre-warms with tuning in "
        f"{record['seconds']:.0f} s: {record['tuned']} searches and {record['compiled']} compiles, for "
        f"{record['buckets']:,} buckets. The exported file has {record['shipped_bytes'] / 1e6:.2f} MB. "
        f"With it, a frozen process without NVRTC ran {serving['batches']:,} random batches with "
        f"{serving['compiles']} compiles and {serving['wrong']} wrong results.",
        f"Opening a shipped cache and finding one kernel takes {look_up['us_at_100']} µs at 100 entries, and "
        f"{look_up['us_at_10000']} µs at 10,000 (medians, with the file in the page cache).",
    ]


def _kernel_cases(merged: Results) -> dict[str, Record]:
    return {case_id: record for case_id, record in merged["cases"].items() if not case_id.startswith("host/")}


def _groups(merged: Results) -> dict[str, dict[str, Record]]:
    """The cases under each title. Those of serving.json have tables, and so means, of their own."""
    serving = {case["id"] for case in read([SERVING])}
    groups: dict[str, dict[str, Record]] = {
        title + ending: {} for ending in ("", SERVING_ENDING) for title in TITLES.values()
    }
    for case_id, record in _kernel_cases(merged).items():
        name = case_id.partition("/")[0]
        title = TITLES.get(name, name) + (SERVING_ENDING if case_id in serving else "")
        groups.setdefault(title, {})[case_id] = record
    return {title: cases for title, cases in groups.items() if cases}


def tables(merged: Results, chart_name: str) -> str:
    parts = [
        f"![hotforge's speed over the fastest peer in each case]({chart_name})",
        f"Times are in microseconds. {OTHER_RUN} marks a figure that was not measured in the same run as "
        f"hotforge's, and any ratio to it. Figures of peers that the benchmark cannot run are from "
        f"{merged['other_run']}.",
    ]
    for title, cases in _groups(merged).items():
        parts += _group(title, cases)
    keys = list(dict.fromkeys(key for facts in merged["runs"].values() for key in facts))
    runs = [[run, *(str(facts.get(key, "")) for key in keys)] for run, facts in merged["runs"].items()]
    parts += _tuning(merged["tuning"]) if "tuning" in merged else []
    parts += _deployment(merged["deployment"]) if "deployment" in merged else []
    parts += [*_host(merged["cases"]), "### Hardware and versions", _table(["run", *keys], runs)]
    return "\n\n".join(parts)


def write(merged: Results, page: Path) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} has no place for the tables; add the lines {BEGIN} and {END}")
    picture = page.with_suffix(".svg")
    text = f"{before}{BEGIN}\n\n{tables(merged, picture.name)}\n\n{END}{after}"
    gpus = " and ".join(sorted({facts["gpu"] for facts in merged["runs"].values()}))
    picture.write_text(chart.draw(_kernel_cases(merged), gpus), encoding="utf-8")
    page.write_text(text, encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 -m bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.PATH, metavar="FILE")
    parser.add_argument("--page", type=Path, default=FOLDER.parent / "docs/performance.md", metavar="FILE")
    options = parser.parse_args()
    try:
        merged = results.load(options.results)
        if not merged["cases"]:
            raise ValueError(f"{options.results} has no results; run python3 -m bench.run on a GPU first")
        write(merged, options.page)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
