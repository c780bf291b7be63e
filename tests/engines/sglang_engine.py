"""SGLang's whole engine, serving a tiny model on the CPU. Call `serve` in a forked process."""

import json
import logging
import multiprocessing
import pickle
import pkgutil
import random
import tempfile
from pathlib import Path
from types import SimpleNamespace

import sglang_platform  # noqa: F401

# isort: split
import kernels
import sgl_fa3
import sgl_kernel.flash_attn
import torch
from sglang.srt import utils
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.layers.attention import flashattention_backend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import memory_pool
from sglang.srt.model_executor import forward_batch_info, forward_context
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.model_loader import loader
from sglang.srt.models import utils as model_utils
from sglang.version import __version__

from hotforge.compat.flash_attn import flash_attn_with_kvcache

OLD = __version__ == "0.5.17"
MODEL = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "torch_dtype": "bfloat16"}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}
MODEL |= {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 128, "max_position_embeddings": 8192}
OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "random_seed": 0, "log_level": "info"}
OPTIONS |= {
    "context_length": 256,
    "max_running_requests": 4,
    "chunked_prefill_size": 64,
    "max_total_tokens": 1024,
}
OPTIONS |= {"sampling_backend": "pytorch", "grammar_backend": "none", "disable_flashinfer_autotune": True}
OPTIONS |= {"cuda_graph_bs_decode": [4], "disable_prefill_cuda_graph": True, "mem_fraction_static": 0.9}

# Of the calls that reach SGLang's own kernel, in a scheduler.
stock_calls = []


def _stock(*arguments, **keywords):
    stock_calls.append(keywords)
    return flash_attn_with_kvcache(*arguments, **keywords)


def _capture(self, key, forward, *arguments, **keywords):
    """A replay runs the function again, on the buffers that it was captured with."""
    context = forward_context.get_forward_context()

    def replay():
        with forward_context.forward_context(context):
            self._outputs[key] = forward()

    self._graphs[key] = SimpleNamespace(replay=replay)
    replay()


def _avoid_compiled_code():
    for module in (sgl_fa3, sgl_kernel.flash_attn):
        module.flash_attn_with_kvcache = _stock
        module.get_scheduler_metadata = lambda batch_size, **sizes: torch.zeros(batch_size, dtype=torch.int32)
    if OLD:
        from sglang.srt.layers.utils.multi_platform import MultiPlatformOp
        from sglang.srt.speculative import eagle_utils as trees

        MultiPlatformOp.dispatch_forward = lambda self: self.forward_native
        utils.common.get_nvgpu_memory_capacity = lambda: 80 << 10
    else:
        from sglang.kernels.fused_op import BaseFusedOp
        from sglang.kernels.ops.speculative import spec_tree as trees
        from sglang.srt.layers.dual_gemm import DualGemm

        BaseFusedOp._resolve_forward_method = lambda self: self.forward_native
        DualGemm._select_mode = lambda *arguments: None
        utils.device.get_nvgpu_memory_capacity = lambda: 80 << 10
    model_utils.can_use_fused_inplace_qknorm = memory_pool.can_use_store_cache = lambda *arguments: False
    forward_batch_info.clamp_position = lambda lengths: (lengths - 1).clamp(min=0).long()
    # Intel's GPUs check drafts in Triton.
    trees._is_cuda, trees._is_xpu = False, True
    FullCudaGraphBackend.capture_one = _capture


def _import_one_model():
    every = pkgutil.iter_modules
    pkgutil.iter_modules = lambda path=None, prefix="": (
        each
        for each in every(path, prefix)
        if not prefix.endswith((".models.", ".processors.")) or each.name.endswith(".models.qwen3")
    )


def layers_of(model):
    return [layer for layer in model.modules() if isinstance(layer, RadixAttention)]


def paged_function():
    """The one that the plugin replaces. In 1.0.1 it is a method."""
    return (
        flashattention_backend if OLD else flashattention_backend.FlashAttentionBackend
    ).flash_attn_with_kvcache


def _generate(engine):
    """Prompts of one token and of two chunks, and then some that begin as the long one did."""
    chance, outputs = random.Random(0), []
    shared = chance.choices(range(128), k=70)
    for prefixes in ([[], shared], [shared, shared[:66], []]):
        prompts = [[*prefix, *chance.choices(range(128), k=1 + 8 * i)] for i, prefix in enumerate(prefixes)]
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        outputs += engine.generate(input_ids=prompts, sampling_params=sampling)
    return outputs


def serve(change=None, probe=None, use=kernels.use_plain_torch, requests=True, **options):
    """`change` gets each model once it has weights. `probe` runs in the scheduler, after the requests."""
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps(MODEL))
    log = []

    def set_up(model, *arguments, **keywords):
        # SGLang's dummy weights are so small that any attention would pass.
        torch.manual_seed(0)
        for weight in model.parameters():
            weight.data.normal_(1.5 if weight.ndim == 1 else 0, 0.15)
        if change:
            change(model)

    def tell(scheduler, *arguments, **keywords):
        facts = {"log": log}
        try:
            facts["probed"] = probe and probe(scheduler)
        except Exception as error:
            logging.exception("The probe failed")
            facts["error"] = error
        (folder / "facts").write_bytes(pickle.dumps(facts | {"stock_calls": len(stock_calls)}))
        return True

    def run_scheduler(*arguments, **keywords):
        use()
        logging.getLogger("sglang.hotforge").addFilter(lambda record: log.append(record.getMessage()) or True)
        run(*arguments, **keywords)

    _avoid_compiled_code()
    _import_one_model()
    run, Engine.run_scheduler_process_func = Engine.run_scheduler_process_func, staticmethod(run_scheduler)
    loader.initialize_dummy_weights, Scheduler.flush_cache = set_up, tell
    # The engine's processes need all of the above.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **keywords: None
    if "speculative_algorithm" in options:
        options |= {"speculative_draft_model_path": str(folder), "speculative_draft_load_format": "dummy"}

    engine = Engine(model_path=str(folder), **OPTIONS | options)
    try:
        outputs = _generate(engine) if requests else []
        engine.flush_cache()
    finally:
        engine.shutdown()
    facts = pickle.loads((folder / "facts").read_bytes())
    if "error" in facts:
        raise facts["error"]
    tokens, cached = (
        [each["output_ids"] for each in outputs],
        sum(each["meta_info"]["cached_tokens"] for each in outputs),
    )
    return SimpleNamespace(**facts, tokens=tokens, cached=cached)
