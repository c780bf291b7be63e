"""The largest calls that an SGLang makes."""

from typing import Any

from sglang.srt.runtime_context import get_schedule, get_spec

from hotforge.engines.cases import Limits


def limits_of(runner: Any) -> Limits:
    """A rare setting may pass these, so each call is checked against them."""
    schedule, keys = get_schedule(), runner.model_config.context_len
    sequences, step = len(runner.req_to_token_pool.req_to_token), get_spec().speculative_num_draft_tokens or 1
    chunk = schedule.chunked_prefill_size or 0
    # Without chunks, a batch takes its first prompt whole.
    prompts = chunk if chunk > 0 else max(schedule.max_prefill_tokens, keys)
    return Limits(sequences=sequences, tokens=prompts + sequences * step, keys=keys, step=step)
