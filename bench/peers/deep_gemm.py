"""DeepGEMM's indexer kernels, which it compiles with nvcc. Scores outside the mask are left unwritten."""

import functools
import importlib.util
import sys
from typing import Any

from bench.peers import find
from bench.trial import Call

HEADS = (32, 64)
DEPTH, PAGE = 128, 64
PAGED_QUERIES = (1, 2)


@functools.cache
def _library() -> Any:
    spec = importlib.util.spec_from_file_location("deep_gemm", find("third_party/deep_gemm/__init__.py"))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def ragged(q: Any, weights: Any, k: Any, scales: Any, starts: Any, ends: Any) -> Call:
    """Scores each of q [tokens, H, D] against its range of k [N, D], into those columns of [tokens, N]."""
    return functools.partial(
        _library().fp8_fp4_mqa_logits, (q, None), (k, scales), weights, starts, ends, clean_logits=False
    )


def paged(q: Any, weights: Any, cache: Any, page_table: Any, lengths: Any, columns: int) -> Call:
    """Scores each of q [B, n, H, D] against its first `lengths` [B, n] keys, into [B * n, columns]."""
    library = _library()
    schedule = library.get_paged_mqa_logits_metadata(lengths, PAGE, library.get_num_sms())
    arguments = ((q, None), cache, weights, lengths, page_table, schedule, columns)
    return functools.partial(library.fp8_fp4_paged_mqa_logits, *arguments, clean_logits=False)
