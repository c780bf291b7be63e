"""The plugin's part in a worker's start-up."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention, MMEncoderAttention

from hotforge.engines.takeover import Takeover, gpu_obstacle
from hotforge.engines.vllm import backends, indexer, latent, logger, nvfp4, top_k


def join(worker: Any, parts: frozenset[str]) -> None:
    """For a worker that has its device, and no model yet."""
    if obstacle := gpu_obstacle(worker.device):
        logger.warning("hotforge stands aside: %s", obstacle)
        return
    takeover = Takeover(worker.device, logger)
    if "attention" in parts:
        backends.register(takeover)
    if "latent" in parts:
        latent.register(takeover)
    if "nvfp4" in parts:
        nvfp4.register(takeover, worker.vllm_config)

    def prepare() -> None:
        if "latent" in parts:
            latent.offer(takeover, worker.vllm_config)
        if "indexer" in parts:
            indexer.offer(takeover, worker.vllm_config)
            top_k.offer(takeover, worker.vllm_config)
        takeover.prepare()

    def finish() -> None:
        prepare()
        _leave_the_rest(takeover, worker, parts)
        takeover.report(quiet=get_tensor_model_parallel_rank() != 0)

    # The first of these runs the model for the first time. The second follows the KV cache, whose pages are
    # compiled in, and comes before the graphs that will serve.
    worker.determine_available_memory = _after(prepare, worker.determine_available_memory)
    worker.compile_or_warm_up_model = _after(finish, worker.compile_or_warm_up_model)


def _after(first: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def both(*arguments: Any, **keywords: Any) -> Any:
        first()
        return method(*arguments, **keywords)

    return both


def _leave_the_rest(takeover: Takeover, worker: Any, parts: frozenset[str]) -> None:
    layers = worker.vllm_config.compilation_config.static_forward_context
    for name, layer in [*layers.items(), *worker.get_model().named_modules()]:
        if isinstance(layer, MMEncoderAttention):
            takeover.leave(name, "attention in an image or audio encoder")
        elif (kernel := nvfp4.kernel_of(layer)) and not takeover.knows(nvfp4.name_of(layer)):
            other = f"NVFP4 on {type(kernel).__name__}; pass --linear-backend marlin to let hotforge in"
            takeover.leave(
                nvfp4.name_of(layer), other if "nvfp4" in parts else "HOTFORGE_ENABLE does not name nvfp4"
            )
        elif layers.get(name) is not layer or takeover.knows(name):
            continue
        elif latent.is_latent(layer):
            takeover.leave(name, "HOTFORGE_ENABLE does not name latent")
        elif isinstance(layer, Attention) and "attention" in parts:
            takeover.leave(name, f"vLLM chose {type(layer.impl).__name__}, neither FlashAttention nor Triton")
        elif isinstance(layer, Attention) or indexer.is_indexer(layer):
            part = "attention" if isinstance(layer, Attention) else "indexer"
            takeover.leave(name, f"HOTFORGE_ENABLE does not name {part}")
