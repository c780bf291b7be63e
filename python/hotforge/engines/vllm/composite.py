"""Later releases' back end for Gemma: Triton for batches with images, and FlashAttention for the rest.

vLLM makes it from its own two classes, so it must be made again from the plugin's.
"""

from vllm.v1.attention.backends import composite, triton_flash_attn

from hotforge.engines.vllm.backends import FlashBackend, TritonBackend

_STOCK = triton_flash_attn.TritonFlashAttentionBackend


class CausalBackend(FlashBackend, triton_flash_attn._FABackend):
    pass


CompositeBackend = composite.create_composite_attention_backend(
    TritonBackend,
    CausalBackend,
    name="CompositeBackend",
    backend_name=_STOCK.get_name(),
    module=__name__,
    routing_policy=composite.MMPrefixAttentionRouting,
    head_sizes=tuple(_STOCK.get_supported_head_sizes()),
)
