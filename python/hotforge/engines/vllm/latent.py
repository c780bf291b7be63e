"""Latent attention in vLLM: what its dense and sparse back ends and its prompts share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from hotforge import latent_attention
from hotforge.engines.cases import DTYPES, Case, Limits
from hotforge.engines.takeover import REFUSALS, Kind, Takeover, first_obstacle
from hotforge.engines.vllm.limits import limits_of

_Stock: Any = Any if TYPE_CHECKING else object
# Whole, or as its latent and rotary parts.
Queries: TypeAlias = Tensor | tuple[Tensor, Tensor]

# By name, so that only a model that needs one imports it.
_BACKENDS = {
    AttentionBackendEnum.FLASH_ATTN_MLA: "dense.FlashBackend",
    AttentionBackendEnum.FLASHMLA: "dense.FlashMlaBackend",
    AttentionBackendEnum.FLASH_ATTN_MLA_SPARSE: "sparse.FlashBackend",
    AttentionBackendEnum.FLASHMLA_SPARSE: "sparse.FlashMlaBackend",
}


class Part(_Stock):
    """Goes before one of the two objects that make a layer's calls: its implementation, or its prompts'.

    A subclass has offer(name, layer, config), which fills `kinds`.
    """

    next_takeover: ClassVar[Takeover]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.takeover = self.next_takeover
        # vLLM makes a model under its dtype.
        self.model_dtype = torch.get_default_dtype()
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        # By what a call shows of the variant.
        self.kinds: dict[tuple[Any, ...], Kind] = {}

    @property
    def taken(self) -> bool:
        return bool(self.kinds) and all(kind.ready for kind in self.kinds.values())

    def obstacles(self, layer: Any, config: Any) -> dict[str, Any]:
        """Why hotforge might be wrong here, each with whether it holds."""
        parallel = config.parallel_config
        return {
            f"a model in {self.model_dtype}": self.model_dtype not in DTYPES,
            "context parallelism": (
                parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
            ),
        }

    def has_kernels(self, *variant: Any) -> bool:
        kind = self.kinds.get(variant)
        if kind is None and self.kinds:
            self.takeover.decline(f"latent attention of a kind that was not prepared, {variant}")
        return kind is not None and kind.ready


class Absorbed(Part):
    """Attention over the cache's own rows, with the projections absorbed."""

    @property
    def row_depth(self) -> int:
        # For scaled rows, vLLM gives a model with no rotary part one of zeros.
        depth: int = getattr(self, "q_head_size", 0) or self.head_size
        return depth

    def obstacles(self, layer: Any, config: Any) -> dict[str, Any]:
        latent, rotary = self.kv_lora_rank, self.row_depth - self.kv_lora_rank
        return super().obstacles(layer, config) | {
            f"rows of depth {latent} + {rotary}": latent not in (256, 512) or rotary not in range(0, 65, 16),
            f"{self.num_heads} heads": self.num_heads > 256,
        }

    def offer_kind(
        self, name: str, config: Any, cases: Callable[[str, Case, Limits], list[Case]], **keys: Any
    ) -> None:
        """`keys` are those of a workload case, where they differ from the layer's own."""
        variant = {
            "op": "latent_attention",
            "dtype": DTYPES[self.model_dtype],
            "heads": self.num_heads,
            "depth": self.row_depth,
            "v_depth": self.kv_lora_rank,
            "page": config.cache_config.block_size,
            "batch_invariant": self.batch_invariant,
            **keys,
        }
        heads, scaled = variant["heads"], "kv_dtype" in keys
        words = ["latent attention", f"{heads} heads of depth {self.row_depth}"]
        words += [f"the top {keys.get('top_k')} keys"] * ("top_k" in keys) + ["rows of 656 bytes"] * scaled
        own = cases(f"latent{heads}{'-656' * scaled}", variant, limits_of(config))
        stored = torch.uint8 if scaled else self.model_dtype
        self.kinds[self.model_dtype, heads, stored] = self.takeover.offer(name, ", ".join(words), own)

    def attend(self, q: Queries, cache: Tensor, **keys: Any) -> Any:
        """hotforge's result, or None if the call is left to vLLM."""
        latent, rotary = q if isinstance(q, tuple) else (q, None)
        if not self.has_kernels(latent.dtype, latent.shape[-2], cache.dtype):
            return None
        try:
            return latent_attention(
                latent,
                cache,
                self.scale,
                q_rotary=rotary if self.qk_rope_head_dim else None,
                v_depth=self.kv_lora_rank,
                batch_invariant=self.batch_invariant,
                workspace=self.takeover.workspace,
                **keys,
            )
        except REFUSALS as error:
            self.takeover.decline(error)
            return None


def register(takeover: Takeover) -> None:
    """For the layers that are made from now on, unless another plugin has replaced their back end."""
    Part.next_takeover = takeover
    for name, backend in _BACKENDS.items():
        if not name.is_overridden():
            register_backend(name, f"{__name__}_{backend}")
    if not MLAPrefillBackendEnum.FLASH_ATTN.is_overridden():
        register_mla_prefill_backend(MLAPrefillBackendEnum.FLASH_ATTN, f"{__name__}_prompts.Prompts")


def is_latent(layer: Any) -> bool:
    # Not every model's layer is an MLAAttention.
    return hasattr(getattr(layer, "impl", None), "forward_mqa")


def offer(takeover: Takeover, config: Any) -> None:
    """The page is not compiled in, so this need not wait for the KV cache."""
    for name, layer in config.compilation_config.static_forward_context.items():
        if not is_latent(layer) or takeover.knows(name):
            continue
        prompts = getattr(layer, "prefill_backend", None)
        for own_name, what, part in (
            (name, "latent attention", layer.impl),
            (f"{name}/prompts", "latent attention's prompts", prompts),
        ):
            if isinstance(part, Part):
                if obstacle := first_obstacle(part.obstacles(layer, config)):
                    takeover.leave(own_name, f"{what} with {obstacle}")
                else:
                    part.offer(own_name, layer, config)
            elif part is not None:
                takeover.leave(own_name, f"{what}, for which vLLM chose {type(part).__name__}")
