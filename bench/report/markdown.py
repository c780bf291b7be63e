"""What the page's tables share."""

import statistics
from collections.abc import Iterable

from bench.comparison import LABELS, Figure

SPREAD = ["geometric mean", "range", "slower in"]


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratio(value: float | None, mark: str = "") -> str:
    """A loss is bold."""
    if value is None:
        return ""
    return f"{value:.3f}x{mark}" if value >= 1 else f"**{value:.3f}x**{mark}"


def spread(ratios: list[float], mark: str = "") -> list[str]:
    """The cells under SPREAD."""
    if not ratios:
        return [""] * len(SPREAD)
    return [
        ratio(statistics.geometric_mean(ratios), mark),
        f"{ratio(min(ratios))} to {ratio(max(ratios))}",
        f"{sum(each < 1 for each in ratios)} of {len(ratios)}",
    ]


def peer_columns(rows: list[dict[str, Figure]]) -> dict[str, str]:
    """The label of each peer that some row has."""
    names = {name for figures in rows for name in figures}
    return {name: LABELS.get(name, name) for name in [*LABELS, *sorted(names)] if name in names}


def peer_cells(figures: dict[str, Figure], names: Iterable[str], unit: float = 1) -> list[str]:
    return [f"{figures[name].us / unit:.1f}{figures[name].mark}" if name in figures else "" for name in names]
