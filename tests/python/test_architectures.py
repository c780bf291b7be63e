"""Each text architecture of transformers matches its own eager attention, or is refused as it loads."""

import plain
import pytest
import torch
import transformers
from tiny_models import VOCABULARY, config_for, randomise, small
from transformers.models.auto import modeling_auto

from hotforge import InvalidArgumentError
from hotforge.compat.transformers import register

register()

LENGTH, PADS = 13, [0, 4]
REFUSED = """
    big_bird bloom codegen convbert cpmant deberta deberta-v2 falcon flaubert fsmt funnel git got_ocr2 gpt_neo
    gpt_neox_japanese gptj ibert led longformer luke megatron-bert minimax_m3_vl_text mpnet mpt mra mvp
    nystromformer openai-gpt perceiver prophetnet reformer rembert roformer rwkv squeezebert tapas trocr xglm
    xlm xlnet yoso
"""
NO_ATTENTION = "falcon_mamba", "fnet", "mamba", "mamba2", "xlstm"


def real(tokens, pads):
    return (torch.arange(LENGTH) >= torch.tensor(pads)[:, None]).long().to(tokens.device)


def cached_step(model, tokens, **inputs):
    def follow(so_far, scores):
        return torch.nn.functional.one_hot(tokens[:, -1], scores.shape[1]).to(scores.dtype)

    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, max_new_tokens=2, logits_processor=[follow], **options).logits[1]


def causal(model, tokens, pads):
    inputs = {"input_ids": tokens, "attention_mask": real(tokens, pads)}
    return model(**inputs).logits, cached_step(model, tokens, **inputs)


def music(model, tokens, pads):
    """Its generate() shifts the tokens."""
    mask = real(tokens, pads)
    first = model(input_ids=tokens[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
    step = model(input_ids=tokens[:, -1:], attention_mask=mask, past_key_values=first.past_key_values)
    return first.logits, step.logits


def assistant(model, tokens, pads):
    """It has no cache but the one of the model that it drafts for."""
    seeded = {"generator": torch.Generator().manual_seed(0)}
    depths = {"sliding_attention": 16, "full_attention": 32}
    shared = {kind: torch.randn(2, 2, 2, LENGTH, depth, **seeded) for kind, depth in depths.items()}
    inputs = {"inputs_embeds": torch.randn(2, 1, 64, **seeded), "position_ids": torch.full((2, 1), LENGTH)}
    return (model(**inputs, attention_mask=real(tokens, pads), shared_kv_states=shared).logits,)


def encoder(model, tokens, pads):
    return (model(input_ids=tokens, attention_mask=real(tokens, pads).flip(1)).logits,)


def encoder_decoder(model, tokens, pads):
    inputs = {"input_ids": tokens, "attention_mask": real(tokens, pads).flip(1)}
    inputs["decoder_input_ids"] = tokens[:, :9].contiguous()
    return model(**inputs).logits, cached_step(model, tokens, **inputs, decoder_start_token_id=1)


CLASSES = {
    causal: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    encoder: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    # The rest of this list put an audio encoder before one of the causal models.
    encoder_decoder: {
        name: kind
        for name, kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items()
        if not any(word in name for word in ("asr", "audio", "flamingo", "speech", "voxtral"))
    },
}
CASES = [(task, name) for task, names in CLASSES.items() for name in names]


def build(task, name, attention):
    options = {"attn_implementation": attention, "experts_implementation": "eager", "dtype": torch.float32}
    kind = getattr(transformers, CLASSES[task][name])
    config = config_for(name, task is causal)
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    return kind._from_config(config, **options).eval()


def error(ours, eager):
    """Padding tokens count too. Only where eager attention itself gives NaN is any result right."""
    pairs = [(a[~b.isnan()], b[~b.isnan()]) for a, b in zip(ours, eager, strict=True)]
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max()


def compare(task, name, device):
    """Returns a function that gives the error on the padded batch again."""
    ours, eager = build(task, name, "hotforge"), build(task, name, "eager")
    randomise(eager)
    ours.load_state_dict(eager.state_dict())
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH), device=device)
    run = music if name.startswith("musicgen") else assistant if name.endswith("_assistant") else task
    for pads in ([0, 0], PADS):
        expected = run(eager.to(device), tokens, pads)
        assert error(run(ours.to(device), tokens, pads), expected) < 2e-4
    return lambda: error(run(ours, tokens, PADS), expected)


def unmasked(q, k, v, return_lse=False, **_):
    return plain.flash_attention(q, k, v, return_lse=return_lse)


@pytest.mark.parametrize(("task", "name"), [case for case in CASES if case[1] not in REFUSED.split()])
def test_matches_eager_attention(stand_in, task, name, monkeypatch):
    error_again = compare(task, name, stand_in)
    # The model does call hotforge, and the comparison would show a lost mask.
    plain.replace(monkeypatch, "flash_attention", unmasked)
    assert (error_again() > 2e-3) == (name not in NO_ATTENTION)


@pytest.mark.parametrize(("task", "name"), [case for case in CASES if case[1] in REFUSED.split()])
def test_is_refused_as_it_loads(task, name):
    with pytest.raises(InvalidArgumentError, match=r'attn_implementation is "hotforge", but \w+ .*"eager"'):
        build(task, name, "hotforge")


def test_a_vision_tower_whose_layers_call_themselves_causal(stand_in):
    config = small("phi4_multimodal_vision", image_size=28, patch_size=7, crop_size=28)
    model = transformers.Phi4MultimodalVisionModel._from_config(config, attn_implementation="eager").eval()
    randomise(model)
    pixels = torch.randn(2, 3, 28, 28)
    eager = model(pixels).last_hidden_state
    model.set_attn_implementation("hotforge")
    assert model.encoder.layers[0].self_attn.is_causal and model.config._attn_implementation == "hotforge"
    assert error([model(pixels).last_hidden_state], [eager]) < 2e-4


@pytest.mark.parametrize(
    ("task", "name"),
    [(causal, "doge"), (causal, "deepseek_v32"), (causal, "recurrent_gemma"), (encoder_decoder, "t5")],
)
def test_masks_of_each_kind_match_on_the_kernels(gpu, task, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    compare(task, name, gpu)
