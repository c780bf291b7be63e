"""hotforge against each case's fastest peer, as an SVG bar chart."""

import math
from html import escape

from bench.comparison import OTHER_RUN, lacks_kernel, others, ours, speedup
from bench.results import Record

WIDTH, ROW, TOP = 840, 18, 66
PLOT_LEFT, PLOT_RIGHT = 230, 630
FASTER, SLOWER = "#1f6fb2", "#c8501e"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def draw(cases: dict[str, Record], gpu: str) -> str:
    """The scale is logarithmic, so that a loss is as long as the win that would undo it."""
    # A case with no peer or no kernel has nothing to draw. One in which hotforge failed keeps its row.
    speedups = {
        case_id: speedup(record)
        for case_id, record in cases.items()
        if not lacks_kernel(record) and (others(record).keys() - {"floor"} or ours(record) is None)
    }
    ratios = [best[0] for best in speedups.values() if best]
    low, high = math.log(min([0.8, *ratios])), math.log(max([1.25, *ratios]))

    def x(ratio: float) -> float:
        return PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * (math.log(ratio) - low) / (high - low)

    bottom = TOP + ROW * len(speedups)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(
            12, 22, f"hotforge's speed over the fastest peer, on {gpu}", 'font-size="15" font-weight="bold"'
        ),
        _text(12, bottom + 24, f"Pale bars and {OTHER_RUN}: the peer was timed in another run."),
    ]
    last_tick = -math.inf
    for tick in (1 / 64, 1 / 16, 0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 4, 8):
        crowded = tick != 1 and min(x(tick) - last_tick, abs(x(tick) - x(1))) < 40
        if low <= math.log(tick) <= high and not crowded:
            last_tick, colour = x(tick), "#222" if tick == 1 else "#ddd"
            parts.append(f'<path d="M{x(tick):.1f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
            parts.append(_text(x(tick), TOP - 10, f"{tick:.3g}x", 'text-anchor="middle"'))
    for row, (case_id, best) in enumerate(speedups.items()):
        y = TOP + ROW * row
        parts.append(_text(12, y + 13, case_id))
        if best is None:
            parts.append(_text(PLOT_RIGHT + 14, y + 13, "no result", f'fill="{SLOWER}"'))
            continue
        ratio, peer = best
        left, right = sorted((x(1), x(ratio)))
        fill = f'fill="{FASTER if ratio >= 1 else SLOWER}"'
        parts.append(
            f'<rect x="{left:.1f}" y="{y + 2}" width="{max(right - left, 1):.1f}" height="{ROW - 4}" {fill} '
            f'opacity="{0.5 if peer.mark else 1}"/>'
        )
        parts.append(_text(PLOT_RIGHT + 14, y + 13, f"{ratio:.3f}x {peer.label}", fill))
    return "\n".join([*parts, "</svg>", ""])
