"""A vLLM worker with real configs, layers, builders and metadata, whose model is just its layers."""

import json
import logging.handlers
import tempfile
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, EncoderOnlyAttention
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM, DeepseekV32IndexerCache
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.usage.usage_lib import UsageContext
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

OLD = vllm.__version__.startswith("0.26.")
HEADS, KV_HEADS, DEPTH = 8, 2, 64
SCALE = 0.2
# The keys in a page by default, and the pages in each cache.
PAGE, PAGES = (16 if OLD else 64), 256

# vLLM would inspect a class that is registered by name in another process, which has no platform.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)

# The names of vLLM's own kernels, as they are launched.
stock_calls = []


def _stock(name):
    return lambda *arguments, **keywords: stock_calls.append(name)


def _write_cache(key, value, key_cache, value_cache, slots, dtype, k_scale, v_scale):
    if dtype == "fp8":
        key, value = key / k_scale, value / v_scale
        key_cache, value_cache = (each.view(torch.float8_e4m3fn) for each in (key_cache, value_cache))
    rows = (slots >= 0).nonzero()[:, 0]
    places = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
    key_cache[places], value_cache[places] = key[rows].to(key_cache), value[rows].to(value_cache)


flash_attn.flash_attn_varlen_func = triton_attn.unified_attention = _stock("attention")
flash_attn.get_scheduler_metadata = _stock("schedule")
flash_attn.reshape_and_cache_flash = triton_attn.triton_reshape_and_cache_flash = _write_cache
deep_gemm.has_deep_gemm = lambda: True
deep_gemm._import_deep_gemm = lambda: SimpleNamespace(
    fp8_fp4_mqa_logits=_stock("index"), fp8_fp4_paged_mqa_logits=_stock("paged index")
)


def attention(layer=Attention, heads=HEADS, kv_heads=KV_HEADS, depth=DEPTH, **options):
    return lambda name, config: layer(
        heads, depth, SCALE, num_kv_heads=kv_heads, cache_config=config.cache_config, prefix=name, **options
    )


def chunked(size):
    return attention(ChunkedLocalAttention, attention_chunk_size=size)


def encoder(**options):
    return attention(EncoderOnlyAttention, **options)


def indexer(name, config):
    return DeepseekV32IndexerCache(132, torch.uint8, name, config.cache_config)


def index_prompts(q, k, scales, weights, starts, ends):
    """As each release's indexer calls its wrapper."""
    last = {"clean_logits": False} if OLD else {"max_seqlen_k": int((ends - starts).max())}
    return deep_gemm.fp8_fp4_mqa_logits((q, None), (k, scales), weights, starts, ends, **last)


def index_pages(q, cache, weights, lengths, table, context):
    schedule, last = torch.zeros(133, 2, dtype=torch.int32), {"clean_logits": False} if OLD else {}
    return deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), cache, weights, lengths, table, schedule, context, **last
    )


def drafts(tokens):
    return {"method": "ngram", "num_speculative_tokens": tokens, "prompt_lookup_max": 2}


def make_config(model=(), **arguments):
    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "hidden_size": HEADS * DEPTH}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps(llama | sizes | {"max_position_embeddings": 32768} | dict(model))
        Path(folder, "config.json").write_text(text)
        arguments = {"skip_tokenizer_init": True, "worker_cls": f"{__name__}.Worker"} | arguments
        return EngineArgs(folder, **arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


@dataclass
class Batch:
    # (queries, keys) of each sequence. A graph's padding is sequences of (0, 0), and rows past the last.
    sequences: list[tuple[int, int]]
    padding: int = 0
    # The keys in the pages that all sequences share.
    shared: int = 0
    # As in a graph, which is captured with the whole context for a bound.
    max_keys: int = 0
    causal: bool = True
    # For each sequence, the first and last positions of its images.
    images: dict[int, list[tuple[int, int]]] | None = None

    @property
    def offsets(self):
        return [0, *accumulate(queries for queries, _ in self.sequences)]


def slots_of(pages, page, first, last):
    keys = torch.arange(first, last)
    return pages[keys // page].long() * page + keys % page


def common_metadata(batch, table, slots):
    offsets = torch.tensor(batch.offsets, dtype=torch.int32)
    queries, keys = zip(*batch.sequences, strict=True)
    lengths = torch.tensor(keys, dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(keys),
        num_actual_tokens=len(slots),
        max_query_len=max(queries),
        max_seq_len=batch.max_keys or max(keys),
        block_table_tensor=table,
        slot_mapping=slots,
        causal=batch.causal,
        mm_req_doc_ranges=batch.images,
    )


class Worker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        parallel_state._TP = SimpleNamespace(rank_in_group=self.rank, world_size=1)

    def load_model(self, layers):
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(self.model_config.dtype):
            made = {name: make(name, self.vllm_config) for name, make in layers.items()}
        self.model = torch.nn.ModuleDict(made)
        self.layers = {name: layer for name, layer in made.items() if isinstance(layer, Attention)}

    def get_model(self):
        return self.model

    def determine_available_memory(self):
        """The model runs with no metadata, and then in graphs, over a cache that is thrown away."""
        with set_forward_context(None, self.vllm_config):
            for layer in self.layers.values():
                layer(*self._rows(layer, 4, torch.randn))
        self.initialize_from_config(self.cache_config.block_size)
        self.run(Batch([(1, 1)], max_keys=self.model_config.max_model_len))
        return 1 << 30

    def initialize_from_config(self, page):
        self.page, self.builders = page, {}
        for name, layer in self.layers.items():
            heads, depth, dtype = layer.num_kv_heads, layer.head_size, layer.kv_cache_torch_dtype
            layer.kv_cache = torch.zeros(PAGES, page, heads, 2 * depth, dtype=dtype).transpose(1, 2)
            spec = AttentionSpec(block_size=page, num_kv_heads=heads, head_size=depth, dtype=dtype)
            with set_current_vllm_config(self.vllm_config):
                if layer.attn_type == "decoder":
                    spec = self._own_spec(layer).copy_with_new_block_size(page)
                group = AttentionGroup(layer.get_attn_backend(), [name], spec, 0)
                group.create_metadata_builders(self.vllm_config, self.device)
            self.builders[name] = group.get_metadata_builder()

    def _own_spec(self, layer):
        config = self.vllm_config
        return layer.get_kv_cache_spec(config) if OLD else layer.get_kv_cache_config(config).spec

    def compile_or_warm_up_model(self):
        self.run(Batch([(1, 1)], max_keys=self.model_config.max_model_len))

    def _rows(self, layer, count, new):
        """Q, K and V, as views of one projection."""
        widths = [heads * layer.head_size for heads in (layer.num_heads, *[layer.num_kv_heads] * 2)]
        return new(count, sum(widths), dtype=self.model_config.dtype).split(widths, 1)

    def _table(self, batch):
        """Shuffled pages. They repeat only in a batch that is larger than the cache."""
        columns = -(-self.model_config.max_model_len // self.page)
        counts = [-(-keys // self.page) for _, keys in batch.sequences]
        firsts = torch.tensor([0, *accumulate(counts)][:-1])
        table = torch.randperm(PAGES).int()[(firsts[:, None] + torch.arange(columns)) % PAGES]
        table[:, : batch.shared // self.page] = table[:1, : batch.shared // self.page].clone()
        return table

    def _forward(self, name, batch, table, slots, rows):
        common = common_metadata(batch, table, slots)
        metadata = self.builders[name].build(common_prefix_len=batch.shared, common_attn_metadata=common)
        with set_forward_context({name: metadata}, self.vllm_config, slot_mapping={name: slots}):
            return self.layers[name](*rows)

    def run(self, batch):
        """Runs every layer on uninitialised rows, none of which is stored."""
        table, tokens = self._table(batch), batch.offsets[-1]
        for name, layer in self.layers.items():
            rows = self._rows(layer, tokens + batch.padding, torch.empty)
            self._forward(name, batch, table, torch.full([tokens], -1), rows)

    def attend(self, name, batch):
        """Runs one layer on random rows. Gives each sequence's q, k, v and output, as [rows, H, D]."""
        layer, table = self.layers[name], self._table(batch)
        prefix = self._rows(layer, batch.shared, torch.randn)
        sequences, new_rows, slots = [], [], []
        for pages, (queries, keys) in zip(table, batch.sequences, strict=True):
            own, past = self._rows(layer, keys - batch.shared, torch.randn), keys - queries
            rows = [torch.cat(parts) for parts in zip(prefix, own, strict=True)]
            q, k, v = (each.unflatten(1, (-1, layer.head_size)) for each in rows)
            layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, slots_of(pages, self.page, 0, past))
            sequences.append((q[past:], k, v))
            new_rows.append([each[past:] for each in rows])
            slots.append(slots_of(pages, self.page, past, keys))
        new_rows.append(self._rows(layer, batch.padding, torch.randn))
        rows = [torch.cat(parts) for parts in zip(*new_rows, strict=True)]
        out = self._forward(name, batch, table, torch.cat(slots), rows).unflatten(1, (-1, layer.head_size))
        return [
            (q, k, v, out[at : at + len(q)]) for (q, k, v), at in zip(sequences, batch.offsets, strict=False)
        ]


def watch_log():
    """A function that gives the plugin's lines so far, each after its level."""
    handler, logger = logging.handlers.BufferingHandler(10_000), logging.getLogger("vllm.hotforge")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    return lambda: [f"{record.levelname} {record.getMessage()}" for record in handler.buffer]


def make_worker(config, rank=0):
    wrapper = WorkerWrapperBase()
    wrapper.init_worker(
        [{"vllm_config": config, "local_rank": 0, "rank": rank, "distributed_init_method": ""}]
    )
    return wrapper


def start(layers, model=(), page=None, rank=0, **arguments):
    """Calls what an executor does, in its order. `layers` maps names to functions that make them."""
    log, config = watch_log(), make_config(model, **arguments)
    wrapper = make_worker(config, rank)
    wrapper.init_device()
    wrapper.load_model(layers)
    assert wrapper.determine_available_memory() == 1 << 30
    wrapper.initialize_from_config([page or config.cache_config.block_size])
    wrapper.compile_or_warm_up_model()
    wrapper.worker.log = log
    stock_calls.clear()
    return wrapper.worker
