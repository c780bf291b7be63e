"""The prompts of a latent attention layer. vLLM projects their keys out, and runs ordinary attention."""

import dataclasses
from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend

from hotforge import flash_attention
from hotforge.engines.cases import DTYPES, batch_cases
from hotforge.engines.takeover import REFUSALS
from hotforge.engines.vllm.latent import Part
from hotforge.engines.vllm.limits import limits_of

_KNOWN = frozenset(
    {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "softmax_scale", "causal"}
    | {"return_softmax_lse", "out"}
)


class Prompts(Part, FlashAttnPrefillBackend):
    """New tokens see each other under the causal mask, and then each chunk of earlier keys with none."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # The layer's own, which is the one that is offered. A builder makes its calls through a clone.
        self._original = self

    def clone(self) -> Any:
        twin = super().clone()
        twin._original = self._original
        return twin

    def obstacles(self, layer: Any, config: Any) -> dict[str, Any]:
        return super().obstacles(layer, config) | {
            "values padded for FlashAttention-2": self.requires_v_padding
        }

    def offer(self, name: str, layer: Any, config: Any) -> None:
        limits = limits_of(config)
        if layer.impl.is_sparse:
            # A longer prompt does not see all its keys, and so goes another way.
            limits = dataclasses.replace(
                limits, keys=min(limits.keys, config.model_config.hf_text_config.index_topk)
            )
        self.most_keys = limits.keys
        heads, depth, v_depth = self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim
        variant = {"op": "attention", "dtype": DTYPES[self.model_dtype], "layout": "ragged"}
        variant |= {
            "heads": heads,
            "depth": depth,
            "v_depth": v_depth,
            "batch_invariant": self.batch_invariant,
        }
        cases = batch_cases(
            "latent-prompt", variant | {"mask": "causal"}, limits, decodes=False, prompts=True
        )
        earlier = variant | {"mask": "none", "lse": True}
        cases += batch_cases("latent-context", earlier, limits, decodes=False, prompts=True)
        description = f"latent attention's prompts, {heads} heads of depths {depth} and {v_depth}"
        self.kinds[self.model_dtype, heads, depth, v_depth] = self.takeover.offer(name, description, cases)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: dict[str, Any]) -> Any:
        """hotforge's result, or None if the call is left to vLLM."""
        if not self.has_kernels(q.dtype, *q.shape[1:], v.shape[2]):
            return None
        if unknown := {name for name, value in call.items() if value is not None} - _KNOWN:
            self.takeover.decline(f"latent attention's prompts with {', '.join(sorted(unknown))}")
            return None
        try:
            return flash_attention(
                q,
                k,
                v,
                out=call.get("out"),
                q_offsets=call["cu_seqlens_q"],
                kv_offsets=call["cu_seqlens_k"],
                max_queries=call["max_seqlen_q"],
                # The bound only chooses the config, so keep to those prepared.
                max_keys=min(call["max_seqlen_k"], self.most_keys),
                scale=call["softmax_scale"],
                causal=call["causal"],
                return_lse=call["return_softmax_lse"],
                batch_invariant=self.batch_invariant,
                workspace=self.takeover.workspace,
            )
        except REFUSALS as error:
            self.takeover.decline(error)
            return None

    def _flash_attn_varlen_diff_headdims(self, q: Tensor, k: Tensor, v: Tensor, **call: Any) -> Any:
        ours = self._original.attend(q, k, v, call)
        return super()._flash_attn_varlen_diff_headdims(q, k, v, **call) if ours is None else ours
