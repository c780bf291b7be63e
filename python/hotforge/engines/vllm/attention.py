"""vLLM's FlashAttention back end, with hotforge's kernels in its forward pass. The cache update stays."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends import flash_attn as stock
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from hotforge import flash_attention, merge_attention
from hotforge.engines.cases import DTYPES, Case, Limits, batch_cases, mask_keys
from hotforge.engines.takeover import REFUSALS, Kind, Takeover
from hotforge.engines.vllm.limits import limits_of


def register(takeover: Takeover) -> None:
    """For the layers that are made from now on, unless another plugin has replaced FlashAttention."""
    name, path = AttentionBackendEnum.FLASH_ATTN, f"{__name__}.{HotforgeBackend.__name__}"
    if not name.is_overridden():
        register_backend(name, path)
    HotforgeImpl.next_takeover = takeover


class HotforgeImpl(stock.FlashAttentionImpl):
    next_takeover: ClassVar[Takeover]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.takeover = self.next_takeover
        self.kind: Kind | None = None
        self.cached = self.attn_type == AttentionType.DECODER

    def obstacle(self, layer: Any, spec: Any, config: Any) -> str:
        """Why hotforge might be wrong or slower here, or an empty string."""
        reasons = {
            f"the model's own attention, {type(self).__name__}": type(self) is not HotforgeImpl,
            "cross attention": self.attn_type == AttentionType.ENCODER_DECODER,
            f"a cache of {self.kv_cache_dtype}, on which vLLM's kernel is faster": (
                layer.kv_cache_torch_dtype != layer.dtype
            ),
            f"heads of depth {self.head_size}": self.head_size > 256,
            "ALiBi": self.alibi_slopes is not None,
            "image tokens that see each other": config.model_config.is_mm_prefix_lm and layer.use_mm_prefix,
            "documents whose tokens see each other": getattr(layer, "doc_range_segments", False),
            "a window that keeps the prompt": config.model_config.rswa_window is not None,
            "a decoder that is not causal": config.model_config.is_diffusion
            or getattr(spec, "non_causal", False),
            "decode context parallelism": self.dcp_world_size > 1,
            "cudagraph_mode=FULL, whose graphs serve prompts and decoding alike": (
                config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def offer(self, name: str, layer: Any, spec: Any, config: Any) -> None:
        if obstacle := self.obstacle(layer, spec, config):
            self.takeover.leave(name, obstacle)
            return
        limits, page = limits_of(config), spec.block_size
        if config.model_config.attention_chunk_size:
            # Each chunk becomes a sequence of its own.
            limits = dataclasses.replace(limits, sequences=limits.tokens)
        self.most_keys = limits.keys
        variant = {
            "op": "attention",
            "dtype": DTYPES[layer.dtype],
            "heads": self.num_heads,
            "kv_heads": self.num_kv_heads,
            "depth": self.head_size,
            "softcap": self.logits_soft_cap,
            "sink": self.sinks is not None,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
            **({"layout": "paged", "page": page} if self.cached else {"layout": "ragged"}),
            **mask_keys(self.cached, self.sliding_window),
        }
        window = self.sliding_window[0] + 1
        mask = ("causal" if self.cached else "bidirectional") + (f"-window{window}" if window else "")
        cases = batch_cases(mask, variant, limits, decodes=self.cached, prompts=True)
        if self.cached and not window and not getattr(config.model_config, "disable_cascade_attn", True):
            cases += self._cascade_cases(variant, limits)
        sizes = f"{self.num_heads}/{self.num_kv_heads} heads of depth {self.head_size}"
        pages = f", pages of {page}" if self.cached else ""
        self.kind = self.takeover.offer(name, f"{mask} attention, {sizes}{pages}", cases)

    def _cascade_cases(self, variant: Case, limits: Limits) -> list[Case]:
        prefix = variant | {"mask": "none", "lse": True}
        merge = {"op": "merge_attention", "id": "merge", "rows": limits.sequences}
        merge |= {key: variant[key] for key in ("dtype", "heads", "depth")}
        one = dataclasses.replace(limits, sequences=1)
        return [*batch_cases("prefix", prefix, one, decodes=False, prompts=True), merge]

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        # There is no metadata while vLLM measures its memory.
        if self.kind is not None and self.kind.ready and attn_metadata is not None:
            if output_scale is not None or output_block_scale is not None:
                self.takeover.decline("attention with a quantised output")
            elif self.cached and attn_metadata.causal is not True:
                self.takeover.decline("a decoder's batch that is not causal")
            else:
                try:
                    self.attend(query, key, value, kv_cache, attn_metadata, output)
                    return output
                except REFUSALS as error:
                    self.takeover.decline(error)
        return super().forward(
            layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, batch: Any, out: Tensor) -> None:
        """The rows past the batch's last offset are a graph's padding, and stay unwritten."""
        offsets, queries = batch.query_start_loc, batch.max_query_len
        if not self.cached:
            keys = {"kv_offsets": offsets, "max_keys": queries}
            self._call(q, k, v, offsets, queries, out=out, sinks=self.sinks, **keys)
            return
        # The cache is [pages, Hkv, page, 2 D], with each key beside its value.
        k, v = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        if getattr(batch, "use_cascade", False):
            self._cascade(q, k, v, batch, out)
            return
        keys = self._pages(batch.block_table, batch.seq_lens, batch.max_seq_len)
        self._call(q, k, v, offsets, queries, out=out, sinks=self.sinks, causal=True, **keys)

    def _cascade(self, q: Tensor, k: Tensor, v: Tensor, batch: Any, out: Tensor) -> None:
        """All queries read the shared prefix as one sequence, and then each sequence reads its own keys."""
        tokens, shared, table = batch.num_actual_tokens, batch.common_prefix_len, batch.block_table
        q, out = q[:tokens], out[:tokens]
        keys = self._pages(table[:1], batch.prefix_kv_lens, shared)
        prefix = self._call(
            q, k, v, batch.cu_prefix_query_lens, tokens, sinks=self.sinks, return_lse=True, **keys
        )
        keys = self._pages(table[:, shared // k.shape[1] :], batch.suffix_kv_lens, batch.max_seq_len - shared)
        own = self._call(
            q, k, v, batch.query_start_loc, batch.max_query_len, causal=True, return_lse=True, **keys
        )
        merge_attention(*prefix, *own, out=out)

    def _pages(self, table: Tensor, lengths: Tensor, longest: int) -> dict[str, Any]:
        # A draft may run past the context. The bound only chooses the config, so keep to those prepared.
        return {"page_table": table, "kv_lengths": lengths, "max_keys": min(longest, self.most_keys)}

    def _call(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, queries: int, **keywords: Any) -> Any:
        return flash_attention(
            q,
            k,
            v,
            q_offsets=offsets,
            max_queries=queries,
            scale=self.scale,
            window=self.sliding_window,
            softcap=self.logits_soft_cap,
            batch_invariant=self.batch_invariant_enabled,
            workspace=self.takeover.workspace,
            **keywords,
        )


class HotforgeBuilder(stock.FlashAttentionMetadataBuilder):
    """vLLM makes one for each group of layers, once it knows their pages."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._impls = [layers[name].impl for name in layer_names]
        for name, impl in zip(layer_names, self._impls, strict=True):
            if isinstance(impl, HotforgeImpl):
                impl.offer(name, layers[name], kv_cache_spec, vllm_config)

    def build(self, *arguments: Any, **keywords: Any) -> Any:
        # The constructor runs inside the KV cache's memory pool, so the workspace waits for the first batch.
        if impls := self._impls:
            self._impls = []
            for impl in impls:
                if isinstance(impl, HotforgeImpl):
                    impl.takeover.prepare()
            if all(isinstance(impl, HotforgeImpl) and impl.kind and impl.kind.ready for impl in impls):
                # That saves a launch a step. FlashAttention makes its own schedule if it does get a call.
                self.aot_schedule = False
        return super().build(*arguments, **keywords)


class HotforgeBackend(stock.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[HotforgeImpl]:
        return HotforgeImpl

    @staticmethod
    def get_builder_cls() -> type[HotforgeBuilder]:
        return HotforgeBuilder
