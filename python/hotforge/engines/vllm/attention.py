"""What the plugin adds to an attention back end of vLLM's: its forward pass. The cache update stays."""

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.v1.attention.backend import AttentionType

from hotforge import Mask, flash_attention, merge_attention
from hotforge.engines.cases import DTYPES, Case, Limits, batch_cases, mask_keys
from hotforge.engines.takeover import REFUSALS, Kind, Takeover, first_obstacle
from hotforge.engines.vllm.limits import limits_of

_Stock: Any = Any if TYPE_CHECKING else object
_E4M3_CACHES = ("fp8", "fp8_e4m3")


@dataclasses.dataclass
class Images:
    """A batch's runs of tokens that see each other."""

    # vLLM's metadata for all back ends. For each sequence, it has the runs' first and last positions.
    common: Any

    @functools.cached_property
    def bounds(self) -> Tensor | None:
        """As Mask.spans takes them; None if no query is in a run. A step that replays a graph never asks."""
        common = self.common
        queries = common.query_start_loc_cpu.diff().tolist()
        lengths = common.seq_lens_cpu_upper_bound
        # The bound is exact while a sequence is in its prompt.
        starts = [0] * len(queries) if lengths is None else map(operator.sub, lengths.tolist(), queries)
        rows = [
            [
                (first, last + 1)
                for first, last in common.mm_req_doc_ranges.get(sequence) or ()
                if last >= start
            ]
            for sequence, start in enumerate(starts)
        ]
        if not (most := max(map(len, rows))):
            return None
        padded = torch.tensor([row + [(0, 0)] * (most - len(row)) for row in rows], dtype=torch.int32)
        return padded.to(common.seq_lens.device, non_blocking=True)


def _image_bounds(batch: Any) -> Tensor | None:
    # vLLM's own copy says whether they apply: Gemma 4 clears it for its layers with no window.
    held = (getattr(batch, name, None) for name in ("mm_prefix_range_tensor", "mm_prefix_query_range_tensor"))
    return batch.images.bounds if any(each is not None for each in held) else None


class Attends(_Stock):
    """Goes before one of vLLM's implementations, which runs whatever this leaves."""

    next_takeover: ClassVar[Takeover]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.takeover = self.next_takeover
        self.kind: Kind | None = None
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        self.cached = self.attn_type == AttentionType.DECODER
        self.e4m3 = self.cached and self.kv_cache_dtype in _E4M3_CACHES

    def obstacle(self, layer: Any, spec: Any, config: Any) -> str:
        """Why hotforge might be wrong or slower here, or an empty string."""
        reasons = {
            f"the model's own attention, {type(self).__name__}": Attends not in type(self).__bases__,
            "cross attention": self.attn_type == AttentionType.ENCODER_DECODER,
            f"a cache of {self.kv_cache_dtype}": layer.kv_cache_torch_dtype != layer.dtype and not self.e4m3,
            f"{layer.dtype}": layer.dtype not in DTYPES,
            f"heads of depth {self.head_size}": self.head_size > 512
            or self.head_size % ((16 if self.e4m3 else 8) * (2 if self.head_size > 256 else 1)),
            "ALiBi": self.alibi_slopes is not None,
            "chunks that look back": getattr(self, "chunk_lookback", -1) >= 0,
            "documents whose tokens see each other": getattr(layer, "doc_range_segments", False),
            "a window that keeps the prompt": config.model_config.rswa_window is not None,
            "a decoder that is not causal": config.model_config.is_diffusion
            or getattr(spec, "non_causal", False)
            or isinstance(layer, PrefillPrefixLMAttention),
            "decode context parallelism": self.dcp_world_size > 1,
            "cudagraph_mode=FULL, whose graphs serve prompts and decoding alike": (
                config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
            ),
        }
        return first_obstacle(reasons)

    def offer(self, name: str, layer: Any, spec: Any, config: Any) -> None:
        if obstacle := self.obstacle(layer, spec, config):
            self.takeover.leave(name, obstacle)
            return
        limits, page = limits_of(config), spec.block_size
        if config.model_config.attention_chunk_size:
            # Each chunk becomes a sequence of its own.
            limits = dataclasses.replace(limits, sequences=limits.tokens)
        self.most_keys = limits.keys
        self.sees_images = self.cached and config.model_config.is_mm_prefix_lm and layer.use_mm_prefix
        # Gemma 4's window holds within an image too.
        self.clamps_images = getattr(layer, "mm_prefix_clamp_sliding_window", False)
        variant = {
            "op": "attention",
            "dtype": DTYPES[layer.dtype],
            "heads": self.num_heads,
            "kv_heads": self.num_kv_heads,
            "depth": self.head_size,
            "softcap": self.logits_soft_cap,
            "sink": self.sinks is not None,
            "batch_invariant": self.batch_invariant,
            **({"kv_dtype": "e4m3"} if self.e4m3 else {}),
            **({"q_dtype": "e4m3"} if self.e4m3 and layer.impl.supports_quant_query_input else {}),
            **({"layout": "paged", "page": page} if self.cached else {"layout": "ragged"}),
        }
        masked = variant | mask_keys(self.cached, self.sliding_window)
        window = self.sliding_window[0] + 1
        mask = ("causal" if self.cached else "bidirectional") + (f"-window{window}" if window else "")
        cases = batch_cases(mask, masked, limits, decodes=self.cached, prompts=True)
        if self.sees_images:
            with_images = variant | {"mask": self._image_mask_case()}
            cases += batch_cases(f"{mask}-images", with_images, limits, decodes=False, prompts=True)
        if self.cached and not window and not getattr(config.model_config, "disable_cascade_attn", True):
            cases += self._cascade_cases(variant, limits)
        words = [f"{mask} attention", f"{self.num_heads}/{self.num_kv_heads} heads of depth {self.head_size}"]
        words += [f"pages of {page}"] * self.cached + ["e4m3"] * self.e4m3 + ["images"] * self.sees_images
        self.kind = self.takeover.offer(name, ", ".join(words), cases)

    def _image_mask(self, bounds: Tensor) -> Mask:
        left = self.sliding_window[0]
        if left >= 0 and not self.clamps_images:
            return Mask.window(left, 0) | Mask.spans(bounds)
        return (Mask.causal() | Mask.spans(bounds)) & Mask.window(left, -1)

    def _image_mask_case(self) -> Case:
        left = self.sliding_window[0]
        if left >= 0 and not self.clamps_images:
            return {
                "kind": "either",
                "a": {"kind": "window", "left": left, "right": 0},
                "b": {"kind": "spans"},
            }
        either = {"kind": "either", "a": {"kind": "causal"}, "b": {"kind": "spans"}}
        return {"kind": "both", "a": either, "b": {"kind": "window", "left": left}}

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
                    self.attend(layer, query, key, value, kv_cache, attn_metadata, output)
                    return output
                except REFUSALS as error:
                    self.takeover.decline(error)
        stock: Tensor = super().forward(
            layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
        )
        return stock

    def attend(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, batch: Any, out: Tensor
    ) -> None:
        """The rows past the batch's last offset are a graph's padding, and stay unwritten."""
        options = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "batch_invariant": self.batch_invariant,
            "workspace": self.takeover.workspace,
        }
        queries = {"q_offsets": batch.query_start_loc, "max_queries": batch.max_query_len}
        if not self.cached:
            keys = {"kv_offsets": batch.query_start_loc, "max_keys": batch.max_query_len}
            flash_attention(
                q, k, v, out=out, sinks=self.sinks, window=self.sliding_window, **queries, **keys, **options
            )
            return
        if self.e4m3:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            options |= {"k_descale": layer._k_scale.view(1, -1), "v_descale": layer._v_scale.view(1, -1)}
            if q.dtype == torch.float8_e4m3fn:
                options["q_descale"] = layer._q_scale.view(1, -1)
        # The cache is [pages, Hkv, page, 2 D], with each key beside its value.
        k, v = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        if self.sees_images and (bounds := _image_bounds(batch)) is not None:
            options["mask"] = self._image_mask(bounds)
        elif getattr(batch, "use_cascade", False):
            self._cascade(q, k, v, batch, out, options)
            return
        else:
            options |= {"causal": True, "window": self.sliding_window}
        keys = self._pages(batch.block_table, batch.seq_lens, batch.max_seq_len)
        flash_attention(q, k, v, out=out, sinks=self.sinks, **queries, **keys, **options)

    def _cascade(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Any, out: Tensor, options: dict[str, Any]
    ) -> None:
        """All queries read the shared prefix as one sequence, and then each sequence reads its own keys."""
        tokens, shared, table = batch.num_actual_tokens, batch.common_prefix_len, batch.block_table
        part = functools.partial(
            flash_attention, q[:tokens], k, v, return_lse=True, out_dtype=out.dtype, **options
        )
        keys = self._pages(table[:1], batch.prefix_kv_lens, shared)
        prefix = part(q_offsets=batch.cu_prefix_query_lens, max_queries=tokens, sinks=self.sinks, **keys)
        keys = self._pages(table[:, shared // k.shape[1] :], batch.suffix_kv_lens, batch.max_seq_len - shared)
        own = part(q_offsets=batch.query_start_loc, max_queries=batch.max_query_len, causal=True, **keys)
        merge_attention(*prefix, *own, out=out[:tokens])

    def _pages(self, table: Tensor, lengths: Tensor, longest: int) -> dict[str, Any]:
        # A draft may run past the context. The bound only chooses the config, so keep to those prepared.
        return {"page_table": table, "kv_lengths": lengths, "max_keys": min(longest, self.most_keys)}


class Offers(_Stock):
    """Goes before a builder of metadata. vLLM makes one for each group of layers, once they have pages."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self._impls = []
        for name in layer_names:
            own = layers[name].impl
            # A composite has one for batches with images, and another for the rest.
            for impl in own.get_impl_variants() if hasattr(own, "get_impl_variants") else [own]:
                self._impls.append(impl)
                if isinstance(impl, Attends):
                    impl.offer(name, layers[name], kv_cache_spec, vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        # The constructor runs inside the KV cache's memory pool, so the workspace waits for the first batch.
        if impls := self._impls:
            self._impls = []
            for impl in impls:
                if isinstance(impl, Attends):
                    impl.takeover.prepare()
            if all(isinstance(impl, Attends) and impl.kind and impl.kind.ready for impl in impls):
                # That saves a launch a step. FlashAttention makes its own schedule if it does get a call.
                self.aot_schedule = False
        batch = super().build(common_prefix_len, common_attn_metadata, *arguments, **keywords)
        if common_attn_metadata.mm_req_doc_ranges:
            batch.images = Images(common_attn_metadata)
        return batch
