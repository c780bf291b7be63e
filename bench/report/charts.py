"""SVG charts of hotforge's speed over its peers'."""

import collections
import math
import statistics
from collections.abc import Iterable
from html import escape

from bench.comparison import FORMS, OTHER_RUN, failed, fastest_peer, speedup
from bench.results import Record

WIDTH, TOP = 840, 66
PLOT_LEFT, PLOT_RIGHT = 230, 630
FASTER, SLOWER = "#1f6fb2", "#c8501e"


def _fill(ratio: float) -> str:
    return f'fill="{FASTER if ratio >= 1 else SLOWER}"'


class _Chart:
    """The scale is logarithmic, so that a loss is as long as the win that would undo it."""

    def __init__(self, title: str, legend: str, ratios: Iterable[float], height: int) -> None:
        ends = [0.8, 1.25, *ratios]
        self._low, self._high = math.log(min(ends)), math.log(max(ends))
        bottom = TOP + height
        self.parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}" '
            'font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
        ]
        self.text(12, 22, title, 'font-size="15" font-weight="bold"')
        self.text(12, bottom + 24, legend)
        last_tick = -math.inf
        for tick in (1 / 64, 1 / 16, 0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 4, 8):
            x = self.x(tick)
            crowded = tick != 1 and min(x - last_tick, abs(x - self.x(1))) < 40
            if self._low <= math.log(tick) <= self._high and not crowded:
                last_tick, colour = x, "#222" if tick == 1 else "#ddd"
                self.parts.append(f'<path d="M{x:.1f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
                self.text(x, TOP - 10, f"{tick:.3g}x", 'text-anchor="middle"')

    def x(self, ratio: float) -> float:
        return PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * (math.log(ratio) - self._low) / (self._high - self._low)

    def text(self, x: float, y: float, words: str, style: str = "") -> None:
        self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>')

    def bar(self, x: float, y: float, width: float, height: float, style: str) -> None:
        self.parts.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}/>'
        )

    def svg(self) -> str:
        return "\n".join([*self.parts, "</svg>", ""])


def bars(cases: dict[str, Record], gpu: str) -> str:
    """A row for each case that has a peer, or in which hotforge failed."""
    row = 18
    rows = {case_id: record for case_id, record in cases.items() if fastest_peer(record) or failed(record)}
    chart = _Chart(
        f"hotforge's speed over the fastest peer, on {gpu}",
        f"Bars are untuned, and dots tuned. Pale bars and {OTHER_RUN}: the peer was timed in another run.",
        filter(None, (speedup(record, form) for record in cases.values() for form in FORMS)),
        row * len(rows),
    )
    for number, (case_id, record) in enumerate(rows.items()):
        y = TOP + row * number
        chart.text(12, y + 13, case_id)
        peer = fastest_peer(record)
        untuned, tuned = speedup(record, "untuned"), speedup(record, "tuned")
        if peer and untuned:
            left, right = sorted((chart.x(1), chart.x(untuned)))
            style = f'{_fill(untuned)} opacity="{0.5 if peer.mark else 1}"'
            chart.bar(left, y + 2, max(right - left, 1), row - 4, style)
        if tuned:
            chart.parts.append(f'<circle cx="{chart.x(tuned):.1f}" cy="{y + row / 2}" r="3" stroke="#fff"/>')
        if failed(record):
            chart.text(PLOT_RIGHT + 14, y + 13, "failed", _fill(0))
        elif peer and (ratio := untuned or tuned):
            chart.text(PLOT_RIGHT + 14, y + 13, f"{ratio:.3f}x {peer.label}", _fill(ratio))
    return chart.svg()


def histograms(rows: dict[tuple[str, str], list[float]], gpu: str) -> str:
    """A row for each operation and peer. A bin starts at 1, so that none holds both wins and losses."""
    row, step = 72, 1.04
    bins = {
        names: collections.Counter(math.floor(math.log(ratio, step)) for ratio in ratios)
        for names, ratios in rows.items()
    }
    chart = _Chart(
        f"Untuned hotforge over its peers on random batches, on {gpu}",
        f"Each bar counts the cases within {step - 1:.0%} of speed. Each row has its own height scale.",
        (step ** (index + end) for counts in bins.values() for index in counts for end in (0, 1)),
        row * len(rows),
    )
    for number, ((operation, peer), ratios) in enumerate(rows.items()):
        base, counts = TOP + row * (number + 1), bins[operation, peer]
        chart.text(12, base - 24, operation, 'font-weight="bold"')
        chart.text(12, base - 8, f"over {peer}")
        for index, count in sorted(counts.items()):
            left, right = chart.x(step**index), chart.x(step ** (index + 1))
            height = max((row - 12) * count / max(counts.values()), 2)
            chart.bar(left, base - height, right - left - 0.5, height, _fill(step**index))
        chart.text(PLOT_RIGHT + 14, base - 24, f"geometric mean {statistics.geometric_mean(ratios):.2f}x")
        chart.text(PLOT_RIGHT + 14, base - 8, f"{min(ratios):.2f}x to {max(ratios):.2f}x")
    return chart.svg()
