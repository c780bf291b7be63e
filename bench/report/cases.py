"""The named cases: a summary, and a table for each kind."""

from bench.cases import SERVING, read
from bench.comparison import FORMS, failed, fastest_peer, others, ours, speedup
from bench.report.markdown import SPREAD, peer_cells, peer_columns, ratio, spread, table
from bench.results import Record

TITLES = {
    "prefill": "Prefill attention",
    "functor": "Attention with a user's functor",
    "decode": "Decode attention",
    "e4m3": "Cases from above with an e4m3 cache",
    "invariant": "Cases from above with `batch_invariant`",
    "index": "FP8 indexer",
    "gemv": "NVFP4 products",
    "constant": "NVFP4 products with `constant_weights`, which reads ahead of the previous kernel's end",
    "latent": "Latent attention",
    "topk": "Top-k",
}
SERVING_ENDING = ", as engines call it"


def _groups(cases: dict[str, Record]) -> dict[str, dict[str, Record]]:
    """The cases under each title. Those of serving.json have tables, and so means, of their own."""
    serving = {case["id"] for case in read([SERVING])}
    groups: dict[str, dict[str, Record]] = {
        title + ending: {} for ending in ("", SERVING_ENDING) for title in TITLES.values()
    }
    for case_id, record in cases.items():
        name = case_id.partition("/")[0]
        title = TITLES.get(name, name) + (SERVING_ENDING if case_id in serving else "")
        groups.setdefault(title, {})[case_id] = record
    return {title: group for title, group in groups.items() if group}


def _mark(record: Record) -> str:
    return peer.mark if (peer := fastest_peer(record)) else ""


def _rate(record: Record) -> str:
    if not (us := ours(record, "tuned") or ours(record)):
        return ""
    # FLOPs mean little for a case that has a read floor, and bytes for one that has none.
    if "floor" in others(record) and record["flops"] < 50 * record["bytes"]:
        return f"{record['bytes'] / us / 1e6:.2f} TB/s"
    return f"{record['flops'] / us / 1e6:.0f} TFLOP/s"


def _group(title: str, cases: dict[str, Record]) -> list[str]:
    peers = peer_columns([others(record) for record in cases.values()])
    rows = [
        [
            case_id.partition("/")[2] or case_id,
            *(f"{us:.1f}" if (us := ours(record, form)) else "**failed**" * failed(record) for form in FORMS),
            *peer_cells(others(record), peers),
            *(ratio(speedup(record, form), _mark(record)) for form in FORMS),
            _rate(record),
        ]
        for case_id, record in cases.items()
    ]
    header = ["case", *FORMS, *peers.values(), *(f"{form} gain" for form in FORMS), "rate"]
    parts = [f"### {title}", table(header, rows)]
    for case_id, record in cases.items():
        if steady := [f"{form} {us:.0f}" for form in FORMS if (us := ours(record, form, "sustained_us"))]:
            steady += [f"{each.label} {each.us:.0f}" for each in others(record, "sustained_us").values()]
            parts.append(f"`{case_id}` under a second of steady load: {', '.join(steady)}.")
    return parts


def summary(cases: dict[str, Record]) -> str:
    rows = []
    for title, group in _groups(cases).items():
        if compared := [record for record in group.values() if fastest_peer(record)]:
            rows.append([title])
            for form in FORMS:
                ratios = [each for record in compared if (each := speedup(record, form))]
                rows[-1] += spread(ratios, max(map(_mark, compared)))
    return table(["gain", *(name for form in FORMS for name in (f"{form}: {SPREAD[0]}", *SPREAD[1:]))], rows)


def tables(cases: dict[str, Record]) -> list[str]:
    return [part for title, group in _groups(cases).items() for part in _group(title, group)]
