"""The attention back ends that vLLM chooses on Hopper, with hotforge in front of their kernels.

FlashAttention is its usual one. It turns to Triton for image tokens that see each other, and for deep heads.
"""

from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from hotforge.engines.takeover import Takeover
from hotforge.engines.vllm.attention import Attends, Offers


class FlashImpl(Attends, flash_attn.FlashAttentionImpl):
    pass


class FlashBuilder(Offers, flash_attn.FlashAttentionMetadataBuilder):
    pass


class FlashBackend(flash_attn.FlashAttentionBackend):
    get_impl_cls = staticmethod(lambda: FlashImpl)
    get_builder_cls = staticmethod(lambda: FlashBuilder)


class TritonImpl(Attends, triton_attn.TritonAttentionImpl):
    pass


class TritonBuilder(Offers, triton_attn.TritonAttentionMetadataBuilder):
    pass


class TritonBackend(triton_attn.TritonAttentionBackend):
    get_impl_cls = staticmethod(lambda: TritonImpl)
    get_builder_cls = staticmethod(lambda: TritonBuilder)


def register(takeover: Takeover) -> None:
    """For the layers that are made from now on, unless another plugin has replaced their back end."""
    backends = {
        AttentionBackendEnum.FLASH_ATTN: FlashBackend,
        AttentionBackendEnum.TRITON_ATTN: TritonBackend,
    }
    composite = getattr(AttentionBackendEnum, "TRITON_FLASH_ATTN", None)
    if composite is not None and not composite.is_overridden():
        register_backend(composite, f"{__package__}.composite.CompositeBackend")
    for name, backend in backends.items():
        if not name.is_overridden():
            register_backend(name, f"{__name__}.{backend.__name__}")
    Attends.next_takeover = takeover
