"""The vLLM plugin. Every process of an engine installs it, but only a worker imports its parts."""

from typing import Any

import vllm
from vllm.logger import init_logger

# The releases whose classes the plugin has been checked against. It relies on more than their public names.
RELEASES = ("0.26", "0.36")

logger = init_logger("vllm.hotforge")


def is_known(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in RELEASES and "dev" not in version


def install(parts: frozenset[str]) -> None:
    if not is_known(vllm.__version__):
        message = "hotforge stands aside: it knows vLLM %s, and this is %s. Install one of those to use it"
        logger.warning(message, " and ".join(RELEASES), vllm.__version__)
        return

    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    # Executors call every class of worker through this wrapper, which forwards what it does not define.
    init_device = WorkerWrapperBase.init_device

    def init_device_and_join(wrapper: Any) -> None:
        init_device(wrapper)
        if not current_platform.is_cuda():
            logger.warning("hotforge stands aside: it needs an NVIDIA GPU")
            return
        # vLLM's back ends read the config as they are imported.
        with set_current_vllm_config(wrapper.vllm_config):
            from hotforge.engines.vllm.worker import join

            join(wrapper.worker, parts)

    WorkerWrapperBase.init_device = init_device_and_join
