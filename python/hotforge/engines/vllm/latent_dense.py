"""vLLM's dense latent attention on Hopper, FlashAttention's and FlashMLA's, with hotforge in front."""

import dataclasses
from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.mla import flashattn_mla, flashmla

from hotforge.engines.cases import Case, Limits, batch_cases
from hotforge.engines.vllm.latent import Absorbed, Queries

# vLLM runs prompts of up to this many tokens as it does decoding.
_SHORT_PROMPT = 512


def _cases(name: str, variant: Case, limits: Limits) -> list[Case]:
    short = dataclasses.replace(limits, tokens=min(limits.tokens, _SHORT_PROMPT))
    decodes = batch_cases(name, variant, limits, decodes=True, prompts=False)
    return decodes + batch_cases(f"{name}-short", variant, short, decodes=False, prompts=True)


class Dense(Absorbed):
    def obstacles(self, layer: Any, config: Any) -> dict[str, Any]:
        cache = self.kv_cache_dtype
        wide = ("auto", str(self.model_dtype).removeprefix("torch."))
        return super().obstacles(layer, config) | {
            "e4m3 queries, which vLLM makes for an FP8 cache": cache.startswith("fp8"),
            f"a cache of {cache}": cache not in wide,
        }

    def offer(self, name: str, layer: Any, config: Any) -> None:
        self.most_keys = config.model_config.max_model_len
        self.offer_kind(name, config, _cases)

    def pages(self, batch: Any) -> dict[str, Any]:
        # A draft may run past the context. The bound only chooses the config, so keep to those prepared.
        bound = max(min(batch.max_seq_len, self.most_keys), 1)
        return {
            "page_table": batch.decode.block_table,
            "kv_lengths": batch.decode.seq_lens,
            "max_keys": bound,
        }

    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        if self.taken and (out := self.decode(q, kv_c_and_k_pe_cache, attn_metadata)) is not None:
            return out, None
        stock: tuple[Tensor, Tensor | None] = super().forward_mqa(
            q, kv_c_and_k_pe_cache, attn_metadata, layer
        )
        return stock


class FlashImpl(Dense, flashattn_mla.FlashAttnMLAImpl):
    def decode(self, q: Queries, cache: Tensor, batch: Any) -> Any:
        """The rows past the last offset are a graph's padding, and get zeros."""
        offsets, longest = batch.decode.query_start_loc, max(batch.decode.max_query_len, 1)
        return self.attend(q, cache, q_offsets=offsets, max_queries=longest, **self.pages(batch))


class FlashBuilder(flashattn_mla.FlashAttnMLAMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._impls = [layers[name].impl for name in layer_names]

    def _schedule_decode(self, *arguments: Any, **keywords: Any) -> Any:
        # That saves three launches a step. FlashAttention makes its own schedule if it does get a call.
        if all(isinstance(impl, Dense) and impl.taken for impl in self._impls):
            self.fa_aot_schedule = False
        return super()._schedule_decode(*arguments, **keywords)


class FlashBackend(flashattn_mla.FlashAttnMLABackend):
    get_impl_cls = staticmethod(lambda: FlashImpl)
    get_builder_cls = staticmethod(lambda: FlashBuilder)


class FlashMlaImpl(Dense, flashmla.FlashMLAImpl):
    def decode(self, q: Queries, cache: Tensor, batch: Any) -> Any:
        """All sequences have as many tokens. Those of a graph's padding have no keys."""
        shape = batch.num_decodes, -1
        q = (
            (q[0].unflatten(0, shape), q[1].unflatten(0, shape))
            if isinstance(q, tuple)
            else q.unflatten(0, shape)
        )
        out = self.attend(q, cache, **self.pages(batch))
        return None if out is None else out.flatten(0, 1)


class FlashMlaBackend(flashmla.FlashMLABackend):
    get_impl_cls = staticmethod(lambda: FlashMlaImpl)
