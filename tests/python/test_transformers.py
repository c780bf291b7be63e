"""Models of Hugging Face transformers on hotforge, against their own eager attention."""

import copy
import os

import plain
import pytest
import tiny_models
import torch
import transformers

from hotforge import InvalidArgumentError
from hotforge.compat._model_mask import make_mask
from hotforge.compat.transformers import register

register()

SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Wide enough that attention is far from uniform, and the soft cap bites.
    "initializer_range": 0.08,
}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    # Every expert is used, as a choice between experts turns rounding into jumps.
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 2, "num_experts_per_tok": 2},
    # Its layers do not pass the window on.
    "phimoe": {"sliding_window": 24, "num_local_experts": 2},
    "mimo_v2_flash": {
        "v_head_dim": 32,
        "layer_types": ["full_attention"] * 2,
        "mlp_layer_types": ["dense"] * 2,
    },
}
STEPS = 8


def build(name, device, **changes):
    """The same weights on eager attention in fp32 and bf16, and on hotforge in bf16."""
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], **changes)

    def model(attention, dtype):
        options = {"attn_implementation": attention, "experts_implementation": "eager", "dtype": dtype}
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)

    exact, eager, ours = (
        model("eager", torch.float32),
        *(model(a, torch.bfloat16) for a in ("eager", "hotforge")),
    )
    weights = {key: torch.randn_like(w) + 2 if "sinks" in key else w for key, w in eager.state_dict().items()}
    for each in (exact, eager, ours):
        each.load_state_dict(weights)
        each.to(device).eval()
    return exact, eager, ours


def prompts(device, length, pads):
    tokens = torch.randint(2, 128, (len(pads), length + STEPS), device=device)
    mask = torch.arange(length, device=device) >= torch.tensor(pads, device=device)[:, None]
    return tokens, mask.long()


def logits(model, tokens, mask, cache, compiled=False):
    """Of the prompt's real tokens, and of each step of a generation that is made to follow `tokens`."""
    prompt = tokens[:, : mask.shape[1]]

    def follow(so_far, scores):
        return torch.nn.functional.one_hot(tokens[:, so_far.shape[1]], scores.shape[1]).to(scores.dtype)

    prefill = model(prompt, attention_mask=mask).logits[mask.bool()]
    generated = model.generate(
        prompt,
        attention_mask=mask,
        max_new_tokens=STEPS,
        do_sample=False,
        logits_processor=[follow],
        cache_implementation=cache,
        disable_compile=not compiled,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert torch.equal(generated.sequences, tokens)
    return prefill.float(), torch.stack(generated.logits).float()


def assert_as_close(exact, eager, ours):
    eager_error, our_error = eager - exact, ours - exact
    print(f"rms error over eager's: {our_error.norm() / eager_error.norm():.3f}")
    assert our_error.norm() <= 1.15 * eager_error.norm()
    assert our_error.abs().max() <= 2 * eager_error.abs().max()


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_logits_are_as_close_to_fp32_as_eager_bf16s(device, name, cache):
    models = build(name, device)
    # The short prompts grow past the window as they generate.
    for length, pads in ((150, [0, 37, 149]), (150, [0, 0]), (20, [3, 0])):
        inputs = prompts(device, length, pads)
        for stage in zip(*(logits(model, *inputs, cache) for model in models), strict=True):
            assert_as_close(*stage)


def test_a_window_that_only_the_mask_tells(device):
    models = build("phimoe", device)
    for layer in (layer for model in models for layer in model.model.layers):
        layer.mlp.experts.down_proj.zero_()
    inputs = prompts(device, 60, [0, 7])
    for cache in ("dynamic", "static"):
        for stage in zip(*(logits(model, *inputs, cache) for model in models), strict=True):
            assert_as_close(*stage)


@pytest.mark.smoke
def test_holes_packed_sequences_and_a_callers_own_mask(device):
    models = build("llama", device)
    tokens, holes = prompts(device, 60, [0, 0])
    holes[0, 20:31] = 0
    own = torch.zeros(2, 1, 60, 60, device=device).masked_fill(torch.rand(60, 60, device=device) < 0.5, -1e4)
    packed = torch.arange(60, device=device)[None] % 25
    for options in ({"attention_mask": holes}, {"position_ids": packed}, {"attention_mask": own.bfloat16()}):
        assert_as_close(
            *(model(tokens[:, :60], use_cache=False, **options).logits.float() for model in models)
        )


@pytest.mark.parametrize("use_cache", [True, False])
def test_sequences_packed_by_offsets_do_not_see_each_other(device, use_cache):
    exact, eager, ours = build("gemma2", device)
    tokens, lengths = torch.randint(2, 128, (1, 60), device=device), [35, 5, 20]
    offsets = torch.tensor([0, 35, 40, 60], dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    apart = [
        torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1).float()
        for model in (exact, eager)
    ]
    packed = ours(
        tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=use_cache
    )
    assert_as_close(*apart, packed.logits.float())


@pytest.mark.parametrize("name", ["sinks", "block_indices", "head_mask", "cu_seq_lens_q"])
def test_a_keyword_that_would_change_the_result_is_refused(name):
    attend, x = transformers.AttentionInterface()["hotforge"], torch.zeros(1, 2, 4, 64)
    with pytest.raises(InvalidArgumentError, match=f"{name} is given"):
        attend(torch.nn.Module(), x, x, x, None, **{name: torch.zeros(1)})


def masks_given(model, monkeypatch, **inputs):
    calls = []
    plain.replace(
        monkeypatch, "flash_attention", lambda *a, **k: calls.append(k) or plain.flash_attention(*a, **k)
    )
    model(**inputs)
    return [
        (each.get("causal", False), each.get("window"), getattr(each.get("mask"), "shape", None))
        for each in calls
    ]


@pytest.mark.parametrize("compiled", ["no", "whole", "layers"])
def test_plain_masks_reach_the_kernels_with_no_square_tensor(stand_in, monkeypatch, compiled):
    model = build("gemma2", stand_in)[2]
    for part in {"no": [], "whole": [model], "layers": model.model.layers}[compiled]:
        part.compile(fullgraph=True, backend="eager")
    tokens, mask = prompts(stand_in, 60, [0, 7])
    given = masks_given(model, monkeypatch, input_ids=tokens[:, :60], attention_mask=mask)
    assert given == [(True, (23, 0), (2, 1, 1, 60)), (True, None, (2, 1, 1, 60))]


def test_a_mask_that_a_layer_edits_in_place_is_honoured(device):
    def hide_a_key(layer, args, keywords):
        keywords["attention_mask"][..., 5:, 3] = -1e4

    models = build("llama", device)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    tokens, mask = prompts(device, 20, [0, 2])
    assert_as_close(*(model(tokens[:, :20], mask).logits.float() for model in models))


def test_a_layer_with_no_mask_keeps_its_own_window(device):
    q, k, v = torch.randn(3, 1, 2, 40, 64, device=device).bfloat16()
    attention = transformers.AttentionInterface()["hotforge"]
    out, _ = attention(None, q, k, v, None, is_causal=True, sliding_window=8)
    expected, _ = plain.attend(*(each[0].transpose(0, 1) for each in (q, k, v)), causal=True, window=(7, 0))
    torch.testing.assert_close(out[0].float(), expected.float(), atol=2e-2, rtol=2e-2)


def test_a_mask_moves_between_devices_without_being_written_out():
    mask = make_mask(
        batch_size=2, q_length=9, kv_length=9, q_offset=0, allow_is_causal_skip=True,
        mask_function=transformers.masking_utils.causal_mask_function,
    )  # fmt: skip
    moved = mask.to("meta", non_blocking=True)
    assert (moved.device.type, moved.shape, moved.pattern) == ("meta", (2, 1, 9, 9), mask.pattern)
    assert mask.pattern.values is None
    assert torch.equal(mask.to(torch.float64)[1, 0] == 0, torch.ones(9, 9).tril().bool())


def test_a_loaded_model_is_refused_the_switch_too():
    config = tiny_models.small("minimax_m3_vl_text")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with pytest.raises(InvalidArgumentError, match="block-sparse"):
        model.set_attn_implementation("hotforge")


def test_a_compiled_model(device):
    models = build("gemma2", device)
    models[2].compile(fullgraph=True, backend="aot_eager")
    tokens, mask = prompts(device, 60, [0, 7])
    assert_as_close(*(model(tokens[:, :60], mask).logits[mask.bool()].float() for model in models))


def test_generation_that_compiles_itself_into_cuda_graphs(gpu):
    exact, eager, ours = build("llama", gpu)
    inputs = *prompts(gpu, 60, [0, 7]), "static"
    assert_as_close(logits(exact, *inputs)[1], logits(eager, *inputs)[1], logits(ours, *inputs, True)[1])
    assert hasattr(ours, "_compiled_call")


def test_training_and_attention_weights_are_refused():
    config = transformers.AutoConfig.for_model("llama", **SIZES, attention_dropout=0.1)
    model = transformers.AutoModel.from_config(config, attn_implementation="hotforge")
    tokens = torch.ones(1, 4, dtype=torch.long)
    with pytest.raises(InvalidArgumentError, match=r"dropout is 0\.1"):
        model.train()(tokens)
    with pytest.raises(InvalidArgumentError, match="output_attentions"):
        model.eval()(tokens, output_attentions=True)
    with pytest.raises(InvalidArgumentError, match="needs a gradient"):
        model(tokens)


def test_minilm_embeds_padded_sentences_as_eager_attention_does(device):
    folder = os.environ.get("MINILM") or pytest.skip("set MINILM to sentence-transformers/all-MiniLM-L6-v2")
    sentences = [
        "A man is eating food.",
        "A man is having a meal.",
        "Hi",
        "The kernel is compiled on first use, and then kept in a cache. " * 12,
    ]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sentences, padding=True, return_tensors="pt")
    inputs = inputs.to(device)

    def embed(attention, dtype):
        model = transformers.AutoModel.from_pretrained(folder, attn_implementation=attention, dtype=dtype)
        states = model.to(device)(**inputs).last_hidden_state.float() * inputs.attention_mask[..., None]
        return states, torch.nn.functional.normalize(states.sum(1))

    exact, eager, ours = (
        embed("eager", torch.float32),
        *(embed(a, torch.float16) for a in ("eager", "hotforge")),
    )
    assert_as_close(exact[0], eager[0], ours[0])
    torch.testing.assert_close(ours[1], eager[1], atol=1e-3, rtol=0)
    assert ours[1][0] @ ours[1][1] > 0.6 > ours[1][0] @ ours[1][3]
