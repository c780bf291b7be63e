"""The largest calls that a vLLM can make."""

from typing import Any

from hotforge.engines.cases import Limits


def limits_of(config: Any) -> Limits:
    scheduler = config.scheduler_config
    draft = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    # A batch is padded to its graph's size, and a drafter adds tokens to the scheduler's.
    graph = config.compilation_config.max_cudagraph_capture_size or 0
    return Limits(
        sequences=max(scheduler.max_num_seqs, graph),
        tokens=max(scheduler.max_num_batched_tokens + scheduler.max_num_seqs * draft, graph),
        keys=config.model_config.max_model_len,
        step=1 + draft,
    )
