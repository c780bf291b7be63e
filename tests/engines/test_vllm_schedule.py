"""DeepGEMM's schedule for the indexer: it is made only where it is read, and is then up to date."""

import kernels
import pytest
import torch
import vllm_engine as engine
from isolation import own_process
from vllm.config import set_current_vllm_config
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla import indexer

HEADS = 32
SIZES = {"index_n_heads": HEADS, "index_head_dim": 128}
DEEPSEEK = SIZES | {"architectures": ["DeepseekV3ForCausalLM"]}

only_old = pytest.mark.skipif(not engine.OLD, reason="later releases keep their schedule")


class Decoder:
    """vLLM's own builder, over a DeepGEMM whose schedule holds the sum of the lengths."""

    def __init__(self, model):
        self.made, self.read = 0, []
        deep_gemm._lazy_init()
        deep_gemm._get_paged_mqa_logits_metadata_impl = self._schedule
        deep_gemm._fp8_fp4_paged_mqa_logits_impl = self._logits
        indexer.has_deep_gemm, indexer.num_compute_units = lambda: True, lambda device: 132
        self.worker = engine.start({"indexer": engine.indexer}, model, block_size=64)

    def _schedule(self, lengths, page, sms):
        assert (page, sms) == (64, 132)
        self.made += 1
        return lengths.sum().expand(sms + 1, 2).int()

    def _logits(self, q, cache, weights, lengths, table, schedule, context, clean_logits):
        self.read.append(int(schedule[0, 0]))

    def step(self, keys, heads=HEADS):
        config, count = self.worker.vllm_config, len(keys)
        table = torch.zeros(count, 2, dtype=torch.int32)
        common = engine.common_metadata(
            engine.Batch([(1, each) for each in keys]), table, torch.arange(count)
        )
        with set_current_vllm_config(config):
            spec = self.worker.model["indexer"].get_kv_cache_spec(config)
            builder = indexer.DeepseekV32IndexerMetadataBuilder(spec, ["indexer"], config, self.worker.device)
        batch = builder.build(0, common).decode
        q = torch.zeros(count, 1, heads, 128).to(torch.float8_e4m3fn), None
        cache, weights = torch.zeros(1, 64, 1, 132, dtype=torch.uint8), torch.ones(count, heads)
        deep_gemm.fp8_fp4_paged_mqa_logits(
            q, cache, weights, batch.seq_lens, batch.block_table, batch.schedule_metadata, 128, False
        )


@only_old
@own_process
def test_only_a_declined_call_has_one_made():
    kernels.use_plain_torch()
    decoder = Decoder(DEEPSEEK)
    decoder.step([100, 30])
    assert (decoder.made, decoder.read) == (0, [])
    decoder.step([101, 31], heads=16)
    assert (decoder.made, decoder.read) == (1, [132])


@only_old
@own_process
def test_vllm_still_makes_it_once_for_an_indexer_whose_kernels_are_missing(monkeypatch):
    monkeypatch.setenv("HOTFORGE_CACHE", "")
    monkeypatch.setenv("HOTFORGE_MODE", "frozen")
    kernels.use_fake_driver()
    decoder = Decoder(DEEPSEEK)
    decoder.step([100, 30])
    assert (decoder.made, decoder.read) == (1, [130])


@only_old
@own_process
def test_another_model_may_read_it_and_so_keeps_it():
    kernels.use_plain_torch()
    decoder = Decoder(SIZES)
    decoder.step([100, 30])
    assert (decoder.made, decoder.read) == (1, [])


@pytest.mark.skipif(engine.OLD, reason="0.26 asks only about the schedule")
@own_process
def test_a_later_release_lays_out_drafts_as_it_would_alone():
    kernels.use_plain_torch()
    indexer.has_deep_gemm = lambda: True
    engine.start({"indexer": engine.indexer}, DEEPSEEK)
    assert indexer._supports_native_decode(4)
