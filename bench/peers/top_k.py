"""vLLM's top-k kernels: one for prompts, and two for decoding."""

from typing import Any

import torch

from bench.peers import bind
from bench.trial import Call

# More rows than this are taken to be a prompt's.
DECODE_ROWS = 1024
DECODE_K = (512, 1024, 2048)
COOPERATIVE_ROWS = 32
WORKSPACE_BYTES = 1 << 20


def select(scores: Any, lengths: Any, out: Any) -> Call:
    """Fills `out` [rows, k] with the indices of the largest among each row's first `lengths` scores."""
    (rows, keys), k = scores.shape, out.shape[1]
    if rows > DECODE_ROWS or k not in DECODE_K:
        kernel = bind(
            "_C",
            "top_k_per_row_prefill",
            logits=scores,
            rowStarts=torch.zeros_like(lengths),
            rowEnds=lengths,
            indices=out,
            numRows=rows,
            stride0=scores.stride(0),
            stride1=scores.stride(1),
            topK=k,
        )
    else:
        cooperative = rows <= COOPERATIVE_ROWS and scores.stride(0) % 4 == 0
        kernel = bind(
            "_C",
            "cooperative_topk" if cooperative else "persistent_topk",
            logits=scores,
            lengths=lengths,
            output=out,
            workspace=torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8),
            k=k,
            max_seq_len=keys,
        )

    def call() -> Any:
        kernel()
        return out

    return call
