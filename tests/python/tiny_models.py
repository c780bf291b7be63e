"""Any architecture of transformers, shrunk, with random weights."""

import copy
import dataclasses

import torch
import transformers

VOCABULARY, LAYERS, WINDOW = 96, 4, 6
# Each value, and the names under which configs take it.
NAMES = [
    (VOCABULARY, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size lru_width"),
    (48, "intermediate_size ffn_dim d_ff n_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim"),
    (48, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size shared_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size"),
    (32, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers"),
    (LAYERS, "num_decoder_layers num_encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads"),
    (16, "head_dim d_kv v_head_dim global_head_dim kv_channels hidden_size_per_layer_input index_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts index_n_heads"),
    (1, "n_group topk_group first_k_dense_replace mamba_n_groups n_groups"),
    (WINDOW, "sliding_window attention_chunk_size attention_window_size local_attention"),
    (5, "index_topk"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    (16, "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (4, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (128, "max_position_embeddings n_positions mamba_d_ssm"),
    (0, "num_kv_shared_layers"),
    (1, "pad_token_id bos_token_id eos_token_id decoder_start_token_id"),
    (True, "use_sliding_window"),
]
SIZES = {name: value for value, names in NAMES for name in names.split()}
LATENT = {"num_key_value_heads": 4, "head_dim": 8}
# What the above leaves invalid or without attention, by model type.
ROPE = {"rope_type": "default", "rope_theta": 1e4}
HYBRID = ["linear_attention", "full_attention"] * 2
SLIDING = ["sliding_attention", "full_attention"] * 2
GEMMA4 = {"global_head_dim": 32, "layer_types": SLIDING}
ASSISTED = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
BLT = {"hidden_size_global": 64}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "blt_local_decoder": BLT,
    "blt_local_encoder": BLT,
    "cohere_compass_text": {
        "layer_types": SLIDING,
        "rope_parameters": dict.fromkeys(SLIDING, ROPE | {"mrope_section": [3, 3, 2]}),
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "esmc": {"num_key_value_heads": 4},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "t5": {"decoder_start_token_id": 1},
    "xlstm": {"hidden_size": 128, "qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 2},
}


def settings(default):
    """The arguments that make a small config of the same kind as `default`."""
    names = [field.name for field in dataclasses.fields(default)]
    result = {name: SIZES[name] for name in names if name in SIZES}
    if "kv_lora_rank" in result:
        result |= {name: value for name, value in LATENT.items() if name in names}
    depth = getattr(default, "num_hidden_layers", None)
    for name in names:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            result[name] = type(value)(**settings(value))
        elif isinstance(value, (list, tuple)) and len(value) == depth and "layer" in name:
            # One layer of each kind at least.
            result[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
    return result | SPECIAL.get(default.model_type, {})


def small(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**copy.deepcopy(settings(kind())) | changes)


def config_for(model_type, causal):
    """Also for the kinds whose default config is not whole."""
    if model_type.endswith("_assistant"):
        text = small(model_type.replace("_assistant", "_text"), **ASSISTED)
        return transformers.CONFIG_MAPPING[model_type](text_config=text, backbone_hidden_size=32)
    if model_type.startswith("musicgen"):
        kind = transformers.CONFIG_MAPPING[model_type].sub_configs["decoder"]
        return kind(**settings(kind()), num_codebooks=1)
    if model_type == "encoder-decoder":
        return transformers.EncoderDecoderConfig.from_encoder_decoder_configs(small("bert"), small("gpt2"))
    config = small(model_type)
    if model_type == "gemma3n":
        # Its own vision tower needs timm.
        tower = small("siglip_vision_model", vocab_size=1, vocab_offset=99, rms_norm_eps=1e-6)
        vars(config)["vision_config"] = tower
    if causal and hasattr(config, "is_decoder"):
        config.is_decoder = True
    return config


def randomise(model):
    """Default weights make attention nearly uniform, and some switch it off."""
    for weight in model.parameters():
        if weight.is_floating_point():
            spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
            weight.copy_(torch.randn_like(weight) * spread + (weight if weight.ndim < 2 else 0))
