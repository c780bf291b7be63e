"""A vLLM worker of real latent attention layers, with plain torch in place of vLLM's small kernels."""

import contextlib
import functools
import itertools
from types import SimpleNamespace

import plain
import torch
import vllm_engine as engine
from vllm import _custom_ops as ops
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import MLAAttention, mla_attention, sparse_mla_attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla import (
    flashattn_mla,
    flashattn_mla_sparse,
    flashmla,
    flashmla_sparse,
    sparse_utils,
)
from vllm.v1.attention.backends.mla.prefill import flash_attn as prefill
from vllm.v1.worker import workspace
from vllm.v1.worker.utils import AttentionGroup
from vllm_engine import OLD, PAGES, stock_calls

LATENT, ROTARY, OWN, VALUE = 512, 64, 128, 128
SCALE, TOP_K = 0.08, 256
# Whether the stand-ins compute. Tests on the fake driver need only shapes.
mode = SimpleNamespace(values=True)


def _flash_attention(q, k, v, softmax_scale, causal, cu_seqlens_q, q_v=None, **call):
    stock_calls.append("prompt" if q_v is None else "latent")
    options = {"scale": softmax_scale, "causal": causal, "q_offsets": cu_seqlens_q}
    if q_v is None:
        lse = call["return_softmax_lse"]
        return plain.flash_attention(q, k, v, kv_offsets=call["cu_seqlens_k"], return_lse=lse, **options)
    pages = {"page_table": call["block_table"], "kv_lengths": call["seqused_k"]}
    return plain.latent_attention(q_v, v, q_rotary=q, cache_rotary=k, **pages, **options)


def _flash_mla(q, k_cache, block_table, cache_seqlens, softmax_scale, indices=None, **call):
    stock_calls.append("latent")
    keys = (
        {"page_table": block_table, "kv_lengths": cache_seqlens} if indices is None else {"indices": indices}
    )
    return plain.latent_attention(q, k_cache, softmax_scale, return_lse=True, **keys)


def _flash_mla_sparse(q, kv, indices, scale, topk_length, out=None):
    stock_calls.append("latent")
    keys = {"indices": indices[:, 0], "index_counts": topk_length}
    out, lse = plain.latent_attention(q, kv, scale, out=out, return_lse=True, **keys)
    return out, None, lse.T


def _write_cache(latent, rotary, cache, slots, **quantisation):
    stored = (slots >= 0).nonzero()[:, 0]
    rows = torch.cat([latent[stored], rotary[stored]], 1)
    places = slots[stored] // cache.shape[1], slots[stored] % cache.shape[1]
    cache[places] = plain.scaled_rows(rows) if cache.shape[2] == 656 else rows.to(cache.dtype)


def _gather(cache, out, table, bounds, starts):
    for sequence, (first, end) in enumerate(itertools.pairwise(bounds) if mode.values else ()):
        keys = torch.arange(end - first) + (0 if starts is None else starts[sequence])
        out[first:end] = plain.latent_rows(
            cache[table[sequence, keys // cache.shape[1]], keys % cache.shape[1]]
        )


def _gather_wide(src_cache, dst, block_table, cu_seq_lens, seq_starts, **rest):
    _gather(src_cache, dst, block_table, cu_seq_lens.tolist(), seq_starts)


def _gather_scaled(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts=None):
    _gather(src_cache, dst, block_table, [*workspace_starts[:batch_size].tolist(), len(dst)], seq_starts)


def _merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None, **rest):
    if mode.values:
        share = (prefix_lse - suffix_lse).sigmoid().nan_to_num(0).T[..., None]
        output.copy_(prefix_output * share + suffix_output * (1 - share))
        if output_lse is not None:
            output_lse.copy_(prefix_lse.logaddexp(suffix_lse))


def _pool_rows(owners, table, keys, BLOCK_SIZE, return_valid_counts=False, **options):
    stride = options.get("BLOCK_STRIDE_ROWS") or BLOCK_SIZE
    rows = table[owners[:, None], keys.clamp(min=0) // BLOCK_SIZE] * stride + keys % BLOCK_SIZE
    if options.get("HAS_PREFILL_WORKSPACE"):
        prompts = options["prefill_workspace_request_ids"][:, None]
        rows = torch.where(prompts >= 0, options["prefill_workspace_starts"][prompts] + keys, rows)
    results = rows.masked_fill(keys < 0, -1), (keys >= 0).sum(1).int()
    for result, name in zip(results, ("out", "valid_counts_out"), strict=True):
        if options.get(name) is not None:
            options[name].copy_(result)
    return results if return_valid_counts else results[0]


def _owners(offsets, out, mapped, tokens):
    out[:tokens] = 0
    out[:mapped] = torch.arange(len(offsets) - 1).repeat_interleave(offsets.diff())
    return out[:tokens]


def _concatenate(latent, rotary, out):
    out[:, : latent.shape[1]] = torch.cat([latent, rotary], -1)


class _Stream(contextlib.nullcontext):
    """And an event. On the CPU, everything is in order."""

    def __init__(self, device=None):
        super().__init__()

    record = wait_event = wait_stream = staticmethod(lambda other: None)


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _stand_in():
    """For the rest of the process."""
    for module in (flashattn_mla, flashattn_mla_sparse, prefill):
        module.flash_attn_varlen_func = _flash_attention
    flashattn_mla.get_scheduler_metadata = lambda **sizes: stock_calls.append("schedule")
    flashmla.flash_mla_with_kvcache = flashmla_sparse.flash_mla_with_kvcache = _flash_mla
    flashmla_sparse.flash_mla_sparse_fwd = _flash_mla_sparse
    ops.concat_and_cache_mla, ops.concat_mla_q = _write_cache, _concatenate
    ops.gather_and_maybe_dequant_cache, ops.cp_gather_and_upconvert_fp8_kv_cache = (
        _gather_wide,
        _gather_scaled,
    )
    mla_attention.merge_attn_states = _merge
    # hotforge and the stand-in already give such rows 0, and an LSE of -inf.
    mla_attention.mask_empty_context = lambda *arguments: None
    users = [sparse_utils, flashattn_mla_sparse, flashmla_sparse, sparse_mla_attention]
    torch.empty, torch.zeros = _unpinned(torch.empty), _unpinned(torch.zeros)
    if not OLD:
        from vllm.v1.attention.backends.mla import index_group
        from vllm.v1.attention.ops import metadata

        users.append(index_group)
        metadata.compute_token_to_req_indices = _owners
        torch.Stream = torch.Event = index_group.current_stream = _Stream
        torch.accelerator.current_device_index = lambda: 0
    for module in users:
        module.triton_convert_req_index_to_global_index = _pool_rows


class _Projection(torch.nn.Linear):
    quant_method = None

    def forward(self, rows):
        return super().forward(rows) if mode.values else rows.new_empty(len(rows), self.out_features), None


class Worker(engine.Worker):
    def init_device(self):
        super().init_device()
        parallel_state._DCP = SimpleNamespace(rank_in_group=0, world_size=1)
        workspace.init_workspace_manager(self.device)

    def load_model(self, names):
        config, text = self.vllm_config, self.model_config.hf_text_config
        self.heads, self.sparse = text.num_attention_heads, hasattr(text, "index_topk")
        self.chosen = torch.full((config.scheduler_config.max_num_batched_tokens, TOP_K), -1).int()
        sparse = {"use_sparse": True, "topk_indices_buffer": self.chosen} if self.sparse else {}
        self.layers = {}
        with set_current_vllm_config(config), set_default_torch_dtype(self.model_config.dtype):
            for name in names:
                up = _Projection(LATENT, self.heads * (OWN + VALUE), bias=False).requires_grad_(False)
                up.weight.normal_(0, LATENT**-0.5)
                sizes = self.heads, SCALE, OWN, ROTARY, VALUE, None, LATENT
                layer = MLAAttention(*sizes, up, cache_config=config.cache_config, prefix=name, **sparse)
                layer.process_weights_after_loading(*[self.model_config.dtype] * OLD)
                self.layers[name] = layer
        self.model = torch.nn.ModuleDict(self.layers)

    def determine_available_memory(self):
        self.initialize_from_config(self.cache_config.block_size)
        return 1 << 30

    def initialize_from_config(self, page):
        self.page, self.builders = page, {}
        for name, layer in self.layers.items():
            with set_current_vllm_config(self.vllm_config):
                spec = self._own_spec(layer).copy_with_new_block_size(page)
                group = AttentionGroup(layer.get_attn_backend(), [name], spec, 0)
                group.create_metadata_builders(self.vllm_config, self.device)
            self.builders[name] = group.get_metadata_builder()
            columns = 656 if layer.kv_cache_dtype == "fp8_ds_mla" else LATENT + ROTARY
            # In later releases, other layers' pages lie between a layer's own.
            layer.kv_cache = torch.zeros(PAGES, 1 if OLD else 2, page, columns, dtype=spec.dtype)[:, 0]

    def compile_or_warm_up_model(self):
        pass

    def _rows(self, layer, count, new):
        new = functools.partial(new, dtype=self.model_config.dtype)
        return new(count, self.heads, OWN + ROTARY), new(count, LATENT), new(count, 1, ROTARY)

    def _forward(self, name, batch, table, slots, rows):
        # A graph's padding counts among the tokens.
        slots = torch.cat([slots, torch.full([batch.padding], -1)])
        return super()._forward(name, batch, table, slots, (*rows, (len(slots), self.heads * VALUE)))

    def attend(self, name, batch):
        """Runs one layer on random rows. Gives each sequence's output, and what it should be."""
        layer, table = self.layers[name], self._table(batch)
        new_rows, slots, answers = [], [], []
        self.chosen.fill_(-1)
        for pages, (queries, keys), at in zip(table, batch.sequences, batch.offsets, strict=False):
            (q, latent, rotary), past = self._rows(layer, keys, torch.randn), keys - queries
            _write_cache(latent, rotary[:, 0], layer.kv_cache, engine.slots_of(pages, self.page, 0, past))
            new_rows.append([each[past:] for each in (q, latent, rotary)])
            slots.append(engine.slots_of(pages, self.page, past, keys))
            visible = torch.zeros(queries, keys, dtype=torch.bool)
            for token in range(queries):
                seen = torch.randperm(past + token + 1)[: TOP_K if self.sparse else None]
                visible[token, seen] = True
                if self.sparse:
                    self.chosen[at + token, : len(seen)] = seen
            up = (latent.double() @ layer.kv_b_proj.weight.double().T).unflatten(1, (self.heads, -1))
            k = torch.cat([up[..., :OWN], rotary.expand(-1, self.heads, -1)], -1)
            answers.append(plain.attend(q[past:], k, up[..., OWN:], scale=SCALE, mask=visible)[0])
        new_rows.append(self._rows(layer, batch.padding, torch.randn))
        rows = [torch.cat(parts) for parts in zip(*new_rows, strict=True)]
        out = self._forward(name, batch, table, torch.cat(slots), rows).unflatten(1, (self.heads, VALUE))
        return out[: batch.offsets[-1]].double(), torch.cat(answers)


def start(heads=2, sparse=False, layers=("layer",), backend=None, **arguments):
    _stand_in()
    model = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_hidden_layers": 2}
    model |= {"num_attention_heads": heads, "num_key_value_heads": heads, "kv_lora_rank": LATENT}
    model |= {"qk_nope_head_dim": OWN, "qk_rope_head_dim": ROTARY, "v_head_dim": VALUE}
    model |= {"index_topk": TOP_K} if sparse else {}
    arguments = {"block_size": 64, "max_model_len": 2048, "max_num_batched_tokens": 2048} | arguments
    arguments |= {"attention_config": {"backend": backend}} if backend else {}
    return engine.start(layers, model, worker_cls=f"{__name__}.Worker", **arguments)
