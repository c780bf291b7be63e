"""Whole engines, and random batches like those that they send."""

from bench import draws, sweep
from bench.comparison import LABELS
from bench.report.markdown import SPREAD, ratio, spread, table
from bench.results import Record


def engines(runs: dict[str, Record]) -> str:
    loads = list(next(iter(runs.values()))["stock"]["tokens_per_second"])
    rows = []
    for title, run in runs.items():
        stock, ours = (run[name]["tokens_per_second"] for name in ("stock", "hotforge"))
        cells = [f"{stock[n]:,.0f} → {ours[n]:,.0f}, {ratio(ours[n] / stock[n])}" for n in loads]
        noise = max(each for side in run.values() for each in side["spread"].values())
        before, after = (
            run[name]["gpu_ms"]["all"] - run[name]["gpu_ms"]["other"] for name in ("stock", "hotforge")
        )
        rows.append([title, *cells, f"{noise:.0%}", f"{before:,.0f} → {after:,.0f}, {ratio(before / after)}"])
    return table(["tokens a second, stock → plugin", *loads, "widest spread", "replaced kernels, ms"], rows)


def sweep_ratios(sweeps: dict[str, Record]) -> dict[tuple[str, str], list[float]]:
    """By operation and peer."""
    rows = {}
    for name, kind in draws.KINDS.items():
        for peers in kind.comparisons if name in sweeps else ():
            if ratios := [each for each, _ in sweep.ratios(sweeps[name], peers)]:
                rows[kind.title, " or ".join(LABELS[peer] for peer in peers)] = ratios
    return rows


def sweep_table(sweeps: dict[str, Record]) -> str:
    by_title = {draws.KINDS[name].title: record for name, record in sweeps.items()}
    rows = []
    for (title, peer), ratios in sweep_ratios(sweeps).items():
        record = by_title[title]
        counts = sweep.failures(record), len(record["cases"]), record["seed"]
        rows.append([title, peer, *spread(ratios), *map(str, counts)])
    return table(["untuned gain", "over", *SPREAD, "failed", "drawn", "seed"], rows)
