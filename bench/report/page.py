"""Puts the tables and charts in the page, between two markers."""

from pathlib import Path

from bench.comparison import OTHER_RUN
from bench.report import cases, charts, costs, serving
from bench.report.markdown import table
from bench.results import Results

BEGIN = "<!-- Written by `python3 -m bench.report`, down to the next such comment. -->"
END = "<!-- End of what bench.report writes. -->"


def render(merged: Results, stem: str) -> tuple[str, dict[str, str]]:
    """The text, and the charts by file name."""
    parts, pictures = [], {}
    if "engines" in merged:
        parts += [
            "## Inside an engine",
            "The plugin is untuned. [Engine method](#engine-method) describes the models and loads.",
            serving.engines(merged["engines"]),
        ]
    if sweeps := merged.get("sweeps"):
        gpus = " and ".join(sorted({sweep["gpu"] for sweep in sweeps.values()}))
        pictures[f"{stem}-sweeps.svg"] = charts.histograms(serving.sweep_ratios(sweeps), gpus)
        parts += [
            "## Random batches",
            "These are drawn from real models' shapes, with the lengths, pages and bounds that engines send."
            "\nA case that the peer refuses or gets wrong has no gain. Failures are hotforge's.",
            f"![The distribution of hotforge's gain on random batches]({stem}-sweeps.svg)",
            serving.sweep_table(sweeps),
        ]
    kernels = {name: record for name, record in merged["cases"].items() if not name.startswith("host/")}
    gpus = " and ".join(sorted({facts["gpu"] for facts in merged["runs"].values()}))
    pictures[f"{stem}.svg"] = charts.bars(kernels, gpus)
    parts += [
        "## Named cases",
        f"Times are in microseconds, and gains are over each case's fastest peer. {OTHER_RUN} marks a figure "
        f"from another run, on {merged['other_run']}.",
        cases.summary(kernels),
        f"![hotforge's gain over the fastest peer in each case]({stem}.svg)",
        *cases.tables(kernels),
        *costs.host(merged["cases"]),
    ]
    parts += costs.defaults(merged["tuning"]) if "tuning" in merged else []
    parts += costs.deployment(merged["deployment"]) if "deployment" in merged else []
    keys = list(dict.fromkeys(key for facts in merged["runs"].values() for key in facts))
    runs = [[run, *(str(facts.get(key, "")) for key in keys)] for run, facts in merged["runs"].items()]
    return "\n\n".join([*parts, "## Hardware and versions", table(["run", *keys], runs)]), pictures


def write(merged: Results, page: Path) -> None:
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} has no place for the tables; add the lines {BEGIN} and {END}")
    text, pictures = render(merged, page.stem)
    for name, picture in pictures.items():
        page.with_name(name).write_text(picture, encoding="utf-8")
    page.write_text(f"{before}{BEGIN}\n\n{text}\n\n{END}{after}", encoding="utf-8")
