"""The indexer, with the shape of its result for torch.compile."""

from typing import Any

from hotforge import _native
from hotforge._tracing import Arguments, output, traceable


def _results(arguments: Arguments) -> tuple[Arguments, Any]:
    q, k, table = arguments["q"], arguments["k"], arguments.get("page_table")
    room = k.shape[0] if table is None else table.shape[1] * k.shape[1]
    bound = arguments.get("max_num_keys", 0)
    if "out" not in arguments:
        arguments["fill_all"] = True
    out = output(arguments, "out", q, (q.shape[0], bound if bound > 0 else room), "fp32")
    return {"out": out}, out


fp8_index = traceable(
    _native.fp8_index, ("q", "q_s", "k", "k_s", "valid_length", "cache_row_offsets"), _results
)
