"""What start-up, a call, tuning and deployment cost."""

from bench import tuning
from bench.comparison import others, ours
from bench.report.markdown import peer_cells, peer_columns, table
from bench.results import Record

# The case, the figure, its meaning and its unit in microseconds.
HOST_ROWS = [
    ("host/python", "first_call_cold_us", "First Python call, empty cache (ms)", 1000),
    ("host/python", "first_call_warm_us", "First Python call in a later process (ms)", 1000),
    ("host/startup", "first_call_cold_us", "First C++ call, empty cache (ms)", 1000),
    ("host/startup", "first_call_warm_us", "First C++ call in a later process (ms)", 1000),
    ("host/python", "us", "Python call (µs)", 1),
    ("host/python", "drop_in_us", "Python call of `flash_attn_func` (µs)", 1),
    ("host/python", "append_kv_us", "Python call of `append_kv` (µs)", 1),
    ("host/startup", "one_call_us", "C++ call (µs)", 1),
    ("host/startup", "prepared_us", "C++ call of a prepared plan (µs)", 1),
    ("host/startup", "bare_launch_us", "Bare launch of an empty kernel (µs)", 1),
]


def host(cases: dict[str, Record]) -> list[str]:
    timed = [
        ([meaning, f"{us / unit:.1f}"], others(cases[case_id], key), unit)
        for case_id, key, meaning, unit in HOST_ROWS
        if case_id in cases and (us := ours(cases[case_id], key=key))
    ]
    peers = peer_columns([figures for _, figures, _ in timed])
    rows = [[*cells, *peer_cells(figures, peers, unit)] for cells, figures, unit in timed]
    return ["## Start-up and host cost", table(["", "hotforge", *peers.values()], rows)] if rows else []


def defaults(record: Record) -> list[str]:
    listed, drawn = record["listed"], record["drawn"]
    drift = max(map(tuning.drift, drawn.values()))
    return [
        "## Defaults and tuning",
        f"In the geometric mean, untuned defaults take {tuning.gap(listed):.1%} longer than tuned configs on "
        f"{len(listed)} named cases, and {tuning.gap(drawn):.1%} longer on {len(drawn)} attention shapes "
        f"drawn at random. Tuning those again changes no time by more than {drift:.1%}. "
        f"These are the tuner's own times, on an {record['gpu']}.",
    ]


def deployment(record: Record) -> list[str]:
    serving, look_up = record["serving"], record["look_up"]["shipped"]
    return [
        "## Deployment",
        f"On an {record['gpu']}, Llama 3.1 8B's `config.json` pre-warms with tuning in "
        f"{record['seconds']:.0f} s: {record['tuned']} searches and {record['compiled']} compiles, for "
        f"{record['buckets']:,} buckets. The exported file has {record['shipped_bytes'] / 1e6:.2f} MB. "
        f"With it, a frozen process without NVRTC ran {serving['batches']:,} random batches with "
        f"{serving['compiles']} compiles and {serving['wrong']} wrong results.",
        f"Opening a shipped cache and finding one kernel takes {look_up['us_at_100']} µs at 100 entries, and "
        f"{look_up['us_at_10000']} µs at 10,000 (medians, with the file in the page cache).",
    ]
