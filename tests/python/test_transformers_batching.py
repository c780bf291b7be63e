"""transformers' continuous batching on hotforge, against eager attention over each whole sequence."""

import pytest
import torch
import transformers
from test_transformers import build
from transformers.generation.continuous_batching import cache, continuous_api, input_outputs

from hotforge import InvalidArgumentError

STEPS = 12
# Prompts span several blocks and several batches, and some wait for others to finish.
LIMITS = {"block_size": 16, "num_blocks": 96, "max_batch_tokens": 64, "max_requests_per_batch": 4}


@pytest.fixture(autouse=True)
def enough_memory(monkeypatch):
    """Without a GPU or psutil, the library finds none."""
    monkeypatch.setattr(cache.PagedAttentionMemoryHandler, "get_available_memory", lambda _: 1 << 30)


@pytest.fixture(autouse=True)
def poisoned_cache(monkeypatch):
    """The library leaves it as it finds it."""
    makes = cache.PagedAttentionCache.__init__

    def poisoned(self, *arguments, **keywords):
        makes(self, *arguments, **keywords)
        for layer in (*self.key_cache, *self.value_cache):
            layer[: self.num_pages] = torch.nan

    monkeypatch.setattr(cache.PagedAttentionCache, "__init__", poisoned)


def watched(model):
    """The keywords of each forward pass to come, with what was true as it ran."""
    passes = []

    def note(_, args, keywords):
        captured = model.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        passes.append({**keywords, "captured": captured, "name": model.config._attn_implementation})

    model.register_forward_pre_hook(note, with_kwargs=True)
    return passes


def assert_generates_as_eager(exact, eager, ours, **settings):
    """Compares the log-probabilities of the tokens that `ours` chooses."""
    start = torch.randint(2, 128, (40,)).tolist()
    prompts = [start + torch.randint(2, 128, (n,)).tolist() for n in (50, 1, 9, 30, 17)] + [[5], start[:20]]
    results = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**LIMITS, return_logprobs=True, **settings),
    ).values()
    assert [(each.error, len(each.generated_tokens)) for each in results] == [(None, STEPS)] * len(prompts)

    def scores(model, result):
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=model.device)
        every = model(tokens[:, :-1]).logits[0, -STEPS:].float().log_softmax(-1)
        return every.gather(1, tokens[0, -STEPS:, None])[:, 0].cpu()

    wanted, rounded = (torch.cat([scores(model, each) for each in results]) for model in (exact, eager))
    error = torch.tensor([each.logprobs for each in results]).flatten() - wanted
    print(f"rms error over eager's: {error.norm() / (rounded - wanted).norm():.3f}")
    assert error.norm() <= 1.75 * (rounded - wanted).norm()


@pytest.mark.parametrize("tables", [pytest.param(True, marks=pytest.mark.smoke), False])
def test_shared_prefixes_with_and_without_block_tables(device, tables):
    models = build("llama", device)
    passes = watched(models[2])
    assert_generates_as_eager(*models, max_blocks_per_request=None if tables else 0)
    assert passes[-1]["cache"]._total_prefix_length > 0
    assert {each.get("block_table") is not None for each in passes} == {False, tables}
    captured = {each.get("block_table") is not None for each in passes if each["captured"]}
    assert captured == ({False, tables} if device == "cuda" else set())
    assert models[2].config._attn_implementation == "hotforge"


# A choice of experts waits for the GPU, so gpt_oss cannot be captured.
@pytest.mark.parametrize(("name", "graphs"), [("gemma2", None), ("gpt_oss", False), ("phimoe", False)])
def test_windows_soft_caps_and_sinks(device, name, graphs):
    models = build(name, device)
    for layer in (layer for model in models for layer in model.model.layers if name == "phimoe"):
        layer.mlp.experts.down_proj.zero_()
    assert_generates_as_eager(*models, use_cuda_graph=graphs)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_through_block_tables(device, name):
    models = build(name, device, layer_types=["full_attention"] * 2)
    passes = watched(models[2])
    assert_generates_as_eager(*models, use_cuda_graph=False)
    assert passes[-1]["block_table"] is not None


@pytest.mark.parametrize("method", ["__init__", "reset"])
def test_buffers_are_cleared_before_the_first_batch(gpu, monkeypatch, method):
    """The library clears them on a stream that its own do not wait for, and which is busy here."""
    clears = getattr(input_outputs.HostDeviceIOPair, method)
    cleared, idle = [], []

    def late(self, *arguments, **keywords):
        clears(self, *arguments, **keywords)
        torch.cuda._sleep(1 << 28)
        cleared.append(torch.cuda.current_stream().record_event())

    sends = input_outputs.HostDeviceIOPair.transfer_inputs_h2d

    def send(self, stream):
        idle.extend(each.query() for each in cleared)
        sends(self, stream)

    monkeypatch.setattr(input_outputs.HostDeviceIOPair, method, late)
    monkeypatch.setattr(input_outputs.HostDeviceIOPair, "transfer_inputs_h2d", send)
    assert_generates_as_eager(*build("gemma2", gpu), use_cuda_graph=True)
    assert set(idle) == {True}


def test_values_that_are_narrower_than_keys(stand_in):
    assert_generates_as_eager(*build("mimo_v2_flash", stand_in))


def test_compiled_steps_which_pad_their_batches(stand_in):
    config = transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True, fullgraph=True)
    models = build("llama", stand_in)
    assert_generates_as_eager(*models, varlen_compile_config=config, decode_compile_config=config)


def test_an_installed_flash_attention_does_not_take_over(stand_in, monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    models = build("llama", stand_in)
    passes = watched(models[2])
    assert_generates_as_eager(*models)
    assert {each["name"] for each in passes} == {"paged|hotforge"}


def test_other_implementations_batch_as_before(stand_in):
    exact, eager, other = build("llama", stand_in)
    other.set_attn_implementation("paged|eager")
    passes = watched(other)
    assert_generates_as_eager(exact, eager, other)
    assert all(each.get("block_table") is None and each["attention_mask"] is not None for each in passes)


def test_a_forward_pass_outside_continuous_batching_is_refused(stand_in):
    model = build("llama", stand_in)[2]
    model.set_attn_implementation("paged|hotforge")
    with pytest.raises(InvalidArgumentError, match=r"^cache is absent"):
        model(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize("name", ["attention_mask", "position_bias", "indices", "head_mask"])
def test_a_keyword_that_would_change_the_result_is_refused(name):
    attend, x = transformers.AttentionInterface()["paged|hotforge"], torch.zeros(1, 2, 4, 64)
    with pytest.raises(InvalidArgumentError, match=f"^{name} is given"):
        attend(torch.nn.Module(), x, x, x, cache=object(), **{"attention_mask": None, name: torch.zeros(1)})
