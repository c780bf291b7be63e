"""vLLM's sparse latent attention on Hopper, with hotforge in front of its kernels.

vLLM still turns the indexer's choices into rows of the pool. It uses FlashMLA for rows of 656 bytes.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla import flashattn_mla_sparse, flashmla_sparse, sparse_utils

from hotforge.engines.cases import Case, Limits, batch_cases
from hotforge.engines.vllm.latent import Absorbed, Queries

# Later releases convert the indices in a base class, and have their kernels return an LSE too.
_HAS_KERNEL_HOOK = hasattr(flashattn_mla_sparse.FlashAttnMLASparseImpl, "_forward_mqa_kernel")
_SCALED = "fp8_ds_mla"


def _cases(name: str, variant: Case, limits: Limits) -> list[Case]:
    return batch_cases(f"{name}-top{variant['top_k']}", variant, limits, decodes=True, prompts=True)


class Sparse(Absorbed):
    def obstacles(self, layer: Any, config: Any) -> dict[str, Any]:
        cache = self.kv_cache_dtype
        known = ("auto", str(self.model_dtype).removeprefix("torch."), _SCALED)
        return super().obstacles(layer, config) | {
            f"a cache of {cache}": cache not in known or (cache == _SCALED and self.row_depth != 576),
            "a cache in the host's memory": getattr(config.attention_config, "hisparse_config", None)
            is not None,
        }

    def offer(self, name: str, layer: Any, config: Any) -> None:
        keys: dict[str, Any] = {"top_k": self.topk_indices_buffer.shape[1]}
        scaled = {"kv_dtype": "e4m3_656"} if self.kv_cache_dtype == _SCALED else {}
        self.offer_kind(name, config, _cases, **keys, **scaled)
        if scaled and self.num_heads >= flashmla_sparse.MIN_HEADS_FOR_BF16_PREFILL:
            # For this many heads, vLLM widens a prompt's rows into a buffer first.
            self.offer_kind(f"{name}/widened", config, _cases, **keys)
        if getattr(self, "use_shardq", False):
            # For a long prompt, ranks trade their heads for a share of its tokens.
            heads = self.num_heads * config.parallel_config.tensor_parallel_size
            self.offer_kind(f"{name}/all-heads", config, _cases, **keys, **scaled, heads=heads)


class _ConvertsIndices(Sparse):
    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        if self.taken:
            tokens = len(q[0] if isinstance(q, tuple) else q)
            rows, counts = sparse_utils.triton_convert_req_index_to_global_index(
                attn_metadata.req_id_per_token[:tokens],
                attn_metadata.block_table,
                self.topk_indices_buffer[:tokens],
                BLOCK_SIZE=attn_metadata.block_size,
                NUM_TOPK_TOKENS=self.topk_indices_buffer.shape[1],
                return_valid_counts=True,
            )
            if (out := self.attend(q, kv_c_and_k_pe_cache, indices=rows, index_counts=counts)) is not None:
                return out, None
        stock: tuple[Tensor, Tensor | None] = super().forward_mqa(
            q, kv_c_and_k_pe_cache, attn_metadata, layer
        )
        return stock


class _TakesRows(Sparse):
    def _forward_mqa_kernel(
        self, q: Queries, kv_cache: Tensor, topk_indices: Tensor, valid_counts: Tensor, **keywords: Any
    ) -> Any:
        # The indices count the gaps between pages as rows.
        rows, _ = sparse_utils.flat_kv_row_view(kv_cache, keywords["block_size"])
        if (
            out := self.attend(q, rows[:, None], indices=topk_indices, index_counts=valid_counts)
        ) is not None:
            return out, None
        return super()._forward_mqa_kernel(q, kv_cache, topk_indices, valid_counts, **keywords)


_FlashHook: Any = _TakesRows if _HAS_KERNEL_HOOK else _ConvertsIndices


class FlashImpl(_FlashHook, flashattn_mla_sparse.FlashAttnMLASparseImpl):
    pass


class FlashBackend(flashattn_mla_sparse.FlashAttnMLASparseBackend):
    get_impl_cls = staticmethod(lambda: FlashImpl)


class FlashMlaImpl(Sparse, flashmla_sparse.FlashMLASparseImpl):
    """These two methods are where vLLM pads the heads to 64."""

    def _fp8_flash_mla_kernel(
        self, q: Tensor, kv_c_and_k_pe_cache: Tensor, topk_indices: Tensor, kernel_metadata: Any, **more: Any
    ) -> Any:
        cache, counts = kv_c_and_k_pe_cache.view(torch.uint8), more.get("topk_length")
        counts = None if counts is None else counts[:, None].expand(q.shape[:2])
        results = self.attend(q, cache, indices=topk_indices, index_counts=counts, return_lse=True)
        return results or super()._fp8_flash_mla_kernel(
            q, kv_c_and_k_pe_cache, topk_indices, kernel_metadata, **more
        )

    def _bf16_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        topk_length: Tensor | None = None,
        actual_num_heads: int | None = None,
        out: Tensor | None = None,
    ) -> Any:
        if self.kinds:
            # Q and the output may have room for more heads.
            own = q[:, :actual_num_heads]
            ours = self.attend(
                own,
                kv_c_and_k_pe_cache.view(-1, 1, q.shape[2]),
                indices=topk_indices,
                index_counts=topk_length,
                # vLLM copies from the result unless it lies in `out` already.
                out=None if out is None else out[:, : own.shape[1]],
            )
            if ours is not None:
                # Only context parallelism reads the LSE.
                return (ours, None) if _HAS_KERNEL_HOOK else ours
        more = (actual_num_heads, out) if _HAS_KERNEL_HOOK else ()
        return super()._bf16_flash_mla_kernel(q, kv_c_and_k_pe_cache, topk_indices, topk_length, *more)


class FlashMlaBackend(flashmla_sparse.FlashMLASparseBackend):
    get_impl_cls = staticmethod(lambda: FlashMlaImpl)
