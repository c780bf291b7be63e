"""The SGLang plugin. Every process of an engine installs it, but only a scheduler imports its parts."""

import logging
from typing import Any

from sglang.version import __version__

# The releases whose classes the plugin has been checked against. A patch release may move what it uses.
RELEASES = ("0.5.17", "1.0.1")

logger = logging.getLogger("sglang.hotforge")


def install(parts: frozenset[str]) -> None:
    if __version__ not in RELEASES:
        message = "hotforge stands aside: it knows SGLang %s, and this is %s. Install one of those to use it"
        logger.warning(message, " and ".join(RELEASES), __version__)
        return

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # The served model's runner, and then any draft model's.
    runners: list[Any] = []

    def note(result: None, runner: Any) -> None:
        runners.append(runner)

    def start(scheduler: Any) -> None:
        try:
            from hotforge.engines.sglang.worker import join

            join(runners, parts)
        except Exception:
            # SGLang's functions are replaced last, so the server can go on without the plugin.
            logger.exception("hotforge stands aside: it failed to start")

    # By the second of these, every runner has its model, cache and back end, and none has a graph.
    runner = "sglang.srt.model_executor.model_runner.ModelRunner"
    HookRegistry.register(f"{runner}.init_attention_backends", note, HookType.AFTER)
    HookRegistry.register(
        "sglang.srt.managers.scheduler.Scheduler.init_all_cuda_graphs", start, HookType.BEFORE
    )
